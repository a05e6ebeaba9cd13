"""The trainers of PaddleNLP and PaddleFormers: the only package that uses their private API."""

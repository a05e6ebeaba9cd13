"""The trainers of PaddleNLP and PaddleFormers: the one door to their private API."""

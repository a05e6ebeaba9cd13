"""Finds and fixes what breaks on Paddle 3, from the syntax alone. Nothing here imports Paddle."""

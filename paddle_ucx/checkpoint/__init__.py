"""Unified checkpoints: header -> index -> selection -> plan -> reader -> load."""

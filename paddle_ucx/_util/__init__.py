"""Plumbing that knows nothing of checkpoints or of Paddle."""

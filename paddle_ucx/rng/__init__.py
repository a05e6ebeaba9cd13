"""Saving and restoring random state, so that a resumed job draws the numbers that it would have drawn."""

import paddle_ucx.backend  # noqa: F401  (says what to install if Paddle is missing)
from paddle_ucx.rng.directory import load, save
from paddle_ucx.rng.providers import register, unregister
from paddle_ucx.rng.snapshot import capture, fork, restore
from paddle_ucx.rng.state import RngState

__all__ = ["RngState", "capture", "fork", "load", "register", "restore", "save", "unregister"]

"""Switches for what only some real devices do. Each is an environment variable, read at every use."""

import os
from unittest import mock


def environment(**rules):
    """For a new process, as in `environment(drain_queue=True)`."""
    return {f"EMULATED_{name.upper()}": str(int(value)) for name, value in rules.items()}


def following(**rules):
    """For a block of this process."""
    return mock.patch.dict(os.environ, environment(**rules))

"""Saving and resuming a whole training state: this joins `checkpoint` and `rng`."""

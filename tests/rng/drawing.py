"""Drawing from every stream, to compare runs."""

import random

import numpy as np
import paddle
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker


def paddle_draws():
    # Dropout has no kernel on the emulated MLU, so there it draws from the CPU's generator.
    dropped = paddle.nn.functional.dropout(paddle.ones([24]), 0.5)
    return [*paddle.rand([3]).tolist(), *paddle.randn([3]).tolist(), *dropped.tolist()]


def draws():
    """An odd number of Gaussians, so that Python and NumPy each keep one cached."""
    drawn = {
        "python": [random.gauss(0, 1), random.random()],
        "numpy": [np.random.randn(), np.random.rand()],
        "paddle": paddle_draws(),
    }
    tracker = get_rng_state_tracker()
    for name in sorted(tracker.states_):
        with tracker.rng_state(name):
            drawn[name] = paddle_draws()
    return drawn

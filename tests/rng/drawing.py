"""Drawing from every stream, to compare runs."""

import random

import numpy as np
import paddle
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker


def paddle_draws():
    dropped = paddle.nn.functional.dropout(paddle.ones([24]), 0.5)
    # The emulated MLU has no kernel for randint, which so draws from the CPU's generator.
    on_host = [] if paddle.get_device() == "cpu" else paddle.randint(1 << 30, shape=[2]).tolist()
    return [*paddle.rand([3]).tolist(), *paddle.randn([3]).tolist(), *dropped.tolist(), *on_host]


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

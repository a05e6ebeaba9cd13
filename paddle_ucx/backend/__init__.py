"""The one door to Paddle: all use of its private API is here. `patches` lists what we patch."""

from importlib.util import find_spec

from paddle_ucx.errors import PaddleMissingError

if find_spec("paddle") is None:
    raise PaddleMissingError(
        "This feature of paddle-ucx needs PaddlePaddle, which is not installed. For the CPU, run "
        "`pip install paddlepaddle` (the extra `cpu` of paddle-ucx). For an accelerator, install its own "
        "build instead, such as paddlepaddle-gpu or paddlepaddle-xpu.",
        name="paddle",
    )

from paddle_ucx.backend import versions

versions.require(versions.PACKAGE)

from paddle_ucx.backend import (  # noqa: E402  (needs that Paddle)
    flat_shards,
    gradients,
    liveness,
    random_kernels,
    rates,
    worker_signals,
)

random_kernels.wrap()
rates.watch()
gradients.watch()
flat_shards.watch()
worker_signals.protect()
liveness.allow_connections()

"""What half precision and fused linears need, and Paddle withholds from the emulated MLU."""

from importlib import import_module

import paddle
from paddle.distributed.fleet.layers.mpu import mp_layers
from paddle.distributed.fleet.utils import sequence_parallel_utils

# It has no half-precision kernels for these, so AMP must be told to run them in float32.
IN_FLOAT32 = ["layer_norm", "softmax", "gelu", "tanh", "softmax_with_cross_entropy"]

_adamw = paddle._C_ops.adamw_


def _adamw_with_masters(weight, gradient, *rest):
    """The CPU's kernel, to which the card falls back, ignores master weights."""
    *state, master = rest[:7]
    if master is None:
        return _adamw(weight, gradient, *rest)
    results = _adamw(master, gradient.astype("float32"), *state, None, *rest[7:-3], False, *rest[-2:])
    weight.copy_(master.astype(weight.dtype), True)
    return results


def fill():
    paddle._C_ops.adamw_ = _adamw_with_masters
    # Paddle goes by the name of the device or of the build, and not by the kernels.
    import_module("paddle.amp.auto_cast")._is_custom_device_bfloat16_supported = lambda: True
    for module in mp_layers, sequence_parallel_utils:
        module.is_fused_matmul_bias_supported = lambda: True

"""What half precision and fused linears need, and Paddle withholds from the emulated MLU."""

from importlib import import_module

from paddle.distributed.fleet.layers.mpu import mp_layers
from paddle.distributed.fleet.utils import sequence_parallel_utils

# It has no half-precision kernels for these, so AMP must be told to run them in float32.
IN_FLOAT32 = ["layer_norm", "softmax", "gelu", "tanh", "c_embedding", "softmax_with_cross_entropy"]


def fill():
    # Paddle goes by the name of the device or of the build, and not by the kernels.
    import_module("paddle.amp.auto_cast")._is_custom_device_bfloat16_supported = lambda: True
    for module in mp_layers, sequence_parallel_utils:
        module.is_fused_matmul_bias_supported = lambda: True

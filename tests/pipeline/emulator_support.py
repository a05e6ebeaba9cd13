"""What the pipeline's tests need of the emulated MLU."""

from contextlib import contextmanager
from importlib import import_module

from paddle.distributed.fleet.layers.mpu import mp_layers
from paddle.distributed.fleet.utils import sequence_parallel_utils, tensor_fusion_helper

from tests import plugin_device

# With few kernels it has none in half precision for these, so AMP must be told to run them in float32.
IN_FLOAT32 = ["layer_norm", "softmax", "gelu", "tanh", "c_embedding", "softmax_with_cross_entropy"]


def enable_device_features():
    """Allow bfloat16, fused linears and fused gradients: Paddle goes by the device's name alone."""
    import_module("paddle.amp.auto_cast")._is_custom_device_bfloat16_supported = lambda: True
    tensor_fusion_helper.alignment["mlu"] = tensor_fusion_helper.alignment["npu"]
    for module in mp_layers, sequence_parallel_utils:
        module.is_fused_matmul_bias_supported = lambda: True


@contextmanager
def delayed_streams(milliseconds):
    """In this block every kernel starts that late, so that a missing wait shows."""
    plugin_device.set_delay(milliseconds)
    try:
        yield
    finally:
        plugin_device.set_delay(0)

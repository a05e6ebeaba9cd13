"""The emulated MLU as each real back end, with the pipeline set up as it is on that one."""

import warnings
from contextlib import contextmanager
from functools import cache, partial
from unittest import mock

import paddle

from paddle_ucx.backend import groups
from paddle_ucx.pipeline.runtime import executor
from tests.plugin_device import rules

RULES = {
    "cncl": {"drain_queue": True, "refuse_bfloat16": True},
    "bkcl": {"drain_queue": False, "transfers_on_compute_stream": True},
    "hccl": {"drain_queue": False},
    "nccl": {"drain_queue": False},
}
# Paddle's names of each back end and its device.
NAMES = {"cncl": ("xccl", "mlu"), "bkcl": ("bkcl", "xpu"), "hccl": ("xccl", "npu"), "nccl": ("nccl", "gpu")}


@cache
def _executor_of(name):
    return executor.Executor()


@contextmanager
def back_end(name):
    """The CPU build cannot have the others' names, so they are mocked."""
    with (
        rules.following(**RULES[name]),
        mock.patch.object(groups, "backend", return_value=NAMES[name][0]),
        mock.patch.object(groups, "device_kind", return_value=NAMES[name][1]),
        mock.patch("paddle_ucx.pipeline.runtime.startup.shared_executor", partial(_executor_of, name)),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Paddle may run an XPU's transfers")
        yield
        paddle.device.synchronize()

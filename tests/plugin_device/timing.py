"""Simulated costs on the emulated MLU."""

import ctypes
import os
from unittest import mock

import paddle

from tests.plugin_device import library


def occupy(milliseconds):
    """Keep the current stream busy, as a kernel would. The host does not wait."""
    stream = paddle.device.current_stream().stream_base.raw_stream
    library().emulated_occupy(ctypes.c_void_p(stream), ctypes.c_double(milliseconds))


def link_time(milliseconds):
    """In this block, each send takes that long once its receiver is ready."""
    return mock.patch.dict(os.environ, EMULATED_LINK_MS=str(milliseconds))

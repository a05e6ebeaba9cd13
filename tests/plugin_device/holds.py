"""Holding a stream of the emulated MLU until the host releases it."""

import ctypes

import paddle

from tests.plugin_device import library


def hold(seconds):
    """Stop the current stream at this point until `release`, or for that long. The host does not wait."""
    stream = paddle.device.current_stream().stream_base.raw_stream
    library().emulated_hold(ctypes.c_void_p(stream), ctypes.c_double(seconds))


def release():
    library().emulated_release()


def take_timeouts():
    """How many holds have ended without a release since the last call."""
    return library().emulated_take_hold_timeouts()

"""Devices, named as Paddle's users name them: "cpu", "gpu:0", "mlu:1"."""

from functools import cache
from typing import Any

import paddle
from paddle.base import core

HOST = "cpu"


def device_of(place: Any) -> str:
    """Pinned memory counts as the host's."""
    if place.is_cpu_place():
        return HOST
    if place.is_gpu_place():
        return f"gpu:{place.gpu_device_id()}"
    if place.is_xpu_place():
        return f"xpu:{place.xpu_device_id()}"
    if place.is_custom_place():
        return f"{place.custom_device_type()}:{place.custom_device_id()}"
    if "pinned" in str(place):
        return HOST
    raise ValueError(f"{place} is not supported")


def resolve_device(device: Any) -> str:
    """The full name of a device given by name or place; None is Paddle's current one. Raises ValueError."""
    if not paddle.in_dynamic_mode():
        raise ValueError("tensors have no memory in static graph mode")
    if device is None:
        device = paddle.framework._current_expected_place_()
    place = core.Place()
    try:
        place.set_place(paddle.device._convert_to_place(device))
    except (TypeError, IndexError, OSError, RuntimeError) as error:
        raise ValueError(f"Paddle does not know {device!r}") from error
    return device_of(place)


@cache
def place_of(device: str) -> Any:
    return paddle.device._convert_to_place(device)


def pinned_place_for(device: str) -> Any:
    """Where to keep host buffers that `device` copies from. Paddle pins none for custom devices."""
    pinned = {"gpu": "CUDAPinnedPlace", "xpu": "XPUPinnedPlace"}.get(device.partition(":")[0], "CPUPlace")
    return getattr(core, pinned)()


def synchronize(device: str) -> None:
    """Wait for the work on all of the device's streams."""
    paddle.device.synchronize(device)

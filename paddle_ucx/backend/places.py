"""Devices, named as Paddle's users name them: "cpu", "gpu:0", "mlu:1"."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial

import paddle
from paddle.base import core

from paddle_ucx.backend.protocols import Place

HOST = "cpu"


def device_of(place: Place) -> str:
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


def resolve_device(device: str | Place | None) -> str:
    """The full name of a device given by name or place; None is Paddle's current one. Raises ValueError."""
    if not paddle.in_dynamic_mode():
        raise ValueError("tensors have no memory in static graph mode")
    return current_device() if device is None else full_name(device)


def current_device() -> str:
    return full_name(paddle.framework._current_expected_place_())


def kind_of(device: str) -> str:
    return device.partition(":")[0]


def device_counts() -> dict[str, int]:
    """The number of visible devices of each kind, the CPU counting as one. No device is touched."""
    counters = {
        kind: partial(core.get_custom_device_count, kind) for kind in core.get_all_custom_device_type() or ()
    }
    if core.is_compiled_with_cuda():
        counters["gpu"] = core.get_cuda_device_count
    if core.is_compiled_with_xpu():
        counters["xpu"] = core.get_xpu_device_count
    counts = {HOST: 1}
    for kind, count in counters.items():
        # A driver without a usable device raises, and Paddle itself then runs on the CPU.
        with suppress(OSError, RuntimeError, SystemError):
            counts[kind] = count()
    return {kind: count for kind, count in counts.items() if count}


def local_device_id(kind: str) -> int:
    """The current device if it is of this kind, else the one that launch chose for this rank."""
    current = current_device()
    device = current if kind_of(current) == kind else full_name(kind)
    return int(device.partition(":")[2] or 0)


@contextmanager
def made_current(device: str) -> Iterator[None]:
    """Paddle has one current device for all threads."""
    before = current_device()
    paddle.set_device(device)
    try:
        yield
    finally:
        paddle.set_device(before)


def full_name(device: str | Place) -> str:
    place = core.Place()
    try:
        place.set_place(paddle.device._convert_to_place(device) if isinstance(device, str) else device)
    except (TypeError, IndexError, OSError, RuntimeError) as error:
        raise ValueError(f"Paddle does not know {device!r}") from error
    return device_of(place)


@cache
def place_of(device: str) -> Place:
    place: Place = paddle.device._convert_to_place(device)
    return place


def synchronize(device: str) -> None:
    """Wait for the work on all of the device's streams."""
    paddle.device.synchronize(device)


def allocated_bytes() -> int:
    """The memory of the tensors on the current device."""
    if (kind := kind_of(current_device())) == HOST:
        return int(paddle.base.core.host_memory_stat_current_value("Allocated", 0))
    return int(paddle.base.core.device_memory_stat_current_value("Allocated", local_device_id(kind)))


def finish_computing() -> None:
    """Wait for the current stream alone: transfers on the others may wait for their peers."""
    if current_device() != HOST:
        paddle.device.current_stream().synchronize()

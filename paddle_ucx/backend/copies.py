"""Copying a tensor's bytes between the host and a device, and making it contiguous."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from inspect import signature
from typing import NamedTuple

import numpy as np
import paddle
from paddle.base import core

from paddle_ucx.backend import auto_parallel, places
from paddle_ucx.backend.protocols import Array, Tensor, internals
from paddle_ucx.backend.tensors import (
    Memory,
    allocate,
    is_tensor,
    memory_of,
    reinterpret,
    view,
)

_SPAN_BYTES = 4 << 20


class Span(NamedTuple):
    """A copy on the host of the memory that a box of a tensor lies in."""

    lowest: tuple[int, ...]  # the index of the element at its start
    data: Array
    values: Array  # the box, as a view of `data`


def can_pin(device: str) -> bool:
    """Paddle pins no memory for custom devices, or before 3.2."""
    return places.kind_of(device) in ("gpu", "xpu") and "pin_memory" in signature(paddle.empty).parameters


def allocate_staging(nbytes: int, device: str) -> Array:
    """Host bytes with which `device` copies fastest."""
    if not can_pin(device):
        return allocate((nbytes,), "uint8", places.HOST).array()
    memory = memory_of(paddle.empty([nbytes], "uint8", device=places.place_of(device), pin_memory=True))
    if memory.device != places.HOST:
        raise RuntimeError(f"Paddle put a staging buffer on {memory.device}, not on the host")
    return memory.array()


def upload(memory: Memory, first: tuple[int, ...], data: Array) -> None:
    """Copy host bytes to the device, from the element at index `first` upward, and wait for the copy."""
    window = _byte_window(memory, first, len(data))
    _copy(_as_tensor(data), window, window.data_ptr())


def download(memory: Memory, first: tuple[int, ...], data: Array, is_settled: bool = False) -> Array:
    """Fill host bytes from the device, from the element at index `first` upward.

    It waits for the current stream, unless the tensor `is_settled`: no queued work writes to it.
    `numpy` would copy the whole allocation that a view lies in.
    """
    with _selected(memory.device):
        # On a GPU the blocking copy does not wait for a stream that was made non-blocking.
        if not is_settled:
            places.finish_computing()
        _copy(_byte_window(memory, first, len(data)), _as_tensor(data), data.ctypes.data)
    return data


def queue_download(memory: Memory, data: Array) -> None:
    """Queue the copy of all its bytes on the current stream. Keep both alive until that has made it."""
    window = _byte_window(memory, (0,) * len(memory.shape), len(data))
    _copy(window, _as_tensor(data), data.ctypes.data, blocks=False)


def copy_bytes(source: Memory, target: Memory) -> None:
    """Between vectors of bytes on the host or the current device, in the order of the current stream."""
    if source.device == target.device == places.HOST:
        np.copyto(target.array(), source.array())
    elif source.device == places.HOST:
        places.finish_computing()
        upload(target, (0,), source.array())
    elif target.device == places.HOST:
        download(source, (0,), target.array())
    else:
        source_window, window = (_byte_window(memory, (0,), source.nbytes) for memory in (source, target))
        _copy(source_window, window, target.address, blocks=False)


def alias(memory: Memory) -> Memory:
    """The same memory, which stays if its tensor is freed or given another."""
    if not (is_tensor(memory.tensor) and memory.address):
        return memory
    return memory._replace(tensor=_sharing_data(auto_parallel.local_value(memory.tensor)))


def download_around(memory: Memory, origin: tuple[int, ...], shape: tuple[int, ...]) -> Span:
    """A box of a strided tensor, with its gaps."""
    layout = memory.array()
    reaches = [(size - 1) * stride for size, stride in zip(shape, layout.strides, strict=True)]
    lowest = tuple(
        start + size - 1 if reach < 0 else start
        for start, size, reach in zip(origin, shape, reaches, strict=True)
    )
    data = download(memory, lowest, np.empty(sum(map(abs, reaches)) + memory.itemsize, np.uint8))
    offset = -sum(reach for reach in reaches if reach < 0)
    return Span(lowest, data, np.ndarray(shape, layout.dtype, data, offset, layout.strides))


def gathered(memory: Memory, box: tuple[slice, ...]) -> Memory:
    """A box of a strided tensor, made contiguous on its device."""
    with _selected(memory.device):
        return memory_of(contiguous(auto_parallel.local_value(memory.tensor).detach()[box]))


def dense_on(tensor: Tensor, device: str) -> Tensor:
    """The tensor, contiguous and on the device. It is copied only if it has to be."""
    dense = contiguous(tensor)
    is_there = places.device_of(dense.place) == device
    return dense if is_there else internals(dense)._copy_to(places.place_of(device), True)


def padded(memory: Memory, nbytes: int) -> Memory:
    """Contiguous memory at the start of a buffer of that size, copied there on the current stream."""
    if memory.nbytes == nbytes:
        return memory
    buffer = allocate((nbytes,), "uint8", memory.device)
    source, target = (view(part, (memory.nbytes,), "uint8").tensor for part in (memory, buffer))
    target.copy_(source, False)
    if target.data_ptr() != buffer.address:
        raise RuntimeError("Paddle copied into new memory, not into the buffer")
    return buffer


def contiguous(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous():
        return tensor.detach()
    # `contiguous` works in place, also through `detach`, and would cut the caller's view off its buffer.
    try:
        dense: Tensor = internals(_sharing_data(tensor)).contiguous()
        return dense
    except RuntimeError as error:
        # A plugin has this kernel for some dtypes only, and Paddle does not fall back to the CPU's.
        if "(NotFound)" not in str(error):
            raise
    return _gathered_through_host(memory_of(tensor))


def _sharing_data(tensor: Tensor) -> Tensor:
    twin: Tensor = paddle.Tensor()
    internals(twin).get_tensor()._share_data_with(internals(tensor).get_tensor())
    return twin


def _gathered_through_host(memory: Memory) -> Tensor:
    dense = np.empty(memory.shape, memory.dtype)
    strides = memory.array().strides

    def fill(origin: tuple[int, ...], part: Array) -> None:
        reaches = [(size - 1) * abs(stride) for size, stride in zip(part.shape, strides, strict=True)]
        if sum(reaches) < _SPAN_BYTES:
            np.copyto(part, download_around(memory, origin, part.shape).values)
            return
        axis = reaches.index(max(reaches))
        half = part.shape[axis] // 2
        first, second = np.split(part, [half], axis)
        fill(origin, first)
        fill((*origin[:axis], origin[axis] + half, *origin[axis + 1 :]), second)

    fill((0,) * dense.ndim, dense)
    result = allocate(memory.shape, memory.dtype, memory.device)
    upload(result, (0,) * dense.ndim, dense.reshape(-1).view(np.uint8))
    return result.tensor


def _as_tensor(data: Array) -> Tensor:
    tensor: Tensor = core.eager.Tensor(value=data, place=core.CPUPlace(), zero_copy=True)
    return tensor


def _copy(source: Tensor, target: Tensor, address: int, blocks: bool = True) -> None:
    target.copy_(source, blocks)
    if target.data_ptr() != address:
        raise RuntimeError("Paddle copied into new memory, not into the tensor")


@contextmanager
def _selected(device: str) -> Iterator[None]:
    """A GPU copies only from this thread's CUDA device, which operators select and `set_device` doesn't."""
    with nullcontext() if device in (places.HOST, places.current_device()) else places.made_current(device):
        allocate((0,), "uint8", device)
        yield


def _byte_window(memory: Memory, first: tuple[int, ...], nbytes: int) -> Tensor:
    # No operators: a device plugin that lacks the kernel would quietly run them on a host copy.
    position = sum(index * stride for index, stride in zip(first, memory.array().strides, strict=True))
    tensor = auto_parallel.local_value(memory.tensor)
    if memory.strides is None:
        anchor, skipped = tensor, memory.address - tensor.data_ptr() + position
    else:
        # Paddle shares only contiguous tensors, which one element always is.
        anchor, skipped = tensor.detach()[first], 0
    alias = paddle.Tensor()
    internals(anchor)._share_buffer_to(alias)
    reinterpret(alias, (skipped + nbytes,), "uint8", places.place_of(memory.device))
    # Tensor._slice would copy the slice to the current device.
    window: Tensor = paddle.Tensor()
    internals(window).get_tensor()._share_data_with(alias.get_tensor()._slice(skipped, skipped + nbytes))
    if window.data_ptr() != memory.address + position:
        raise RuntimeError("Paddle gave a copy of the tensor's memory, not a view")
    return window

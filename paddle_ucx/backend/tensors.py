"""The memory behind Paddle tensors."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from inspect import signature
from math import prod
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the names of bfloat16 and the 8-bit floats)
import numpy as np
import paddle
from paddle.base import core
from paddle.base.framework import paddle_type_to_proto_type

from paddle_ucx import patching
from paddle_ucx.backend import places

Tensor = Any
Array = np.ndarray[Any, np.dtype[Any]]

_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "float64"),
)
_PADDLE_DTYPES = {name: getattr(paddle, name) for name in _NAMES if hasattr(paddle, name)}
_DTYPE_NAMES = {dtype: name for name, dtype in _PADDLE_DTYPES.items()}
_NUMPY_DTYPES = {name: np.dtype(name) for name in _NAMES}
# Paddle's `empty` has no kernel for these on some devices.
_WITHOUT_KERNEL = {"float8_e4m3fn", "float8_e5m2"}


class Memory(NamedTuple):
    """Where a tensor's elements lie."""

    tensor: Tensor
    device: str
    address: int  # of the first element; 0 for an empty tensor
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes; None when contiguous

    @property
    def itemsize(self) -> int:
        return _NUMPY_DTYPES[self.dtype].itemsize

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.itemsize

    def array(self) -> Array:
        """A view that keeps the tensor alive. Off the host it serves for its geometry only."""
        dtype = _NUMPY_DTYPES[self.dtype]
        if not self.address:
            return np.empty(self.shape, dtype)
        return np.asarray(_Exposed(self)).view(dtype)


class _Exposed:
    def __init__(self, memory: Memory) -> None:
        self.owner = memory.tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (memory.address, False),
            "typestr": f"|V{memory.itemsize}",
            "shape": memory.shape,
            "strides": memory.strides,
        }


def dtype_name(dtype: Any) -> str:
    """The name of a dtype given as Paddle's, as NumPy's or as text."""
    if isinstance(dtype, paddle.dtype):
        return _DTYPE_NAMES.get(dtype, str(dtype))
    return np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else str(dtype)


def is_tensor(value: object) -> bool:
    return isinstance(value, paddle.Tensor)


def is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, paddle.base.framework.EagerParamBase)


def is_lazy(tensor: Tensor) -> bool:
    """Whether it is a parameter made under LazyGuard that has no memory yet."""
    return not tensor._is_initialized() and getattr(tensor, "_init_func", None) is not None


def resident(tensor: Tensor) -> Tensor:
    """What holds the values between steps: under sharding stage 3, the rank's flat share of the parameter."""
    return getattr(tensor, "fw_storage", tensor)


def has_gradient(tensor: Tensor) -> bool:
    return not tensor.stop_gradient and tensor.is_leaf and tensor._grad_ivar() is not None


def is_gathered(tensor: Tensor) -> bool:
    return hasattr(tensor, "fw_storage") and bool(tensor._is_initialized())


def are_finite(candidates: Iterable[Tensor]) -> bool:
    """Each is tested where it lies, and the host waits for none until all are queued."""
    verdicts = [
        paddle.isfinite(tensor.detach()).all()
        for tensor in candidates
        if tensor._is_initialized()
        and dtype_name(tensor.dtype) in ("bfloat16", "float16", "float32", "float64")
    ]
    return all(map(bool, verdicts))


def memory_of(tensor: Tensor) -> Memory:
    """Raises ValueError, saying what the tensor is, if it has no plain memory of its own."""
    if tensor.is_dist():
        raise ValueError("it is an auto-parallel distributed tensor")
    dtype, shape = _DTYPE_NAMES.get(tensor.dtype), tuple(tensor.shape)
    if not tensor.is_dense() or dtype is None:
        raise ValueError("it is not a dense tensor of a known dtype")
    if 0 in shape:
        return Memory(tensor, places.HOST, 0, dtype, shape, None)
    if is_lazy(tensor):
        return Memory(tensor, places.resolve_device(None), 0, dtype, shape, None)
    if not tensor._is_initialized():
        raise ValueError("its memory has been released, as under sharding stage 3 or offloading")
    strides = None
    if not tensor.is_contiguous():
        strides = tuple(stride * _NUMPY_DTYPES[dtype].itemsize for stride in tensor.strides)
    return Memory(tensor, places.device_of(tensor.place), tensor.data_ptr(), dtype, shape, strides)


def memory_with_values(tensor: Tensor) -> Memory | None:
    """None for a tensor that is empty, lazy or released, or has no plain memory."""
    try:
        memory = memory_of(tensor)
    except ValueError:
        return None
    return memory if memory.address else None


def allocate(shape: tuple[int, ...], dtype: str, device: str) -> Memory:
    place = places.place_of(device)
    if dtype in _WITHOUT_KERNEL:
        tensor = _reinterpret(paddle.Tensor(), shape, dtype, place)
    else:
        tensor = paddle._C_ops.empty(list(shape), _PADDLE_DTYPES[dtype], place)
    return Memory(tensor, device, tensor.data_ptr() if prod(shape) else 0, dtype, shape, None)


def allocate_staging(nbytes: int, device: str) -> Array:
    """Host bytes from which `device` copies fastest. Paddle pins none for custom devices, or before 3.2."""
    if places.kind_of(device) not in ("gpu", "xpu") or "pin_memory" not in signature(paddle.empty).parameters:
        return allocate((nbytes,), "uint8", places.HOST).array()
    memory = memory_of(paddle.empty([nbytes], "uint8", device=places.place_of(device), pin_memory=True))
    if memory.device != places.HOST:
        raise RuntimeError(f"Paddle put a staging buffer on {memory.device}, not on the host")
    return memory.array()


def materialise(parameter: Tensor, loaded: Tensor) -> None:
    """Give a lazy parameter its memory, and keep a later initialize() from overwriting it."""
    loaded._share_buffer_to(parameter)
    parameter._init_func = _keep_loaded_values


def _keep_loaded_values(*_: object) -> None:
    """An initialiser for a parameter that was loaded instead."""


def mark_modified(tensor: Tensor) -> None:
    """Make a backward pass that saved the old values fail, not use the new ones."""
    tensor._bump_inplace_version()


def noting_set_value(note: Callable[[Tensor], None]) -> AbstractContextManager[None]:
    """Unlike the operators that work in place, `set_value` leaves no trace on a tensor."""

    def set_value(method: Any, *arguments: Any, **named: Any) -> Any:
        note(method.__self__)
        return method(*arguments, **named)

    return patching.wrapped_on_class(paddle.Tensor, "set_value", set_value)


def upload(memory: Memory, first: tuple[int, ...], data: Array) -> None:
    """Copy host bytes to the device, from the element at index `first` upward, and wait for the copy."""
    window = _byte_window(memory, first, len(data))
    address = window.data_ptr()
    window.copy_(core.eager.Tensor(value=data, place=core.CPUPlace(), zero_copy=True), True)
    if window.data_ptr() != address:
        raise RuntimeError("Paddle copied into new memory, not into the tensor")


def download(memory: Memory, first: tuple[int, ...], nbytes: int) -> Array:
    data: Array = _byte_window(memory, first, nbytes).numpy()
    return data


def dense_on(tensor: Tensor, device: str) -> Tensor:
    """The tensor's values in one piece of the device's memory, copied only if they are not."""
    dense = tensor.detach().contiguous()
    is_there = places.device_of(dense.place) == device
    return dense if is_there else dense._copy_to(places.place_of(device), True)


def as_bytes(memory: Memory) -> Tensor:
    """A view of contiguous memory."""
    return _byte_window(memory, (0,) * len(memory.shape), memory.nbytes)


def _byte_window(memory: Memory, first: tuple[int, ...], nbytes: int) -> Tensor:
    # No operators: a device plugin that lacks the kernel would quietly run them on a host copy.
    position = sum(index * stride for index, stride in zip(first, memory.array().strides, strict=True))
    if memory.strides is None:
        anchor, skipped = memory.tensor, position
    else:
        # Paddle shares only contiguous tensors, which one element always is.
        anchor, skipped = memory.tensor.detach()[first], 0
    alias = paddle.Tensor()
    anchor._share_buffer_to(alias)
    _reinterpret(alias, (skipped + nbytes,), "uint8", places.place_of(memory.device))
    # Tensor._slice would copy the slice to the current card.
    window = paddle.Tensor()
    window.get_tensor()._share_data_with(alias.get_tensor()._slice(skipped, skipped + nbytes))
    if window.data_ptr() != memory.address + position:
        raise RuntimeError("Paddle gave a copy of the tensor's memory, not a view")
    return window


def _reinterpret(tensor: Tensor, shape: tuple[int, ...], dtype: str, place: Any) -> Tensor:
    """Set the shape and dtype, keeping the memory if there is enough and allocating it if not."""
    dense = tensor.get_tensor()
    dense._set_dims(list(shape))
    dense._mutable_data(place, paddle_type_to_proto_type[_PADDLE_DTYPES[dtype]])
    return tensor

"""The memory behind Paddle tensors."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from math import prod
from typing import Any, NamedTuple, TypeGuard

import ml_dtypes  # noqa: F401  (teaches NumPy the names of bfloat16 and the 8-bit floats)
import numpy as np
import paddle
from paddle.base.framework import paddle_type_to_proto_type

from paddle_ucx._util import patching
from paddle_ucx.backend import auto_parallel, places, write_guard
from paddle_ucx.backend.protocols import Array, Place, Tensor, internals

_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "float64"),
)
_PADDLE_DTYPES = {name: getattr(paddle, name) for name in _NAMES if hasattr(paddle, name)}
_DTYPE_NAMES = {dtype: name for name, dtype in _PADDLE_DTYPES.items()}
_NUMPY_DTYPES = {name: np.dtype(name) for name in _NAMES}
_DIFFERENTIABLE = {
    _PADDLE_DTYPES[name] for name in ("bfloat16", "float16", "float32", "float64", "complex64", "complex128")
}
# Paddle's `empty` has no kernel for these on some devices.
_WITHOUT_KERNEL = {"float8_e4m3fn", "float8_e5m2"}


class Memory(NamedTuple):
    """The address and the layout of a tensor's elements."""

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
        return nbytes_of(self.shape, self.dtype)

    def stretch(self, start: int, shape: tuple[int, ...]) -> "Memory":
        """Consecutive elements of contiguous memory, as a tensor of that shape."""
        return self._replace(address=self.address + start * self.itemsize, shape=shape)

    def array(self) -> Array:
        """A view that keeps the tensor alive. Off the host it serves for its geometry only."""
        dtype = _NUMPY_DTYPES[self.dtype]
        if not self.address:
            return np.empty(self.shape, dtype)
        return np.asarray(_Exposed(self)).view(dtype)


class _Exposed:
    """The memory of a tensor, in the form from which NumPy makes a view."""

    def __init__(self, memory: Memory) -> None:
        self.owner = memory.tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (memory.address, False),
            "typestr": f"|V{memory.itemsize}",
            "shape": memory.shape,
            "strides": memory.strides,
        }


def dtype_name(dtype: object) -> str:
    """The name of a dtype given as Paddle's, as NumPy's or as text."""
    if isinstance(dtype, paddle.dtype):
        return _DTYPE_NAMES.get(dtype, str(dtype))
    return np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else str(dtype)


def is_tensor(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, paddle.Tensor)


def is_differentiable(tensor: Tensor) -> bool:
    """By its dtype. Paddle's own two tests take several times as long."""
    return tensor.dtype in _DIFFERENTIABLE


def is_parameter(value: object) -> bool:
    return isinstance(value, paddle.base.framework.EagerParamBase)


def has_memory(tensor: Tensor) -> bool:
    return bool(internals(tensor)._is_initialized())


def is_lazy(tensor: Tensor) -> bool:
    """Whether it is a parameter made under LazyGuard that has no memory yet."""
    return not has_memory(tensor) and getattr(tensor, "_init_func", None) is not None


def local_storage(tensor: Tensor) -> Tensor:
    """The tensor that holds the values between steps: under sharding stage 3, the rank's flat shard."""
    storage: Tensor = getattr(tensor, "fw_storage", tensor)
    if storage is not tensor:
        storage.name = f"slice@{tensor.name}"  # a pass cuts a new one, and only the next step would name it
    return storage


def has_gradient(tensor: Tensor) -> bool:
    return not tensor.stop_gradient and tensor.is_leaf and internals(tensor)._grad_ivar() is not None


def is_gathered(tensor: Tensor) -> bool:
    """Whether sharding stage 3 holds the full parameter now, beside its shard."""
    return hasattr(tensor, "fw_storage") and has_memory(tensor)


def are_finite(candidates: Iterable[Tensor]) -> bool:
    """Each is tested on its device, and the host does not wait until all tests are queued."""
    verdicts = [
        paddle.isfinite(auto_parallel.local_value(tensor).detach()).all()
        for tensor in candidates
        if has_memory(tensor) and dtype_name(tensor.dtype) in ("bfloat16", "float16", "float32", "float64")
    ]
    return all(map(bool, verdicts))


def memory_of(tensor: Tensor) -> Memory:
    """Raises ValueError, saying what the tensor is, if it has no plain memory of its own.

    That of an auto-parallel tensor is this rank's part, which may be nothing.
    """
    if tensor.is_dist():
        if auto_parallel.is_absent(tensor):
            return Memory(tensor, places.HOST, 0, dtype_name(tensor.dtype), (0,), None)
        if auto_parallel.is_partial(tensor):
            raise ValueError(
                "it is a partial auto-parallel tensor, whose ranks' values are yet to be reduced"
            )
        return memory_of(auto_parallel.local_value(tensor))._replace(tensor=tensor)
    dtype, shape = _DTYPE_NAMES.get(tensor.dtype), tuple(tensor.shape)
    if not tensor.is_dense() or dtype is None:
        raise ValueError("it is not a dense tensor of a known dtype")
    if 0 in shape:
        return Memory(tensor, places.HOST, 0, dtype, shape, None)
    if is_lazy(tensor):
        return Memory(tensor, places.resolve_device(None), 0, dtype, shape, None)
    if not has_memory(tensor):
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
        tensor = reinterpret(paddle.Tensor(), shape, dtype, place)
    else:
        tensor = paddle._C_ops.empty(list(shape), _PADDLE_DTYPES[dtype], place)
    return Memory(tensor, device, tensor.data_ptr() if prod(shape) else 0, dtype, shape, None)


def materialize(parameter: Tensor, loaded: Tensor) -> None:
    """Give a lazy parameter its memory, and keep a later initialize() from overwriting it."""
    internals(loaded)._share_buffer_to(parameter)
    patching.replace(parameter, _init_func=_keep_loaded_values)


def _keep_loaded_values(*_: object) -> None:
    """An initializer for a parameter that was loaded instead."""


def mark_modified(tensor: Tensor) -> None:
    """Before a write through its pointer. A backward pass that saved the old values will fail."""
    write_guard.announce_write(tensor)
    internals(tensor)._bump_inplace_version()


def noting_set_value(note: Callable[[Tensor], None]) -> AbstractContextManager[None]:
    """Report each tensor that `set_value` or `copy_` changes. Neither counts a version."""

    def set_value(method: Any, *arguments: Any, **named: Any) -> Any:
        note(method.__self__)
        return method(*arguments, **named)

    return write_guard.patched(patching.wrapped(paddle.Tensor, set_value=set_value, copy_=set_value))


def ignoring_writes() -> AbstractContextManager[None]:
    """Within the block, no tensor is changed in place."""
    return write_guard.patched(_writes_ignored())


@contextmanager
def _writes_ignored() -> Iterator[None]:
    def ignore(tensor: Tensor, *_: object, **__: object) -> Tensor:
        return tensor

    with ExitStack() as stack:
        for kind in paddle.Tensor, paddle.base.framework.EagerParamBase:
            names = [name for name in vars(kind) if name.endswith("_") and not name.startswith("_")]
            names += vars(kind).keys() & {"set_value", "__setitem__"}
            stack.enter_context(patching.replaced(kind, **dict.fromkeys(names, ignore)))
        stack.enter_context(patching.replaced(paddle._C_ops, assign_out_=lambda source, target: target))
        yield


def view(memory: Memory, shape: tuple[int, ...], dtype: str) -> Memory:
    """The first bytes of contiguous memory, as another shape and dtype."""
    if (shape, dtype) == (memory.shape, memory.dtype):
        return memory
    alias = paddle.Tensor()
    internals(memory.tensor)._share_buffer_to(alias)
    if reinterpret(alias, shape, dtype, places.place_of(memory.device)).data_ptr() != memory.address:
        raise RuntimeError("Paddle gave new memory, not a view")
    return Memory(alias, memory.device, memory.address, dtype, shape, None)


def nbytes_of(shape: Iterable[int], dtype: str) -> int:
    return prod(shape) * _NUMPY_DTYPES[dtype].itemsize


def reinterpret(tensor: Tensor, shape: tuple[int, ...], dtype: str, place: Place) -> Tensor:
    """Set the shape and dtype, keeping the memory if there is enough and allocating it if not."""
    dense = internals(tensor).get_tensor()
    dense._set_dims(list(shape))
    dense._mutable_data(place, paddle_type_to_proto_type[_PADDLE_DTYPES[dtype]])
    return tensor

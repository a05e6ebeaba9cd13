"""A dict of tensors as `paddle.save` pickles it, written straight from the tensors' memory.

Python's pickler would copy each tensor twice with the GIL held, and keep all of the copies until it ends.
"""

import io
import pickle
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from paddle_ucx.backend import tensors
from paddle_ucx.backend.protocols import Tensor
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint.io.staging import Read
from paddle_ucx.storage.base import Buffer

_NAMES = "StructuredToParameterName@@"
_STORED_AS = {"bfloat16": "uint16", "float8_e4m3fn": "int8", "float8_e5m2": "int8"}


class TensorPickle:
    """All of the pickle but its tensors' bytes. Raises ValueError for a tensor without plain memory."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.memories: list[Memory] = []
        self._mark = secrets.token_bytes(16)
        # Protocol 3 has no frames, whose lengths would change, and protocol 4 has all of its opcodes.
        pickler = _Pickler(text := io.BytesIO(), 3)
        pickler.array_of = self._array_of
        pickler.dump(self._as_arrays(state) if _is_state_dict(state) else state)
        self._pieces = (pickle.PROTO + b"\4" + text.getvalue()[2:]).split(
            pickle.SHORT_BINBYTES + b"\x14" + self._mark
        )

    def buffers(self, memories: Sequence[Memory], read: Read) -> Iterator[Buffer]:
        """The file's bytes. `memories` stand for its own, as their copies do."""
        yield self._pieces[0]
        for piece in self._pieces[1:]:
            memory = memories[int.from_bytes(piece[:4], "little")]
            yield pickle.BINBYTES8 + memory.nbytes.to_bytes(8, "little")
            yield from read(memory)
            yield piece[4:]

    def _as_arrays(self, state: Mapping[str, Any]) -> dict[str, Any]:
        held = {key: value for key, value in state.items() if tensors.is_tensor(value)}
        arrays = {key: self._array_of(tensor) for key, tensor in held.items()}
        return {**state, **arrays, _NAMES: {key: tensor.name for key, tensor in held.items()}}

    def _array_of(self, tensor: Tensor) -> "_Array":
        if tensor.is_dist() or tensors.is_lazy(tensor):
            raise ValueError("it has no plain memory")
        self.memories.append(memory := tensors.memory_of(tensor))
        return _Array(memory, self._mark + (len(self.memories) - 1).to_bytes(4, "little"))


class _Array:
    """It is pickled as a NumPy array, with a mark in place of the bytes."""

    def __init__(self, memory: Memory, mark: bytes) -> None:
        self._state = 1, memory.shape, np.dtype(_STORED_AS.get(memory.dtype, memory.dtype)), False, mark

    def __reduce__(self) -> Any:
        return *np.empty(0).__reduce__()[:2], self._state


class _Pickler(pickle.Pickler):
    """Outside a state dict, Paddle stores a tensor as its name and its array."""

    array_of: Any

    def reducer_override(self, value: object) -> Any:
        return (tuple, ((value.name, self.array_of(value)),)) if tensors.is_tensor(value) else NotImplemented


def _is_state_dict(state: Mapping[str, Any]) -> bool:
    return all(
        tensors.is_tensor(value) or (isinstance(value, dict) and not holds_tensors(value))
        for value in state.values()
    )


def holds_tensors(value: object) -> bool:
    members: Iterable[object] = ()
    if isinstance(value, dict | list | tuple):
        members = value.values() if isinstance(value, dict) else value
    return tensors.is_tensor(value) or any(map(holds_tensors, members))

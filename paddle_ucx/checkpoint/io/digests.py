"""Digests of tensors' values, taken on the way, so that a tensor that is also written is read only once."""

from collections import deque
from collections.abc import Iterator
from itertools import chain

import numpy as np

from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint.io import checksums, staging
from paddle_ucx.checkpoint.io.staging import Staging
from paddle_ucx.checkpoint.planning.strides import Array

HEAD_BYTES = 512


class Digests:
    """Of tensors that do not change meanwhile. Those with the same memory count as one."""

    def __init__(self) -> None:
        self._staging = Staging()
        self._heads: dict[object, Array] = {}
        self._digests: dict[object, str] = {}

    def of_head(self, memory: Memory) -> str:
        """Of its first bytes, which are kept. From now on `read` takes the digest of all of them."""
        if _identity(memory) not in self._heads:
            is_flat = memory.strides is None
            self._heads[_identity(memory)] = (
                staging.read_range(memory, 0, HEAD_BYTES) if is_flat else np.empty(0, np.uint8)
            )
        return checksums.digest([_description(memory), self._heads[_identity(memory)]])

    def of_all(self, memory: Memory) -> str:
        if _identity(memory) not in self._digests:
            self.of_head(memory)
            deque(self.read(memory), maxlen=0)
        return self._digests[_identity(memory)]

    def read(self, memory: Memory) -> Iterator[Array]:
        """A `staging.Read`."""
        if (head := self._heads.get(_identity(memory))) is None:
            yield from self._staging.read(memory)
            return
        state = checksums.hasher()
        for piece in chain([head], self._staging.read(memory, len(head))):
            state.update(piece)
            yield piece
        self._digests[_identity(memory)] = checksums.digest([_description(memory)]) + state.hexdigest()


def _identity(memory: Memory) -> object:
    return memory[1:]  # all but the tensor


def _description(memory: Memory) -> bytes:
    return repr((memory.dtype, memory.shape)).encode()

"""Digests of tensors' values, taken on the way, so that a tensor that is also written is read only once."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain

import numpy as np

from paddle_ucx._util.workers import run_all
from paddle_ucx.backend import places
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint.io import checksums, staging
from paddle_ucx.checkpoint.io.staging import Staging, identity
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
        if identity(memory) not in self._heads:
            is_flat = memory.strides is None
            self._heads[identity(memory)] = (
                staging.read_range(memory, 0, HEAD_BYTES).copy() if is_flat else np.empty(0, np.uint8)
            )
        return checksums.digest([_description(memory), self._heads[identity(memory)]])

    def of_all(self, memory: Memory) -> str:
        if identity(memory) not in self._digests:
            self.of_head(memory)
            deque(self.read(memory), maxlen=0)
        return self._digests[identity(memory)]

    def read(self, memory: Memory) -> Iterator[Array]:
        """A `staging.Read`."""
        if (head := self._heads.get(identity(memory))) is None:
            yield from self._staging.read(memory)
            return
        pieces = chain([head], self._staging.read(memory, len(head)))
        yield from self._digesting(identity(memory), memory, pieces)

    def take_from(self, sources: Mapping[object, Memory], threads: int) -> None:
        """By `identity`, other memory that has a tensor's values, such as its copy in a snapshot."""
        settled = Staging(is_settled=True)

        def take(key: object) -> None:
            deque(self._digesting(key, sources[key], settled.read(sources[key])), maxlen=0)

        on_host = {key for key, source in sources.items() if source.device == places.HOST}
        run_all((partial(take, key) for key in on_host), threads, "ucx-digest")
        for key in sources.keys() - on_host:
            take(key)

    def _digesting(self, key: object, memory: Memory, pieces: Iterable[Array]) -> Iterator[Array]:
        state = checksums.hasher()
        for piece in pieces:
            state.update(piece)
            yield piece
        self._digests[key] = checksums.digest([_description(memory)]) + state.hexdigest()


def _description(memory: Memory) -> bytes:
    return repr((memory.dtype, memory.shape)).encode()

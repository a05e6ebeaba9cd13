"""An epoch's order over all replicas, and its batches from any sample on."""

from collections.abc import Callable, Iterator
from hashlib import blake2b
from math import isqrt
from typing import Literal, NamedTuple

import numpy as np

from paddle_ucx.backend import generators, loaders, places
from paddle_ucx.backend.protocols import Array
from paddle_ucx.rng.providers import NUMPY
from paddle_ucx.rng.streams import RngStates

Lookup = Callable[[Array], Array]  # from positions in the epoch to the dataset's indices

_ROUNDS = 8
_LOOKUP_SAMPLES = 4096


class Batching(NamedTuple):
    """How the samples of an epoch are cut into batches, and which replica's this rank takes."""

    batch_size: int
    replicas: int = 1
    replica: int = 0
    drop_last: bool = False

    @property
    def global_size(self) -> int:
        return self.batch_size * self.replicas

    def count(self, samples: int) -> int:
        """The batches that each replica makes of that many samples."""
        return samples // self.global_size if self.drop_last else -(-samples // self.global_size)

    def share(self, samples: int) -> range:
        """This replica's positions in a global batch. With too few for all replicas, some are repeated."""
        if samples < self.replicas:
            return range(self.replica % samples, self.replica % samples + 1)
        return range(samples * self.replica // self.replicas, samples * (self.replica + 1) // self.replicas)

    def next_size(self, remaining: int) -> int:
        """The samples in the next global batch. The last but one leaves a sample for each replica."""
        last = remaining - self.global_size
        if 0 < last < self.replicas and self.batch_size > 1 and not self.drop_last:
            return remaining - self.replicas
        return min(remaining, self.global_size)


class Order(NamedTuple):
    """What it takes to compute an epoch's order again. docs/formats.md describes the kinds."""

    kind: Literal["sequential", "shuffled", "numpy", "padded", "unpadded", "randperm"]
    seed: int = 0
    size: int = 0  # of the list that a library's sampler shuffled
    device: str = places.HOST  # the kind on which it did

    def lookup(self, length: int, epoch: int, origin_rng: RngStates | None) -> Lookup:
        if self.kind == "sequential":
            return lambda positions: positions
        if self.kind == "shuffled":
            return _Permutation(length, f"{self.seed}/{epoch}")
        return self._sampled(length, origin_rng).__getitem__

    def without_padding(self, length: int, samples: int) -> tuple["Order", int]:
        """The same order with no sample repeated, and the position in it that `samples` stands for."""
        if self.kind != "padded":
            return self, samples
        return self._replace(kind="unpadded"), len(np.unique(self._sampled(length, None)[:samples]))

    def _sampled(self, length: int, origin_rng: RngStates | None) -> Array:
        """As the sampler gave it, and then the samples that it left out."""
        if self.kind == "randperm":
            return np.concatenate([self._randperm(), np.arange(self.size, length)])
        generator = np.random.RandomState(self.seed)
        if self.kind == "numpy":
            generator.set_state((origin_rng or {})[NUMPY])  # type: ignore[arg-type]
            return generator.permutation(length)
        padded = generator.permutation(self.size) % length
        return padded if self.kind == "padded" else padded[np.sort(np.unique(padded, return_index=True)[1])]

    def _randperm(self) -> Array:
        number = places.local_device_id(self.device)
        generator = generators.default_generators(self.device)[number]
        before = generator.get_state()
        generator.manual_seed(self.seed)
        try:
            return loaders.randperm(self.size, places.full_name(self.device))
        finally:
            generator.set_state(before)


class _Permutation:
    """A shuffle that is computed for each position alone, so that it needs no memory and no time to start.

    It is a Feistel network on a square that covers the length. A result past the length goes through again.
    """

    def __init__(self, length: int, label: str) -> None:
        self._length, self._side = length, np.uint64(max(isqrt(max(length - 1, 0)) + 1, 4))
        self._keys = np.frombuffer(blake2b(label.encode(), digest_size=8 * _ROUNDS).digest(), "<u8")

    def __call__(self, positions: Array) -> Array:
        indices = self._encrypt(positions.astype(np.uint64))
        while (outside := np.flatnonzero(indices >= self._length)).size:
            indices[outside] = self._encrypt(indices[outside])
        return indices

    def _encrypt(self, values: Array) -> Array:
        left, right = np.divmod(values, self._side)
        for key in self._keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, (left + (mixed >> np.uint64(32))) % self._side
        return left * self._side + right


def batches_of(
    lookup: Lookup, length: int, start: int, batching: Batching
) -> Iterator[tuple[list[int], int]]:
    """This replica's indices in each batch from that position on, and the position after the batch."""
    step, size = batching.global_size, batching.batch_size
    while batching.count(length - start):
        if (full := min((length - start) // step - 1, -(-_LOOKUP_SAMPLES // size))) > 0:
            firsts = start + batching.replica * size + step * np.arange(full)
            for indices in lookup((firsts[:, None] + np.arange(size)).ravel()).reshape(full, size).tolist():
                start += step
                yield indices, start
        else:
            taken = batching.next_size(length - start)
            indices = lookup(start + np.array(batching.share(taken))).tolist()
            start += taken
            yield indices, start

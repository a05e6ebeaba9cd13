"""Frozen weights that a checkpoint leaves out, and the digests by which a resume recognizes them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from paddle_ucx._util.workers import run_all
from paddle_ucx.backend import adapters, layers, ranks, tensors
from paddle_ucx.backend.protocols import Layer, Tensor
from paddle_ucx.checkpoint.io import checksums, staging
from paddle_ucx.checkpoint.io.staging import Staging
from paddle_ucx.checkpoint.io.threads import streaming_threads

# The suffix of the key for a PiSSA layer's weight after the adapter has been subtracted from it.
RESIDUAL = ":residual"

# By key, the fields of a `TensorDigest` as JSON gives them back.
StoredDigests = Mapping[str, Sequence[Any]]
# One rank's `ShardDigest`s as it sends them: each key with its dtype, and the other fields as one text.
PackedDigests = tuple[Sequence[Sequence[str]], str]

_PACKED_DIGITS = 40
_WINDOW_BYTES = 4 << 20
_SAMPLE_BYTES = 16 << 10


class ShardDigest(NamedTuple):
    """The digest of one rank's shard of a tensor."""

    position: int  # among the tensor's shards
    dtype: str
    digest: str
    total: int  # the sum of its elements' bit patterns, which does not depend on how a tensor is sharded


class TensorDigest(NamedTuple):
    """The digest of a global tensor, as the manifest stores it."""

    dtype: str
    shards: int
    digest: str
    total: str

    @classmethod
    def of(cls, shards: Iterable[ShardDigest]) -> "TensorDigest":
        distinct = sorted(set(shards))  # replicas with one position count once
        return cls(
            distinct[0].dtype,
            len(distinct),
            checksums.digest(shard.digest.encode() for shard in distinct),
            f"{sum(shard.total for shard in distinct) % 2**64:016x}",
        )

    def matches(self, other: "TensorDigest", is_cut_alike: bool) -> bool:
        if self.dtype != other.dtype:
            return False
        if self.shards == other.shards and (is_cut_alike or self.shards == 1):
            return (self.digest, self.total) == (other.digest, other.total)
        # Shards that are told apart by rank count once for each replica, and so does their sum.
        return any(
            (int(self.total, 16) * theirs - int(other.total, 16) * ours) % 2**64 == 0
            for ours in _divisors(self.shards)
            for theirs in _divisors(other.shards)
        )


class FrozenWeights:
    """The digests of one model's frozen weights. Each is hashed once; a save only samples it."""

    def __init__(self) -> None:
        self.changed: set[str] = set()  # since `take`
        self._digests: dict[str, ShardDigest] = {}
        self._samples: dict[str, str] = {}
        self._written: set[int] = set()  # the tensors' ids
        self._has_started = False

    @classmethod
    def of(cls, model: Layer) -> "FrozenWeights":
        return _by_model.setdefault(model, cls())

    def take(self, model: Layer, weights: Mapping[str, Tensor]) -> None:
        """Hash the weights at the start of a job. This initializes PiSSA's layers."""
        pissa = {id(layer.weight): layer for layer in adapters.pissa_layers(model)}
        rewritten = {key: pissa[id(weight)] for key, weight in weights.items() if id(weight) in pissa}
        # If the trainer has trained before under sharding stage 3, only shards are left: keep their digests.
        self._digests = {
            key: digest
            for key, digest in self._digests.items()
            if key in weights and tensors.local_storage(weights[key]) is not weights[key]
        }
        self._hash(
            {
                key: weight
                for key, weight in weights.items()
                if key not in self._digests and not (key in rewritten and rewritten[key].apply_pissa)
            }
        )
        for layer in pissa.values():
            adapters.initialize_pissa(layer)
        self._hash({key + RESIDUAL: weights[key] for key in rewritten})
        self._samples = _samples(weights)
        self.changed, self._written, self._has_started = set(), set(), True

    def note_write(self, tensor: Tensor) -> None:
        if tensor.stop_gradient and tensors.is_parameter(tensor):
            self._written.add(id(tensor))

    def update(self, weights: Mapping[str, Tensor]) -> None:
        """Hash the weights that are new, that were written, or whose samples have changed."""
        samples = _samples(weights)
        stale = {
            key + RESIDUAL if key + RESIDUAL in self._digests else key: key
            for key, sample in samples.items()
            if key not in self._samples
            or (sample and (sample != self._samples[key] or id(weights[key]) in self._written))
        }
        before = dict(self._digests)
        self._hash({name: weights[key] for name, key in stale.items()})
        for name, key in stale.items():
            # A weight that first appears after the start was trained before it was frozen.
            if (name in before or self._has_started) and before.get(name) != self._digests.get(name):
                self.changed.add(key)
                if name != key:
                    self._digests.pop(key, None)
        self._samples |= samples
        self._written -= set(map(id, weights.values()))

    def digests(self, keys: Collection[str]) -> dict[str, ShardDigest]:
        return {name: digest for name, digest in self._digests.items() if name.removesuffix(RESIDUAL) in keys}

    def _hash(self, weights: Mapping[str, Tensor]) -> None:
        memories = {
            key: memory
            for key, weight in weights.items()
            if (memory := tensors.memory_with_values(tensors.local_storage(weight)))
        }
        staging.wait_for(memories.values())
        read, threads = Staging().read, streaming_threads(None)
        # Downloads stay on this thread, and only a few windows are ahead of the hashing.
        tasks = (
            partial(_hash_window, key, window, memory.itemsize)
            for key, memory in memories.items()
            for window in checksums.windows(read(memory), _WINDOW_BYTES)
        )
        windows = defaultdict(list)
        ahead = staging.windows_ahead(memories.values(), threads)
        for key, digest, total in run_all(tasks, threads, "ucx-digest", ahead):
            windows[key].append((digest, total))
        for key, memory in memories.items():
            digests, totals = zip(*windows[key], strict=True)
            digest = checksums.digest(
                text.encode() for text in (",".join(map(str, memory.shape)), ":", *digests)
            )
            self._digests[key] = ShardDigest(
                _position(weights[key]), memory.dtype, digest, sum(totals) % 2**64
            )


_by_model: WeakKeyDictionary[Layer, FrozenWeights] = WeakKeyDictionary()


def packed(digests: Mapping[str, ShardDigest]) -> PackedDigests:
    """Under sharding stage 3 all ranks have the same keys, and each has digests of its own."""
    return [(key, shard.dtype) for key, shard in digests.items()], "".join(
        f"{shard.position:08x}{shard.digest}{shard.total:016x}" for shard in digests.values()
    )


def merged(by_rank: Iterable[PackedDigests]) -> dict[str, TensorDigest]:
    """Join the ranks' `ShardDigest`s, one key at a time. Ranks with the same keys should share that list."""
    alike: dict[int, tuple[Sequence[Sequence[str]], set[str]]] = {}
    for keys, text in by_rank:
        alike.setdefault(id(keys), (keys, set()))[1].add(text)
    places = defaultdict(list)
    for keys, texts in alike.values():
        for number, (key, dtype) in enumerate(keys):
            places[key].append((dtype, number * _PACKED_DIGITS, texts))
    return {
        key: TensorDigest.of(
            ShardDigest(int(row[:8], 16), dtype, row[8:-16], int(row[-16:], 16))
            for dtype, start, texts in places[key]
            for row in (text[start : start + _PACKED_DIGITS] for text in texts)
        )
        for key in sorted(places)
    }


def differing(
    saved: StoredDigests,
    present: Mapping[str, TensorDigest],
    saved_keys: Collection[str],
    is_cut_alike: bool = True,
) -> list[str]:
    """The keys whose weights are not the saved job's. `saved_keys` are all the keys that it had.

    `is_cut_alike` says whether a tensor with as many shards as before has the same ones.
    """
    before = {key: TensorDigest(*fields) for key, fields in saved.items()}
    # A pipeline and a plain model give a tied weight different keys.
    shared_totals = {digest.total for digest in before.values()} & {
        digest.total for digest in present.values()
    }

    def differs(key: str) -> bool:
        # Another device's SVD rounds differently, so a residual counts only if the weight itself is unknown.
        for name in key, key + RESIDUAL:
            if name in before and name in present:
                return not before[name].matches(present[name], is_cut_alike)
        was_left_out = key in before or key + RESIDUAL in before
        if not was_left_out and key in saved_keys:
            return False
        side = before if was_left_out else present
        return (side.get(key) or side[key + RESIDUAL]).total not in shared_totals

    return sorted(filter(differs, {name.removesuffix(RESIDUAL) for name in (*before, *present)}))


@cache
def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _position(weight: Tensor) -> int:
    if not layers.is_sharded(weight):
        return 0
    if layers.is_split_among_replicas(weight):
        return ranks.rank()
    return ranks.tensor_parallel_group().index(ranks.rank())


def _hash_window(key: str, window: list[memoryview], itemsize: int) -> tuple[str, str, int]:
    elements = (np.frombuffer(view, f"u{min(itemsize, 8)}") for view in window)
    return key, checksums.digest(window), sum(int(values.sum(dtype=np.uint64)) for values in elements)


def _samples(weights: Mapping[str, Tensor]) -> dict[str, str]:
    staging.wait_for(filter(None, map(tensors.memory_with_values, weights.values())))
    read = Staging().read
    return {key: _sample(weight, read) for key, weight in weights.items()}


def _sample(weight: Tensor, read: staging.Read) -> str:
    """A digest of a small tensor, or of both ends of a large one. Empty if it cannot be read now."""
    if tensors.local_storage(weight) is not weight or (memory := tensors.memory_with_values(weight)) is None:
        return ""
    if memory.strides or memory.nbytes <= 2 * _SAMPLE_BYTES:
        ends = read(memory)
    else:
        starts = 0, memory.nbytes - _SAMPLE_BYTES
        ends = (staging.read_range(memory, start, start + _SAMPLE_BYTES) for start in starts)
    return f"{weight.inplace_version} {checksums.digest(ends)}"

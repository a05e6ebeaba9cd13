"""Frozen weights that a checkpoint leaves out, and the digests by which a resume knows them again."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from paddle_ucx.backend import adapters, layers, places, ranks, tensors
from paddle_ucx.backend.layers import Layer
from paddle_ucx.backend.tensors import Tensor
from paddle_ucx.checkpoint import boxes, checksums
from paddle_ucx.checkpoint.threads import streaming_threads
from paddle_ucx.checkpoint.transfer import stream_bytes
from paddle_ucx.checkpoint.workers import run_all

# After a key, for the digest of a PiSSA layer's weight once the adapter has been subtracted from it.
RESIDUAL = ":residual"

_WINDOW_BYTES = 4 << 20
_SAMPLE_BYTES = 16 << 10


class ShardDigest(NamedTuple):
    """Of what one rank holds of a tensor."""

    position: int  # among the tensor's shards
    dtype: str
    digest: str
    total: int  # the sum of its elements' bit patterns, which does not depend on how a tensor is cut


class TensorDigest(NamedTuple):
    """Of a whole tensor, as the manifest has it."""

    dtype: str
    shards: int
    digest: str
    total: str

    @classmethod
    def of(cls, shards: Iterable[ShardDigest]) -> "TensorDigest":
        distinct = sorted(set(shards))  # replicas count once
        return cls(
            distinct[0].dtype,
            len(distinct),
            checksums.digest(shard.digest.encode() for shard in distinct),
            f"{sum(shard.total for shard in distinct) % 2**64:016x}",
        )

    def matches(self, other: "TensorDigest") -> bool:
        is_cut_alike = self.shards == other.shards
        return (self.dtype, self.total) == (other.dtype, other.total) and (
            self.digest == other.digest or not is_cut_alike
        )


class FrozenWeights:
    """One model's frozen weights, each read through once. A save reads only samples, to notice a change."""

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
        """Read them anew, as a job starts. PiSSA's layers are initialised on the way."""
        pissa = {id(layer.weight): layer for layer in adapters.pissa_layers(model)}
        rewritten = {key: pissa[id(weight)] for key, weight in weights.items() if id(weight) in pissa}
        # Sharding stage 3 has cut up those of a trainer that has trained before.
        self._digests = {
            key: digest
            for key, digest in self._digests.items()
            if key in weights and tensors.resident(weights[key]) is not weights[key]
        }
        self._read(
            {
                key: weight
                for key, weight in weights.items()
                if key not in self._digests and not (key in rewritten and rewritten[key].apply_pissa)
            }
        )
        for layer in pissa.values():
            adapters.initialise_pissa(layer)
        self._read({key + RESIDUAL: weights[key] for key in rewritten})
        self._samples = {key: _sample(weight) for key, weight in weights.items()}
        self.changed, self._written, self._has_started = set(), set(), True

    def note_write(self, tensor: Tensor) -> None:
        if tensor.stop_gradient and tensors.is_parameter(tensor):
            self._written.add(id(tensor))

    def update(self, weights: Mapping[str, Tensor]) -> None:
        """Read those that are new, that were written, or whose samples have changed."""
        samples = {key: _sample(weight) for key, weight in weights.items()}
        stale = {
            key + RESIDUAL if key + RESIDUAL in self._digests else key: key
            for key, sample in samples.items()
            if key not in self._samples
            or (sample and (sample != self._samples[key] or id(weights[key]) in self._written))
        }
        before = dict(self._digests)
        self._read({name: weights[key] for name, key in stale.items()})
        for name, key in stale.items():
            # One that is new after the start was trained until it was frozen.
            if (name in before or self._has_started) and before.get(name) != self._digests.get(name):
                self.changed.add(key)
                if name != key:
                    self._digests.pop(key, None)
        self._samples |= samples
        self._written -= set(map(id, weights.values()))

    def digests(self, keys: Collection[str]) -> dict[str, ShardDigest]:
        return {name: digest for name, digest in self._digests.items() if name.removesuffix(RESIDUAL) in keys}

    def _read(self, weights: Mapping[str, Tensor]) -> None:
        memories = {
            key: memory
            for key, weight in weights.items()
            if (memory := tensors.memory_with_values(tensors.resident(weight)))
        }
        for device in {memory.device for memory in memories.values()} - {places.HOST}:
            places.synchronize(device)
        # Downloads stay on this thread, and only a few windows are ahead of the hashing.
        tasks = (
            partial(_hash_window, key, window, memory.itemsize)
            for key, memory in memories.items()
            for window in checksums.windows(stream_bytes(memory, _WINDOW_BYTES), _WINDOW_BYTES)
        )
        windows = defaultdict(list)
        for key, digest, total in run_all(tasks, streaming_threads(None), "ucx-digest"):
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


def merged(by_rank: Iterable[Mapping[str, Any]]) -> dict[str, TensorDigest]:
    shards = defaultdict(list)
    for digests in by_rank:
        for key, fields in digests.items():
            shards[key].append(ShardDigest(*fields))
    return {key: TensorDigest.of(shards[key]) for key in sorted(shards)}


def differing(
    saved: Mapping[str, Any], present: Mapping[str, TensorDigest], known: Collection[str]
) -> list[str]:
    """The keys whose weights are not the saved job's. `known` are all the keys that it had."""
    before = {key: TensorDigest(*fields) for key, fields in saved.items()}
    # A pipeline and a plain model give a tied weight different keys.
    shared_totals = {digest.total for digest in before.values()} & {
        digest.total for digest in present.values()
    }

    def differs(key: str) -> bool:
        # Another device's SVD rounds otherwise, so a residual counts only if the weight itself is unknown.
        for name in key, key + RESIDUAL:
            if name in before and name in present:
                return not before[name].matches(present[name])
        was_left_out = key in before or key + RESIDUAL in before
        if not was_left_out and key in known:
            return False
        side = before if was_left_out else present
        return (side.get(key) or side[key + RESIDUAL]).total not in shared_totals

    return sorted(filter(differs, {name.removesuffix(RESIDUAL) for name in (*before, *present)}))


def _position(weight: Tensor) -> int:
    if not layers.is_share(weight):
        return 0
    if layers.is_split_among_replicas(weight):
        return ranks.rank()
    return ranks.tensor_parallel_group().index(ranks.rank())


def _hash_window(key: str, window: list[memoryview], itemsize: int) -> tuple[str, str, int]:
    elements = (np.frombuffer(view, f"u{min(itemsize, 8)}") for view in window)
    return key, checksums.digest(window), sum(int(values.sum(dtype=np.uint64)) for values in elements)


def _sample(weight: Tensor) -> str:
    """Of a small tensor all, and of a large one both ends. Empty if it cannot be read now."""
    if tensors.resident(weight) is not weight or (memory := tensors.memory_with_values(weight)) is None:
        return ""
    if memory.strides or memory.nbytes <= 2 * _SAMPLE_BYTES:
        ends: Iterable[Any] = stream_bytes(memory, _WINDOW_BYTES)
    elif memory.device == places.HOST:
        flat = boxes.as_bytes(memory.array())
        ends = flat[:_SAMPLE_BYTES], flat[-_SAMPLE_BYTES:]
    else:
        last = np.unravel_index((memory.nbytes - _SAMPLE_BYTES) // memory.itemsize, memory.shape)
        starts = (0,) * len(memory.shape), tuple(map(int, last))
        ends = (tensors.download(memory, start, _SAMPLE_BYTES) for start in starts)
    return f"{weight.inplace_version} {checksums.digest(ends)}"

"""Which rank writes which tensor, and how the ranks' shards make up the global tensors.

Ranks are declared replicas of a tensor if they hold the same boxes of it. They count as replicas only if
their digests are equal too, so a rank that has drifted apart gets its own values back.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from paddle_ucx.checkpoint.metadata import Shape, ShardSpec, covers

REPLICAS_DIFFER = "ranks that should be replicas had different values"
UNKNOWN_SPLIT = "nothing declares how their tensor-parallel shards join"
UNKNOWN_EXPERTS = "nothing declares which experts each rank holds"
SHARDS_DO_NOT_FIT = "their shards have gaps or overlaps"


class Role(IntEnum):
    """What training does to a tensor on one rank, which decides whose values may stand for all."""

    TRAINED = 0
    IDLE = 1  # trainable, but without a gradient on this rank
    FROZEN = 2  # also a buffer, such as batch statistics


@dataclass(frozen=True, slots=True)
class WriteRequest:
    """What one rank holds under one key."""

    specs: tuple[ShardSpec, ...]  # empty if it is only padding, or if `why_unknown` is set
    dtype: str
    nbytes: int
    role: Role
    stage: int  # of the pipeline
    digest: str = ""  # empty if no other rank is a declared replica
    why_unknown: str = ""
    tensor_parallel_rank: int = 0

    @property
    def is_whole(self) -> bool:
        return bool(self.specs) and self.specs[0].is_whole

    @property
    def replica_group(self) -> str:
        """Equal on the ranks that are declared replicas."""
        return "" if self.is_whole else f"{[spec.box.offset for spec in self.specs]} {self.nbytes}"


@dataclass(frozen=True, slots=True)
class WriteItem:
    """One tensor that a rank writes: into its indexed file, or into the file that is named after the rank."""

    key: str
    is_indexed: bool


@dataclass(frozen=True, slots=True)
class GlobalTensor:
    """A tensor that is stored as shards, each with the rank that writes it."""

    dtype: str
    shape: Shape
    shards: tuple[tuple[int, ShardSpec], ...]


@dataclass(frozen=True)
class RankPlan:
    """What one rank needs to know of the plan for a part."""

    index: dict[str, int] | None  # the writer of each key, if every tensor is whole
    rank_files: dict[str, int]  # the writer of each of this rank's tensors that the index does not give it
    differing: list[str]  # frozen tensors of which one rank's values stand for all, though they differ

    def write_items(self, rank: int, keys: Iterable[str]) -> list[WriteItem]:
        index = self.index or {}
        return [
            WriteItem(key, index.get(key) == rank)
            for key in keys
            if rank in (index.get(key), self.rank_files.get(key))
        ]


@dataclass(frozen=True)
class SavePlan:
    """The plan for one part of a checkpoint."""

    by_rank: dict[int, RankPlan]
    tensors: dict[str, GlobalTensor]
    per_rank: dict[str, str]  # the keys with no global tensor, and why
    total_bytes: int
    differing: list[str]


class _Outcome(NamedTuple):
    """The plan for one key."""

    tensor: GlobalTensor | str  # or why there is none
    writers: dict[int, int]
    nbytes: int
    replicas_differ: bool


def plan_save(requests: Mapping[int, Mapping[str, WriteRequest]], may_index: bool = True) -> SavePlan:
    """Equal replicas are written once, by the lowest rank among them."""
    # By key, the lowest rank with each request object. Thousands of ranks may share a few of them.
    holders: dict[str, dict[int, int]] = defaultdict(dict)
    for rank in sorted(requests):
        for key, request in requests[rank].items():
            holders[key].setdefault(id(request), rank)
    tensors, per_rank, differing, total_bytes = {}, {}, [], 0
    writers: dict[str, Mapping[int, int]] = {}
    outcomes: dict[tuple[tuple[int, int], ...], _Outcome] = {}  # most tensors are cut like some other
    for key, first_holders in holders.items():
        if (outcome := outcomes.get(signature := tuple(first_holders.items()))) is None:
            outcome = outcomes[signature] = _join(
                {rank: requests[rank][key] for rank in first_holders.values()}
            )
        writers[key] = outcome.writers
        total_bytes += outcome.nbytes
        if isinstance(outcome.tensor, str):
            per_rank[key] = outcome.tensor
        else:
            tensors[key] = outcome.tensor
            differing += [key] if outcome.replicas_differ else []

    is_indexed = (
        may_index and not per_rank and all(tensor.shards[0][1].is_whole for tensor in tensors.values())
    )
    index = {key: tensor.shards[0][0] for key, tensor in tensors.items()} if is_indexed else None
    indexed = index or {}
    plans = {
        rank: RankPlan(
            index,
            {
                key: writer
                for key, request in held.items()
                if (writer := writers[key][holders[key][id(request)]]) != indexed.get(key)
            },
            differing,
        )
        for rank, held in requests.items()
    }
    return SavePlan(plans, tensors, per_rank, total_bytes, differing)


def keys_with_replicas(groups_by_rank: Iterable[Mapping[str, str]]) -> list[str]:
    """The keys for which several of these ranks give the same replica group."""
    counts = Counter(pair for groups in groups_by_rank for pair in groups.items())
    return sorted({key for (key, _), count in counts.items() if count > 1})


def _join(by_rank: Mapping[int, WriteRequest]) -> _Outcome:
    rank, request = next(iter(by_rank.items()))
    if len(by_rank) == 1 and request.is_whole:  # nothing to compare or to join
        [spec] = request.specs
        whole = GlobalTensor(request.dtype, spec.global_shape, ((rank, spec),))
        return _Outcome(whole, {rank: rank}, request.nbytes, False)
    writers, chosen = _writers(by_rank), _representatives(by_rank)
    replicas_differ = len(set(writers.values())) > len(chosen)
    do_shards_fit = _cover_one_tensor([by_rank[rank] for rank in chosen])
    if not do_shards_fit and all(spec.block for held in by_rank.values() for spec in held.specs):
        # Each stage cuts the state of a tied weight into flat ranges of its own.
        stage = by_rank[chosen[0]].stage
        chosen = _representatives({rank: held for rank, held in by_rank.items() if held.stage == stage})
        do_shards_fit = _cover_one_tensor([by_rank[rank] for rank in chosen])
    shards = tuple((writers[rank], spec) for rank in chosen for spec in by_rank[rank].specs)
    return _Outcome(
        _why_per_rank(by_rank.values(), do_shards_fit)
        or GlobalTensor(by_rank[chosen[0]].dtype, shards[0][1].global_shape, shards),
        writers,
        sum(by_rank[rank].nbytes for rank in chosen),
        replicas_differ,
    )


def _writers(by_rank: Mapping[int, WriteRequest]) -> dict[int, int]:
    first: dict[tuple[str, str], int] = {}
    return {
        rank: first.setdefault((request.replica_group, request.digest), rank)
        for rank, request in by_rank.items()
    }


def _representatives(by_rank: Mapping[int, WriteRequest]) -> list[int]:
    """For each replica group, the rank whose values the global tensor gets."""
    chosen: dict[str, int] = {}
    # Stages that share a layer keep only its tied weights equal. The rest counts where it is trained.
    for rank in sorted(by_rank, key=lambda rank: by_rank[rank].role != Role.TRAINED):
        chosen.setdefault(by_rank[rank].replica_group, rank)
    return list(chosen.values())


def _cover_one_tensor(requests: list[WriteRequest]) -> bool:
    specs = [spec for request in requests for spec in request.specs]
    shapes, dtypes = {spec.global_shape for spec in specs}, {request.dtype for request in requests}
    return len(shapes) == len(dtypes) == 1 and covers(shapes.pop(), (spec.box for spec in specs))


def _why_per_rank(requests: Iterable[WriteRequest], do_shards_fit: bool) -> str | None:
    """One rank's batch statistics can stand for its replicas', and its trainable weights cannot."""
    digests: dict[tuple[str, int | None], str] = {}
    frozen: dict[tuple[str, int], dict[int, str]] = defaultdict(dict)
    for request in requests:
        if request.why_unknown:
            return request.why_unknown
        group = request.replica_group, (None if request.role == Role.TRAINED else request.stage)
        if request.role == Role.FROZEN:
            frozen[request.replica_group, request.stage].setdefault(
                request.tensor_parallel_rank, request.digest
            )
        elif digests.setdefault(group, request.digest) != request.digest:
            return REPLICAS_DIFFER
    # Tensor-parallel ranks see the same batches, so a buffer that differs among them is an unmarked shard.
    if any(len(set(by_position.values())) > 1 for by_position in frozen.values()):
        return UNKNOWN_SPLIT
    return None if do_shards_fit else SHARDS_DO_NOT_FIT

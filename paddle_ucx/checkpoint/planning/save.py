"""Which copies of its tensors a save writes, and how the ranks' shards make up the global tensors.

Ranks are declared replicas of a tensor if they hold the same boxes of it. They count as replicas only if
their digests are equal too, so a rank that has drifted apart gets its own values back.

Most tensors are cut like many others, so the planners work on groups of keys. Their time then grows with
the keys plus the ranks, and not with the product.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from paddle_ucx.checkpoint.metadata import Shape, ShardSpec, covers

REPLICAS_DIFFER = "ranks that should be replicas had different values"
UNKNOWN_SPLIT = "nothing declares how their tensor-parallel shards join"
UNKNOWN_EXPERTS = "nothing declares which experts each rank holds"
SHARDS_DO_NOT_FIT = "their shards have gaps or overlaps"

Ranks = tuple[int, ...]  # in ascending order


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
    digest: str = ""  # or any other text that is equal on the replicas whose values are
    why_unknown: str = ""
    tensor_parallel_rank: int = 0

    @property
    def is_whole(self) -> bool:
        return bool(self.specs) and self.specs[0].is_whole

    @property
    def replica_group(self) -> tuple[object, ...]:
        """Equal on the ranks that are declared replicas."""
        return () if self.is_whole else (self.nbytes, *[spec.box.offset for spec in self.specs])


class Holdings(NamedTuple):
    """One rank's requests for a part. Where ranks have an equal field, they should share the object."""

    keys: Sequence[str]
    numbers: Sequence[int]  # of each key's request
    requests: Sequence[WriteRequest]

    @classmethod
    def of(cls, by_key: Mapping[str, WriteRequest]) -> "Holdings":
        distinct: dict[WriteRequest, int] = {}
        objects = {id(request): request for request in by_key.values()}  # hashing one takes longer
        numbers = {key: distinct.setdefault(request, len(distinct)) for key, request in objects.items()}
        return cls(tuple(by_key), tuple(numbers[id(request)] for request in by_key.values()), tuple(distinct))


class Holders(NamedTuple):
    """The ranks that have one request."""

    request: WriteRequest
    ranks: Ranks


class KeyGroup(NamedTuple):
    """Keys for which each rank has one request, or none."""

    keys: Sequence[str]
    holders: Sequence[Holders]  # by their lowest rank


@dataclass(frozen=True, slots=True)
class GlobalTensor:
    """A tensor that is stored as shards, each with the rank that writes it."""

    dtype: str
    shape: Shape
    shards: tuple[tuple[int, ShardSpec], ...]


class GroupPlan(NamedTuple):
    """The plan for each key of a group."""

    keys: Sequence[str]
    copies: Sequence[Holders]  # ranks with equal values, of which one writes them
    writers: Sequence[int]  # of each copy
    chosen: Sequence[tuple[int, WriteRequest]]  # the numbers of the copies that make up the global tensor
    why_per_rank: str | None  # if there is no global tensor

    def tensor(self) -> GlobalTensor:
        shards = tuple((self.writers[copy], spec) for copy, request in self.chosen for spec in request.specs)
        return GlobalTensor(self.chosen[0][1].dtype, shards[0][1].global_shape, shards)


@dataclass(frozen=True)
class SavePlan:
    """The plan for one part of a checkpoint."""

    keys: Sequence[str]  # in the order in which the ranks hold them
    groups: Sequence[GroupPlan]
    is_indexed: bool  # whether every tensor is whole, so that a unified index can list them

    @cached_property
    def tensors(self) -> dict[str, GlobalTensor]:
        joined: dict[str, GlobalTensor] = {}
        for group in self.groups:
            joined |= {} if group.why_per_rank else dict.fromkeys(group.keys, group.tensor())
        return {key: joined[key] for key in self.keys if key in joined}

    @property
    def per_rank(self) -> dict[str, str]:
        """The keys with no global tensor, and why."""
        return {key: group.why_per_rank for group in self.groups if group.why_per_rank for key in group.keys}

    @property
    def differing(self) -> list[str]:
        """Frozen tensors of which one rank's values stand for all, though they differ."""
        joined = (group for group in self.groups if not group.why_per_rank)
        return [key for group in joined if len(group.copies) > len(group.chosen) for key in group.keys]

    @property
    def index(self) -> dict[str, int]:
        """The writer of each key of a part that `is_indexed`."""
        return {key: tensor.shards[0][0] for key, tensor in self.tensors.items()}

    @property
    def total_bytes(self) -> int:
        return sum(len(group.keys) * request.nbytes for group in self.groups for _, request in group.chosen)


def plan_save(requests: Mapping[int, Mapping[str, WriteRequest]], may_index: bool = True) -> SavePlan:
    """For requests that have their digests. Of equal replicas, the lowest rank is the writer."""
    holdings = {rank: Holdings.of(requests[rank]) for rank in sorted(requests)}
    return plan_groups(*group_keys(holdings), may_index)


def group_keys(by_rank: Mapping[int, Holdings]) -> tuple[list[str], list[KeyGroup]]:
    """All keys in their order, and in groups. `by_rank` is in ascending order."""
    alike: dict[tuple[int, int], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, holdings in by_rank.items():
        alike[id(holdings.keys), id(holdings.numbers)][id(holdings.requests)].append(rank)
    classes = [list(by_requests.values()) for by_requests in alike.values()]
    signatures: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for position, members in enumerate(classes):
        keys, numbers, requests = by_rank[members[0][0]]
        places = [(position, number) for number in range(len(requests))]
        for key, number in zip(keys, numbers, strict=True):
            signatures[key].append(places[number])
    grouped: dict[tuple[tuple[int, int], ...], list[str]] = defaultdict(list)
    for key, signature in signatures.items():
        grouped[tuple(signature)].append(key)

    def holders_of(signature: Iterable[tuple[int, int]]) -> list[Holders]:
        held: dict[int, tuple[WriteRequest, list[int]]] = {}
        for position, number in signature:
            for ranks in classes[position]:
                request = by_rank[ranks[0]].requests[number]
                held.setdefault(id(request), (request, []))[1].extend(ranks)
        return by_lowest_rank(Holders(request, tuple(sorted(ranks))) for request, ranks in held.values())

    return list(signatures), [KeyGroup(keys, holders_of(signature)) for signature, keys in grouped.items()]


def plan_groups(keys: Sequence[str], groups: Iterable[KeyGroup], may_index: bool) -> SavePlan:
    """Of equal replicas, the lowest rank is the writer. `balance` chooses others."""
    plans = list(map(_join, groups))
    are_whole = all(not plan.why_per_rank and plan.chosen[0][1].is_whole for plan in plans)
    return SavePlan(keys, plans, may_index and are_whole)


def by_lowest_rank(holders: Iterable[Holders]) -> list[Holders]:
    return sorted(holders, key=lambda held: held.ranks[0])


def united(holders: Sequence[Holders]) -> Holders:
    """All their ranks, with the request of the first."""
    if len(holders) == 1:
        return holders[0]
    return Holders(holders[0].request, tuple(sorted(chain.from_iterable(held.ranks for held in holders))))


def _join(group: KeyGroup) -> GroupPlan:
    requests = [held.request for held in group.holders]
    equal: dict[tuple[object, str], list[Holders]] = defaultdict(list)
    for held in group.holders:
        equal[held.request.replica_group, held.request.digest].append(held)
    chosen = _representatives(requests)
    do_shards_fit = _cover_one_tensor(chosen)
    if not do_shards_fit and all(spec.block for request in requests for spec in request.specs):
        # Each stage cuts the state of a tied weight into flat ranges of its own.
        chosen = _representatives([request for request in requests if request.stage == chosen[0].stage])
        do_shards_fit = _cover_one_tensor(chosen)
    numbers = {id(held.request): number for number, members in enumerate(equal.values()) for held in members}
    copies = list(map(united, equal.values()))
    return GroupPlan(
        group.keys,
        copies,
        [copy.ranks[0] for copy in copies],
        [(numbers[id(request)], request) for request in chosen],
        _why_per_rank(requests, do_shards_fit),
    )


def _representatives(requests: Iterable[WriteRequest]) -> list[WriteRequest]:
    """For each replica group, the request of the rank whose values the global tensor gets."""
    chosen: dict[object, WriteRequest] = {}
    # Stages that share a layer keep only its tied weights equal. The rest counts where it is trained.
    for request in sorted(requests, key=lambda request: request.role != Role.TRAINED):
        chosen.setdefault(request.replica_group, request)
    return list(chosen.values())


def _cover_one_tensor(requests: list[WriteRequest]) -> bool:
    if len(requests) == 1 and requests[0].is_whole:
        return True
    specs = [spec for request in requests for spec in request.specs]
    shapes, dtypes = {spec.global_shape for spec in specs}, {request.dtype for request in requests}
    return len(shapes) == len(dtypes) == 1 and covers(shapes.pop(), (spec.box for spec in specs))


def _why_per_rank(requests: Iterable[WriteRequest], do_shards_fit: bool) -> str | None:
    """One rank's batch statistics can stand for its replicas', and its trainable weights cannot."""
    digests: dict[tuple[object, int | None], str] = {}
    frozen: dict[tuple[object, int], dict[int, str]] = defaultdict(dict)
    for request in requests:
        if request.why_unknown:
            return request.why_unknown
        group = request.replica_group, (None if request.role == Role.TRAINED else request.stage)
        if request.role == Role.FROZEN:
            frozen[group[0], request.stage].setdefault(request.tensor_parallel_rank, request.digest)
        elif digests.setdefault(group, request.digest) != request.digest:
            return REPLICAS_DIFFER
    # Tensor-parallel ranks see the same batches, so a buffer that differs among them is an unmarked shard.
    if any(len(set(by_position.values())) > 1 for by_position in frozen.values()):
        return UNKNOWN_SPLIT
    return None if do_shards_fit else SHARDS_DO_NOT_FIT

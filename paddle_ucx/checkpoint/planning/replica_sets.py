"""Sets of ranks that are declared replicas of the same keys, and the keys in which they turn out to differ.

A rank sends one digest for each of its sets. Only after a mismatch are the keys compared one by one.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from paddle_ucx.checkpoint.planning.save import Holders, KeyGroup, Ranks, Role, by_lowest_rank, united

Labels = tuple[int, ...]  # equal for equal values, and numbered in the order in which they first occur


class ReplicaSet(NamedTuple):
    """Ranks that should have equal values for some groups of a part's keys."""

    part: str
    ranks: Ranks
    groups: list[int]


class Drift(NamedTuple):
    """How the ranks of a set differ."""

    variants: Labels  # of each rank, by its digest of all the keys
    labels: dict[str, Labels]  # of each variant, for the keys that differ


def replica_sets(groups_by_part: Mapping[str, Sequence[KeyGroup]]) -> list[ReplicaSet]:
    sets: dict[tuple[str, Ranks, bool], list[int]] = defaultdict(list)
    for part, groups in groups_by_part.items():
        for number, group in enumerate(groups):
            declared: dict[object, list[Holders]] = defaultdict(list)
            for held in group.holders:
                declared[held.request.replica_group].append(held)
            for request, ranks in map(united, declared.values()):
                # Batch statistics and undeclared shards differ at every save, so they are compared apart.
                may_differ = request.role == Role.FROZEN or bool(request.why_unknown)
                if len(ranks) > 1:
                    sets[part, ranks, may_differ].append(number)
    return [ReplicaSet(part, ranks, numbers) for (part, ranks, _), numbers in sets.items()]


def labels_of(digests: Iterable[str]) -> Labels:
    numbers: dict[str, int] = {}
    return tuple([numbers.setdefault(digest, len(numbers)) for digest in digests])


def drift_of(variants: Labels, keys: Sequence[str], digests: Sequence[Sequence[str]]) -> Drift:
    """`digests` has those of the keys for each variant."""
    distinct: dict[Labels, Labels] = {}
    by_key = zip(keys, map(labels_of, zip(*digests, strict=True)), strict=True)
    return Drift(
        variants, {key: distinct.setdefault(labels, labels) for key, labels in by_key if any(labels)}
    )


def with_drift(groups: Sequence[KeyGroup], drifts: Iterable[tuple[ReplicaSet, Drift]]) -> list[KeyGroup]:
    """One part's groups, divided so that ranks with different values have requests with different digests."""
    by_group: dict[int, list[tuple[Ranks, Drift]]] = defaultdict(list)
    for replicas, drift in drifts:
        for number in replicas.groups:
            by_group[number].append((replicas.ranks, drift))
    divided = []
    for number, group in enumerate(groups):
        divided += _divided(group, by_group[number]) if number in by_group else [group]
    return divided


def _divided(group: KeyGroup, drifts: Sequence[tuple[Ranks, Drift]]) -> list[KeyGroup]:
    alike: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for key in group.keys:
        alike[tuple(id(drift.labels.get(key)) for _, drift in drifts)].append(key)

    def holders_of(key: str) -> list[Holders]:
        label_of = {
            rank: labels[variant]
            for ranks, drift in drifts
            if (labels := drift.labels.get(key))
            for rank, variant in zip(ranks, drift.variants, strict=True)
        }
        holders = []
        for request, ranks in group.holders:
            by_label = defaultdict(list)
            for rank in ranks:
                by_label[label_of.get(rank, 0)].append(rank)
            holders += [
                Holders(replace(request, digest=str(label)), tuple(equal))
                for label, equal in by_label.items()
            ]
        return by_lowest_rank(holders)

    return [KeyGroup(keys, holders_of(keys[0])) for keys in alike.values()]

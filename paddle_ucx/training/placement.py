"""Which rank writes which tensor. Nothing here does I/O.

Ranks are replicas of a tensor only if their bytes are equal, whatever the topology says.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

SHARE, TRAINED, OTHER = "share", "trained", "other"


class Holding(NamedTuple):
    """What one rank has under one key."""

    digest: str  # empty if no other rank has the key
    role: str  # a SHARE of a larger tensor, a whole one that is TRAINED, or any OTHER
    stage: int
    nbytes: int


def held_by_several(keys_by_rank: Mapping[int, Mapping[str, list[str]]]) -> dict[str, list[str]]:
    counts = Counter((part, key) for held in keys_by_rank.values() for part in held for key in held[part])
    several = defaultdict(list)
    for (part, key), count in counts.items():
        if count > 1:
            several[part].append(key)
    return several


def place(holdings: Mapping[int, Mapping[str, Holding]]) -> dict[str, Any]:
    """For one part: the writer of each key of the `index`, and for each rank those of its `own` keys.

    A rank's own keys are those for which the index has nothing, or has another rank's value.
    """
    whole = _are_whole(holdings)
    index: dict[str, int] = {}
    writers: dict[tuple[str, str], int] = {}
    own: dict[str, dict[str, int]] = {}
    for rank in sorted(holdings):
        own[str(rank)] = {}
        for key, holding in holdings[rank].items():
            writer = writers.setdefault((key, holding.digest), rank)
            if not whole or index.setdefault(key, writer) != writer:
                own[str(rank)][key] = writer
    total = sum(holdings[rank][key].nbytes for key, rank in index.items())
    return {"index": index if whole else None, "total_size": total, "own": own}


def _are_whole(holdings: Mapping[int, Mapping[str, Holding]]) -> bool:
    # Batch statistics differ between replicas, and so does the unused rest of a layer that stages share.
    digests: dict[tuple[str, int], str] = {}
    return not any(
        role == SHARE or (role == TRAINED and digests.setdefault((key, stage), digest) != digest)
        for held in holdings.values()
        for key, (digest, role, stage, _) in held.items()
    )

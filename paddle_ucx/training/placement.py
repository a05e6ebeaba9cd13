"""Which rank writes which tensor. Nothing here does I/O.

Ranks are replicas of a tensor only if their bytes are equal, whatever the topology says.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

# A tensor is a share of a larger one, or whole: trained on this rank, trainable but idle there, or neither.
SHARE, TRAINED, IDLE, OTHER = "share", "trained", "idle", "other"


class Holding(NamedTuple):
    """What one rank has under one key."""

    digest: str  # empty if no other rank has the key
    role: str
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
    writers: dict[tuple[str, str], int] = {}
    chosen: dict[str, Holding] = {}
    for rank in sorted(holdings):
        for key, holding in holdings[rank].items():
            writers.setdefault((key, holding.digest), rank)
            # Stages that share a layer keep only its tied weights equal. The rest counts where it is used.
            if key not in chosen or (holding.role == TRAINED and chosen[key].role != TRAINED):
                chosen[key] = holding
    whole = _are_whole(holdings)
    own = {
        str(rank): {
            key: writers[key, holding.digest]
            for key, holding in held.items()
            if not whole or holding.digest != chosen[key].digest
        }
        for rank, held in holdings.items()
    }
    index = {key: writers[key, holding.digest] for key, holding in chosen.items()}
    total = sum(holding.nbytes for holding in chosen.values())
    return {"index": index if whole else None, "total_size": total, "own": own}


def _are_whole(holdings: Mapping[int, Mapping[str, Holding]]) -> bool:
    """Whether one rank's values can stand for all, as batch statistics can and trained weights cannot."""
    digests: dict[tuple[str, int | None], str] = {}
    for held in holdings.values():
        for key, (digest, role, stage, _) in held.items():
            among = key, (None if role == TRAINED else stage)
            if role == SHARE or (role != OTHER and digests.setdefault(among, digest) != digest):
                return False
    return True

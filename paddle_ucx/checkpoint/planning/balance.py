"""Sharing out work among the ranks that can do it, so that the busiest has few bytes to write."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from paddle_ucx.checkpoint.planning.save import Ranks

# Of one set of replicas. Each further writer makes a file whose header every replica reads on a resume.
MAX_WRITERS = 64
# Less than this is not worth a file of its own.
MIN_SHARE_BYTES = 256 << 10
# Without it, small tensors would be strewn over all writers' files to even out their last bytes.
SLACK = 1.02

Runs = list[tuple[int, int]]  # a rank, and how many items in a row it takes


class Load(NamedTuple):
    """Items of one size, each of which any one of these ranks can write."""

    ranks: Ranks
    nbytes: int
    items: int = 1


def balance(loads: Sequence[Load]) -> list[Runs]:
    """First fit by decreasing size. Unlike a round robin it keeps like items together, in few files."""
    by_ranks: dict[Ranks, list[int]] = defaultdict(list)
    for number, load in enumerate(loads):
        by_ranks[load.ranks].append(number)
    taken = Counter[int]()
    runs: list[Runs] = [[] for _ in loads]
    for ranks in sorted(by_ranks, key=len):  # those with the least choice first
        numbers = sorted(by_ranks[ranks], key=lambda number: -loads[number].nbytes)
        total = sum(loads[number].nbytes * loads[number].items for number in numbers)
        writers = _least_busy(ranks, taken)
        level = _level([taken[rank] for rank in writers], total)
        limit = max(MIN_SHARE_BYTES, int(SLACK * max(level, *(taken[rank] for rank in ranks))))
        for number in numbers:
            runs[number] = _fill(loads[number], writers, limit, taken)
    return runs


def _least_busy(ranks: Ranks, taken: Counter[int]) -> list[int]:
    """Among equals they are spread over the ranks, and so over the hosts."""
    stride = -(-len(ranks) // MAX_WRITERS)
    order = sorted(range(len(ranks)), key=lambda position: (taken[ranks[position]], position % stride))
    return [ranks[position] for position in sorted(order[:MAX_WRITERS])]


def _level(taken: list[int], total: int) -> int:
    """What the writers would have, if `total` could be poured into the least busy ones."""
    sums = accumulate(sorted(taken))
    return min(-(-(before + total) // count) for count, before in enumerate(sums, 1))


def _fill(load: Load, writers: list[int], limit: int, taken: Counter[int]) -> Runs:
    if len(writers) == 1 or not load.nbytes:
        taken[writers[0]] += load.nbytes * load.items
        return [(writers[0], load.items)]
    counts, left = Counter[int](), load.items
    for rank in writers:
        if (count := min(left, (limit - taken[rank]) // load.nbytes)) > 0:
            counts[rank], left = count, left - count
            taken[rank] += count * load.nbytes
    for _ in range(left):
        rank = min(writers, key=taken.__getitem__)
        counts[rank] += 1
        taken[rank] += load.nbytes
    return sorted(counts.items())

"""Cuts for the V that count layers, for a model that has not been measured."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from paddle_ucx.errors import PipelineError


def even_cut(layers: int, ranks: int, counted: Sequence[int] = ()) -> list[int]:
    """The boundaries at which the ranks, and then their stages, get as equal numbers of layers as can be.

    Only those in `counted` count, if there are enough of them. The first rank has both ends of the model, so
    it is the last to get one more.
    """
    require_enough_layers(layers, ranks)
    counted = counted if len(counted) >= 2 * ranks else range(layers)
    each, extra = divmod(len(counted), 2 * ranks)
    sizes = [each] * 2 * ranks
    for stage in [*reversed(range(ranks)), *range(ranks, 2 * ranks)][:extra]:
        sizes[stage] += 1
    return [0, *(counted[total - 1] + 1 for total in accumulate(sizes[:-1])), layers]


def halved(boundaries: Sequence[int]) -> list[int] | None:
    """A cut for twice the stages, unless a stage has too few layers."""
    if any(end - start < 2 for start, end in pairwise(boundaries)):
        return None
    return [0, *(index for start, end in pairwise(boundaries) for index in ((start + end) // 2, end))]


def require_enough_layers(layers: int, ranks: int) -> None:
    if layers < 2 * ranks:
        raise PipelineError(
            f"a model of {layers} layers",
            f"DualPipeV cuts it into {2 * ranks} stages for {ranks} ranks",
            "Use fewer pipeline ranks, or describe the model in smaller layers",
        )

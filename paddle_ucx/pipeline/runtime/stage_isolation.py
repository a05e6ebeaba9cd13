"""Keeping a rank's two stages from affecting each other, so that no result depends on how they take turns.

A measured order differs from run to run. Without this, so would the dropout masks and the rounding of a tied
weight's gradient, and a resumed run would not be exact.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from paddle_ucx.backend import generators
from paddle_ucx.backend.gradient_sums import SecondSum
from paddle_ucx.backend.protocols import Tensor


class StageIsolation:
    """The second stage's own random streams and sums of tied weights' gradients, for one step."""

    def __init__(self, tied: list[Tensor] | None = None) -> None:
        """Without `tied` the order is fixed, and nothing is done."""
        self._streams = None if tied is None else generators.SecondStreams()
        self._sums = list(map(SecondSum, tied or ()))

    def forward_pass(self, chunk: int) -> AbstractContextManager[None]:
        return self._streams.in_use() if chunk and self._streams else nullcontext()

    def backward_pass(self, chunk: int) -> AbstractContextManager[None]:
        return self._diverting() if chunk and self._sums else nullcontext()

    def finish(self) -> None:
        for total in self._sums:
            total.add_to_gradient()

    @contextmanager
    def _diverting(self) -> Iterator[None]:
        for total in self._sums:
            total.begin()
        try:
            yield
        finally:
            for total in self._sums:
                total.end()

"""The generators of a run that began with version 1 of the data position, or in a library's own loader.

Its data drew from the global generators. It continues so, since its saved position means nothing otherwise.
"""

from collections.abc import Callable

from paddle_ucx.rng.private import DataGenerators, WaitForTurn
from paddle_ucx.rng.streams import DataRng, Result, RngBranch


class BatchSeededGenerators(DataGenerators):
    """The generators of a map-style dataset's worker."""

    def __init__(self, rng: DataRng) -> None:
        self._rng = rng

    def seed(self, label: str) -> None:
        self._rng.seed_host(label)


class BranchGenerators(DataGenerators):
    """The generators of an iterable dataset without workers."""

    def __init__(self, branch: RngBranch) -> None:
        self._branch = branch

    def run(self, work: Callable[[], Result], wait_for_turn: WaitForTurn | None = None) -> Result:
        return self._branch.run(work)

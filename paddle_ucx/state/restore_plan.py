"""The copies of a resume, between their check and their execution."""

from collections.abc import Callable, Mapping
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from paddle_ucx.backend import optimizers
from paddle_ucx.backend.protocols import Optimizer, Tensor
from paddle_ucx.checkpoint.io.threads import ThreadCount
from paddle_ucx.checkpoint.load import write_matched
from paddle_ucx.checkpoint.matching import Match
from paddle_ucx.checkpoint.metadata import CheckpointMetadata
from paddle_ucx.distributed.coordinator import current_coordinator


class RestorePlan(NamedTuple):
    """The checked copies of a resume, none of which has been made yet."""

    matches: list[tuple[Match, CheckpointMetadata]]
    unused: list[str]  # stored keys for which this rank has no tensor
    afterwards: list[Callable[[], None]]

    @property
    def targets(self) -> list[Tensor]:
        return [tensor for matched, _ in self.matches for tensor in matched.targets]

    @property
    def parts_read(self) -> set[str]:
        return {part.name for matched, part in self.matches if matched.transfers}

    @property
    def files(self) -> set[Path]:
        """Those that it reads."""
        transfers = (
            transfer for matched, _ in self.matches for transfer in chain(matched.transfers, *matched.tied)
        )
        return {file.path for file in {item.chunk.file for transfer in transfers for item in transfer.items}}

    def casts(self, optimizer: Optimizer | None = None) -> list[tuple[str, str, str]]:
        """Each key whose dtype changes, with both. A weight whose master is kept loses nothing."""
        has_masters = optimizer is not None and optimizers.keeps_master_weights(optimizer)
        return [
            (tensor.key, saved, memory.dtype)
            for matched, _ in self.matches
            for tensor, _, memory in matched.transfers
            if (saved := str(tensor.loaded_dtype)) != memory.dtype
            and not (has_masters and saved == "float32" and not memory.tensor.stop_gradient)
        ]

    def run(self, count: ThreadCount) -> None:
        for matched, part in self.matches:
            write_matched(matched, part, count, None)
        self.finish()

    def finish(self) -> None:
        for action in self.afterwards:
            action()


def unused_keys(plan: RestorePlan) -> list[str]:
    """A collective call: the stored keys that no rank takes."""
    return taken_by_none(plan.unused, plan.matches[0][1].is_local)


def taken_by_none(unused: list[str], is_local: bool) -> list[str]:
    """A collective call. If `is_local`, each rank sees only the keys that it saved itself."""

    def combine(by_rank: Mapping[int, list[str]]) -> list[str]:
        first, *others = by_rank.values()
        return sorted(set(first).union(*others) if is_local else set(first).intersection(*others))

    return list(current_coordinator().gather_unique("matching keys", unused, combine)[0])

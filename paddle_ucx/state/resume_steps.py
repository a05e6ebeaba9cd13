"""The steps that `resume` and a trainer's hooks share. Each is collective, and takes the last one's value.

`find` or `discovery.find_latest` gives a `Location`, `open_checkpoint` its metadata, a `Planner` the plans,
and `read` carries them out. The caller then applies the small state and `randomness.decide`'s result.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from paddle_ucx import nodes, storage
from paddle_ucx.backend import collectives
from paddle_ucx.backend.collectives import Collectives
from paddle_ucx.backend.protocols import Optimizer
from paddle_ucx.checkpoint.io.threads import thread_count
from paddle_ucx.checkpoint.load import gc_paused
from paddle_ucx.checkpoint.manifest import read_small_file
from paddle_ucx.checkpoint.planning.keys import Slice
from paddle_ucx.checkpoint.tied_keys import Groups
from paddle_ucx.distributed.coordinator import current_coordinator, require_same
from paddle_ucx.errors import CheckpointError, RankLostError, UnavailableError, some_of
from paddle_ucx.rng import fileformat
from paddle_ucx.state import discovery, shared_reading, tied_weights, verification
from paddle_ucx.state.checkpoint_reader import CheckpointReader
from paddle_ucx.state.discovery import Location
from paddle_ucx.state.exactness import Exactness
from paddle_ucx.state.object_restore import ObjectRestorer
from paddle_ucx.state.objects import OURS
from paddle_ucx.state.restore import Restorer
from paddle_ucx.state.restore_plan import RestorePlan, taken_by_none, unused_keys

Loaded = TypeVar("Loaded")

TASK = "resume"


class _Reads(NamedTuple):
    """What a rank tells rank 0 before it reads."""

    share_reads: bool | None
    is_networked: bool
    groups: int
    plans: int
    parts: list[str]


def union_of(by_rank: list[list[str]]) -> list[str]:
    return sorted({name for names in by_rank for name in names})


def find(path: storage.PathLike) -> Location:
    def find_here() -> Location:
        with storage.cached_listings(named := discovery.path_of(path)):
            return discovery.find(named)

    return current_coordinator().run(TASK, find_here)


def keeps_values(exactness: Exactness) -> bool:
    """Whether what a checkpoint lacks may stay as it is. A load that fails must then not have touched it."""
    return any(map(exactness.allows, ("missing_weights", "missing_state", "frozen_weights")))


def load_newest(
    search: Callable[[bool], Location | None],
    load: Callable[[Location], Loaded],
    exactness: Exactness,
) -> Loaded | None:
    """`load` the newest intact checkpoint, reading it only once. None if there is none.

    `search` is told whether to verify the checksums. They are left to `load`, and only if that fails is the
    search made again with them. The load of an older checkpoint then replaces all that the failed one has
    written, or else the marks of `failed_loads` stay.
    """
    verifies_first = current_coordinator().any(TASK, keeps_values(exactness))
    if (newest := search(verifies_first)) is None:
        return None
    if verifies_first:
        return load(newest)
    try:
        return load(replace(newest, needs_rng=True))
    except (UnavailableError, RankLostError):
        raise
    except Exception:
        intact = search(True)
        if intact is None or (intact.path, intact.folder) == (newest.path, newest.folder):
            raise
    return load(intact)


def open_checkpoint(location: Location) -> CheckpointReader:
    """Read the metadata, and make sure that all ranks mean the same checkpoint."""

    def open_and_identify() -> tuple[CheckpointReader, str]:
        with storage.cached_listings(location.path):
            checkpoint = CheckpointReader(location.folder, location.manifest)
        if location.needs_rng and (name := fileformat.file_name(coordinator.rank)) in checkpoint.names:
            read_small_file(checkpoint.folder / name, checkpoint.manifest)
        # Not the full path: hosts may mount the folder in different places.
        content = verification.content_digest(checkpoint.manifest)[:8] if checkpoint.manifest else ""
        return checkpoint, f"{storage.real_path(location.path).name} {content}".strip()

    coordinator = current_coordinator()
    checkpoint, identity = coordinator.run(TASK, open_and_identify)
    coordinator.require_same(TASK, "the checkpoint to resume from", identity)
    return checkpoint


@dataclass
class Planner:
    """A checkpoint and the model to restore from it. Planning checks that they fit, and writes nothing."""

    checkpoint: CheckpointReader
    model: Any  # a Layer, or a dict of tensors
    exactness: Exactness
    slices: Mapping[str, Slice] | None = None

    def weights(self, optimizer: Optimizer | None, *, may_round: bool = False) -> RestorePlan:
        """A weight is not rounded if `optimizer` keeps its master weight."""
        folder, _ = self.checkpoint.folder, self._ties

        def plan_weights() -> RestorePlan:
            plan = self._restorer.weights()
            if not may_round:
                self.exactness.check_casts(folder, plan.casts(optimizer))
            return plan

        with gc_paused():
            plan = current_coordinator().run(TASK, plan_weights)
        self.exactness.check_unused_weights(folder, unused_keys(plan))
        return plan

    @contextmanager
    def optimizer_state(
        self, optimizer: Optimizer, weights_as_masters: bool = False, outside: Collection[str] = ()
    ) -> Iterator[RestorePlan]:
        """Read the plan within the block. If the block fails, the optimizer loses the state made for it."""
        _ = self._ties
        with ExitStack() as stack:
            with gc_paused():
                plan = current_coordinator().run(
                    TASK,
                    lambda: stack.enter_context(
                        self._restorer.optimizer_state(optimizer, weights_as_masters, outside)
                    ),
                )
            self.exactness.check_unused_state(self.checkpoint.folder, unused_keys(plan))
            yield plan

    @cached_property
    def _ties(self) -> Groups:
        """Collective, so it is asked for before the steps that one rank may fail."""
        return tied_weights.of_job(self.model, self.checkpoint.job.ties if self.checkpoint.job else ())

    @cached_property
    def _restorer(self) -> Restorer:
        return Restorer(self.checkpoint, self.model, self.exactness, self._ties, self.slices)


def check_objects(
    checkpoint: CheckpointReader,
    restorer: ObjectRestorer,
    exactness: Exactness,
    required: Collection[str],
    given: Collection[str] | None,
) -> None:
    """The `required` objects must have been saved, and the user's saved ones be `given`, if that is set."""
    weights = current_coordinator().run(TASK, lambda: restorer.check(required))
    names = [name for name in checkpoint.objects if not name.startswith(OURS) and name not in (given or ())]
    unused = taken_by_none(weights if given is None else names + weights, checkpoint.has_same_layout)
    if names := [name for name in unused if "/" not in name]:
        exactness.differs("unused_state", checkpoint.folder, f"it has state for {some_of(names)}")
    exactness.check_unused_weights(checkpoint.folder, [key for key in unused if "/" in key])


def check_share_reads(share_reads: object) -> None:
    if share_reads is not None and not isinstance(share_reads, bool):
        raise CheckpointError(
            "share_reads", f"it is {share_reads!r}", "Give True or False, or None to choose by the storage"
        )


@gc_paused()
def read(
    plans: Sequence[RestorePlan], threads: int | None = None, share_reads: bool | None = None
) -> set[str]:
    """Fill the tensors, checking checksums on the way. Returns the parts from which any rank has read."""
    coordinator, count = current_coordinator(), thread_count(threads)
    plans = [plan for plan in plans if plan.targets or plan.afterwards]
    nodes.fetch(lambda: (path for plan in plans for path in plan.files))
    groups: list[Collectives] = []

    def describe() -> _Reads:
        check_share_reads(share_reads)
        groups.extend(collectives.of_replicas())
        folders = {part.path for plan in plans for _, part in plan.matches}
        is_networked = bool(groups) and any(map(storage.is_networked, folders))
        parts = [part for plan in plans for part in plan.parts_read]
        return _Reads(share_reads, is_networked, len(groups), len(plans), parts)

    def agree(by_rank: list[_Reads]) -> tuple[int, list[str]]:
        wishes, are_networked, group_counts, plan_counts, parts = zip(*by_rank, strict=True)
        wish = require_same("share_reads", list(wishes))
        can_share = 0 < min(group_counts) == max(group_counts)
        shares = can_share and (any(are_networked) if wish is None else wish)
        return max(plan_counts) if shares else 0, union_of(list(parts))

    shared_plans, parts = coordinator.reduce(TASK, describe, agree)
    # One plan at a time, since what follows one may set values that the next replaces.
    for number in range(shared_plans):
        shared_reading.run(plans[number] if number < len(plans) else RestorePlan([], [], []), count, groups)
    coordinator.run(TASK, lambda: [plan.run(count) for plan in plans[shared_plans:]])
    return set(parts)

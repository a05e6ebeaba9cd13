"""`resume`."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol, cast

from paddle_ucx import storage
from paddle_ucx._util.jsontext import Json
from paddle_ucx.backend.protocols import Optimizer
from paddle_ucx.checkpoint import failed_loads, history
from paddle_ucx.checkpoint.io.threads import thread_count
from paddle_ucx.checkpoint.load import gc_paused
from paddle_ucx.checkpoint.planning.keys import Slice
from paddle_ucx.distributed.coordinator import Coordinator, current_coordinator, require_same
from paddle_ucx.errors import CheckpointError, some_of
from paddle_ucx.state import discovery, lr_scheduler, randomness, resume_steps
from paddle_ucx.state.checkpoint_reader import CheckpointReader
from paddle_ucx.state.exactness import Allowed, Exactness
from paddle_ucx.state.finetuning import FineTuning
from paddle_ucx.state.lr_scheduler import SavedSchedule
from paddle_ucx.state.resume_steps import TASK, Planner

_log = logging.getLogger("paddle_ucx")


class _Scaler(Protocol):
    """A `paddle.amp.GradScaler`."""

    def is_enable(self) -> bool: ...


class _SmallState(NamedTuple):
    """What a resume restores beside the tensors and the RNG, checked against the job."""

    schedule: SavedSchedule | None
    loss_scale: Mapping[str, object] | None
    extra: Json


@gc_paused()
def resume(
    path: storage.PathLike,
    model: Any,
    optimizer: Any = None,
    *,
    scaler: Any = None,
    reseed: int | None = None,
    slices: Mapping[str, Slice] | None = None,
    threads: int | None = None,
    allow: Allowed = (),
) -> Any:
    """Restore what `save` or a library's trainer wrote, and return the `extra` that was saved.

    Under launch every rank must call this. A checkpoint that does not fit changes nothing.

    Args:
        scaler: A GradScaler.
        reseed: A seed with which to continue if the RNG state is missing or damaged. False forbids
            reseeding, even on other ranks or devices.
        slices: This rank's shards of global tensors, for a model with no tensor-parallel mappings of its own.
        threads: A fixed number of threads.
        allow: The differences from the saved job that are meant, by the words that their errors give.
    """

    def find() -> tuple[Exactness, discovery.Location]:
        thread_count(threads)  # refuses a bad number before anything changes
        return Exactness(allow, "resume"), discovery.find(path)

    # `on_failure` runs after `planned` has taken back the optimizer's new state.
    with current_coordinator() as coordinator, ExitStack() as on_failure, ExitStack() as planned:
        exactness, location = coordinator.run(TASK, find)
        checkpoint = resume_steps.open_checkpoint(location)
        _verify_side_files(checkpoint, optimizer is not None, coordinator)
        tuning = coordinator.run(TASK, lambda: _fine_tuning(checkpoint, model, exactness))
        tuning.check_frozen(checkpoint, exactness)

        planner = Planner(checkpoint, model, exactness, slices)
        plans = [planner.weights(optimizer)]
        if optimizer is not None:
            plans.append(planned.enter_context(planner.optimizer_state(optimizer)))
        small = coordinator.run(TASK, lambda: _plan_small_state(checkpoint, optimizer, scaler, exactness))
        random_state = randomness.decide(checkpoint, location.path.name, reseed)

        def apply() -> None:
            if small.schedule:
                lr_scheduler.restore(optimizer, small.schedule)
            if small.loss_scale:
                scaler.load_state_dict(small.loss_scale)
            random_state.apply()

        on_failure.callback(failed_loads.mark, checkpoint.folder, plans[0].targets, model, optimizer)
        resume_steps.read(plans, threads)
        coordinator.run(TASK, apply)
        on_failure.pop_all()
    if optimizer is not None:
        history.note_resume(location.path)
    return small.extra


def _verify_side_files(checkpoint: CheckpointReader, has_optimizer: bool, coordinator: Coordinator) -> None:
    def list_present(by_rank: list[bool]) -> list[str]:
        if require_same("an optimizer", by_rank):
            checkpoint.require_optimizer()
        # A file that was deleted to save space is an error only if it is needed.
        return [name for name in checkpoint.side_files() if storage.exists(checkpoint.folder / name)]

    names = coordinator.reduce(TASK, lambda: has_optimizer, list_present)
    discovery.verify_files(checkpoint.manifest, names, coordinator)


def _fine_tuning(checkpoint: CheckpointReader, model: Any, exactness: Exactness) -> FineTuning:
    tuning = FineTuning(model)
    tuning.check_settings(checkpoint, exactness)
    if checkpoint.job and checkpoint.job.frozen:
        tuning.start()
    return tuning


def _plan_small_state(
    checkpoint: CheckpointReader, optimizer: Optimizer | None, scaler: _Scaler | None, exactness: Exactness
) -> _SmallState:
    folder, state, schedule = checkpoint.folder, checkpoint.rank_state, None
    if optimizer is not None:
        schedule = cast(SavedSchedule, state.schedule) if state else _upstream_schedule(checkpoint)
        lr_scheduler.check_fit(optimizer, schedule, folder, exactness)
    if state and not checkpoint.has_same_layout:
        if not state.same_extra:
            cause = "its ranks saved different values of extra, and this job has other ranks"
            exactness.differs("per_rank_extra", folder, cause)
        if state.differing:
            keys = some_of(state.differing)
            _log.warning("The ranks saved different values of %s; one rank's are used.", keys)
    # Outside float16 a scaler turns itself off at its first step, and then saves an empty state.
    loss_scale = state.scaler if state else checkpoint.read_numbers(lr_scheduler.SCALER_FILE)
    is_scaling = scaler is not None and scaler.is_enable()
    if is_scaling and loss_scale is None:
        exactness.differs("loss_scale", folder, "it has no loss scale for the scaler")
    elif not is_scaling and loss_scale and optimizer is not None:
        exactness.differs("loss_scale", folder, "it has a loss scale, and no scaler= is given")
    return _SmallState(schedule, loss_scale if is_scaling else None, state.extra if state else None)


def _upstream_schedule(checkpoint: CheckpointReader) -> SavedSchedule:
    state = checkpoint.read_numbers(lr_scheduler.SCHEDULER_FILE)
    if state is None:
        path = checkpoint.folder / lr_scheduler.SCHEDULER_FILE
        raise CheckpointError(path, "the file is missing", "Use an earlier checkpoint")
    return {"state": state, "kind": checkpoint.job.lr_scheduler} if checkpoint.job else {"state": state}

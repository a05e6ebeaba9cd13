"""`resume`."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from paddle_ucx import records
from paddle_ucx.agreement import on_each, require_same, together
from paddle_ucx.backend.optimizers import Optimizer
from paddle_ucx.checkpoint import commit, failed_loads, history
from paddle_ucx.checkpoint.files import exists, is_folder
from paddle_ucx.checkpoint.load import collector_paused
from paddle_ucx.checkpoint.locate import PathLike, as_path, existing_path
from paddle_ucx.checkpoint.selection import Slice
from paddle_ucx.checkpoint.threads import thread_count
from paddle_ucx.errors import CheckpointError, UnavailableError, some_of
from paddle_ucx.training import folders, randomness, schedule
from paddle_ucx.training.exactness import Allowed, Exactness
from paddle_ucx.training.finetuning import FineTuning
from paddle_ucx.training.restore import Filling, Restorer, unclaimed_anywhere
from paddle_ucx.training.source import Source

_TASK = "resume"
_log = logging.getLogger("paddle_ucx")


@collector_paused()
def resume(
    path: PathLike,
    model: Any,
    optimizer: Optimizer | None = None,
    *,
    scaler: Any = None,
    reseed: int | None = None,
    slices: Mapping[str, Slice] | None = None,
    threads: int | None = None,
    allow: Allowed = (),
) -> Any:
    """Put back what `save` or a stock trainer wrote, and return the `extra` that was saved.

    Under launch every rank must call this. A checkpoint that does not fit changes nothing.

    Args:
        scaler: A GradScaler.
        reseed: A seed with which to go on if the RNG state is missing or damaged. False forbids
            reseeding, even on other ranks or devices.
        slices: This rank's share of whole tensors, for a model with no tensor-parallel mappings of its own.
        threads: A fixed number of threads.
        allow: The differences from the saved job that are meant, by the words that their errors give.
    """
    exactness = on_each(_TASK, lambda: Exactness(allow, "resume"))
    source = open_together(path)

    def present_files(optimizer_given: list[bool]) -> list[str]:
        if require_same("an optimizer", optimizer_given):
            source.require_optimizer()
        # Files that were deleted to save space are missed only if they are needed.
        return [name for name in source.side_files() if exists(source.folder / name)]

    source.check_together(together(_TASK, lambda: optimizer is not None, present_files))
    tuning = on_each(_TASK, lambda: _tuning(source, model, exactness))
    tuning.check_frozen(source, exactness)
    with ExitStack() as marking, ExitStack() as stack:

        def prepare() -> tuple[list[Filling], list[Callable[[], None]]]:
            thread_count(threads)
            restorer = Restorer(source, model, exactness, slices)
            fillings, restorers = [restorer.weights()], []
            if optimizer is not None:
                fillings.append(stack.enter_context(restorer.optimizer_state(optimizer)))
                restorers.append(_schedule_restorer(source, optimizer, exactness))
            exactness.check_casts(source.folder, fillings[0].casts(optimizer))
            _check_extra(source, exactness)
            return fillings, [*restorers, _scaler_restorer(source, scaler, optimizer, exactness)]

        fillings, restorers = on_each(_TASK, prepare)
        exactness.check_unused_weights(source.folder, unclaimed_anywhere(fillings[0]))
        if optimizer is not None:
            exactness.check_unused_state(source.folder, unclaimed_anywhere(fillings[1]))
        random_state = randomness.decide(source, reseed)

        def fill() -> None:
            for filling in fillings:
                filling.run(thread_count(threads))
            for restore in restorers:
                restore()
            random_state.apply()

        # On every rank, and after the optimizer has lost the state that was made for it.
        marking.callback(failed_loads.mark, source.folder, fillings[0].targets, model, optimizer)
        on_each(_TASK, fill)
        marking.pop_all()
    if optimizer is not None:
        history.note_resume(as_path(path))
    return _extra(source)


def open_together(path: PathLike) -> Source:
    """A collective call, which also makes sure that all ranks mean one checkpoint."""
    source = on_each(_TASK, lambda: Source(_folder(path)))
    # Hosts may mount the folder in different places.
    identity = records.checksum(source.listing.files) if source.listing else ""
    named = f"{folders.real(source.folder).name} {identity[:8]}".strip()
    together(_TASK, lambda: named, lambda all_named: require_same("the checkpoint to resume from", all_named))
    return source


def _folder(path: PathLike) -> Path:
    if path is None:
        raise UnavailableError(
            "path", "it is None", "ucx.latest gives None if there is nothing to resume from"
        )
    named = as_path(path)
    folder = existing_path(commit.surviving(named))
    if folder != named:
        _log.warning("A save over %s was cut short. Resuming from what it held before.", named)
    if not is_folder(folder):
        raise UnavailableError(folder, "it is a file", "Name the checkpoint's folder")
    return folder


def _tuning(source: Source, model: Any, exactness: Exactness) -> FineTuning:
    tuning = FineTuning(model)
    tuning.check_settings(source, exactness)
    if source.job and source.job.frozen:
        tuning.start()
    return tuning


def _check_extra(source: Source, exactness: Exactness) -> None:
    if source.state and not source.same_layout and not source.state["same_extra"]:
        cause = "its ranks saved different values of extra, and this job has other ranks"
        exactness.differs("per_rank_extra", source.folder, cause)


def _schedule_restorer(source: Source, optimizer: Optimizer, exactness: Exactness) -> Callable[[], None]:
    if source.state:
        return schedule.restorer(optimizer, source.state["schedule"], source.folder, exactness)
    state = source.numbers_in(schedule.SCHEDULER_FILE)
    if state is None:
        raise CheckpointError(
            source.folder / schedule.SCHEDULER_FILE, "the file is missing", "Use an earlier checkpoint"
        )
    saved = {"state": state} | ({"kind": source.job.lr_scheduler} if source.job else {})
    return schedule.restorer(optimizer, saved, source.folder, exactness)


def _scaler_restorer(
    source: Source, scaler: Any, optimizer: Optimizer | None, exactness: Exactness
) -> Callable[[], None]:
    state = source.state["scaler"] if source.state else source.numbers_in(schedule.SCALER_FILE)
    if scaler is None or not scaler.is_enable():
        if state and optimizer is not None:
            exactness.differs("loss_scale", source.folder, "it has a loss scale, and no scaler= is given")
        return lambda: None
    if state is None:
        exactness.differs("loss_scale", source.folder, "it has no loss scale for the scaler")
    # Outside float16 a scaler turns itself off at its first step, and then has no state.
    return lambda: scaler.load_state_dict(state) if state else None


def _extra(source: Source) -> Any:
    if source.state is None:
        return None
    if not source.same_layout and (differing := source.state["differing"]):
        _log.warning("The ranks saved different values of %s; one rank's are used.", some_of(differing))
    return source.state["extra"]

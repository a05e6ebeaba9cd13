"""`resume`."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from paddle_ucx import records
from paddle_ucx.agreement import on_each, require_same, together
from paddle_ucx.backend.optimizers import Optimizer
from paddle_ucx.checkpoint import commit
from paddle_ucx.checkpoint.load import collector_paused
from paddle_ucx.checkpoint.locate import PathLike, as_path, existing_path
from paddle_ucx.checkpoint.selection import Slice
from paddle_ucx.checkpoint.threads import thread_count
from paddle_ucx.errors import CheckpointError, UnavailableError, some_of
from paddle_ucx.training import folders, randomness, schedule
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
) -> Any:
    """Put back what `save` or a stock trainer wrote, and return the `extra` that was saved.

    Under launch every rank must call this. A checkpoint that does not fit changes nothing.

    Args:
        scaler: A GradScaler.
        reseed: A seed with which to go on if the RNG state is missing or damaged.
        slices: This rank's share of whole tensors, for a model with no tensor-parallel mappings of its own.
        threads: A fixed number of threads.
    """
    source = open_together(path)
    # Files that were deleted to save space are missed only if they are needed.
    present = together(
        _TASK,
        lambda: None,
        lambda _: [name for name in source.side_files() if (source.folder / name).exists()],
    )
    source.check_together(present)
    with ExitStack() as stack:

        def prepare() -> tuple[list[Filling], list[Callable[[], None]]]:
            thread_count(threads)
            restorer = Restorer(source, model, slices)
            fillings, restorers = [restorer.weights()], []
            if optimizer is not None:
                _require_optimizer(source)
                fillings.append(stack.enter_context(restorer.optimizer_state(optimizer)))
                restorers.append(_schedule_restorer(source, optimizer))
            return fillings, [*restorers, _scaler_restorer(source, scaler)]

        fillings, restorers = on_each(_TASK, prepare)
        if unexpected := unclaimed_anywhere(fillings[0]):
            raise CheckpointError(
                source.folder,
                f"the model lacks {some_of(unexpected)}",
                "Check that its configuration is the saved one; to load only some weights, use load_into",
            )
        if together(_TASK, lambda: optimizer is not None, lambda given: require_same("an optimizer", given)):
            warn_of_unclaimed_state(source, fillings[1])
        _warn_of_casts(fillings[0])
        random_state = randomness.decide(source, reseed)

        def fill() -> None:
            for filling in fillings:
                filling.run(thread_count(threads))
            for restore in restorers:
                restore()
            random_state.apply()

        on_each(_TASK, fill)
    return _extra(source)


def open_together(path: PathLike) -> Source:
    """A collective call, which also makes sure that all ranks mean one checkpoint."""
    source = on_each(_TASK, lambda: Source(_folder(path)))
    if not source.listing and source.names & {"ucx_state_0.json", "ucx_data_0.json"}:
        _log.warning("%s has lost its manifest, so it is read unchecked.", source.folder)
    # Hosts may mount the folder in different places.
    identity = records.checksum(source.listing.files) if source.listing else ""
    named = f"{folders.real(source.folder).name} {identity[:8]}".strip()
    together(_TASK, lambda: named, lambda all_named: require_same("the checkpoint to resume from", all_named))
    return source


def warn_of_unclaimed_state(source: Source, filling: Filling) -> None:
    """A collective call."""
    if dropped := unclaimed_anywhere(filling):
        _log.warning(
            "%s has optimizer state for %s, which the optimizer does not hold.",
            source.folder,
            some_of(dropped),
        )


def _warn_of_casts(weights: Filling) -> None:
    transfers = [transfer for matched, _ in weights.matches for transfer in matched.transfers]
    if cast := [one.tensor.key for one, memory in transfers if one.tensor.loaded_dtype != memory.dtype]:
        _log.warning("%s were saved in another dtype, and are cast.", some_of(cast))


def _folder(path: PathLike) -> Path:
    if path is None:
        raise UnavailableError(
            "path", "it is None", "ucx.latest gives None if there is nothing to resume from"
        )
    named = as_path(path)
    folder = existing_path(commit.surviving(named))
    if folder != named:
        _log.warning("A save over %s was cut short. Resuming from what it held before.", named)
    if not folder.is_dir():
        raise UnavailableError(folder, "it is a file", "Name the checkpoint's folder")
    return folder


def _require_optimizer(source: Source) -> None:
    if source.state and source.state["optimizer"] is None:
        raise CheckpointError(source.folder, "it was saved without an optimizer", "Resume without one")


def _schedule_restorer(source: Source, optimizer: Optimizer) -> Callable[[], None]:
    if source.state:
        return schedule.restorer(optimizer, source.state["schedule"])
    state = source.numbers_in(schedule.SCHEDULER_FILE)
    if state is None:
        raise CheckpointError(
            source.folder / schedule.SCHEDULER_FILE, "the file is missing", "Use an earlier checkpoint"
        )
    return schedule.restorer(optimizer, {"state": state})


def _scaler_restorer(source: Source, scaler: Any) -> Callable[[], None]:
    state = source.state["scaler"] if source.state else source.numbers_in(schedule.SCALER_FILE)
    if scaler is None or not scaler.is_enable():
        if state:
            _log.warning("%s has a loss scale, which is restored only if scaler= is given.", source.folder)
        return lambda: None
    if state is None:
        raise CheckpointError(source.folder, "it has no loss scale", "Resume without scaler=")
    # Outside float16 a scaler turns itself off at its first step, and then has no state.
    return lambda: scaler.load_state_dict(state) if state else None


def _extra(source: Source) -> Any:
    if source.state is None:
        return None
    if not source.same_layout:
        if differing := source.state["differing"]:
            _log.warning("The ranks saved different values of %s; one rank's are used.", some_of(differing))
        if not source.state["same_extra"]:
            _log.warning("The ranks saved different values of extra; that of rank 0 is returned.")
    return source.state["extra"]

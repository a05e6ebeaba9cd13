"""One save of a trainer: the library writes its files into the final folder, and a manifest commits them."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from paddle_ucx import storage
from paddle_ucx.backend import optimizers
from paddle_ucx.checkpoint import audit
from paddle_ucx.checkpoint.commit import PendingCheckpoint
from paddle_ucx.checkpoint.formats import stage_pickles
from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.io.checksums import Checksums
from paddle_ucx.checkpoint.io.snapshot import Snapshot
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.distributed.coordinator import Rank0Only, current_coordinator, require_same
from paddle_ucx.errors import UcxError
from paddle_ucx.integrations import callback_files, finetuning, job_checks
from paddle_ucx.integrations.adapter import Trainer
from paddle_ucx.integrations.async_writes import AsyncWrites
from paddle_ucx.integrations.attachment import Attachment
from paddle_ucx.integrations.background_files import BackgroundFiles
from paddle_ucx.integrations.callback_files import Changes, Files, SavedFiles
from paddle_ucx.integrations.data_hooks import DataHooks
from paddle_ucx.integrations.pending_commit import Order, PendingCommit
from paddle_ucx.integrations.state_save import StateSave
from paddle_ucx.integrations.trainer_objects import TrainerObjects
from paddle_ucx.integrations.written_files import WrittenFiles
from paddle_ucx.state import describe_job, in_flight
from paddle_ucx.state.finetuning import FineTuning
from paddle_ucx.state.job import JobDescription
from paddle_ucx.state.save import NO_ROOM

# Runs on rank 0, and gives the argument of `PendingCheckpoint.begin_in_place`.
EarlyNames = Callable[[], Mapping[str, str]]

TASK = "saving"
_log = logging.getLogger("paddle_ucx")


@dataclass(frozen=True)
class SaveRequest:
    """A call of the trainer's `_save_checkpoint`, which can be repeated."""

    folder: Path
    write: Callable[[], object]
    rotate: Callable[[], None]  # for the save's thread, after a commit there
    background: bool
    overlap: bool


@dataclass(frozen=True)
class WrittenCheckpoint:
    """A checkpoint between the trainer's save and the rotation."""

    request: SaveRequest
    files: Rank0Only[SavedFiles]
    pending: PendingCommit | None  # if it goes on in the background; otherwise it is committed
    manifest: Manifest | None = None  # on rank 0, if it is committed


class _Begun(NamedTuple):
    """A folder that is marked unfinished, and the files that callbacks had already put into it."""

    transaction: PendingCheckpoint
    early_files: Files


class _LibrarySave(NamedTuple):
    """The outcome of the library's save on one rank."""

    returned: object
    job: JobDescription
    is_finite: Callable[[], bool]


class _Rest(NamedTuple):
    """What a commit needs beside the library's files. Only rank 0 has `job` and `parts`."""

    sums: dict[str, Checksums]  # of the files that this rank has written itself
    job: JobDescription | None
    is_finite: bool
    parts: dict[str, Any]


def save(
    attachment: Attachment,
    data: DataHooks,
    objects: TrainerObjects,
    request: SaveRequest,
    early_files: EarlyNames,
) -> tuple[object, WrittenCheckpoint | None]:
    """A collective call. Returns what the library does, and the checkpoint unless the library wrote none."""
    trainer, adapter, _, geometry = attachment
    coordinator, folder = current_coordinator(), storage.real_path(request.folder)
    coordinator.run(TASK, lambda: optimizers.finish_step(trainer.optimizer), has_collectives=True)
    by_ranks = WrittenFiles(trainer, adapter, geometry.slices)
    tuning, writes = finetuning.fine_tuning(trainer), AsyncWrites(trainer, folder)
    changed = finetuning.changed_on_any_rank(tuning, coordinator)
    state = StateSave(trainer, objects, data)
    with ExitStack() as cleanup:
        begun = _begin(trainer, request.folder, early_files, cleanup)
        try:
            snapshot = (
                cleanup.enter_context(closing(Snapshot(request.overlap))) if request.background else None
            )
            take_files = snapshot and partial(BackgroundFiles, trainer, adapter, folder, snapshot)
            ours = coordinator.run(TASK, take_files) if take_files else None
            with writes.noted(), ours.taken() if ours else nullcontext(), by_ranks.noted(folder):
                correcting = geometry.correcting(adapter.save_format(trainer.args))
                write = partial(_write, attachment, correcting, tuning, changed, state, request, ours)
                library = coordinator.run(TASK, write, has_collectives=True)
            has_files, is_async, twice, by_library = coordinator.reduce(
                TASK,
                lambda: writes.names + (ours.names if ours else []),
                lambda by_rank: _survey(begun.value.early_files, folder, by_rank),
            )
            if not has_files:
                _log.warning("The trainer wrote nothing to %s, so this save is left to the library.", folder)
                coordinator.run_on_rank0(TASK, lambda: begun.value.transaction.abandon())
                return library.returned, None
            described = by_ranks.describe(snapshot)
            coordinator.run(TASK, lambda: data.write(request.folder))
            write_state = state.describe(folder, snapshot)

            def write_rest() -> _Rest:
                coordinator = current_coordinator()
                if snapshot:
                    coordinator.run(TASK, snapshot.complete)
                sums, parts = write_state()
                if ours:
                    names = [
                        name for name in ours.names if twice.get(name, coordinator.rank) == coordinator.rank
                    ]
                    sums = sums | coordinator.run(TASK, lambda: ours.write(names))
                    coordinator.run(TASK, ours.write_marks)
                coordinator.run_on_rank0(TASK, lambda: stage_pickles.write_indexes(folder))
                job = describe_job.gather(coordinator, library.job)
                is_finite = coordinator.reduce(TASK, library.is_finite, all)
                return _Rest(sums, job, is_finite, parts | (by_ranks.tables(described).get() or {}))

            rest = None if snapshot else write_rest()
            assigned, files = coordinator.reduce(
                TASK,
                lambda: list(rest.sums if rest else ()),
                lambda by_rank: _assign(by_library.value, by_rank, folder),
            )
            names = assigned[coordinator.rank] + writes.names
            if not (is_async or snapshot):
                committed = _commit(begun, folder, rest or write_rest(), writes, names, "commit")
                return library.returned, WrittenCheckpoint(request, files, None, committed)

            def finish(order: Order) -> None:
                _commit(begun, folder, rest or write_rest(), writes, names, order)
                if order == "commit":
                    current_coordinator().run(TASK, request.rotate)

            pending = PendingCommit(finish, cleanup)
            if snapshot:
                pending.release()
                snapshot.wait_if_unguarded()
            return library.returned, WrittenCheckpoint(request, files, pending)
        except BaseException:
            # If other ranks or processes may still be writing, the next save clears the folder.
            if coordinator.world_size == 1 and not writes.names and in_flight.is_idle():
                with suppress(UcxError):
                    begun.value.transaction.abandon()
            raise


def _commit(
    begun: Rank0Only[_Begun], folder: Path, rest: _Rest, writes: AsyncWrites, names: list[str], order: Order
) -> Manifest | None:
    """A collective call. Only rank 0 gets the manifest."""

    def checksum() -> dict[str, Checksums]:
        writes.wait()
        return {} if order == "cancel" else rest.sums | audit.sync_and_checksum(folder, names)

    def commit(by_rank: list[dict[str, Checksums]]) -> Rank0Only[Manifest | None]:
        if order == "cancel":
            return Rank0Only(None)
        job, sums = rest.job and rest.job._asdict(), checksums.merged(by_rank)
        return Rank0Only(begun.value.transaction.commit(sums, job, rest.is_finite, rest.parts))

    is_hurried = order == "commit if the others come soon"
    return current_coordinator().reduce("committing a save", checksum, commit, best_effort=is_hurried).get()


def _begin(trainer: Trainer, path: Path, early_files: EarlyNames, cleanup: ExitStack) -> Rank0Only[_Begun]:
    def check_model() -> str:
        job_checks.require_loaded(trainer)
        return path.name

    def begin(names: list[str]) -> Rank0Only[_Begun]:
        require_same("the checkpoint to save", names)
        transaction = cleanup.enter_context(closing(PendingCheckpoint(path)))
        transaction.begin_in_place(early_files())
        return Rank0Only(_Begun(transaction, audit.files_in(path)))

    return current_coordinator().reduce(TASK, check_model, begin)


def _write(
    attachment: Attachment,
    correcting: AbstractContextManager[None],
    tuning: FineTuning,
    changed: set[str],
    state: StateSave,
    request: SaveRequest,
    ours: BackgroundFiles | None,
) -> _LibrarySave:
    trainer, adapter, _, geometry = attachment
    storage.wait_until_visible(storage.real_path(request.folder))
    with finetuning.with_frozen(trainer, tuning, changed), state.hiding():
        with correcting, adapter.saving_together(trainer):
            returned = request.write()
        job = finetuning.describe(trainer, tuning, request.folder, trainer.optimizer)
    job = job._replace(joined=geometry.joined(adapter.save_format(trainer.args)))
    if ours and not ours.lacks_room:
        return _LibrarySave(returned, job, ours.are_finite)
    if ours:
        _log.warning(NO_ROOM, request.folder)
    is_finite = describe_job.is_finite(tuning.weights, trainer.optimizer)
    return _LibrarySave(returned, job, lambda: is_finite)


def _survey(
    early: Files, folder: Path, by_rank: list[list[str]]
) -> tuple[bool, bool, dict[str, int], Rank0Only[SavedFiles]]:
    """Whether there are files, whether some are to come, one writer for each shared one, and all names."""
    counts = Counter(name for names in by_rank for name in names)
    twice = {name: rank for rank, names in enumerate(by_rank) for name in names if counts[name] > 1}
    in_background = frozenset(counts)
    saved = in_background.union(Changes.since(early, folder).written)
    files = SavedFiles(frozenset(early), saved, in_background)
    return bool(saved), bool(in_background), twice, Rank0Only(files)


def _assign(
    files: SavedFiles, known_by_rank: list[list[str]], folder: Path
) -> tuple[list[list[str]], Rank0Only[SavedFiles]]:
    """The finished files without checksums, for each rank, and `files` with ours added."""
    present, known = audit.files_in(folder), set().union(*known_by_rank)
    # An async save's commit takes the files that `on_save` may still rewrite.
    sizes = {
        name: present[name].size
        for name in present.keys() - files.in_background - known
        if not (files.in_background and callback_files.may_be_rewritten(name))
    }
    assigned = audit.assign_files_to_ranks(sizes, current_coordinator().world_size)
    return assigned, Rank0Only(replace(files, saved=files.saved | (present.keys() - files.early)))

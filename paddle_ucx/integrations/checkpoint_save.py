"""One save of a trainer: the library writes its files into the final folder, and a manifest commits them."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from paddle_ucx import storage
from paddle_ucx.backend import optimizers
from paddle_ucx.checkpoint import audit
from paddle_ucx.checkpoint.commit import PendingCheckpoint
from paddle_ucx.checkpoint.formats import stage_pickles
from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.io.checksums import Checksums
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.distributed.coordinator import Rank0Only, current_coordinator, require_same
from paddle_ucx.errors import UcxError
from paddle_ucx.integrations import callback_files, finetuning, job_checks
from paddle_ucx.integrations.adapter import Trainer
from paddle_ucx.integrations.async_writes import AsyncWrites
from paddle_ucx.integrations.attachment import Attachment
from paddle_ucx.integrations.callback_files import Changes, Files, SavedFiles
from paddle_ucx.integrations.data_hooks import DataHooks
from paddle_ucx.integrations.pending_commit import PendingCommit
from paddle_ucx.integrations.state_save import StateSave
from paddle_ucx.integrations.trainer_objects import TrainerObjects
from paddle_ucx.integrations.written_files import WrittenFiles
from paddle_ucx.state import describe_job
from paddle_ucx.state.finetuning import FineTuning
from paddle_ucx.state.job import JobDescription

# Runs on rank 0, and gives the argument of `PendingCheckpoint.begin_in_place`.
EarlyNames = Callable[[], Mapping[str, str]]

TASK = "saving"
_log = logging.getLogger("paddle_ucx")


@dataclass(frozen=True)
class SaveRequest:
    """A call of the trainer's `_save_checkpoint`, which can be repeated."""

    folder: Path
    write: Callable[[], object]


@dataclass(frozen=True)
class WrittenCheckpoint:
    """A checkpoint between the trainer's save and the rotation."""

    request: SaveRequest
    files: Rank0Only[SavedFiles]
    pending: PendingCommit[Manifest] | None  # under async_save; otherwise it is committed
    manifest: Manifest | None = None  # on rank 0, if it is committed


class _Begun(NamedTuple):
    """A folder that is marked unfinished, and the files that callbacks had already put into it."""

    transaction: PendingCheckpoint
    early_files: Files


class _LibrarySave(NamedTuple):
    """The outcome of the library's save on one rank."""

    returned: object
    job: JobDescription
    is_finite: bool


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
            with writes.noted(), by_ranks.noted(folder):
                correcting = geometry.correcting(adapter.save_format(trainer.args))
                write = partial(_write, attachment, correcting, tuning, changed, state, request)
                library = coordinator.run(TASK, write, has_collectives=True)
            has_files, is_async, by_library = coordinator.reduce(
                TASK, lambda: writes.names, lambda by_rank: _survey(begun.value.early_files, folder, by_rank)
            )
            if not has_files:
                _log.warning("The trainer wrote nothing to %s, so this save is left to the library.", folder)
                coordinator.run_on_rank0(TASK, lambda: begun.value.transaction.abandon())
                return library.returned, None
            coordinator.run_on_rank0(TASK, lambda: stage_pickles.write_indexes(folder))
            job = describe_job.gather(coordinator, library.job)
            is_finite = coordinator.all(TASK, library.is_finite)
            ours, parts = state.write(folder)
            parts |= by_ranks.tables().get() or {}

            def write_data() -> dict[str, Checksums]:
                data.write(request.folder)
                return ours

            assigned, files, known = coordinator.reduce(
                TASK, write_data, lambda by_rank: _assign(by_library.value, checksums.merged(by_rank), folder)
            )

            def commit(sums: Mapping[str, Checksums]) -> Manifest:
                return begun.value.transaction.commit(
                    {**known.value, **sums}, job and job._asdict(), is_finite, parts
                )

            names = assigned[coordinator.rank] + writes.names
            pending = PendingCommit(coordinator, folder, names, commit, writes.are_done)
            if is_async:
                pending.cleanup.push(cleanup.pop_all())
                return library.returned, WrittenCheckpoint(request, files, pending)
            with closing(pending):
                return library.returned, WrittenCheckpoint(request, files, None, pending.commit())
        except BaseException:
            # If other ranks or processes may still be writing, the next save clears the folder.
            if coordinator.world_size == 1 and not writes.names:
                with suppress(UcxError):
                    begun.value.transaction.abandon()
            raise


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
) -> _LibrarySave:
    trainer, adapter, _, geometry = attachment
    storage.wait_until_visible(storage.real_path(request.folder))
    with finetuning.with_frozen(trainer, tuning, changed), state.hiding():
        with correcting, adapter.saving_together(trainer):
            returned = request.write()
        job = finetuning.describe(trainer, tuning, request.folder, trainer.optimizer)
    job = job._replace(joined=geometry.joined(adapter.save_format(trainer.args)))
    return _LibrarySave(returned, job, describe_job.is_finite(tuning.weights, trainer.optimizer))


def _survey(early: Files, folder: Path, by_rank: list[list[str]]) -> tuple[bool, bool, Rank0Only[SavedFiles]]:
    """Whether the library has written anything, whether it is still writing, and the files' names."""
    in_background = frozenset(name for names in by_rank for name in names)
    saved = in_background.union(Changes.since(early, folder).written)
    return bool(saved), bool(in_background), Rank0Only(SavedFiles(frozenset(early), saved, in_background))


def _assign(
    files: SavedFiles, known: dict[str, Checksums], folder: Path
) -> tuple[list[list[str]], Rank0Only[SavedFiles], Rank0Only[dict[str, Checksums]]]:
    """The finished files for each rank to checksum, `files` with ours added, and the `known` checksums."""
    present = audit.files_in(folder)
    # An async save's commit takes the files that `on_save` may still rewrite.
    sizes = {
        name: present[name].size
        for name in present.keys() - files.in_background - known.keys()
        if not (files.in_background and callback_files.may_be_rewritten(name))
    }
    assigned = audit.assign_files_to_ranks(sizes, current_coordinator().world_size)
    return (
        assigned,
        Rank0Only(replace(files, saved=files.saved | (present.keys() - files.early))),
        Rank0Only(known),
    )

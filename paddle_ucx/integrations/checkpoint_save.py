"""One save of a trainer: the library writes its files into the final folder, and a manifest commits them."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, nullcontext, suppress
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


def save(
    attachment: Attachment,
    data: DataHooks,
    objects: TrainerObjects,
    request: SaveRequest,
    early_files: EarlyNames,
) -> tuple[object, WrittenCheckpoint | None]:
    """A collective call. Returns what the library does, and the checkpoint unless the library wrote none."""
    current = _Save(attachment, data, objects, request)
    with ExitStack() as cleanup:
        begun = _begin(attachment.trainer, request.folder, early_files, cleanup)
        try:
            return current.run_library(cleanup), current.complete(begun, cleanup)
        except BaseException:
            # If other ranks or processes may still be writing, the next save clears the folder.
            if current_coordinator().world_size == 1 and not current.writes.names and in_flight.is_idle():
                with suppress(UcxError):
                    begun.value.transaction.abandon()
            raise


class _Save:
    """One save, in the order of its methods. Making one is a collective call, and so is each of those."""

    def __init__(
        self, attachment: Attachment, data: DataHooks, objects: TrainerObjects, request: SaveRequest
    ) -> None:
        (trainer, adapter, _, geometry), coordinator = attachment, current_coordinator()
        self._attachment, self._data, self._request = attachment, data, request
        self._folder = storage.real_path(request.folder)
        coordinator.run(TASK, lambda: optimizers.finish_step(trainer.optimizer), has_collectives=True)
        self.writes = AsyncWrites(trainer, self._folder)
        self._by_ranks = WrittenFiles(trainer, adapter, geometry.slices)
        self._tuning = finetuning.fine_tuning(trainer)
        self._changed = finetuning.changed_on_any_rank(self._tuning, coordinator)
        self._state = StateSave(trainer, objects, data)
        self._snapshot: Snapshot | None = None
        self._ours: BackgroundFiles | None = None
        self._is_finite: bool | None = None  # until the snapshot has told
        self._sums: dict[str, Checksums] = {}  # of the files that this rank has written itself

    def run_library(self, cleanup: ExitStack) -> object:
        (trainer, adapter, _, geometry), coordinator = self._attachment, current_coordinator()
        request, folder, kind = self._request, self._folder, adapter.save_format(trainer.args)
        if request.background:
            self._snapshot = snapshot = cleanup.enter_context(closing(Snapshot(request.overlap)))
            self._ours = coordinator.run(TASK, lambda: BackgroundFiles(trainer, adapter, folder, snapshot))

        def write() -> object:
            storage.wait_until_visible(folder)
            with finetuning.with_frozen(trainer, self._tuning, self._changed), self._state.hiding():
                with correcting, adapter.saving_together(trainer):
                    returned = request.write()
                job = finetuning.describe(trainer, self._tuning, request.folder, trainer.optimizer)
            self._job = job._replace(joined=geometry.joined(kind))
            if self._ours and self._ours.lacks_room:
                _log.warning(NO_ROOM, request.folder)
            if not self._ours or self._ours.lacks_room:
                self._is_finite = describe_job.is_finite(self._tuning.weights, trainer.optimizer)
            return returned

        taken = self._ours.taken() if self._ours else nullcontext()
        with self.writes.noted(), taken, self._by_ranks.noted(folder):
            correcting = geometry.correcting(kind)
            return coordinator.run(TASK, write, has_collectives=True)

    def complete(self, begun: Rank0Only[_Begun], cleanup: ExitStack) -> WrittenCheckpoint | None:
        """Add our files and commit, or leave that to the save's thread."""
        coordinator, request, folder, snapshot = (
            current_coordinator(),
            self._request,
            self._folder,
            self._snapshot,
        )
        has_files, is_async, self._writers, by_library = coordinator.reduce(
            TASK,
            lambda: self.writes.names + (self._ours.names if self._ours else []),
            lambda by_rank: _survey(begun.value.early_files, folder, by_rank),
        )
        if not has_files:
            _log.warning("The trainer wrote nothing to %s, so this save is left to the library.", folder)
            coordinator.run_on_rank0(TASK, lambda: begun.value.transaction.abandon())
            return None
        self._described = self._by_ranks.describe(snapshot)
        coordinator.run(TASK, lambda: self._data.write(request.folder))
        self._write_state = self._state.describe(folder, snapshot)
        if not snapshot:
            self._write_our_files()
        assigned, files = coordinator.reduce(
            TASK, lambda: list(self._sums), lambda by_rank: _assign(by_library.value, by_rank, folder)
        )
        commit = partial(self._commit, begun, assigned[coordinator.rank] + self.writes.names)
        if not (is_async or snapshot):
            return WrittenCheckpoint(request, files, None, commit("commit"))

        def finish(order: Order) -> None:
            if snapshot:
                current_coordinator().run(TASK, snapshot.complete)
                self._write_our_files()
            commit(order)
            if order == "commit":
                request.rotate()

        pending = PendingCommit(finish, cleanup)
        if snapshot:
            pending.release()
            snapshot.wait_if_unguarded()
        return WrittenCheckpoint(request, files, pending)

    def _write_our_files(self) -> None:
        coordinator = current_coordinator()
        self._sums, parts = self._write_state()
        if ours := self._ours:
            rank = coordinator.rank
            names = [name for name in ours.names if self._writers.get(name, rank) == rank]
            self._sums = self._sums | coordinator.run(TASK, lambda: ours.write(names))
            coordinator.run(TASK, ours.write_marks)

        def is_finite() -> bool:
            return ours.are_finite() if ours and self._is_finite is None else bool(self._is_finite)

        coordinator.run_on_rank0(TASK, lambda: stage_pickles.write_indexes(self._folder))
        job = describe_job.gather(coordinator, self._job)
        are_finite = coordinator.reduce(TASK, is_finite, all)
        tables = self._by_ranks.tables(self._described).get() or {}
        self._manifest_fields = job and job._asdict(), are_finite, parts | tables

    def _commit(self, begun: Rank0Only[_Begun], unchecked: list[str], order: Order) -> Manifest | None:
        """Only rank 0 gets the manifest."""

        def checksum() -> dict[str, Checksums]:
            self.writes.wait()
            return {} if order == "cancel" else self._sums | audit.sync_and_checksum(self._folder, unchecked)

        def commit(by_rank: list[dict[str, Checksums]]) -> Rank0Only[Manifest | None]:
            if order == "cancel":
                return Rank0Only(None)
            return Rank0Only(
                begun.value.transaction.commit(checksums.merged(by_rank), *self._manifest_fields)
            )

        is_hurried = order == "commit if the others come soon"
        return (
            current_coordinator().reduce("committing a save", checksum, commit, best_effort=is_hurried).get()
        )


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


def _survey(
    early: Files, folder: Path, by_rank: list[list[str]]
) -> tuple[bool, bool, dict[str, int], Rank0Only[SavedFiles]]:
    """Whether there are files, whether some are to come, one writer for each shared one, and all names."""
    counts = Counter(name for names in by_rank for name in names)
    writers = {name: rank for rank, names in enumerate(by_rank) for name in names if counts[name] > 1}
    in_background = frozenset(counts)
    saved = in_background.union(Changes.since(early, folder).written)
    files = SavedFiles(frozenset(early), saved, in_background)
    return bool(saved), bool(in_background), writers, Rank0Only(files)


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

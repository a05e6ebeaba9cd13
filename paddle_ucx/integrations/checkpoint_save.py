"""One save of a trainer: the library writes its files into the final folder, and a manifest commits them."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from paddle_ucx import nodes, storage
from paddle_ucx.backend import optimizers
from paddle_ucx.checkpoint import audit, manifest
from paddle_ucx.checkpoint.commit import PendingCheckpoint
from paddle_ucx.checkpoint.formats import stage_pickles
from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.io.checksums import Checksums
from paddle_ucx.checkpoint.io.snapshot import Snapshot
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.distributed.coordinator import current_coordinator, require_same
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

# Runs on each disk's leader, and gives the argument of `PendingCheckpoint.begin_in_place`.
EarlyNames = Callable[[], Mapping[str, str]]

TASK = "saving"
_log = logging.getLogger("paddle_ucx")


@dataclass(frozen=True)
class SaveRequest:
    """A call of the trainer's `_save_checkpoint`, which can be repeated."""

    folder: Path
    disks: nodes.Disks
    write: Callable[[], object]
    after_commit: Callable[[], None]  # a collective call, for a commit on the save's thread
    background: bool
    overlap: bool


@dataclass(frozen=True)
class WrittenCheckpoint:
    """A checkpoint between the trainer's save and the rotation."""

    request: SaveRequest
    files: SavedFiles | None  # on a leader, those of its disk
    pending: PendingCommit | None  # if it goes on in the background; otherwise it is committed
    manifest: Manifest | None = None  # on a leader, if it is committed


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
        begun = _begin(attachment.trainer, request, early_files, cleanup)
        try:
            return current.run_library(cleanup), current.complete(begun, cleanup)
        except BaseException:
            # If other ranks or processes may still be writing, the next save clears the folder.
            if (
                begun
                and current_coordinator().world_size == 1
                and not current.writes.names
                and in_flight.is_idle()
            ):
                with suppress(UcxError):
                    begun.transaction.abandon()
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

    def complete(self, begun: _Begun | None, cleanup: ExitStack) -> WrittenCheckpoint | None:
        """Add our files and commit, or leave that to the save's thread."""
        coordinator, request, folder, snapshot = (
            current_coordinator(),
            self._request,
            self._folder,
            self._snapshot,
        )
        is_async, self._left_to_others, coming = coordinator.scatter(
            TASK,
            lambda: self.writes.names + (self._ours.names if self._ours else []),
            partial(_survey, request.disks),
        )
        by_library = coordinator.run(TASK, lambda: begun and _saved_files(begun.early_files, folder, coming))
        if not coordinator.any(TASK, bool(by_library and by_library.saved)):
            _log.warning("The trainer wrote nothing to %s, so this save is left to the library.", folder)
            coordinator.run(TASK, lambda: begun.transaction.abandon() if begun else None)
            return None
        self._described = self._by_ranks.describe(snapshot)
        coordinator.run(TASK, lambda: self._data.write(request.folder))
        self._write_state = self._state.describe(folder, snapshot)
        if not snapshot:
            self._write_our_files()
        files, sizes = coordinator.run(
            TASK, lambda: _with_ours(by_library, folder, is_async) if by_library else (None, {})
        )
        assigned = coordinator.scatter(
            TASK, lambda: (list(self._sums), sizes), partial(_assign, request.disks)
        )
        commit = partial(self._commit, begun, assigned + self.writes.names)
        if not (is_async or snapshot):
            return WrittenCheckpoint(request, files, None, commit("commit"))

        def finish(order: Order) -> None:
            if snapshot:
                current_coordinator().run(TASK, snapshot.complete)
                self._write_our_files()
            commit(order)
            if order == "commit":
                request.after_commit()

        pending = PendingCommit(finish, cleanup)
        if snapshot:
            pending.release()
            snapshot.wait_if_unguarded()
        return WrittenCheckpoint(request, files, pending)

    def _write_our_files(self) -> None:
        coordinator = current_coordinator()
        self._sums, parts = self._write_state()
        if ours := self._ours:
            names = [name for name in ours.names if name not in self._left_to_others]
            self._sums = self._sums | coordinator.run(TASK, lambda: ours.write(names))
            coordinator.run(TASK, ours.write_marks)

        def is_finite() -> bool:
            return ours.are_finite() if ours and self._is_finite is None else bool(self._is_finite)

        _write_stage_indexes(self._request.disks, self._folder)
        job = describe_job.gather(coordinator, self._job)
        are_finite = coordinator.reduce(TASK, is_finite, all)
        tables = self._by_ranks.tables(self._described).get() or {}
        self._manifest_fields = job and job._asdict(), are_finite, parts | tables

    def _commit(self, begun: _Begun | None, unchecked: list[str], order: Order) -> Manifest | None:
        """Only the leaders get the manifest."""
        coordinator, disks, committed = current_coordinator(), self._request.disks, list[Manifest]()

        def checksum() -> dict[str, Checksums]:
            self.writes.wait()
            if order != "cancel":
                self._sums = self._sums | audit.sync_and_checksum(self._folder, unchecked)
            return self._sums if disks.is_shared and order != "cancel" else {}

        def commit(by_rank: list[dict[str, Checksums]]) -> None:
            if begun and disks.is_shared and order != "cancel":
                committed.append(begun.transaction.commit(checksums.merged(by_rank), *self._manifest_fields))

        is_hurried = order == "commit if the others come soon"
        coordinator.reduce("committing a save", checksum, commit, best_effort=is_hurried)
        if disks.is_shared or order == "cancel":
            return next(iter(committed), None)
        nodes.commit(disks, begun.transaction if begun else None, self._sums, *self._manifest_fields)
        return disks.run_on_leaders(TASK, lambda: manifest.read(self._folder))


def _write_stage_indexes(disks: nodes.Disks, folder: Path) -> None:
    """A collective call, once all have written. Each leader reads the headers on its own disk."""

    def write(by_rank: list[Any]) -> None:
        described = disks.of_leaders(by_rank)
        if None not in described:
            stage_pickles.write_indexes(
                folder, {name: file for disk in described for name, file in disk.items()}
            )

    current_coordinator().reduce(
        TASK, lambda: stage_pickles.describe(folder) if disks.is_leader else None, write
    )


def _begin(
    trainer: Trainer, request: SaveRequest, early_files: EarlyNames, cleanup: ExitStack
) -> _Begun | None:
    """Each disk's leader gets a transaction."""
    path = request.folder

    def check_model() -> str:
        job_checks.require_loaded(trainer)
        return path.name

    def begin() -> _Begun:
        transaction = cleanup.enter_context(closing(PendingCheckpoint(path)))
        transaction.begin_in_place(early_files())
        return _Begun(transaction, audit.files_in(path))

    current_coordinator().reduce(TASK, check_model, partial(require_same, "the checkpoint to save"))
    return request.disks.run_on_leaders(TASK, begin)


def _survey(disks: nodes.Disks, by_rank: list[list[str]]) -> list[tuple[bool, list[str], list[str]]]:
    """Whether files are to come, those of a rank's that another writes, and for a leader all on its disk."""
    writers = {name: rank for rank, names in enumerate(by_rank) for name in names}
    coming = disks.to_leaders([sorted(set().union(*lists)) for lists in disks.by_node(by_rank)], [])
    return [
        (bool(writers), [name for name in names if writers[name] != rank], coming[rank])
        for rank, names in enumerate(by_rank)
    ]


def _saved_files(early: Files, folder: Path, coming: list[str]) -> SavedFiles:
    in_background = frozenset(coming)
    return SavedFiles(
        frozenset(early), in_background.union(Changes.since(early, folder).written), in_background
    )


def _with_ours(files: SavedFiles, folder: Path, is_async: bool) -> tuple[SavedFiles, dict[str, int]]:
    """`files` with ours added, and the sizes of those that are finished."""
    present = audit.files_in(folder)
    # An async save's commit takes the files that `on_save` may still rewrite.
    sizes = {
        name: present[name].size
        for name in present.keys() - files.in_background
        if not (is_async and callback_files.may_be_rewritten(name))
    }
    return replace(files, saved=files.saved | (present.keys() - files.early)), sizes


def _assign(disks: nodes.Disks, by_rank: list[tuple[list[str], dict[str, int]]]) -> list[list[str]]:
    """For each rank, some of the finished files on its disk that have no checksums yet."""
    by_node = []
    for sent in disks.by_node(by_rank):
        known = set().union(*(names for names, _ in sent))
        sizes = {name: size for name, size in sent[0][1].items() if name not in known}
        by_node.append(iter(audit.assign_files_to_ranks(sizes, len(sent))))
    return [next(by_node[node]) for node in disks.node_of_rank]

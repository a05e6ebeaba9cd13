"""Committing a checkpoint: its manifest, and its place among the checkpoints of its run."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from paddle_ucx import storage
from paddle_ucx._util.jsontext import Json
from paddle_ucx.checkpoint import audit, history, manifest
from paddle_ucx.checkpoint.io.checksums import Checksums
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.checkpoint.replacing import OldFiles
from paddle_ucx.storage import placements
from paddle_ucx.storage.names import STEP_FOLDER
from paddle_ucx.storage.transaction import Transaction


class PendingCheckpoint:
    """One save of a checkpoint, from `stage` or `begin_in_place` to `commit`. `close` must follow."""

    def __init__(self, path: Path, is_in_run: bool = True) -> None:
        """Unless it `is_in_run`, it takes no place among its neighbors, and abandons none."""
        self._is_in_run = is_in_run
        self.folder = storage.real_path(path.absolute())
        # A checkpoint-N that is a link to another disk is still ordered among its neighbors.
        self._ordered_as = path.absolute() if STEP_FOLDER.fullmatch(path.name) else self.folder
        self._transaction: Transaction
        self._cleanup = ExitStack()

    def stage(self, overwrite: bool) -> Path:
        """A new folder to write in, beside `folder` or inside it."""
        begun = placements.begin(self.folder, partial(OldFiles, overwrite=overwrite))
        self._transaction = self._cleanup.enter_context(closing(begun))
        return begun.staging

    def begin_in_place(self, early_files: Mapping[str, str]) -> None:
        """For a writer that knows only the final folder. See `placements.InPlace`."""
        begun = placements.InPlace(self.folder, partial(OldFiles, overwrite=True), early_files)
        self._transaction = self._cleanup.enter_context(closing(begun))

    def commit(
        self,
        sums: Mapping[str, Checksums],
        job: Mapping[str, Json] | None = None,
        finite: bool | None = None,
        parts: Mapping[str, Json] | None = None,
    ) -> Manifest:
        """`sums` are those of files that are synced. Any other file is synced and read here."""
        staging = self._transaction.staging
        self._transaction.require_lock()
        record = history.next_commit(self._ordered_as, finite) if self._is_in_run else None
        if record and record.abandoned:
            manifest.ROLLBACK_FORMAT.write(staging / manifest.ROLLBACK, record._asdict())
        files = audit.complete_checksums(staging, sums)
        new = Manifest(
            staging, files, record, dict(job) if job else None, dict(parts or {}), self._transaction.save_id
        )
        folder = self._transaction.commit(
            lambda directory: manifest.encode(replace(new, directory=directory)), files
        )
        if self._is_in_run:
            history.note_commit(self._ordered_as)
        return replace(new, folder=folder)

    def abandon(self) -> None:
        """Put back what the folder held before, once nothing writes to it any more."""
        self._transaction.abandon()

    def close(self) -> None:
        self._cleanup.close()


def backed_up(committed: Manifest) -> AbstractContextManager[None]:
    return placements.backed_up(committed.folder, committed.files)

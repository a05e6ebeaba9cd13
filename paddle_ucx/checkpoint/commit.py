"""Committing a checkpoint: its manifest, and its place among the checkpoints of its run."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from paddle_ucx import storage
from paddle_ucx._util.jsontext import Json
from paddle_ucx.checkpoint import audit, history, manifest
from paddle_ucx.checkpoint.io.checksums import Checksums
from paddle_ucx.checkpoint.manifest import CommitRecord, Manifest, NodeLocal
from paddle_ucx.checkpoint.replacing import OldFiles
from paddle_ucx.storage import lookup, placements
from paddle_ucx.storage.names import MANIFEST, STEP_FOLDER, previous_of
from paddle_ucx.storage.transaction import EncodeManifest, Transaction


class PendingCheckpoint:
    """One save of a checkpoint, from `stage` or `begin_in_place` to `commit`. `close` must follow."""

    def __init__(self, path: Path, is_in_run: bool = True) -> None:
        """Unless it `is_in_run`, it takes no place among its neighbors, and abandons none."""
        self._is_in_run = is_in_run
        self._original: CommitRecord | None = None
        self.folder = storage.real_path(path.absolute())
        # A checkpoint-N that is a link to another disk is still ordered among its neighbors.
        self._ordered_as = path.absolute() if STEP_FOLDER.fullmatch(path.name) else self.folder
        self._transaction: Transaction
        self._cleanup = ExitStack()

    @property
    def staging(self) -> Path:
        return self._transaction.staging

    @property
    def save_id(self) -> str:
        return self._transaction.save_id

    @property
    def output_dir(self) -> Path:
        return self._ordered_as.parent

    def stage(self, overwrite: bool) -> Path:
        """A new folder to write in, beside `folder` or inside it."""
        begun = placements.begin(self.folder, partial(OldFiles, overwrite=overwrite))
        self._transaction = self._cleanup.enter_context(closing(begun))
        return begun.staging

    def begin_in_place(self, early_files: Mapping[str, str]) -> None:
        """For a writer that knows only the final folder. See `placements.InPlace`."""
        begun = placements.InPlace(self.folder, partial(OldFiles, overwrite=True), early_files)
        self._transaction = self._cleanup.enter_context(closing(begun))

    def note_original(self, record: CommitRecord) -> None:
        """For a copy of a checkpoint, which keeps that one's number and origin."""
        self._original = record
        history.note_copy(self.output_dir, record.sequence - 1, None)

    def commit(
        self,
        sums: Mapping[str, Checksums],
        job: Mapping[str, Json] | None = None,
        finite: bool | None = None,
        parts: Mapping[str, Json] | None = None,
    ) -> Manifest:
        """`sums` are those of files that are synced. Any other file is synced and read here."""
        new = self._described(job, finite, parts, None)
        new = replace(
            new, files=audit.complete_checksums(self.staging, sums), node_local=self._continued_series()
        )
        folder = self._publish(
            lambda directory: manifest.encode(replace(new, directory=directory)), new.files
        )
        return replace(new, folder=folder)

    def stage_manifest(
        self,
        files: Mapping[str, Checksums],
        job: Mapping[str, Json] | None,
        finite: bool | None,
        parts: Mapping[str, Json] | None,
        entries: list[history.Entry],
        node_local: NodeLocal,
    ) -> Manifest:
        """Write the manifest of a checkpoint on several disks, whose `files` and `entries` these are."""
        new = self._described(job, finite, parts, entries)
        rollback = [manifest.ROLLBACK] if new.commit and new.commit.abandoned else []
        new = replace(
            new, files={**files, **audit.compute_checksums(self.staging, rollback)}, node_local=node_local
        )
        manifest.write(new)
        return new

    def commit_as_staged(self) -> None:
        """On each of those disks, once that manifest has been copied to it."""
        content = storage.read_bytes(self.staging / MANIFEST)
        self._publish(lambda _: content, audit.files_in(self.staging))

    def abandon(self) -> None:
        """Put back what the folder held before, once nothing writes to it any more."""
        self._transaction.abandon()

    def close(self) -> None:
        self._cleanup.close()

    def _described(
        self,
        job: Mapping[str, Json] | None,
        finite: bool | None,
        parts: Mapping[str, Json] | None,
        entries: list[history.Entry] | None,
    ) -> Manifest:
        """All but its files, to which this may add one."""
        self._transaction.require_lock()
        record = history.next_commit(self._ordered_as, finite, entries) if self._is_in_run else None
        record = record and record._replace(origin=self.save_id)
        if record and self._original:
            record = record._replace(origin=self._original.origin, follows=self._original.follows)
        if record and record.abandoned:
            manifest.write_rollback(self.staging, record)
        return Manifest(self.staging, {}, record, dict(job) if job else None, dict(parts or {}), self.save_id)

    def _continued_series(self) -> NodeLocal | None:
        """Nodes that come back to a job with one disk must know that their save is the older one."""
        for folder in () if storage.is_networked(self.folder) else (self.folder, previous_of(self.folder)):
            if record := manifest.node_local_in(lookup.manifest_head(folder)):
                return NodeLocal(1, record.series, record.generation + 1)
        return None

    def _publish(self, encode: EncodeManifest, names: Collection[str]) -> Path:
        folder = self._transaction.commit(encode, names)
        if self._is_in_run:
            history.note_commit(self._ordered_as)
        return folder


def backed_up(committed: Manifest) -> AbstractContextManager[None]:
    return placements.backed_up(committed.folder, committed.files)

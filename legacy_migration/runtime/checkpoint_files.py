"""Which files make up an Engine's checkpoint, and how a save replaces them.

Ranks cannot wait for each other here: old jobs call `save` on rank 0 alone, or on disks that are not shared.
So each rank commits its three files by itself, under a save id that all ranks derive alike. It keeps the
files that it replaced as hidden backups, until some rank sees that the new save is complete. Until then, a
load finds the previous save among the backups and the files that have not been replaced yet.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from legacy_migration.errors import MigrationError
from legacy_migration.runtime import checkpoint_format
from legacy_migration.runtime.checkpoint_format import NO_SAVE_ID, SAVE_ID, Manifest, RankState
from paddle_ucx import storage
from paddle_ucx.errors import ExplainedError
from paddle_ucx.storage.file_set import FileSetTransaction

_KINDS = PARAMETERS, OPTIMIZER, MANIFEST = "params", "opt", "attr"
_BACKUP_PREFIX = ".ucx-replaced."


class FileName(NamedTuple):
    """The parts of a file's name after the prefix."""

    rank: int
    kind: str
    backup_of: str | None = None  # a save id; None for a file under 2.6's name


class RankFiles(NamedTuple):
    """One rank's files of one save."""

    rank: int
    manifest: Manifest
    is_backup: bool


class CheckpointFiles:
    """The files of all ranks and saves under one prefix. It reads each manifest once."""

    def __init__(self, path: str | os.PathLike[str], with_optimizer: bool = True) -> None:
        """Without the optimizer, a save is complete once its weights are."""
        prefix = storage.as_path(path) if storage.is_path(path) else None
        if (
            prefix is None
            or not os.path.basename(path)
            or (storage.is_url(prefix) and prefix.parent == prefix)
        ):
            remedy = "Give a folder and the start of the files' names"
            raise MigrationError(repr(path), "it names no file", remedy)
        self.prefix, self._with_optimizer = prefix, with_optimizer
        self._manifests: dict[FileName, Manifest | None] = {}

    def path(self, file: FileName) -> Path:
        if file.backup_of is None:
            return self.prefix.with_name(f"{self.prefix.name}_dist{file.rank}.pd{file.kind}")
        return self.prefix.with_name(f"{_BACKUP_PREFIX}{file.backup_of}.{self._label(file.rank)}.{file.kind}")

    def names(self) -> list[FileName]:
        folder, stem = self.prefix.parent, re.escape(self.prefix.name)
        rank, kind = r"(?P<rank>0|[1-9]\d*)", f"(?P<kind>{'|'.join(_KINDS)})"
        current = re.compile(rf"{stem}_dist{rank}\.pd{kind}")
        backup = re.compile(rf"{re.escape(_BACKUP_PREFIX)}(?P<id>{SAVE_ID.pattern})\.{stem}\.{rank}\.{kind}")
        return [
            FileName(int(match["rank"]), match["kind"], match.groupdict().get("id"))
            for name in (storage.names_in(folder) if storage.is_folder(folder) else ())
            if (match := current.fullmatch(name) or backup.fullmatch(name))
        ]

    def current(self, rank: int) -> RankFiles | None:
        """The files under 2.6's names, if they are committed."""
        manifest = self._manifest(FileName(rank, MANIFEST))
        return manifest and RankFiles(rank, manifest, is_backup=False)

    def find(self, rank: int, save_id: str) -> RankFiles | None:
        # In the order in which files move, so that a save that runs meanwhile cannot hide them.
        if (files := self.current(rank)) and files.manifest.save_id == save_id:
            return files
        manifest = self._manifest(FileName(rank, MANIFEST, save_id))
        return manifest and RankFiles(rank, manifest, is_backup=True)

    def data_path(self, files: RankFiles, kind: str) -> Path:
        """A killed save may have moved a file to its backup name, and not yet its manifest."""
        current = self.path(FileName(files.rank, kind))
        backup = self.path(FileName(files.rank, kind, files.manifest.save_id))
        return (
            backup if files.is_backup or (not storage.exists(current) and storage.exists(backup)) else current
        )

    def first_missing_rank(self, save_id: str, with_backups: bool = True) -> int | None:
        """None for a complete save: one with rank 0's files, and those of every rank that they require."""
        pending, seen = [0], {0}
        for rank in pending:
            files = self.find(rank, save_id)
            if files is None or (files.is_backup and not with_backups):
                return rank
            listed = files.manifest.required_ranks if self._with_optimizer else files.manifest.weight_ranks
            required = set(listed or ()) - seen
            pending += sorted(required)
            seen |= required
        return None

    def save_ids(self) -> Iterator[str]:
        """Of the saves that rank 0 has files of, newest first."""
        if files := self.current(0):
            yield files.manifest.save_id
        backups = {name.backup_of for name in self.names() if name.backup_of and name.rank == 0}
        yield from sorted(backups, key=lambda save_id: (save_id != NO_SAVE_ID, save_id), reverse=True)

    def commit(self, rank: int, world_size: int, state: RankState, manifest: Manifest) -> None:
        """Replace this rank's files."""
        replaced = None
        with suppress(ExplainedError):  # damaged old files must not stop a save
            replaced = self.current(rank)
            if replaced:
                self._delete_unneeded_backups(replaced)
        replaced_id = replaced.manifest.save_id if replaced else NO_SAVE_ID
        paths = {kind: self.path(FileName(rank, kind)) for kind in _KINDS}
        contents = {paths[PARAMETERS].name: state.parameters, paths[OPTIMIZER].name: state.optimizer_state}
        backups = {paths[kind].name: self.path(FileName(rank, kind, replaced_id)).name for kind in _KINDS}
        with closing(FileSetTransaction(paths[MANIFEST], backups, self._label(rank))) as transaction:
            for name, arrays in contents.items():
                pieces = checkpoint_format.encode(arrays, manifest.save_id)
                with closing(storage.create(transaction.staging / name, sum(map(len, pieces)))) as file:
                    file.write(pieces, 0)
                    file.finish()
            transaction.commit(lambda _: checkpoint_format.encode_manifest(manifest), contents)
        self._manifests.clear()
        with suppress(ExplainedError, OSError):  # the save is committed, and the next one tries again
            required = replaced.manifest.required_ranks if replaced else None
            # No load needs a second copy of this save, or the old files of a mere replica.
            if replaced_id == manifest.save_id or (required is not None and rank not in required):
                self._delete(FileName(rank, kind, replaced_id) for kind in _KINDS)
            self._delete_older_saves(manifest.save_id, world_size)

    def _delete_unneeded_backups(self, current: RankFiles) -> None:
        """Without this they would pile up on a disk that is not shared, where no save is ever complete."""

        def is_needed(save_id: str) -> bool:
            if save_id == current.manifest.save_id:  # see `data_path`
                return True
            is_complete = self.first_missing_rank(save_id) is None
            return is_complete and self.first_missing_rank(current.manifest.save_id) is not None

        names = [name for name in self.names() if name.rank == current.rank]
        self._delete(name for name in names if name.backup_of and not is_needed(name.backup_of))

    def _delete_older_saves(self, save_id: str, world_size: int) -> None:
        """Once this save is complete, delete all backups and the files of ranks that the job lacks."""
        # Listed first: what a faster rank's next save adds later is not older.
        stale = [
            name for name in self.names() if name.rank >= world_size or name.backup_of not in (None, save_id)
        ]
        if stale and self.first_missing_rank(save_id, with_backups=False) is None:
            self._delete(stale)

    def _delete(self, names: Iterable[FileName]) -> None:
        """Manifests first, so that none is left without its files."""
        for name in sorted(names, key=lambda name: name.kind != MANIFEST):
            storage.delete(self.path(name))

    def _manifest(self, file: FileName) -> Manifest | None:
        if file not in self._manifests:
            path = self.path(file)
            before = storage.status(path, follow_links=False)
            try:
                self._manifests[file] = checkpoint_format.read_manifest(path) if before else None
            except MigrationError:
                if storage.status(path, follow_links=False) == before:
                    raise
                self._manifests[file] = None  # its rank is saving, and has just moved it
        return self._manifests[file]

    def _label(self, rank: int) -> str:
        """For hidden names. Paddle 2.6 would load any that contained `{prefix}_dist{rank}.pdparams`."""
        return f"{self.prefix.name}.{rank}"

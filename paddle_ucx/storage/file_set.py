"""The transaction for a few named files in a shared folder, as the legacy Engine saves them."""

import os
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from paddle_ucx.storage.lock import Lock
from paddle_ucx.storage.operations import delete, exists, link_or_copy, make_folder, sync_folder
from paddle_ucx.storage.registry import is_local, storage_for
from paddle_ucx.storage.transaction import EncodeManifest, Transaction, locked

_STAGING_PREFIX = ".ucx-staging."


class FileSetTransaction(Transaction):
    """A save that replaces a manifest and its files, and touches nothing else in their folder.

    The old files get their `backup_names`, and keep them until the caller deletes them. Manifests move last.
    So after a kill, a manifest's file has its usual name or else its backup name.
    """

    def __init__(self, manifest: Path, backup_names: Mapping[str, str], label: str) -> None:
        """`label` tells this set from the folder's others, in the names of its lock and staging folder."""
        self.manifest_name, self._backup_names, self._label = manifest.name, backup_names, label
        super().__init__(manifest.parent)

    def _claim(self) -> AbstractContextManager[Lock | None]:
        """Locks only this set, since other ranks save into the folder at the same time."""
        return locked(self.folder / self._label)

    def _begin(self) -> Path:
        staging = self.folder / (_STAGING_PREFIX + self._label)
        _clear(staging)
        make_folder(staging)
        self._cleanup.callback(_clear, staging)
        return staging

    def _publish(self, manifest: EncodeManifest, names: Collection[str]) -> Path:
        if exists(old_manifest := self.folder / self.manifest_name):
            for name in names:
                if exists(self.folder / name):
                    _back_up(self.folder / name, self.folder / self._backup_names[name])
            _move(old_manifest, self.folder / self._backup_names[self.manifest_name])
            sync_folder(self.folder)
        for name in names:
            _move(self.staging / name, self.folder / name)
        sync_folder(self.folder)  # or a power cut could leave the new manifest with the old files
        _move(self.staging / self.manifest_name, self.folder / self.manifest_name)
        sync_folder(self.folder)
        return self.folder


def _clear(staging: Path) -> None:
    with suppress(FileNotFoundError):
        storage_for(staging).delete_folder(staging)


def _back_up(file: Path, backup: Path) -> None:
    """By a hard link if possible: scripts start anew when they find no file under the usual name."""
    if is_local(file):
        delete(backup)
        with suppress(OSError):
            os.link(file, backup, follow_symlinks=False)
            return
    _move(file, backup)


def _move(source: Path, target: Path) -> None:
    if is_local(source):
        source.replace(target)
    else:
        delete(target)
        link_or_copy(source, target)
        delete(source)

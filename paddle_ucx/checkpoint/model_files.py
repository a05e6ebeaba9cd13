"""Committing a model into a folder that stays in use, such as a trainer's output folder.

Such a folder cannot be replaced: it holds checkpoints and open logs. The model is committed in a hidden
folder inside it, and its files are then linked into place while the folder is marked unfinished.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from paddle_ucx import disk
from paddle_ucx.checkpoint import access, audit, filenames, manifest, replacing
from paddle_ucx.checkpoint.checksums import Checksums
from paddle_ucx.checkpoint.commit import Transaction
from paddle_ucx.checkpoint.files import exists, is_folder
from paddle_ucx.checkpoint.locate import names_in
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.checkpoint.removal import discard
from paddle_ucx.errors import CheckpointError


class ModelTransaction:
    """One save of a model into `folder`. Write into `staging`, then `commit`. `close` must follow."""

    def __init__(self, folder: Path) -> None:
        self._folder = Path(os.path.realpath(folder))
        self._transaction = Transaction(self._folder / manifest.NEW_MODEL)
        try:
            self.staging = self._transaction.stage(overwrite=True)
        except BaseException:
            self.close()
            raise

    def commit(self, sums: Mapping[str, Checksums], job: dict[str, Any] | None) -> None:
        """`sums` are of files that are synced."""
        folder, written = self._folder, list(audit.files_in(self.staging))
        if not written:
            return  # a subclass has saved in a place of its own
        old, present = manifest.read_or_empty(folder), _model_files(folder)
        roles = set(map(filenames.role_of, written)) - {None}
        stale = [name for name in present if name in written or filenames.role_of(name) in roles]
        replaced = [name for name in written if exists(folder / name)]
        if manifest.has_training_state(folder):
            self._require_same_weights(old, written)
            return
        if protected := access.first_protected(folder, {*stale, *replaced}, whole=False):
            raise CheckpointError(
                protected, "it is write-protected", "Save to another folder, or make it writable (chmod u+w)"
            )
        for name in written:
            if name in replaced:
                access.copy(folder / name, self.staging / name)
            elif stale and filenames.has_tensors(name):
                access.copy(folder / stale[0], self.staging / name)
        # A base model may lie beside its adapter, and a file that a manifest omits is not read.
        kept = [name for name in present if name not in stale]
        others = audit.measure(folder, [name for name in kept if name not in old.files])
        others |= {name: old.files[name] for name in kept if name in old.files}
        new = self._transaction.commit(sums, job)
        self._publish(new._replace(files={name: new.files[name] for name in written}), stale, others)

    def close(self) -> None:
        self._transaction.close()

    def _publish(self, new: Manifest, stale: list[str], others: dict[str, Checksums]) -> None:
        folder = self._folder
        disk.replace(folder / manifest.UNFINISHED, b"")
        # The libraries know no such mark. They raise for as long as the configuration is absent.
        configs = list(filter(filenames.is_model_config, new.files))
        for name in *configs, *stale, *new.files, filenames.LOADERS_CACHE:
            (folder / name).unlink(missing_ok=True)
        for inner in {(folder / name).parent for name in stale} - {folder}:
            with suppress(OSError):
                inner.rmdir()
        in_order = sorted(new.files, key=lambda name: (name in configs, ".index." in name))
        replacing.link_all(new.folder, folder, {name: name for name in in_order})
        for inner in {(folder / name).parent for name in new.files}:
            disk.sync_folder(inner)
        manifest.write(new._replace(folder=folder, files=others | new.files))
        (folder / manifest.UNFINISHED).unlink()
        disk.sync_folder(folder)
        discard(new.folder)
        for leftover in folder.glob(".ucx_*.tmp"):  # of a save that was killed
            leftover.unlink()

    def _require_same_weights(self, old: Manifest, written: list[str]) -> None:
        """Other weights would not belong to the optimizer's state that is there."""
        sums = audit.measure(self.staging, filter(filenames.has_tensors, written))
        if any(old.files.get(name) != new for name, new in sums.items()):
            raise CheckpointError(
                self._folder,
                "it is a checkpoint to resume from, and has other weights than the model",
                "Save the model to a folder of its own",
            )


def _model_files(folder: Path) -> list[str]:
    """Without a walk through the checkpoints that lie there."""
    names = [name for name in names_in(folder) if not is_folder(folder / name)]
    if is_folder(folder / "model_state"):
        names += audit.files_in(folder / "model_state", "model_state/")
    return list(filter(filenames.role_of, names))

"""What becomes of the files in a folder that a save replaces: the old state goes, and the rest stays."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from paddle_ucx import disk
from paddle_ucx.checkpoint import access, audit, filenames, manifest, removal
from paddle_ucx.checkpoint.files import exists, is_folder
from paddle_ucx.checkpoint.locate import is_part_file
from paddle_ucx.errors import CheckpointError, UnavailableError, some_of


class OldContent:
    """The files of a folder that is about to be replaced."""

    def __init__(self, folder: Path, overwrite: bool) -> None:
        """With `overwrite`, weights that this package did not commit count as old state too."""
        if not is_folder(folder):
            raise CheckpointError(folder, "it is a file, and a checkpoint is a folder", "Choose another name")
        self._folder, self._overwrite = folder, overwrite or exists(folder / manifest.UNFINISHED)
        self._is_ours = manifest.is_ours(folder)
        self._committed = _committed_files(folder)
        self._names = list(audit.files_in(folder))

    def require_replaceable(self) -> None:
        folder = self._folder
        if removal.first_mount(folder) or Path.cwd().is_relative_to(folder):
            raise CheckpointError(
                folder,
                "a save replaces its folder, and this one holds a mount point or the working directory",
                "Save to a folder inside it, such as checkpoint-100",
            )
        if foreign := self._foreign_weights():
            raise CheckpointError(
                folder,
                f"it holds weights that paddle-ucx did not save: {some_of(foreign)}",
                "Save to another folder, or pass overwrite=True to delete them",
            )
        if protected := access.first_protected(folder, filter(filenames.is_state, self._names)):
            raise CheckpointError(
                protected, "it is write-protected", "Save to another folder, or make it writable (chmod u+w)"
            )

    def pass_access_on(self, old: Path, new: Path, names: list[str]) -> None:
        """Give the new files, and then their folder, the access of those that they replace."""
        present = {*self._names, *([manifest.NAME] if exists(old / manifest.NAME) else ())}
        weights = next(
            (name for name in self._names if self._is_state(name) and filenames.has_tensors(name)), ""
        )
        for name in names:
            if template := name if name in present else weights:
                access.copy(old / template, new / name)
        for inner in {parent for name in names for parent in Path(name).parents[:-1]}:
            if is_folder(old / inner):
                access.copy(old / inner, new / inner)
        access.copy(old, new)

    def carry_over(self, old: Path, new: Path, prefix: str = "") -> None:
        """Link what is to stay, such as a tokenizer, into the new folder."""
        for entry in list(os.scandir(old)):
            name, source, target = prefix + entry.name, old / entry.name, new / entry.name
            if not entry.is_dir(follow_symlinks=False):
                if not self._is_state(name) and not os.path.lexists(target):
                    _link_or_copy(source, target)
            elif not self._is_state(f"{name}/"):
                if is_new := not os.path.lexists(target):
                    target.mkdir(0o700)
                if target.is_dir():
                    self.carry_over(source, target, f"{name}/")
                if is_new and os.listdir(source) and not os.listdir(target):
                    target.rmdir()
                elif is_new:
                    access.copy(source, target)
        disk.sync_folder(new)

    def _is_state(self, name: str) -> bool:
        if filenames.is_model_config(name):  # beside other weights, it would have a library read them wrongly
            return name in (self._committed or ()) or (
                self._overwrite and any(map(filenames.has_tensors, self._names))
            )
        if name in (self._committed or ()):
            return not filenames.is_editable(name)
        if self._overwrite:
            return filenames.is_state(name) or filenames.has_tensors(name)
        return self._is_ours and filenames.is_state(name)

    def _foreign_weights(self) -> list[str]:
        if self._overwrite:
            return []
        if self._committed is None and self._is_ours:  # its manifest is damaged, so only the names tell
            is_trainers = "ucx_data_0.json" in self._names
            others = (name for name in self._names if not is_part_file(Path(name).name))
            return [] if is_trainers else list(filter(filenames.is_tensor_state, others))
        if self._committed is None:
            return list(filter(filenames.has_tensors, self._names))
        # Under any other name they are no part of a checkpoint, and stay.
        return [
            name for name in self._names if name not in self._committed and filenames.is_tensor_state(name)
        ]


def link_all(old: Path, new: Path, targets: Mapping[str, str]) -> None:
    for name, target in targets.items():
        (new / target).parent.mkdir(parents=True, exist_ok=True)
        _link_or_copy(old / name, new / target)


def _committed_files(folder: Path) -> set[str] | None:
    try:
        listing = manifest.read(folder)
    except UnavailableError:
        raise
    except CheckpointError:
        return None  # a job that has gone back past a damaged checkpoint saves that step again
    return set(listing.files) if listing else None


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)
        if not target.is_symlink():
            access.copy(source, target)
            disk.sync(target)

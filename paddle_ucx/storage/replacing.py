"""What becomes of a folder that a save replaces: the old state goes, and other files and its access stay."""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Protocol, TypeAlias

from paddle_ucx.errors import CheckpointError
from paddle_ucx.storage import access
from paddle_ucx.storage.lookup import files_folder, replaceable_subfolders
from paddle_ucx.storage.names import MANIFEST, UNCOMMITTED
from paddle_ucx.storage.operations import (
    delete,
    exists,
    is_folder,
    link_or_copy,
    make_folder,
    names_in,
    status,
    sync_folder,
)
from paddle_ucx.storage.registry import is_local


class OldContent(Protocol):
    """A checkpoint format's view of the files in a folder, by their paths within it."""

    files: Collection[str]
    protectable: Collection[str]  # if one of these is read-only, the save is refused
    weights: str | None  # new files that replace no other get this one's access

    def is_state(self, name: str) -> bool:
        """Whether it goes with the old checkpoint. A subfolder's name ends with a slash."""


# Raises if the folder holds something that must not be replaced.
Examine: TypeAlias = Callable[[Path], OldContent]


class ReplacedFolder:
    """A folder that a save is replacing. It may be renamed, so the methods take its current path."""

    def __init__(self, folder: Path, examine: Examine) -> None:
        if not is_folder(folder):
            raise CheckpointError(folder, "it is a file, and a checkpoint is a folder", "Choose another name")
        subfolder = files_folder(folder)
        self._directory = subfolder.name if subfolder != folder and is_folder(subfolder) else ""
        self._contents = {name: examine(folder / name) for name in dict.fromkeys([self._directory, ""])}
        self._skipped = {UNCOMMITTED, *(path.name for path in replaceable_subfolders(folder))}
        for name, content in self._contents.items():
            access.require_writable(folder / name, content.protectable, recursive=True)

    def pass_access_on(self, old: Path, new: Path, names: Collection[str]) -> None:
        """Give the new files, and then their folders, the access of those that they replace."""
        if not is_local(new):
            return
        source, content = old / self._directory, self._contents[self._directory]
        present = {*content.files, *([MANIFEST] if exists(source / MANIFEST) else ())}
        for name in *names, MANIFEST:
            if template := name if name in present else content.weights:
                access.copy(source / template, new / name)
        for subfolder in {parent for name in names for parent in Path(name).parents[:-1]}:
            if is_folder(source / subfolder):
                access.copy(source / subfolder, new / subfolder)
        access.copy(source, new)

    def carry_over(self, old: Path, new: Path) -> None:
        """Link the files that stay, such as a tokenizer, into the new folder."""
        for name, content in self._contents.items():
            if name or new.parent != old:  # a folder that gets a new subfolder keeps its own files
                _carry_over(content, old / name, new, "", self._skipped)

    def delete_state(self, old: Path, keep: Collection[str] = ()) -> None:
        """For a folder that stays where it is."""
        content = self._contents[""]
        for name in content.files:
            if content.is_state(name) and name not in keep:
                delete(old / name)


def link_all(pairs: Iterable[tuple[Path, Path]]) -> None:
    """From each source to its target, in order."""
    for source, target in pairs:
        make_folder(target.parent)
        link_or_copy(source, target)


def _carry_over(
    content: OldContent, old: Path, new: Path, prefix: str, skipped: Collection[str] = ()
) -> None:
    for entry in names_in(old):
        name, source, target = prefix + entry, old / entry, new / entry
        present = None if name in content.files else status(source, follow_links=False)
        if not (present and present.kind == "folder"):
            if name not in skipped and not content.is_state(name) and not exists(target):
                link_or_copy(source, target)
        elif not content.is_state(f"{name}/") and name not in skipped:
            _carry_over_subfolder(content, source, target, f"{name}/")
    sync_folder(new)


def _carry_over_subfolder(content: OldContent, source: Path, target: Path, prefix: str) -> None:
    if exists(target):
        if is_folder(target):
            _carry_over(content, source, target, prefix)
    elif is_local(target):
        target.mkdir(0o700)
        _carry_over(content, source, target, prefix)
        if names_in(source) and not names_in(target):  # it held nothing but state
            target.rmdir()
        else:
            access.copy(source, target)
    else:
        make_folder(target)
        _carry_over(content, source, target, prefix)

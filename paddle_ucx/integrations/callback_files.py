"""What callbacks write into a checkpoint's folder, before the trainer's save and in `on_save`."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from paddle_ucx import storage
from paddle_ucx.checkpoint import audit, commit, filenames, history, manifest
from paddle_ucx.checkpoint.formats.part_names import is_part_file
from paddle_ucx.checkpoint.manifest import Manifest

Files = Mapping[str, storage.Status]
Verdict = Literal["intact", "moved", "spoiled"]

# The subfolder for a callback's file that has the name of one of the trainer's.
_ASIDE = "on_save"


@dataclass(frozen=True)
class SavedFiles:
    """The names of a checkpoint's files, by who wrote them."""

    early: frozenset[str]  # callbacks, before the save
    saved: frozenset[str]  # the trainer, and this package
    in_background: frozenset[str]  # those of `saved` that other processes write


class Changes(NamedTuple):
    """The files of a folder that were written or deleted since an earlier look."""

    written: list[str]
    deleted: list[str]

    @classmethod
    def since(cls, before: Files, folder: Path) -> "Changes":
        now = _files_at(folder)
        written = [name for name in now if now[name] != before.get(name)]
        return cls(written, [name for name in before if name not in now])

    def spoil(self, saved: Collection[str]) -> bool:
        """Whether the `saved` files no longer resume. An export deletes and overwrites the weights' files."""
        return any(name in saved and filenames.is_state(name) for name in self.deleted) or any(
            name in saved and not may_be_rewritten(name) for name in self.written
        )


class EarlyFiles:
    """A record of the output folder, which tells callbacks' files for a coming save from an older run's.

    PaddleFormers' moving average writes such files, in `on_step_end`.
    """

    def __init__(self, output_dir: Path) -> None:
        self._output_dir = output_dir
        self._existing = set(storage.names_in(output_dir) if storage.is_folder(output_dir) else ())
        # Each has at most one checkpoint, the latest.
        self._before_step: dict[str, Files] = {}
        self._saved: dict[str, SavedFiles] = {}

    def note_step(self, name: str) -> None:
        """Call it before the step that may be saved under this name."""
        if name in self._existing:
            self._before_step = {name: _files_at(self._output_dir / name)}

    def note_save(self, folder: Path, files: SavedFiles) -> None:
        self._saved = {folder.name: files}

    def in_folder(self, folder: Path) -> dict[str, str]:
        """The callbacks' files, each with its name in the coming save."""
        if folder.name in self._saved:  # the same step is saved a second time
            files, listed = self._saved[folder.name], manifest.read_or_empty(folder)
            of_other_nodes = listed.files.keys() - files.early if listed.node_local else ()
            names = [
                name for name in _files_at(folder) if name not in files.saved and name not in of_other_nodes
            ]
        elif folder.name in self._before_step:
            names = Changes.since(self._before_step[folder.name], folder).written
        else:
            is_old = folder.name in self._existing or manifest.is_ours(folder)
            names = [] if is_old else list(_files_at(folder))
        return {name: name for name in names if not name.startswith("ucx_")}


class OnSaveFiles:
    """A record of a checkpoint's files from just before `on_save`. `close` it after the review.

    Args:
        committed: The checkpoint's manifest. None while an async save is still being written.
    """

    def __init__(self, folder: Path, files: SavedFiles, committed: Manifest | None) -> None:
        self._folder, self._files, self._committed = folder, files, committed
        self._before = _files_at(folder)
        self._changes = Changes([], [])
        self._backup = ExitStack()
        # Links to thousands of files take time, so only a run's first checkpoint gets them.
        if committed and not history.has_earlier(folder):
            self._backup.enter_context(commit.backed_up(committed))

    def review(self) -> Verdict:
        """Look at what the callbacks did. If it was harmless, a committed manifest takes it in."""
        if not storage.is_folder(self._folder):
            return "moved"
        written, deleted = Changes.since(self._before, self._folder)
        if (committed := self._committed) is None:
            self._changes = Changes(
                [name for name in written if name not in self._files.in_background], deleted
            )
            # An export may also have hit the files that are still being written.
            is_export = any(map(is_part_file, self._changes.written))
            return "spoiled" if is_export or self._changes.spoil(self._files.saved) else "intact"
        sums = audit.sync_and_checksum(committed.folder, written)
        self._changes = Changes(
            [name for name in written if sums[name] != committed.files.get(name)], deleted
        )
        if self._changes.spoil(self._files.saved):
            return "spoiled"
        if self._changes.written or deleted:
            if committed.node_local:  # all nodes must have the same manifest
                return "spoiled"
            kept = {name: listed for name, listed in committed.files.items() if name not in deleted}
            manifest.write(replace(committed, files=kept | sums))
        return "intact"

    def names_in_new_save(self) -> dict[str, str]:
        """The callbacks' files, each with its name when the trainer saves again."""
        saved = self._files.saved
        names = {*self._changes.written, *(self._files.early - saved)}.difference(self._changes.deleted)
        clashing = {
            name
            for name in names
            if name.startswith("ucx_") or (name in saved and not may_be_rewritten(name))
        }
        if clashing:  # an export's files stay together
            clashing.update(filter(is_part_file, names))
        return {name: f"{_ASIDE}/{name}" if name in clashing else name for name in names}

    def close(self) -> None:
        self._backup.close()


def may_be_rewritten(name: str) -> bool:
    """Whether a callback's version of the trainer's file is as good as the trainer's."""
    return not filenames.is_state(name) or name in (*filenames.TRAINER_STATES, filenames.TRAINING_ARGUMENTS)


def _files_at(folder: Path) -> Files:
    return audit.files_in(folder) if storage.is_folder(folder) else {}

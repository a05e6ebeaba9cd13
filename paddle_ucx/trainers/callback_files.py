"""What callbacks write into a checkpoint's folder, before the trainer's save and in `on_save`."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from paddle_ucx.checkpoint import audit, filenames, manifest
from paddle_ucx.checkpoint.files import Fingerprint, is_folder
from paddle_ucx.checkpoint.locate import is_part_file, names_in
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.trainers.seams import Library

# Where a callback's file goes if the trainer's has the same name.
ASIDE = "on_save"

Files = Mapping[str, Fingerprint]


def has_on_save(trainer: Any, library: Library) -> bool:
    idle = library.module("trainer").TrainerCallback.on_save
    return any(
        getattr(callback.on_save, "__func__", None) is not idle
        for callback in trainer.callback_handler.callbacks
    )


def files_at(folder: Path) -> Files:
    return audit.files_in(folder) if is_folder(folder) else {}


def may_be_rewritten(name: str) -> bool:
    """Whether a callback's version of the trainer's file is as good as the trainer's."""
    return not filenames.is_state(name) or name in (*filenames.TRAINER_STATES, filenames.TRAINING_ARGUMENTS)


class Changes:
    """What has happened to a folder's files since `before`, apart from those that are `ignored`."""

    def __init__(self, folder: Path, before: Files, ignored: Collection[str] = ()) -> None:
        now = files_at(folder)
        self.written = [name for name in now if now[name] != before.get(name) and name not in ignored]
        self.deleted = [name for name in before if name not in now]

    def spoil(self, saved: Collection[str]) -> bool:
        """Whether they keep the `saved` files from resuming. An export deletes and overwrites shards."""
        return any(name in saved and filenames.is_state(name) for name in self.deleted) or any(
            name in saved and not may_be_rewritten(name) for name in self.written
        )


class EarlyFiles:
    """Tells what callbacks have written for a coming save, as PaddleFormers' moving average does.

    The folder may also hold an older run's checkpoint of that step.
    """

    def __init__(self) -> None:
        self._output_dir, self._existing = Path(), set[str]()
        self._before_step: dict[str, Files] = {}
        self._saved: dict[str, Collection[str]] = {}

    def note_output(self, output_dir: Path) -> None:
        self._output_dir = output_dir
        self._existing = set(names_in(output_dir) if is_folder(output_dir) else ())

    def note_step(self, name: str) -> None:
        """Before the step that may be saved under this name."""
        if name in self._existing:
            self._before_step = {name: files_at(self._output_dir / name)}

    def note_save(self, folder: Path, saved: Collection[str]) -> None:
        self._saved = {folder.name: saved}

    def in_folder(self, folder: Path) -> dict[str, str]:
        """For `Transaction.begin_in_place`."""
        if folder.name in self._saved:  # the same step is saved a second time
            names = [name for name in files_at(folder) if name not in self._saved[folder.name]]
        elif folder.name in self._before_step:
            names = Changes(folder, self._before_step[folder.name]).written
        else:
            is_old = folder.name in self._existing or manifest.is_ours(folder)
            names = [] if is_old else list(files_at(folder))
        return {name: name for name in names if not name.startswith("ucx_")}


def cover(listing: Manifest, changes: Changes, saved: Collection[str]) -> bool:
    """Take the changes into a committed checkpoint's manifest. False if they have spoiled it."""
    written = audit.sync_and_measure(listing.folder, changes.written)
    changes.written = [name for name in changes.written if written[name] != listing.files.get(name)]
    if changes.spoil(saved):
        return False
    if changes.written or changes.deleted:
        files = {name: sums for name, sums in listing.files.items() if name not in changes.deleted}
        manifest.write(listing._replace(files=files | written))
    return True


def names_in_new_save(written: Collection[str], saved: Collection[str]) -> dict[str, str]:
    """For the callbacks' files, when the trainer saves again. An export's files stay together."""
    clashing = {
        name for name in written if name.startswith("ucx_") or (name in saved and not may_be_rewritten(name))
    }
    clashing |= set(filter(is_part_file, written)) if clashing else set()
    return {name: f"{ASIDE}/{name}" if name in clashing else name for name in written}

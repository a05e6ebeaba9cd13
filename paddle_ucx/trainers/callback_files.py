"""What callbacks write into a checkpoint's folder, before the trainer's save and in `on_save`."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from paddle_ucx.checkpoint import audit, filenames, manifest
from paddle_ucx.checkpoint.files import Fingerprint, is_folder
from paddle_ucx.checkpoint.locate import is_part_file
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

"""The order of an output folder's checkpoints, by their steps and sequence numbers and never by clocks.

A rollback leaves checkpoints behind whose steps are higher. Each commit names those, so the one with the
highest sequence number knows them all.
"""

import os
from pathlib import Path
from typing import NamedTuple

from paddle_ucx.checkpoint import checksums, filenames, manifest
from paddle_ucx.checkpoint.files import OpenFile, exists
from paddle_ucx.checkpoint.locate import STEP_FOLDER, names_in
from paddle_ucx.checkpoint.manifest import CommitRecord
from paddle_ucx.checkpoint.removal import PREVIOUS_PREFIX
from paddle_ucx.errors import CheckpointError, UnavailableError

_UNKNOWN = "unknown"

# By output folder, the checkpoint from which this process has resumed, until it commits another.
_resumed: dict[str, str] = {}


class Entry(NamedTuple):
    """A `checkpoint-N`, or what it held before a save over it that was cut short."""

    folder: Path
    step: int
    identity: str  # tells it from another save under the same name
    commit: CommitRecord | None = None
    is_unfinished: bool = False
    error: UnavailableError | None = None  # why it could not be examined
    is_abandoned: bool = False

    @property
    def name(self) -> str:
        return self.folder.name.removeprefix(PREVIOUS_PREFIX)

    @property
    def sequence(self) -> int:
        return self.commit.sequence if self.commit else 0


def entries(output_dir: Path) -> list[Entry]:
    """The newest of the run that saved last comes first, and the abandoned ones last."""
    unordered = [
        _entry(output_dir / name, int(match[1]))
        for name in names_in(output_dir)
        if (match := STEP_FOLDER.fullmatch(name.removeprefix(PREVIOUS_PREFIX)))
    ]
    last = max(unordered, key=lambda entry: (entry.sequence, entry.step), default=None)
    abandoned = last.commit.abandoned if last and last.commit else {}
    finished = {entry.folder.name: entry.identity for entry in unordered if not entry.is_unfinished}

    def is_abandoned(entry: Entry) -> bool:
        is_replaced = finished.get(entry.name, entry.identity) != entry.identity
        return is_replaced or abandoned.get(entry.name) in (entry.identity, _UNKNOWN)

    return sorted(
        (entry._replace(is_abandoned=is_abandoned(entry)) for entry in unordered),
        key=lambda entry: (entry.is_abandoned, -entry.step, entry.folder.name != entry.name, -entry.sequence),
    )


def has_earlier(folder: Path) -> bool:
    """Whether its run has another committed checkpoint beside it."""
    return any(
        entry.commit and not entry.is_abandoned and entry.name != folder.name
        for entry in entries(folder.parent)
    )


def note_resume(folder: Path) -> None:
    """The next commit beside it abandons what was saved after it."""
    _resumed[os.path.realpath(folder.parent)] = folder.name.removeprefix(PREVIOUS_PREFIX)


def note_commit(folder: Path) -> None:
    _resumed.pop(os.path.realpath(folder.parent), None)


def next_commit(folder: Path, finite: bool | None) -> CommitRecord | None:
    """For a checkpoint that is about to be committed. Only a `checkpoint-N` has a place in an order."""
    if not (match := STEP_FOLDER.fullmatch(folder.name)):
        return None
    # Of two under one name, the first in the order counts.
    by_name = {entry.name: entry for entry in reversed(entries(folder.parent)) if not entry.is_unfinished}
    earlier = list(by_name.values())
    resumed = _resumed.get(os.path.realpath(folder.parent))
    start = next((entry for entry in earlier if entry.name == resumed), None)

    def is_left_behind(entry: Entry) -> bool:
        if entry.step > int(match[1]):
            return True
        if start is None or entry is start:
            return entry.is_abandoned and entry is not start
        return entry.is_abandoned or entry.step > start.step or entry.sequence > start.sequence > 0

    # One that cannot be read now may have the highest number.
    unread = sum(entry.error is not None for entry in earlier)
    return CommitRecord(
        max((entry.sequence for entry in earlier), default=0) + unread + 1,
        {
            entry.name: entry.identity
            for entry in earlier
            if entry.name != folder.name and is_left_behind(entry)
        },
        finite,
    )


def _entry(folder: Path, step: int) -> Entry:
    try:
        if exists(folder / manifest.UNFINISHED):
            return Entry(folder, step, "unfinished", is_unfinished=True)
        commit = manifest.read_commit(folder)
        return Entry(folder, step, str(commit.sequence) if commit else _content_identity(folder), commit)
    except UnavailableError as error:
        return Entry(folder, step, _UNKNOWN, error=error)
    except CheckpointError:
        return Entry(folder, step, "")


def _content_identity(folder: Path) -> str:
    """For a checkpoint without a sequence number."""
    for name in *filenames.TRAINER_STATES, "ucx_state_0.json":
        if exists(folder / name):
            with OpenFile(folder / name) as file:
                return checksums.digest([file.read(0, min(file.fingerprint.size, checksums.CHUNK_BYTES))])
    return ""

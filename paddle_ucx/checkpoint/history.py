"""The order of an output folder's checkpoints, by their steps and sequence numbers and never by clocks.

A rollback leaves checkpoints behind whose steps are higher. Each commit names those, so the one with the
highest sequence number knows them all.
"""

from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from paddle_ucx import storage
from paddle_ucx.checkpoint import filenames, manifest
from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.manifest import CommitRecord
from paddle_ucx.errors import CheckpointError, UnavailableError
from paddle_ucx.storage import lookup
from paddle_ucx.storage.names import PREVIOUS_PREFIX, STEP_FOLDER

_UNKNOWN = "unknown"
_MAX_FOLLOWED = 16
_MAX_REMEMBERED = 1000  # abandoned checkpoints that only a node which is away may still have

# By output folder, the checkpoint from which this process has resumed, until it commits another.
_resumed: dict[Path, str] = {}
# By output folder, the highest sequence number of its run that lies elsewhere, and that save's origin.
_copies: dict[Path, tuple[int, str | None]] = {}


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
    """The newest checkpoint of the run that saved last comes first, and the abandoned ones come last."""
    with storage.cached_listings(output_dir):
        unordered = [
            _entry(output_dir / name, int(match[1]))
            for name in storage.names_in(output_dir)
            if (match := STEP_FOLDER.fullmatch(name.removeprefix(PREVIOUS_PREFIX)))
        ]
    return ordered(unordered)


def ordered(unordered: list[Entry], of_nodes: bool = False) -> list[Entry]:
    """As `entries` gives them, with the abandoned ones marked.

    If they are `of_nodes`, some may lie on a disk that the job which saved last did not see.
    """
    last = max(unordered, key=lambda entry: (entry.sequence, entry.step), default=None)
    abandoned = last.commit.abandoned if last and last.commit else {}
    finished = {entry.folder.name: entry.identity for entry in unordered if not entry.is_unfinished}

    def is_abandoned(entry: Entry) -> bool:
        is_replaced = finished.get(entry.name, entry.identity) != entry.identity
        is_overtaken = of_nodes and last and 0 < entry.sequence < last.sequence and entry.step > last.step
        return is_replaced or bool(is_overtaken) or abandoned.get(entry.name) in (entry.identity, _UNKNOWN)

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
    """Have the next commit in its output folder abandon the checkpoints that were saved after it."""
    _resumed[_output_dir(folder)] = folder.name.removeprefix(PREVIOUS_PREFIX)


def note_copy(output_dir: Path, sequence: int, origin: str | None) -> None:
    """Have each later commit there come after this one, which is the last in a copy of the run."""
    _copies[storage.real_path(output_dir.absolute())] = sequence, origin


def has_resumed(output_dir: Path) -> bool:
    """Whether this process has resumed from a checkpoint there, and committed none since."""
    return storage.real_path(output_dir.absolute()) in _resumed


def note_commit(folder: Path) -> None:
    _resumed.pop(_output_dir(folder), None)


def next_commit(folder: Path, finite: bool | None, known: list[Entry] | None = None) -> CommitRecord | None:
    """For a checkpoint that is about to be committed. Only a `checkpoint-N` is ordered.

    `known` takes the place of its neighbors' entries, where those lie on several disks.
    """
    if not (match := STEP_FOLDER.fullmatch(folder.name)):
        return None
    # A checkpoint and its `.ucx-previous` copy have one name. The one that `entries` puts first counts.
    neighbors = entries(folder.parent) if known is None else known
    by_name = {entry.name: entry for entry in reversed(neighbors) if not entry.is_unfinished}
    earlier = list(by_name.values())
    resumed = _resumed.get(_output_dir(folder))
    start = next((entry for entry in earlier if entry.name == resumed), None)
    # The job may have resumed from a copy, of a checkpoint that is not here.
    resumed_step = STEP_FOLDER.fullmatch(resumed or "")
    last_step = min(int(step[1]) for step in (match, resumed_step) if step)

    def is_left_behind(entry: Entry) -> bool:
        if entry.step > last_step:
            return True
        if start is None or entry is start:
            return entry.is_abandoned and entry is not start
        return entry.is_abandoned or entry.sequence > start.sequence > 0

    # A checkpoint that cannot be read now may have the highest sequence number.
    unread = sum(entry.error is not None for entry in earlier)
    copied, copied_origin = _copies.get(_output_dir(folder), (0, None))
    last = max((entry.commit for entry in earlier if entry.commit), key=attrgetter("sequence"), default=None)
    left = {
        entry.name: entry.identity for entry in earlier if entry.name != folder.name and is_left_behind(entry)
    }
    if last and known is not None:
        away = [pair for pair in last.abandoned.items() if pair[1] != _UNKNOWN and pair[0] != resumed]
        left = dict(away[-_MAX_REMEMBERED:]) | left
    origins = [copied_origin, start and start.commit and start.commit.origin, *(last.follows if last else ())]
    follows = list(dict.fromkeys(filter(None, origins)))[:_MAX_FOLLOWED]
    return CommitRecord(max(copied, last.sequence if last else 0) + unread + 1, left, finite, None, follows)


def _entry(folder: Path, step: int) -> Entry:
    try:
        if storage.is_unfinished(folder):
            return Entry(folder, step, "unfinished", is_unfinished=True)
        commit = manifest.read_commit(folder) or _commit_in_subfolder(folder)
        return Entry(folder, step, str(commit.sequence) if commit else _content_identity(folder), commit)
    except UnavailableError as error:
        return Entry(folder, step, _UNKNOWN, error=error)
    except CheckpointError:
        return Entry(folder, step, "")


def _commit_in_subfolder(folder: Path) -> CommitRecord | None:
    """On storage that cannot rename, the subfolder has a copy of a lost or damaged manifest."""
    records = filter(None, map(manifest.read_commit, lookup.committed_subfolders(folder)))
    return max(records, key=lambda record: record.sequence, default=None)


def _output_dir(folder: Path) -> Path:
    return storage.real_path(folder.parent.absolute())


def _content_identity(folder: Path) -> str:
    """For a checkpoint without a sequence number."""
    for name in *filenames.TRAINER_STATES, "ucx_state_0.json":
        if storage.exists(folder / name):
            return checksums.digest([storage.read_bytes(folder / name, checksums.CHUNK_BYTES)])
    return ""

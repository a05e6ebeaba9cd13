"""Which of an output folder's checkpoints rotation may delete."""

import logging
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Literal, NamedTuple

from paddle_ucx import storage
from paddle_ucx.checkpoint import audit, filenames, history
from paddle_ucx.checkpoint.history import Entry
from paddle_ucx.checkpoint.manifest import OnOtherNodesError
from paddle_ucx.errors import CheckpointError, RngError, UnavailableError
from paddle_ucx.state import metrics
from paddle_ucx.state.discovery import require_complete
from paddle_ucx.storage import access, removal

_log = logging.getLogger("paddle_ucx")


class RetentionPlan(NamedTuple):
    """The checkpoints that count toward a limit. Rotation leaves any other alone."""

    kept: list[Path]
    deletable: list[Path]  # from the most to the least worth keeping
    spared: frozenset[Path] = frozenset()  # those that stay even beyond the limit


class RetentionPolicy(NamedTuple):
    """What a `Checkpointer` keeps. Without `last`, that is everything."""

    last: int | None
    every: int | None
    best: int
    best_is: Literal["min", "max"]

    def apply(self, newest: Path, has_rolled_back: bool) -> None:
        if self.last is None:
            return
        try:
            rotate(plan(newest, None, has_rolled_back, self._spared), self.last)
        except CheckpointError as error:
            _log.warning("Nothing is rotated this time. %s", error)

    def _spared(self, entries: list[Entry]) -> set[Path]:
        """A metric that cannot be read keeps its checkpoint."""
        spared = {entry.folder for entry in entries if self.every and not entry.step % self.every}
        scores = []
        for entry in entries if self.best else ():
            try:
                if (metric := metrics.read(entry.folder)) is not None:
                    scores.append((metric if self.best_is == "min" else -metric, entry.step, entry.folder))
            except CheckpointError:
                spared.add(entry.folder)
        return spared | {folder for *_, folder in sorted(scores)[: self.best]}


def rotate(retention: RetentionPlan, limit: int) -> None:
    """Delete the checkpoints that are least worth keeping, until `limit` are left or only kept ones."""
    for folder in retention.deletable[max(0, limit - len(retention.kept)) :]:
        if folder not in retention.spared:
            _log.info("Deleting %s, to keep only %d checkpoints.", folder, limit)
            storage.discard(folder)


def plan(
    newest: Path,
    best: Path | None,
    has_rolled_back: bool,
    spared: Callable[[list[Entry]], Collection[Path]] = lambda complete: (),
) -> RetentionPlan:
    """`newest` has just been committed.

    Args:
        spared: Chooses those of the run's complete checkpoints that stay beside the limit.
    """
    with storage.cached_listings(newest.parent):
        return _plan(newest, best, has_rolled_back, spared)


def _plan(
    newest: Path, best: Path | None, has_rolled_back: bool, spared: Callable[[list[Entry]], Collection[Path]]
) -> RetentionPlan:
    entries = [
        entry for entry in history.entries(newest.parent) if entry.folder.name == f"checkpoint-{entry.step}"
    ]
    current = next((entry for entry in entries if entry.folder.name == newest.name), None)
    if current is None or current.commit is None:
        return RetentionPlan([], [])
    complete, incomplete = [], []
    for entry in entries:
        # A job that was started anew by mistake must not delete the run that was there.
        is_later = entry.step > current.step and not has_rolled_back
        verdict = True if entry is current else _is_complete(entry)
        if verdict is False:
            incomplete.append(entry)
        elif verdict and not is_later:
            complete.append(entry)
    deletable, kept = complete + incomplete, {current.folder}
    of_run = [entry for entry in complete if not entry.is_abandoned]
    if best:
        real = storage.real_path(best.absolute())
        kept |= {entry.folder for entry in deletable if storage.real_path(entry.folder.absolute()) == real}
    if current.commit.finite is False:
        # Also among those whose optimizer files were deleted to save space.
        kept |= _last_finite(complete) | _last_finite(list(filter(_has_weights, deletable)))
        _log.warning("%s holds NaN or infinity. Rotation keeps the last checkpoint that does not.", newest)
    others = [entry.folder for entry in deletable if entry.folder not in kept]
    return RetentionPlan(sorted(kept), others, frozenset(spared(of_run)))


def _is_complete(entry: Entry) -> bool | None:
    """None for a checkpoint that is a link, protected or unreadable, and so must be left alone."""
    folder = entry.folder
    try:
        if entry.error:
            raise entry.error
        if storage.link_target(folder) or not storage.is_folder(folder) or removal.first_mount(folder):
            return None
        if access.first_protected(folder, _state_files(folder)):
            return None
        require_complete(folder)
    except OnOtherNodesError:
        return True
    except (UnavailableError, OSError) as error:
        _log.warning("Rotation leaves %s, which it cannot examine: %s", folder, error)
        return None
    except (CheckpointError, RngError):
        return False
    return True


def _state_files(folder: Path) -> list[str]:
    """With the subfolder that holds them."""
    subfolder = storage.files_folder(folder)
    names = filter(filenames.is_state, audit.files_in(subfolder))
    return [(subfolder / name).relative_to(folder).as_posix() for name in (".", *names)]


def _has_weights(entry: Entry) -> bool:
    try:
        require_complete(entry.folder, weights_only=True)
    except (CheckpointError, RngError) as error:
        return isinstance(error, UnavailableError)
    return True


def _last_finite(entries: Collection[Entry]) -> set[Path]:
    """The last one known to be finite, and all later ones that may be."""
    kept = set()
    for entry in sorted(entries, key=lambda entry: (entry.is_abandoned, -entry.step)):
        finite = entry.commit.finite if entry.commit else None
        if finite is not False:
            kept.add(entry.folder)
        if finite:
            break
    return kept

"""Which of an output folder's checkpoints rotation may delete."""

import logging
from collections.abc import Collection
from pathlib import Path

from paddle_ucx.checkpoint import access, audit, filenames, history, removal
from paddle_ucx.checkpoint.history import Entry
from paddle_ucx.errors import CheckpointError, RngError, UnavailableError
from paddle_ucx.training.latest import require_complete

_log = logging.getLogger("paddle_ucx")


def plan(newest: Path, best: Path | None, has_rolled_back: bool) -> tuple[list[Path], list[Path]]:
    """The checkpoints that must stay, and the others from the most to the least worth keeping.

    Those in neither list are not rotation's to touch, and do not count. `newest` has just been committed.
    """
    entries = [
        entry for entry in history.entries(newest.parent) if entry.folder.name == f"checkpoint-{entry.step}"
    ]
    own = next((entry for entry in entries if entry.folder.name == newest.name), None)
    if own is None or own.commit is None:
        return [], []
    complete, incomplete = [], []
    for entry in entries:
        # A job that was started anew by mistake must not eat the run that was there.
        is_further_on = entry.step > own.step and not has_rolled_back
        verdict = True if entry is own else _is_complete(entry)
        if verdict is False:
            incomplete.append(entry)
        elif verdict and not is_further_on:
            complete.append(entry)
    kept = {own.folder}
    kept |= {
        entry.folder for entry in complete + incomplete if best and entry.folder.resolve() == best.resolve()
    }
    if own.commit.finite is False:
        # Also among those whose optimizer files were deleted to save space.
        kept |= _last_finite(complete) | _last_finite(
            [entry for entry in complete + incomplete if _has_weights(entry)]
        )
        _log.warning("%s holds NaN or infinity. Rotation keeps the last checkpoint that does not.", newest)
    return sorted(kept), [entry.folder for entry in complete + incomplete if entry.folder not in kept]


def _is_complete(entry: Entry) -> bool | None:
    """None if it is not to be touched."""
    folder = entry.folder
    try:
        if entry.error:
            raise entry.error
        if folder.is_symlink() or not folder.is_dir() or removal.first_mount(folder):
            return None
        if access.first_protected(folder, filter(filenames.is_state, audit.files_in(folder))):
            return None
        require_complete(folder, checksums=False)
    except (UnavailableError, OSError) as error:
        _log.warning("Rotation leaves %s, which it cannot examine: %s", folder, error)
        return None
    except (CheckpointError, RngError):
        return False
    return True


def _has_weights(entry: Entry) -> bool:
    try:
        require_complete(entry.folder, checksums=False, weights_only=True)
    except (CheckpointError, RngError) as error:
        return isinstance(error, UnavailableError)
    return True


def _last_finite(entries: Collection[Entry]) -> set[Path]:
    """With all after it of which nothing is known, since any of them may be the last."""
    kept = set()
    for entry in sorted(entries, key=lambda entry: (entry.is_abandoned, -entry.step)):
        finite = entry.commit.finite if entry.commit else None
        if finite is not False:
            kept.add(entry.folder)
        if finite:
            break
    return kept

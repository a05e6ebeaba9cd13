"""`latest`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from paddle_ucx import storage
from paddle_ucx._util.jsontext import checksum
from paddle_ucx.checkpoint import audit
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.distributed import shared_work
from paddle_ucx.distributed.coordinator import Coordinator, current_coordinator
from paddle_ucx.distributed.shared_work import Board, BoardLost
from paddle_ucx.errors import CheckpointError
from paddle_ucx.state import discovery, verification
from paddle_ucx.state.discovery import Check
from paddle_ucx.storage import PathLike, scratch
from paddle_ucx.storage.board import HostBoard
from paddle_ucx.storage.names import MANIFEST

Item = TypeVar("Item")

# Of one task.
_FILES, _RANGES = 64, 8


def latest(
    output_dir: PathLike, *, checksums: bool = True, remote: PathLike | None = None
) -> Path | str | None:
    """The newest complete `checkpoint-N` of the run that saved last. Each one that is skipped gets a warning.

    It is None only if nothing was ever committed there. If that cannot be told, or no checkpoint is usable,
    it raises CheckpointError. At a URL it is a str.

    Under launch any ranks may call it, and those that do share the work. On node-local disks all must.

    Args:
        checksums: Whether to verify the checksums. Without that a flipped bit shows only in `resume`.
        remote: The URL or the shared folder that has copies of the checkpoints.
    """
    folder = scratch.origin_of(storage.as_path(output_dir))
    with _searchers(folder) as (coordinator, check):
        if remote is None:
            location = discovery.find_latest(folder, coordinator, checksums=checksums, check=check)
        else:
            from paddle_ucx.state.remote import Remote  # here, since it imports Paddle

            both = Remote(folder, remote, coordinator=coordinator)
            location = both.find_latest(checksums=checksums, check=check)
    return storage.for_user(location.path) if location else None


@contextmanager
def _searchers(folder: Path) -> Iterator[tuple[Coordinator, Check | None]]:
    if not _is_under_launch():
        yield Coordinator.local(), None
        return
    from paddle_ucx import nodes  # here, since these import Paddle
    from paddle_ucx.backend import visitors

    if visitors.is_rank() and nodes.searches_together(folder):
        yield current_coordinator(), None
        return
    with visitors.board() as of_job:
        yield Coordinator.local(), partial(_check_once, of_job, checksum(visitors.job_name())[:16])


def _is_under_launch() -> bool:
    ranks = os.environ.get("PADDLE_TRAINERS_NUM", "")
    has_master = os.environ.get("PADDLE_MASTER") or os.environ.get("PADDLE_TRAINER_ENDPOINTS")
    return ranks.isdecimal() and int(ranks) > 1 and bool(has_master)


def _check_once(of_job: Board | None, job: str, listed: Manifest, names: list[str], sums: bool) -> None:
    """Each caller has listed the folder itself, and so cannot miss a checkpoint.

    The files' statuses are shared only by callers that overlap in time. The checksums are also shared with
    one that comes later, if no file has changed since.
    """
    with suppress(BoardLost):
        board, key = of_job or _host_board(job), f"latest/{_identity(listed, names)}"
        looks = [partial(_statuses, listed, batch) for batch in _batches(sorted(names), _FILES)]
        statuses = shared_work.once(board, key, looks, may_reuse=False)
        ranges = verification.ranges_of(listed, names if sums else ())
        reads = [partial(verification.check_ranges, listed, batch) for batch in _batches(ranges, _RANGES)]
        shared_work.once(board, f"{key}/{statuses:x}", reads, may_reuse=True)
        return
    verification.check_on_ranks(listed, names, sums, Coordinator.local())


def _host_board(job: str) -> Board:
    try:
        return HostBoard(job)
    except (OSError, CheckpointError) as error:
        raise BoardLost from error


def _identity(listed: Manifest, names: list[str]) -> str:
    """The same only for the same files: a copy elsewhere, or on another host's disk, may be damaged."""
    status = storage.status(listed.folder / MANIFEST)
    host = None if storage.is_networked(listed.folder) else os.uname().nodename
    place = ascii((str(storage.real_path(listed.folder.absolute())), host, status))
    return checksum([place, verification.content_digest(listed), names])[:16]


def _statuses(listed: Manifest, names: Sequence[str]) -> int:
    """Checks the sizes, and returns a number that changes if a file does."""
    audit.check_sizes(listed, names)
    return int(checksum([ascii(storage.status(listed.folder / name)) for name in names])[:10], 16)


def _batches(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]

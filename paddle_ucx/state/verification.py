"""Checking a manifest's files, in pieces that several processes can divide among them."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from threading import local
from typing import NamedTuple, TypeVar

from paddle_ucx import storage
from paddle_ucx._util.workers import run_all
from paddle_ucx.checkpoint import audit, manifest
from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.io.checksums import CHUNK_BYTES
from paddle_ucx.checkpoint.io.files import OpenFile
from paddle_ucx.checkpoint.io.threads import streaming_threads
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.distributed.coordinator import Coordinator

Item = TypeVar("Item")

RANGE_BYTES = 32 * CHUNK_BYTES
_TASK = "verifying a checkpoint"
# Each is a request. From a disk, a single chunk is still in the CPU's cache when it is hashed.
_NETWORKED_READ_BYTES = 8 * CHUNK_BYTES


class FileRange(NamedTuple):
    """Whole chunks of a file."""

    name: str
    start: int
    stop: int


def content_digest(listed: Manifest) -> str:
    """The same for all copies of a checkpoint."""
    return checksums.digest(ascii((name, file.chunks)).encode() for name, file in listed.files.items())


def share_of(items: Sequence[Item], coordinator: Coordinator) -> Sequence[Item]:
    """This rank's, of a list that all ranks have."""
    return items[coordinator.rank :: coordinator.world_size]


def missing_among(folder: Path, names: Collection[str]) -> list[str]:
    """One listing of each subfolder, where a request for each of thousands of files would take minutes."""
    present = {
        f"{parent}/{name}".removeprefix("/")
        for parent in {name.rpartition("/")[0] for name in names}
        if storage.is_folder(folder / parent) and storage.can_list(folder / parent)
        for name in storage.names_in(folder / parent)
    }
    return [name for name in names if name not in present and not storage.exists(folder / name)]


def ranges_of(listed: Manifest, names: Iterable[str]) -> list[FileRange]:
    """The longest come first, so that dealing them out balances the bytes."""
    ranges = []
    for name in names:
        file = listed.files[name]
        step = max(file.size, 1) if file.values else RANGE_BYTES  # JSON is compared as a whole
        starts = range(0, max(file.size, 1), step)
        ranges += [FileRange(name, start, min(start + step, file.size)) for start in starts]
    return sorted(ranges, key=lambda piece: (piece.start - piece.stop, piece))


def check_ranges(listed: Manifest, ranges: Iterable[FileRange]) -> None:
    """Also checks the sizes of their files."""
    step = _NETWORKED_READ_BYTES if storage.is_networked(listed.folder) else CHUNK_BYTES
    scratch = local()

    def check(name: str, start: int, stop: int) -> None:
        if listed.files[name].values:
            manifest.read_small_file(listed.folder / name, listed)
            return
        if len(getattr(scratch, "buffer", b"")) < min(step, stop - start):
            scratch.buffer = memoryview(bytearray(min(step, stop - start)))
        with OpenFile(listed.folder / name, listed=listed.files[name]) as file:
            for offset in range(start, stop, step):
                size = min(step, stop - offset)
                file.read_into([scratch.buffer[:size]], offset, size)

    run_all((partial(check, *piece) for piece in ranges), streaming_threads(None), "ucx-check")


def check_on_ranks(listed: Manifest, names: Iterable[str], sums: bool, coordinator: Coordinator) -> None:
    """A collective call. Each rank checks some of the sizes, and then some of the checksums."""
    ordered = sorted(names)
    coordinator.run(_TASK, lambda: audit.check_sizes(listed, share_of(ordered, coordinator)))
    if sums:
        ranges = share_of(ranges_of(listed, ordered), coordinator)
        coordinator.run(_TASK, lambda: check_ranges(listed, ranges))

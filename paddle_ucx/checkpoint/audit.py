"""Reading files through, to make their checksums or to compare them with a manifest."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from threading import local

from paddle_ucx import storage
from paddle_ucx._util import jsontext
from paddle_ucx._util.workers import run_all
from paddle_ucx.checkpoint import filenames, manifest
from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.io.checksums import CHUNK_BYTES, Checksums
from paddle_ucx.checkpoint.io.files import OpenFile, mismatch
from paddle_ucx.checkpoint.io.threads import streaming_threads
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.storage import Status, lookup

_TASK_BYTES = 64 * CHUNK_BYTES


def compute_checksums(folder: Path, names: Iterable[str]) -> dict[str, Checksums]:
    sizes = {name: _size(folder / name) for name in names}
    scratch = local()

    def digest_range(name: str, start: int) -> tuple[str, str]:
        if not hasattr(scratch, "chunk"):
            scratch.chunk = memoryview(bytearray(CHUNK_BYTES))
        digests = []
        with OpenFile(folder / name) as file:
            for offset in range(start, min(start + _TASK_BYTES, sizes[name]), CHUNK_BYTES):
                chunk = scratch.chunk[: sizes[name] - offset]
                file.read_into([chunk], offset, len(chunk))
                digests.append(checksums.digest([chunk]))
        return name, "".join(digests)

    tasks = (
        partial(digest_range, name, start)
        for name, size in sizes.items()
        for start in range(0, size, _TASK_BYTES)
    )
    chunks: dict[str, list[str]] = {name: [] for name in sizes}
    for name, digests in run_all(tasks, streaming_threads(None), "ucx-check"):
        chunks[name].append(digests)
    return {
        name: Checksums(size, "".join(chunks[name]), _values_checksum(folder / name, size))
        for name, size in sizes.items()
    }


def sync_and_checksum(folder: Path, names: Collection[str]) -> dict[str, Checksums]:
    """For files that other code has written."""
    for name in names:
        storage.sync(folder / name)
    for parent in {(folder / name).parent for name in names}:
        storage.sync_folder(parent)
    return compute_checksums(folder, names)


def complete_checksums(folder: Path, sums: Mapping[str, Checksums]) -> dict[str, Checksums]:
    """Those of all files in the folder, given those of the files that the ranks have synced."""
    check_sizes(Manifest(folder, dict(sums)), sums)
    return {**sums, **sync_and_checksum(folder, [name for name in files_in(folder) if name not in sums])}


def essential_files(committed: Manifest) -> list[str]:
    """Those that decide whether a checkpoint is complete."""
    return [name for name in committed.files if not filenames.is_editable(name)]


def check_sizes(committed: Manifest, names: Iterable[str]) -> None:
    """Enough to notice a truncated or half-copied checkpoint, without reading tensor data."""
    for name in names:
        path, listed = committed.folder / name, committed.files[name]
        with OpenFile(path) as file:
            if file.fingerprint.size != listed.size and listed.values:
                manifest.read_small_file(path, committed)
            else:
                file.expect(listed)


def check(committed: Manifest, names: Collection[str]) -> None:
    check_sizes(committed, names)
    for name, actual in compute_checksums(committed.folder, names).items():
        path, listed = committed.folder / name, committed.files[name]
        if actual.chunks == listed.chunks:
            continue
        if not (manifest.may_be_laid_out_again(path, actual.size, listed) and actual.values == listed.values):
            numbers = range(len(listed.chunks))
            raise mismatch(path, next(n for n in numbers if actual.of_chunk(n) != listed.of_chunk(n)))


def assign_files_to_ranks(sizes: Mapping[str, int], ranks: int) -> list[list[str]]:
    """The files for each rank to read, about equal in bytes."""
    by_size = sorted(sizes, key=lambda name: (-sizes[name], name))
    return [by_size[rank::ranks] for rank in range(ranks)]


def files_in(folder: Path) -> dict[str, Status]:
    """The files that a manifest lists. Hidden files are signals or temporary."""
    files = lookup.files_in(folder).items()
    return {name: status for name, status in files if name.rpartition("/")[2] != filenames.LOADERS_CACHE}


def _size(path: Path) -> int:
    with OpenFile(path) as file:
        return file.fingerprint.size


def _values_checksum(path: Path, size: int) -> str | None:
    if path.suffix != ".json" or size > jsontext.MAX_BYTES:
        return None
    return manifest.values_checksum(manifest.read_small_file(path, None))

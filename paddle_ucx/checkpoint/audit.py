"""Reading files through, to make their checksums or to compare them with a manifest."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import nullcontext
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
from paddle_ucx.storage.operations import side_by_side

_TASK_BYTES = 64 * CHUNK_BYTES
_REMOTE_READ_BYTES, _REMOTE_THREADS = 8 * CHUNK_BYTES, 8
_LISTING_PAGE = 1000  # keys


def compute_checksums(folder: Path, names: Iterable[str]) -> dict[str, Checksums]:
    is_remote, scratch = storage.is_url(folder), local()
    step = _REMOTE_READ_BYTES if is_remote else CHUNK_BYTES
    threads = max(streaming_threads(None), _REMOTE_THREADS if is_remote else 0)

    def begin(name: str) -> tuple[Status, Checksums]:
        """With the first chunk, which for most files is all."""
        with OpenFile(folder / name) as file:
            size = file.fingerprint.size
            is_json = name.endswith(".json") and size <= jsontext.MAX_BYTES
            content = file.read(0, size if is_json else min(size, CHUNK_BYTES))
        first = [memoryview(content)[:CHUNK_BYTES]]
        values = manifest.values_checksum(content) if is_json else None
        return file.fingerprint, Checksums(size, checksums.digests(first), values, checksums.of_head(first))

    def digest_range(name: str, status: Status, start: int) -> tuple[str, str]:
        if not hasattr(scratch, "window"):
            scratch.window = memoryview(bytearray(step))
        digests = []
        with OpenFile(folder / name, status) as file:
            for offset in range(start, min(start + _TASK_BYTES, status.size), step):
                window = scratch.window[: status.size - offset]
                file.read_into([window], offset, len(window))
                digests.append(checksums.digests([window]))
        return name, "".join(digests)

    names = list(names)
    begun = dict(
        zip(names, run_all((partial(begin, name) for name in names), threads, "ucx-check"), strict=True)
    )
    tasks = (
        partial(digest_range, name, status, start)
        for name, (status, _) in begun.items()
        for start in range(CHUNK_BYTES, status.size, _TASK_BYTES)
    )
    chunks = {name: [sums.chunks] for name, (_, sums) in begun.items()}
    for name, digests in run_all(tasks, threads, "ucx-check"):
        chunks[name].append(digests)
    return {name: sums._replace(chunks="".join(chunks[name])) for name, (_, sums) in begun.items()}


def sync_and_checksum(folder: Path, names: Collection[str]) -> dict[str, Checksums]:
    """For files that other code has written."""
    for name in names:
        storage.sync(folder / name)
    for parent in {(folder / name).parent for name in names}:
        storage.sync_folder(parent)
    return compute_checksums(folder, names)


def complete_checksums(folder: Path, sums: Mapping[str, Checksums]) -> dict[str, Checksums]:
    """Those of all files in the folder, given those of the files that the ranks have synced."""
    with storage.cached_listings(folder):
        check_sizes(Manifest(folder, dict(sums)), sums)
        others = [name for name in files_in(folder) if name not in sums]
    return {**sums, **sync_and_checksum(folder, others)}


def essential_files(committed: Manifest) -> list[str]:
    """Those that decide whether a checkpoint is complete."""
    return [name for name in committed.files if not filenames.is_editable(name)]


def check_sizes(committed: Manifest, names: Iterable[str]) -> None:
    """Enough to notice a truncated or half-copied checkpoint, without reading tensor data."""

    def check_size(name: str) -> None:
        path, listed = committed.folder / name, committed.files[name]
        with OpenFile(path) as file:
            if file.fingerprint.size != listed.size and listed.values:
                manifest.read_small_file(path, committed)
            else:
                file.expect(listed)

    def is_as_listed(name: str) -> bool:
        status = storage.status(committed.folder / name)
        return status is not None and status[:2] == ("file", committed.files[name].size)

    names = list(names)
    if storage.is_url(committed.folder):
        # A rank that checks only a few of the files does not list them all.
        is_many = _LISTING_PAGE * len(names) > len(committed.files) + _LISTING_PAGE
        with storage.cached_listings(committed.folder) if is_many else nullcontext():
            names = [name for name in names if not is_as_listed(name)]
    side_by_side([partial(check_size, name) for name in names])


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

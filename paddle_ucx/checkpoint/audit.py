"""Reading whole files, to make their checksums or to hold them against a manifest."""

import stat
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from threading import local

from paddle_ucx import disk, jsontext
from paddle_ucx.checkpoint import checksums, filenames, manifest
from paddle_ucx.checkpoint.checksums import CHUNK_BYTES, Checksums
from paddle_ucx.checkpoint.files import Fingerprint, OpenFile, mismatch, status_of
from paddle_ucx.checkpoint.locate import names_in
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.checkpoint.threads import streaming_threads
from paddle_ucx.checkpoint.workers import run_all

_STRETCH_BYTES = 64 * CHUNK_BYTES


def measure(folder: Path, names: Iterable[str]) -> dict[str, Checksums]:
    sizes = {name: _size(folder / name) for name in names}
    scratch = local()

    def measure_stretch(name: str, start: int) -> tuple[str, str]:
        if not hasattr(scratch, "chunk"):
            scratch.chunk = memoryview(bytearray(CHUNK_BYTES))
        digests = []
        with OpenFile(folder / name) as file:
            for offset in range(start, min(start + _STRETCH_BYTES, sizes[name]), CHUNK_BYTES):
                chunk = scratch.chunk[: sizes[name] - offset]
                file.read_into([chunk], offset, len(chunk))
                digests.append(checksums.digest([chunk]))
        return name, "".join(digests)

    tasks = (
        partial(measure_stretch, name, start)
        for name, size in sizes.items()
        for start in range(0, size, _STRETCH_BYTES)
    )
    chunks: dict[str, list[str]] = {name: [] for name in sizes}
    for name, digests in run_all(tasks, streaming_threads(None), "ucx-check"):
        chunks[name].append(digests)
    return {
        name: Checksums(size, "".join(chunks[name]), _values(folder / name, size))
        for name, size in sizes.items()
    }


def sync_and_measure(folder: Path, names: Collection[str]) -> dict[str, Checksums]:
    """For files that other code has written."""
    for name in names:
        disk.sync(folder / name)
    for inner in {(folder / name).parent for name in names}:
        disk.sync_folder(inner)
    return measure(folder, names)


def essential_files(listing: Manifest) -> list[str]:
    """Those that decide whether a checkpoint is complete."""
    return [name for name in listing.files if not filenames.is_editable(name)]


def check_sizes(listing: Manifest, names: Iterable[str]) -> None:
    """Enough to tell a torn or half-copied checkpoint, without reading tensor data."""
    for name in names:
        path, listed = listing.folder / name, listing.files[name]
        with OpenFile(path) as file:
            if file.fingerprint.size != listed.size and listed.values:
                manifest.read_small_file(path, listing)
            else:
                file.expect(listed)


def check(listing: Manifest, names: Collection[str]) -> None:
    check_sizes(listing, names)
    for name, found in measure(listing.folder, names).items():
        listed = listing.files[name]
        is_alike = manifest.may_be_laid_out_again(listing.folder / name, found.size, listed)
        if found.chunks != listed.chunks and not (is_alike and found.values == listed.values):
            chunks = range(len(listed.chunks))
            number = next(one for one in chunks if found.of_chunk(one) != listed.of_chunk(one))
            raise mismatch(listing.folder / name, number)


def share_out(sizes: Mapping[str, int], ranks: int) -> list[list[str]]:
    """The files for each rank to read, about equal in bytes."""
    by_size = sorted(sizes, key=lambda name: (-sizes[name], name))
    return [by_size[rank::ranks] for rank in range(ranks)]


def files_in(folder: Path, prefix: str = "") -> dict[str, Fingerprint]:
    """What a manifest lists. Hidden files are signals and temporary files."""
    files: dict[str, Fingerprint] = {}
    for name in names_in(folder):
        if name.startswith(".") or name in (manifest.NAME, manifest.UNFINISHED, filenames.LOADERS_CACHE):
            continue
        status = status_of(folder / name, follow_links=False)
        if status and stat.S_ISDIR(status.st_mode):
            files |= files_in(folder / name, f"{prefix}{name}/")
            continue
        if status and stat.S_ISLNK(status.st_mode):
            status = status_of(folder / name)
        if status and stat.S_ISREG(status.st_mode):
            files[prefix + name] = Fingerprint(status.st_size, status.st_mtime_ns, status.st_ino)
    return files


def _size(path: Path) -> int:
    with OpenFile(path) as file:
        return file.fingerprint.size


def _values(path: Path, size: int) -> str | None:
    if path.suffix != ".json" or size > jsontext.MAX_BYTES:
        return None
    return manifest.values_checksum(manifest.read_small_file(path, None))

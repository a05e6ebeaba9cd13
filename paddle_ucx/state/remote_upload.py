"""Copying a committed checkpoint to other storage: the ranks share the files, and rank 0 commits them."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from paddle_ucx import storage
from paddle_ucx._util.workers import run_all
from paddle_ucx.checkpoint import audit, filenames, history, manifest
from paddle_ucx.checkpoint.commit import PendingCheckpoint
from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.io.checksums import CHUNK_BYTES, Checksums
from paddle_ucx.checkpoint.io.files import OpenFile
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import CheckpointError, UnavailableError, some_of
from paddle_ucx.storage.failures import COPY_AGAIN
from paddle_ucx.storage.registry import is_local

FILES_AT_ONCE = 4

_WINDOW_BYTES = 16 * CHUNK_BYTES


def upload(source: Path, target: Path, leader: int = 0) -> None:
    """A collective call, all or nothing, which uses no process group.

    Args:
        leader: The lowest rank that shares this rank's disk.
    """
    coordinator, task = current_coordinator(), f"copying {source.name} to {target.parent.name}"
    committed: Manifest
    pending = PendingCheckpoint(target)

    def look() -> tuple[int, list[str] | None]:
        if coordinator.rank != leader:
            return leader, None
        folder = storage.files_folder(source)
        return leader, list(audit.files_in(folder)) if storage.is_folder(folder) else []

    def begin(by_rank: list[tuple[int, list[str] | None]]) -> list[tuple[str, dict[str, Checksums]]]:
        nonlocal committed
        committed = _manifest_of(source)
        held = {rank: set(names) for rank, (_, names) in enumerate(by_rank) if names is not None}
        files = _files_to_copy(committed, set().union(*held.values()))
        sizes = {name: listed.size for name, listed in files.items()}
        assigned = assign(sizes, [rank for rank, _ in by_rank], held)
        # Hosts may mount the folder in different places.
        name = _stage(pending, target).relative_to(pending.folder.parent).as_posix()
        return [(name, {name: files[name] for name in names}) for names in assigned]

    def copy_assigned() -> dict[str, Checksums | None]:
        staging = pending.folder.parent / staging_name
        if assigned and is_local(staging) and not storage.wait_until_visible(staging):
            raise UnavailableError(
                target.parent, "the ranks do not see the same folder", "Name storage that all hosts share"
            )
        folder, files = storage.files_folder(source), checksums.merged([assigned])
        tasks = (partial(copy_file, folder, name, staging, listed) for name, listed in files.items())
        return dict(zip(files, run_all(tasks, FILES_AT_ONCE, "ucx-copy"), strict=True))

    def commit(by_rank: list[dict[str, Any]]) -> None:
        record = committed.commit
        if record:  # both copies of a save have one sequence number
            history.note_sequence(target.parent, record.sequence - 1)
        pending.commit(checksums.merged(by_rank), committed.job, record and record.finite, committed.parts)
        pending.close()

    with ExitStack() as cleanup:
        cleanup.callback(pending.close)
        staging_name, assigned = coordinator.scatter(task, look, begin)
        coordinator.reduce(task, copy_assigned, commit)


def assign(
    sizes: Mapping[str, int], leaders: Sequence[int], held: Mapping[int, Collection[str]]
) -> list[list[str]]:
    """The files for each rank: from the largest on, each goes to the least busy rank whose disk has it.

    Args:
        leaders: For each rank, the lowest one that shares its disk.
        held: The files on each leader's disk.
    """
    loads: dict[int, list[tuple[int, int]]] = defaultdict(list)  # for each disk, a heap of bytes and rank
    for rank, leader in enumerate(leaders):
        loads[leader].append((0, rank))
    holders = defaultdict(list)
    for leader, names in held.items():
        for name in names:
            holders[name].append(loads[leader])
    assigned: list[list[str]] = [[] for _ in leaders]
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        heap = min(holders[name], key=lambda heap: heap[0])
        load, rank = heap[0]
        heapq.heapreplace(heap, (load + sizes[name] + CHUNK_BYTES, rank))  # a request has a cost too
        assigned[rank].append(name)
    return assigned


def copy_file(source: Path, name: str, target: Path, listed: Checksums | None) -> Checksums | None:
    """From one folder to a new, synced file in another, checking each byte. Returns the copy's checksums."""
    if listed and (filenames.is_editable(name) or listed.values):  # either may have changed since the commit
        if not filenames.is_editable(name):
            audit.check(Manifest(source, {name: listed}), [name])
        listed = audit.compute_checksums(source, [name])[name]
    storage.make_folder((target / name).parent)
    with closing(storage.create(target / name, listed.size if listed else None)) as writer:
        with OpenFile(source / name, listed=listed) as file:
            size = file.fingerprint.size
            for offset in range(0, size, _WINDOW_BYTES):  # a bucket's mount takes no other order
                window = bytearray(min(_WINDOW_BYTES, size - offset))
                file.read_into([window], offset, len(window))
                writer.write([window], offset)
        writer.finish()
    return listed


def _manifest_of(source: Path) -> Manifest:
    if committed := manifest.read(storage.committed_folder(source)):
        return committed
    raise CheckpointError(source, "it has no manifest, so its copy could not be checked", "Save it again")


def _files_to_copy(committed: Manifest, present: Collection[str]) -> dict[str, Checksums]:
    """The copy gets a commit record of its own."""
    names = [name for name in committed.files if name != manifest.ROLLBACK]
    if gone := [name for name in names if name not in present and not filenames.is_editable(name)]:
        raise CheckpointError(committed.folder, f"its files {some_of(gone)} are missing", COPY_AGAIN)
    return {name: committed.files[name] for name in names if name in present}


def _stage(pending: PendingCheckpoint, target: Path) -> Path:
    """A new folder on a mount gets its files directly, so that the libraries' own loaders find them."""
    if is_local(target) and (not storage.exists(target) or storage.is_unfinished(target)):
        pending.begin_in_place({})
        return pending.folder
    return pending.stage(overwrite=True)

"""Copying a committed checkpoint to other storage: the ranks share the files, and rank 0 commits them."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from paddle_ucx import storage
from paddle_ucx._util.workers import run_all
from paddle_ucx.checkpoint import audit, filenames, manifest
from paddle_ucx.checkpoint.commit import PendingCheckpoint
from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.io.checksums import CHUNK_BYTES, Checksums
from paddle_ucx.checkpoint.io.files import OpenFile
from paddle_ucx.checkpoint.manifest import CommitRecord, Manifest
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import CheckpointError, UnavailableError, some_of
from paddle_ucx.storage.failures import COPY_AGAIN
from paddle_ucx.storage.registry import is_local

FILES_AT_ONCE = 4

_WINDOW_BYTES = 16 * CHUNK_BYTES


class _Disk(NamedTuple):
    """What a leader's disk has of a checkpoint."""

    sequence: int
    save_id: str | None
    names: list[str]


def upload(source: Path, target: Path, leader: int, claim: Callable[[int], None] | None) -> None:
    """A collective call, all or nothing, which uses no process group.

    Args:
        leader: The lowest rank that shares this rank's disk.
        claim: Runs on rank 0 before anything is written, with the checkpoint's sequence number. Without it
            the copy gets no number, and so abandons nothing.
    """
    coordinator, task = current_coordinator(), f"copying {source.name} to {target.parent.name}"
    pending, own = PendingCheckpoint(target, is_in_run=claim is not None), list[Manifest]()
    leaders, held = list[int](), dict[int, list[str]]()  # on rank 0

    def look() -> tuple[int, _Disk | None]:
        if coordinator.rank != leader or not (listed := _manifest_of(source)):
            return leader, None
        own.append(listed)
        sequence = listed.commit.sequence if listed.commit else 0
        return leader, _Disk(sequence, listed.save_id, list(audit.files_in(listed.folder)))

    def choose(by_rank: list[tuple[int, _Disk | None]]) -> int:
        """The lowest rank with the manifest. A node that was away has an earlier save, or none."""
        leaders.extend(rank for rank, _ in by_rank)
        disks = {rank: _Disk(*disk) for rank, (_, disk) in enumerate(by_rank) if disk}
        if not disks:
            raise CheckpointError(source, "it has no manifest, so no copy could be checked", "Save it again")
        newest = max(disks.values(), key=lambda disk: disk.sequence)
        held.update((rank, disk.names) for rank, disk in disks.items() if disk.save_id == newest.save_id)
        if claim:
            claim(newest.sequence)
        return min(held)

    def report() -> list[Any] | None:
        if not coordinator.rank == reporter > 0:
            return None
        return [own[0].files, own[0].commit, own[0].job, own[0].parts]

    def begin(reports: list[list[Any] | None]) -> list[tuple[str, dict[str, Checksums]]]:
        if sent := reports[reporter]:
            own[:] = [
                Manifest(source, checksums.merged(sent[:1]), sent[1] and CommitRecord(*sent[1]), *sent[2:])
            ]
        files = _files_to_copy(own[0], set().union(*held.values()))
        assigned = assign({name: listed.size for name, listed in files.items()}, leaders, held)
        # Hosts may mount the folder in different places.
        name = _stage(pending, target).relative_to(pending.folder.parent).as_posix()
        return [(name, {name: files[name] for name in names}) for names in assigned]

    def copy_assigned() -> dict[str, Checksums | None]:
        if not assigned:
            return {}
        staging = pending.folder.parent / staging_name
        if is_local(staging) and not storage.wait_until_visible(staging):
            raise UnavailableError(
                target.parent, "the ranks do not see the same folder", "Name storage that all hosts share"
            )
        folder, files = storage.files_folder(source), checksums.merged([assigned])
        tasks = (partial(copy_file, folder, name, staging, listed) for name, listed in files.items())
        return dict(zip(files, run_all(tasks, FILES_AT_ONCE, "ucx-copy"), strict=True))

    def commit(by_rank: list[dict[str, Any]]) -> None:
        committed, record = own[0], own[0].commit
        if record and claim:
            pending.note_original(record)
        pending.commit(checksums.merged(by_rank), committed.job, record and record.finite, committed.parts)
        pending.close()

    with ExitStack() as cleanup:
        cleanup.callback(pending.close)
        reporter = coordinator.reduce(task, look, choose)
        staging_name, assigned = coordinator.scatter(task, report, begin)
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


def _manifest_of(source: Path) -> Manifest | None:
    if not storage.exists(source) or storage.is_unfinished(source):
        return None
    return manifest.read(storage.files_folder(source))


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

"""What all the nodes' disks hold between them: the checkpoints of a run, and the intact files of one."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddle_ucx import storage
from paddle_ucx._util.jsontext import checksum
from paddle_ucx.checkpoint import audit, filenames, history
from paddle_ucx.checkpoint import manifest as manifests
from paddle_ucx.checkpoint.history import Entry
from paddle_ucx.checkpoint.io.checksums import merged
from paddle_ucx.checkpoint.manifest import CommitRecord, Manifest
from paddle_ucx.distributed.coordinator import Rank0Only, current_coordinator
from paddle_ucx.errors import CheckpointError, UnavailableError, some_of
from paddle_ucx.nodes import versions
from paddle_ucx.nodes.disks import Disks, disks_of
from paddle_ucx.nodes.versions import Version
from paddle_ucx.storage import lookup
from paddle_ucx.storage.names import MANIFEST, PREVIOUS_PREFIX, STEP_FOLDER

# The files of a manifest that the caller cannot do without.
Needed = Callable[[Manifest], Collection[str]]

_TASK = "searching the nodes' disks"


@dataclass(frozen=True)
class Inventory:
    """Where the files of one checkpoint are. Its manifest counts as one of them."""

    files: dict[str, Path]  # on a leader, those on its disk
    holders: Rank0Only[dict[str, list[int]]]  # the nodes that have each
    manifest: Manifest | None  # on a leader that has one. Rank 0 at least knows its files and commit record.


def checkpoints_in(output_dir: Path) -> list[Path]:
    """By this rank's disk."""
    names = storage.names_in(output_dir) if storage.is_folder(output_dir) else []
    return [output_dir / name for name in names if STEP_FOLDER.fullmatch(name.removeprefix(PREVIOUS_PREFIX))]


def has_node_local(output_dir: Path) -> bool:
    return any(map(manifests.is_node_local, _heads(checkpoints_in(output_dir))))


def _heads(checkpoints: Iterable[Path]) -> list[str]:
    return [lookup.manifest_head(folder) for folder in checkpoints if storage.is_folder(folder)]


def disks_holding(parent: Path, checkpoints: Callable[[], Iterable[Path]]) -> Disks | None:
    """A collective call. None if each rank can read the folder's checkpoints as they lie there.

    Only a sign of separate disks leads to a probe, since a shared folder may be read-only.
    """

    def look() -> tuple[bool, str] | None:
        if storage.is_networked(parent):
            return None
        heads = _heads(checkpoints())
        return any(map(manifests.is_node_local, heads)), checksum(heads)[:16]

    def may_be_separate(by_rank: list[tuple[bool, str] | None]) -> bool:
        seen = [sight for sight in by_rank if sight]
        return len(seen) == len(by_rank) and any(sight[0] or sight != seen[0] for sight in seen)

    coordinator = current_coordinator()
    if coordinator.world_size == 1 or not coordinator.reduce(_TASK, look, may_be_separate):
        return None
    return None if (disks := disks_of(parent)).is_shared else disks


def entries(disks: Disks, output_dir: Path) -> list[Entry]:
    """A collective call: `history.entries` of all disks together."""
    sent = current_coordinator().reduce(
        _TASK,
        lambda: entry_rows(output_dir, strictly=True) if disks.is_leader else [],
        lambda by_rank: _newest_rows(disks.of_leaders(by_rank)),
    )
    return joined_entries(output_dir, [sent])


def entry_rows(output_dir: Path, strictly: bool = False) -> list[Any]:
    """This disk's entries, as they are sent. `strictly` raises for one that cannot be examined."""
    on_disk = history.entries(output_dir) if storage.is_folder(output_dir) else []
    for entry in on_disk if strictly else ():
        if entry.error:
            raise entry.error
    return [(entry.name, entry.step, entry.identity, entry.commit, entry.is_unfinished) for entry in on_disk]


def joined_entries(output_dir: Path, rows_by_node: Iterable[list[Any]]) -> list[Entry]:
    return history.ordered(
        [
            Entry(output_dir / name, step, identity, commit and CommitRecord(*commit), is_unfinished)
            for name, step, identity, commit, is_unfinished in _newest_rows(rows_by_node)
        ],
        of_nodes=True,
    )


def _newest_rows(rows_by_node: Iterable[list[Any]]) -> list[Any]:
    """A checkpoint is committed once any node has committed it."""
    rows = (row for node_rows in rows_by_node for row in node_rows)
    by_age = sorted(rows, key=lambda row: (not row[4], row[3][0] if row[3] else 0))
    return list({row[0]: row for row in by_age}.values())


def locate(disks: Disks, path: Path, needed: Needed, checksums: bool = True) -> Inventory | None:
    """A collective call, which raises unless the nodes have the needed files. None if none has a manifest."""
    coordinator, on_disk, files = current_coordinator(), list[Manifest](), dict[str, Path]()

    def read_manifests() -> list[Version]:
        if not disks.is_leader:
            return []
        folder = storage.real_path(path.absolute())
        on_disk.extend(versions.committed(folder))
        own = list(map(Version.of, on_disk))
        on_disk.extend(versions.prepared(folder))
        return own

    def choose(by_rank: list[list[Version]]) -> tuple[str, int] | None:
        sent = {rank: [Version(*fields) for fields in by_rank[rank]] for rank in disks.leaders}
        if (version := versions.current(path, sent)) is None:
            return None
        return version.save_id, next(rank for rank in sent if version in sent[rank])

    def check_files() -> tuple[list[str], Any, str | None]:
        errors: list[CheckpointError] = []
        for manifest in copies:
            files.update(_intact_files(manifest, files.keys(), checksums, errors))
        report = (copies[0].files, copies[0].commit) if coordinator.rank == reporter > 0 else None
        unreadable = (
            f"{error.subject}: {error.cause}" for error in errors if isinstance(error, UnavailableError)
        )
        return list(files), report, next(unreadable, None)

    def find_holders(by_rank: list[Any]) -> Rank0Only[dict[str, list[int]]]:
        if reporter:
            listed, commit = by_rank[reporter][1]
            copies.append(Manifest(path, merged([listed]), commit and CommitRecord(*commit), save_id=save_id))
        holders: dict[str, list[int]] = defaultdict(list)
        for node, (names, _, _) in enumerate(disks.of_leaders(by_rank)):
            for name in names:
                holders[name].append(node)
        if missing := [name for name in needed(copies[0]) if name not in holders]:
            raise _missing(path, missing, {rank: sent[2] for rank, sent in enumerate(by_rank) if sent[2]})
        return Rank0Only(dict(holders))

    if (chosen := coordinator.reduce(_TASK, read_manifests, choose)) is None:
        return None
    save_id, reporter = chosen
    copies = [manifest for manifest in on_disk if Version.of(manifest).save_id == save_id]
    return Inventory(files, coordinator.reduce(_TASK, check_files, find_holders), next(iter(copies), None))


def _intact_files(
    manifest: Manifest, known: Collection[str], checksums: bool, errors: list[CheckpointError]
) -> dict[str, Path]:
    intact = {MANIFEST: manifest.folder / MANIFEST}
    for name in (audit.files_in(manifest.folder).keys() & manifest.files.keys()).difference(known):
        try:
            if not filenames.is_editable(name):
                (audit.check if checksums else audit.check_sizes)(manifest, [name])
        except CheckpointError as error:
            errors.append(error)
        else:
            intact[name] = manifest.folder / name
    return intact


def _missing(path: Path, names: list[str], unreadable: dict[int, str]) -> CheckpointError:
    cause = f"no node of this job has an intact copy of {some_of(sorted(names))}"
    if unreadable:  # to go back to an earlier checkpoint for that would lose good work
        rank = min(unreadable)
        return UnavailableError(
            path, f"{cause}, and rank {rank} cannot read {unreadable[rank]}", "Check that disk"
        )
    return CheckpointError(
        path,
        cause,
        "Run the job on the nodes that saved it, or copy their folders to any of this job's nodes. "
        "With remote=, a copy on shared storage takes over",
    )

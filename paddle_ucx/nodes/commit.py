"""Committing one checkpoint on several disks, in two phases.

First each file is copied to a second node, the manifest to all, and each node links its files into a hidden
folder. Only then does any node commit. So once one has, all have their files in one place or the other.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from paddle_ucx import storage
from paddle_ucx._util.jsontext import Json
from paddle_ucx.checkpoint import audit, filenames
from paddle_ucx.checkpoint.commit import PendingCheckpoint
from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.io.checksums import Checksums
from paddle_ucx.checkpoint.manifest import NodeLocal
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import CheckpointError
from paddle_ucx.nodes import inventory, routing, transfer, versions
from paddle_ucx.nodes.disks import Disks
from paddle_ucx.nodes.routing import Bundle, Delivery
from paddle_ucx.nodes.transfer import Plan
from paddle_ucx.nodes.versions import Version
from paddle_ucx.storage.names import MANIFEST, STEP_FOLDER
from paddle_ucx.storage.replacing import link_all

_TASK = "committing on the nodes' disks"
# The first node's files up to this size go to all, since each node's retention reads some of them.
_COMMON_BYTES = 1 << 20


def connect(disks: Disks) -> None:
    """A collective call, for the training thread, since Paddle's list of groups has no lock. See `commit`."""

    def plan(_: object) -> list[Plan]:
        return transfer.plans_for_ranks(disks, routing.after_save([["any"]] * disks.count, [MANIFEST]))

    if not disks.is_shared:
        transfer.connect(disks, current_coordinator().scatter(_TASK, lambda: None, plan))


def collect(disks: Disks, folder: Path, list_files: Callable[[], list[str]]) -> None:
    """A collective call, which moves the files that each leader lists to rank 0's disk."""

    def plan(by_rank: list[list[str]]) -> list[Plan]:
        bundles = [Bundle([node], held) for node, held in enumerate(disks.of_leaders(by_rank)) if held]
        return transfer.plans_for_ranks(disks, [Delivery([0], bundles)] if bundles else [])

    def delete() -> None:
        for name in names:
            storage.delete(folder / name)

    if not disks.is_shared:
        names = disks.run_on_leaders(_TASK, lambda: list_files() if disks.node else []) or []
        transfer.carry_out(disks, current_coordinator().scatter(_TASK, lambda: names, plan), folder)
        current_coordinator().run(_TASK, delete)


def commit(
    disks: Disks,
    pending: PendingCheckpoint | None,
    sums: Mapping[str, Checksums],
    job: Mapping[str, Json] | None = None,
    finite: bool | None = None,
    parts: Mapping[str, Json] | None = None,
) -> None:
    """A collective call, once all ranks have written their files.

    Args:
        pending: The leader's transaction on its own disk.
        sums: Those of the files that this rank has synced. The leader reads any other.

    The other arguments count on rank 0, and are those of `PendingCheckpoint.commit`.
    """
    current = _Commit(disks, pending)
    coordinator = current_coordinator()
    known = coordinator.scatter(_TASK, lambda: dict(sums), current.note_sums)
    plan, save_id, committed = coordinator.scatter(
        _TASK,
        lambda: current.survey(known),
        lambda by_rank: current.write_manifest(by_rank, job, finite, parts),
    )
    received = transfer.carry_out(disks, plan, pending.staging if pending else None)
    coordinator.run(_TASK, lambda: _prepare(pending, received, save_id) if pending else None)
    coordinator.run(_TASK, lambda: pending.commit_as_staged() if pending else None)
    if pending:
        _discard_prepared(pending.folder, committed)


class _Commit:
    """The rounds that end with the manifest in the first node's staging folder."""

    def __init__(self, disks: Disks, pending: PendingCheckpoint | None) -> None:
        self._disks, self._pending = disks, pending
        self._sums: list[dict[str, Checksums]] = []  # by node, on rank 0

    def note_sums(self, by_rank: list[Any]) -> list[dict[str, int]]:
        self._sums = list(map(checksums.merged, self._disks.by_node(by_rank)))
        sizes = [{name: entry.size for name, entry in sums.items()} for sums in self._sums]
        return self._disks.to_leaders(sizes, {})

    def survey(
        self, sizes: Mapping[str, int]
    ) -> tuple[dict[str, Checksums], list[Any], list[Version]] | None:
        if not (pending := self._pending):
            return None
        present = audit.files_in(pending.staging)
        for name, size in sizes.items():
            if name not in present or present[name].size != size:
                cause = "it is not on its node's disk as it was written"
                raise CheckpointError(pending.staging / name, cause, "Check what else writes there")
        replaced = []
        with suppress(CheckpointError):  # then the new save starts a series of its own
            replaced = list(map(Version.of, versions.committed(pending.folder)))
        others = audit.sync_and_checksum(pending.staging, present.keys() - sizes.keys())
        return others, inventory.entry_rows(pending.output_dir), replaced

    def write_manifest(
        self,
        by_rank: list[Any],
        job: Mapping[str, Json] | None,
        finite: bool | None,
        parts: Mapping[str, Json] | None,
    ) -> list[tuple[Plan, str, list[str]]]:
        disks, pending = self._disks, self._pending
        assert pending is not None
        others, rows, replaced = zip(*disks.of_leaders(by_rank), strict=True)
        by_node = [sums | checksums.merged([sent]) for sums, sent in zip(self._sums, others, strict=True)]
        owned = _without_repeats(by_node, pending.folder)
        entries = inventory.joined_entries(pending.output_dir, rows)
        last = max((Version(*fields) for held in replaced for fields in held), key=_generation, default=None)
        record = NodeLocal(disks.count, last.series if last else pending.save_id, _generation(last) + 1)
        files = {name: entry for sums in owned for name, entry in sums.items()}
        manifest = pending.stage_manifest(files, job, finite, parts, entries, record)
        first = [name for name in manifest.files if name in owned[0] or name not in files]
        common = [
            name
            for name in first
            if manifest.files[name].size <= _COMMON_BYTES and not filenames.has_tensors(name)
        ]
        planned = routing.after_save([first, *owned[1:]], [MANIFEST, *common])
        committed = [entry.name for entry in entries if not entry.is_unfinished]
        return [(plan, pending.save_id, committed) for plan in transfer.plans_for_ranks(disks, planned)]


def _generation(version: Version | None) -> int:
    return version.generation if version else 0


def _without_repeats(by_node: list[dict[str, Checksums]], folder: Path) -> list[dict[str, Checksums]]:
    """Of a file that several nodes have written, the first node's counts."""
    first: dict[str, Checksums] = {}
    owned = []
    for sums in by_node:
        for name in sums.keys() & first.keys():
            if sums[name] != first[name] and filenames.has_tensors(name):
                raise CheckpointError(
                    folder / name,
                    "two nodes have written different tensors under this name",
                    "Give each rank's file a name of its own",
                )
        owned.append({name: entry for name, entry in sums.items() if name not in first})
        first |= owned[-1]
    return owned


def _prepare(pending: PendingCheckpoint, received: Collection[str], save_id: str) -> None:
    staging, prepared = pending.staging, versions.prepared_folder(pending.folder, save_id)
    for name in received:
        storage.sync(staging / name)
    names = list(audit.files_in(staging))
    storage.make_folder(prepared)
    link_all((staging / name, prepared / name) for name in [*names, MANIFEST])
    for subfolder in {Path(name).parent for name in [*names, MANIFEST]}:
        storage.sync_folder(staging / subfolder)
        storage.sync_folder(prepared / subfolder)


def _discard_prepared(folder: Path, committed: Collection[str]) -> None:
    """Also those that killed saves have left, unless another node may have committed the rest."""
    for path, name in versions.prepared_folders(folder.parent).items():
        if name == folder.name or (STEP_FOLDER.fullmatch(name) and name not in committed):
            storage.discard(path)

"""The manifest: a checkpoint's files with their sizes and checksums. docs/formats.md describes it."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from paddle_ucx._util import jsontext
from paddle_ucx._util.jsontext import Json, checksum
from paddle_ucx.checkpoint.io.checksums import CHUNK_BYTES, DIGITS, Checksums, digests
from paddle_ucx.checkpoint.io.files import OpenFile, is_inside
from paddle_ucx.errors import CheckpointError, UnavailableError
from paddle_ucx.storage import exists, lookup, records
from paddle_ucx.storage.failures import ALTERED, COPY_AGAIN
from paddle_ucx.storage.names import MANIFEST, NEW_MODEL, UNFINISHED

# A second copy of a commit record that abandons others. Were the only one damaged, they would come back.
ROLLBACK = "ucx_rollback.json"
FORMAT = records.RecordFormat("paddle-ucx-manifest", 4, 1_000_000_000, CheckpointError, ALTERED)
ROLLBACK_FORMAT = records.RecordFormat("paddle-ucx-rollback", 1, jsontext.MAX_BYTES, CheckpointError, ALTERED)
TRAINER_MARK = "ucx_data_0.json"  # only a trainer's checkpoint has it

_ALGORITHM = "xxh3_64"
# Every checkpoint to resume from has one of these beside its manifest. A model from `save_model` has none.
_COMPANIONS = ("ucx_state_0.json", TRAINER_MARK)
_COMMIT_FIELD = re.compile(r'"commit"\s*:\s*(?=\{)')
_NODE_LOCAL_FIELD = re.compile(r'"node_local"\s*:\s*(\{[^{}]*\})')


class CommitRecord(NamedTuple):
    """A checkpoint's place among those of its output folder."""

    sequence: int  # one above the highest there at its commit
    abandoned: dict[str, str]  # the checkpoints that rollbacks have left behind, with their identities
    finite: bool | None  # whether the trained tensors were, if that is known
    # Jobs that cannot see each other's disks give the same numbers, so these order a folder and its remote.
    origin: str | None = None  # the id of the save, which a copy keeps
    follows: Sequence[str] = ()  # the origins of some saves that came before it, the latest first


class NodeLocal(NamedTuple):
    """The mark of a checkpoint whose files are spread over the disks of several nodes."""

    nodes: int  # 1 for a save over such a checkpoint by a job with one disk
    series: str  # the id of the first save under this name
    generation: int  # one above that of the save which it replaced


class OnOtherNodesError(UnavailableError):
    """A folder holds only one node's files of its checkpoint."""

    @classmethod
    def of(cls, path: Path, record: NodeLocal) -> "OnOtherNodesError":
        return cls(
            path,
            f"it is not on this node: the checkpoint is spread over the disks of {record.nodes} nodes",
            "Resume under launch on those nodes, or copy their folders into one",
        )


@dataclass(frozen=True)
class Manifest:
    """The record of a committed save. `folder` is where its files lie."""

    folder: Path
    files: dict[str, Checksums]
    commit: CommitRecord | None = None
    job: dict[str, Any] | None = None  # the fields of a `JobDescription`
    parts: dict[str, Json] = field(default_factory=dict)  # `formats.native` parses one when it is needed
    save_id: str | None = None  # version 1 has none
    directory: str | None = None
    node_local: NodeLocal | None = None

    @property
    def is_spread(self) -> bool:
        return self.node_local is not None and self.node_local.nodes > 1

    @property
    def lists_training_state(self) -> bool:
        return any(name in self.files for name in _COMPANIONS)


def write_rollback(folder: Path, record: CommitRecord) -> None:
    fields = {"sequence": record.sequence, "abandoned": record.abandoned, "finite": record.finite}
    ROLLBACK_FORMAT.write(folder / ROLLBACK, fields)


def write(manifest: Manifest) -> None:
    FORMAT.write(manifest.folder / MANIFEST, _state_of(manifest))


def encode(manifest: Manifest) -> bytes:
    return FORMAT.encode(manifest.folder / MANIFEST, _state_of(manifest))


def _state_of(manifest: Manifest) -> dict[str, object]:
    commit = manifest.commit and manifest.commit._asdict()
    return {
        # First, and with a checksum of its own, for `read_commit`.
        "commit": commit and commit | {"sha256": checksum(commit)},
        "save_id": manifest.save_id,
        "directory": manifest.directory,
        "node_local": manifest.node_local and manifest.node_local._asdict(),
        "algorithm": _ALGORITHM,
        "chunk_bytes": CHUNK_BYTES,
        "files": {name: manifest.files[name]._asdict() for name in sorted(manifest.files)},
        "parts": manifest.parts,
        "job": manifest.job,
    }


def is_ours(folder: Path) -> bool:
    """Whether this package has saved there, whatever has become of the files."""
    return any(exists(folder / name) for name in (MANIFEST, UNFINISHED, *_COMPANIONS))


def node_local_in(head: str) -> NodeLocal | None:
    """By the start of a manifest, unchecked."""
    with suppress(OverflowError, TypeError, ValueError):
        if match := _NODE_LOCAL_FIELD.search(head):
            nodes, series, generation = NodeLocal(**json.loads(match[1]))
            return NodeLocal(int(nodes), str(series), int(generation))
    return None


def is_node_local(head: str) -> bool:
    return (record := node_local_in(head)) is not None and record.nodes > 1


def require_on_this_node(manifest: Manifest | None, names: Iterable[str]) -> None:
    """A file that lies on another node is not lost, and no reason to skip or delete its checkpoint."""
    if manifest and manifest.node_local and manifest.is_spread:
        for name in names:
            if not exists(manifest.folder / name):
                raise OnOtherNodesError.of(manifest.folder / name, manifest.node_local)


def has_training_state(folder: Path) -> bool:
    return any(exists(folder / name) for name in _COMPANIONS)


def read(folder: Path) -> Manifest | None:
    """None for a checkpoint that was saved without this package."""
    if exists(folder / UNFINISHED):
        remedy = "Use an earlier checkpoint, such as the one from ucx.latest"
        if exists(folder / NEW_MODEL):
            remedy = f"Save the model again, or use the complete copy in {folder / NEW_MODEL}"
        raise CheckpointError(folder, "its save has not finished", remedy)
    if not exists(folder / MANIFEST):
        if has_training_state(folder):
            raise CheckpointError(
                folder / MANIFEST, "the file is missing, so the checkpoint is incomplete", ALTERED
            )
        return None
    body = FORMAT.read(folder / MANIFEST)
    try:
        files = {name: Checksums(**entry) for name, entry in body["files"].items()}
        if (body["algorithm"], body["chunk_bytes"]) == (_ALGORITHM, CHUNK_BYTES) and all(
            is_inside(name) and len(chunks) == -(-size // CHUNK_BYTES) * DIGITS
            for name, (size, chunks, *_) in files.items()
        ):
            commit, parts = _commit_record(body.get("commit")), dict(body.get("parts", {}))
            identity = body.get("save_id"), body.get("directory")
            node_local = NodeLocal(**body["node_local"]) if body.get("node_local") else None
            return Manifest(folder, files, commit, body.get("job"), parts, *identity, node_local)
    except (AttributeError, KeyError, TypeError):
        pass
    raise FORMAT.malformed(folder / MANIFEST)


def read_or_empty(folder: Path) -> Manifest:
    """For a caller that is about to write a new one."""
    try:
        return read(folder) or Manifest(folder, {})
    except UnavailableError:
        raise
    except CheckpointError:
        return Manifest(folder, {}, read_commit(folder))


def read_commit(folder: Path) -> CommitRecord | None:
    """None if it has none, or none that is intact."""
    if record := _commit_in_manifest(folder):
        return record
    try:
        return CommitRecord(**ROLLBACK_FORMAT.read(folder / ROLLBACK))
    except UnavailableError:
        raise
    except (CheckpointError, TypeError):
        return None


def _commit_in_manifest(folder: Path) -> CommitRecord | None:
    """From its start alone: a large model's has tens of megabytes, and a run has many."""
    try:
        text = lookup.manifest_head(folder)
        match = _COMMIT_FIELD.search(text)
        return _commit_record(json.JSONDecoder().raw_decode(text, match.end())[0]) if match else None
    except UnavailableError:
        raise
    except (CheckpointError, TypeError, ValueError, RecursionError):
        return None


def _commit_record(fields: dict[str, Any] | None) -> CommitRecord | None:
    values = {name: value for name, value in (fields or {}).items() if name != "sha256"}
    if not fields or fields.get("sha256") != checksum(values):
        return None
    return CommitRecord(**{name: values[name] for name in CommitRecord._fields if name in values})


def checksums_of(path: Path, manifest: Manifest | None) -> Checksums | None:
    if manifest is None:
        return None
    listed = manifest.files.get(name := path.relative_to(manifest.folder).as_posix())
    if listed is None:
        raise (
            not_committed(path) if exists(path) else CheckpointError(path, "the file is missing", COPY_AGAIN)
        )
    require_on_this_node(manifest, [name])
    return listed


def not_committed(path: Path) -> CheckpointError:
    return CheckpointError(
        path,
        "it was added after the checkpoint was committed, so it cannot be checked",
        "Move it out of the folder. If it belongs there, run `paddle-ucx accept` on the folder",
    )


def read_small_file(path: Path, manifest: Manifest | None, limit: int = jsontext.MAX_BYTES) -> bytes:
    listed = checksums_of(path, manifest)
    with OpenFile(path) as file:
        size = file.fingerprint.size
        if size > limit:
            raise CheckpointError(path, f"it has {size:,} bytes, above the limit of {limit:,}", COPY_AGAIN)
        raw = file.read(0, size)
        if not listed or digests([raw]) == listed.chunks:
            return raw
        if not (may_be_laid_out_again(path, size, listed) and listed.values == values_checksum(raw)):
            file.expect(listed)
            raw = file.read(0, size)  # which says what is wrong
    return raw


def may_be_laid_out_again(path: Path, size: int, listed: Checksums) -> bool:
    """Whether an editor may have reformatted the JSON. That changes its size, unless it sorts an index."""
    return bool(listed.values) and (size != listed.size or path.name.endswith(".index.json"))


def values_checksum(text: bytes) -> str | None:
    try:
        return checksum(jsontext.parse_file(text, infinite=True))
    except ValueError:
        return None

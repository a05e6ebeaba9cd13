"""The manifest: a checkpoint's files with their sizes and checksums. docs/formats.md describes it."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from paddle_ucx import jsontext, records
from paddle_ucx.checkpoint.checksums import CHUNK_BYTES, DIGITS, Checksums
from paddle_ucx.checkpoint.files import ALTERED, COPY_AGAIN, OpenFile, exists, is_inside
from paddle_ucx.errors import CheckpointError, UnavailableError

NAME = "ucx_manifest.json"
# Lies in a folder from before its first file until after its manifest.
UNFINISHED = "ucx_unfinished"
# Within a folder that stays in use, a model that is committed and whose files are on their way into place.
NEW_MODEL = ".ucx-model"
# A second copy of a commit record that abandons others. Were the only one damaged, they would come back.
ROLLBACK = "ucx_rollback.json"
FORMAT = records.RecordFormat("paddle-ucx-manifest", 1, 1_000_000_000, CheckpointError, ALTERED)
ROLLBACK_FORMAT = records.RecordFormat("paddle-ucx-rollback", 1, jsontext.MAX_BYTES, CheckpointError, ALTERED)

_ALGORITHM = "xxh3_64"
# Every checkpoint to resume from has one of these beside its manifest. A model from `save_model` has none.
_COMPANIONS = ("ucx_state_0.json", "ucx_data_0.json")
_COMMIT_FIELD = re.compile(r'"commit"\s*:\s*(?=\{)')
_HEAD_BYTES = 1 << 20


class CommitRecord(NamedTuple):
    """A checkpoint's place among those of its output folder."""

    sequence: int  # one above the highest there at its commit
    abandoned: dict[str, str]  # the checkpoints that rollbacks have left behind, with their identities
    finite: bool | None  # whether the trained tensors were, if that is known


class Manifest(NamedTuple):
    """What was committed in a folder."""

    folder: Path
    files: dict[str, Checksums]
    commit: CommitRecord | None = None
    job: dict[str, Any] | None = None  # the fields of a `JobDescription`

    @property
    def lists_training_state(self) -> bool:
        return any(name in self.files for name in _COMPANIONS)


def write(manifest: Manifest) -> None:
    commit = manifest.commit and manifest.commit._asdict()
    state = {
        # First, and with a checksum of its own, for `read_commit`.
        "commit": commit and commit | {"sha256": records.checksum(commit)},
        "algorithm": _ALGORITHM,
        "chunk_bytes": CHUNK_BYTES,
        "files": {name: manifest.files[name]._asdict() for name in sorted(manifest.files)},
        "job": manifest.job,
    }
    FORMAT.write(manifest.folder / NAME, state)


def is_ours(folder: Path) -> bool:
    """Whether this package has saved there, whatever has become of the files."""
    return any(exists(folder / name) for name in (NAME, UNFINISHED, *_COMPANIONS))


def has_training_state(folder: Path) -> bool:
    return any(exists(folder / name) for name in _COMPANIONS)


def read(folder: Path) -> Manifest | None:
    """None for a checkpoint that was saved without this package."""
    if exists(folder / UNFINISHED):
        remedy = "Use an earlier checkpoint, such as the one from ucx.latest"
        if exists(folder / NEW_MODEL):
            remedy = f"Save the model again, or use the complete copy in {folder / NEW_MODEL}"
        raise CheckpointError(folder, "its save has not finished", remedy)
    if not exists(folder / NAME):
        if has_training_state(folder):
            raise CheckpointError(
                folder / NAME, "the file is missing, so the checkpoint is incomplete", ALTERED
            )
        return None
    body = FORMAT.read(folder / NAME)
    try:
        files = {name: Checksums(**entry) for name, entry in body["files"].items()}
        if (body["algorithm"], body["chunk_bytes"]) == (_ALGORITHM, CHUNK_BYTES) and all(
            is_inside(name) and len(chunks) == -(-size // CHUNK_BYTES) * DIGITS
            for name, (size, chunks, _) in files.items()
        ):
            return Manifest(folder, files, _commit_record(body.get("commit")), body.get("job"))
    except (AttributeError, KeyError, TypeError):
        pass
    raise FORMAT.malformed(folder / NAME)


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
        with OpenFile(folder / NAME) as file:
            head = file.read(0, min(file.fingerprint.size, _HEAD_BYTES))
        text = head.decode(json.detect_encoding(head), "replace")
        field = _COMMIT_FIELD.search(text)
        return _commit_record(json.JSONDecoder().raw_decode(text, field.end())[0]) if field else None
    except UnavailableError:
        raise
    except (CheckpointError, ValueError, RecursionError):
        return None


def _commit_record(fields: dict[str, Any] | None) -> CommitRecord | None:
    values = {name: value for name, value in (fields or {}).items() if name != "sha256"}
    if not fields or fields.get("sha256") != records.checksum(values):
        return None
    return CommitRecord(*(values[name] for name in CommitRecord._fields))


def checksums_of(path: Path, manifest: Manifest | None) -> Checksums | None:
    if manifest is None:
        return None
    listed = manifest.files.get(path.relative_to(manifest.folder).as_posix())
    if listed is None:
        raise (
            not_committed(path) if exists(path) else CheckpointError(path, "the file is missing", COPY_AGAIN)
        )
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
        if listed and not (
            may_be_laid_out_again(path, size, listed) and listed.values == values_checksum(raw)
        ):
            file.expect(listed)
            file.check([raw], 0)
    return raw


def may_be_laid_out_again(path: Path, size: int, listed: Checksums) -> bool:
    """By an editor. A change that keeps the size is a flipped bit, unless an index was sorted."""
    return bool(listed.values) and (size != listed.size or path.name.endswith(".index.json"))


def values_checksum(text: bytes) -> str | None:
    try:
        return records.checksum(jsontext.parse_object(jsontext.as_utf8(text), infinite=True))
    except ValueError:
        return None

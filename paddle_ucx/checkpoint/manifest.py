"""The manifest: a checkpoint's files with their sizes and checksums. docs/formats.md describes it."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from paddle_ucx import jsontext, records
from paddle_ucx.checkpoint.checksums import CHUNK_BYTES, DIGITS, Checksums
from paddle_ucx.checkpoint.files import COPY_AGAIN, OpenFile, is_inside
from paddle_ucx.errors import CheckpointError

NAME = "ucx_manifest.json"
# Lies in a folder from before its first file until after its manifest.
UNFINISHED = "ucx_unfinished"
FORMAT = records.RecordFormat("paddle-ucx-manifest", 1, 1_000_000_000, CheckpointError, COPY_AGAIN)

_ALGORITHM = "xxh3_64"
_log = logging.getLogger("paddle_ucx")


class Manifest(NamedTuple):
    folder: Path
    files: dict[str, Checksums]


def write(folder: Path, files: Mapping[str, Checksums]) -> None:
    entries = {name: files[name]._asdict() for name in sorted(files)}
    FORMAT.write(folder / NAME, {"algorithm": _ALGORITHM, "chunk_bytes": CHUNK_BYTES, "files": entries})


def read(folder: Path) -> Manifest | None:
    """None if the folder has none, as a stock checkpoint doesn't."""
    if os.path.lexists(folder / UNFINISHED):
        raise CheckpointError(
            folder, "its save has not finished", "Use an earlier checkpoint, such as the one from ucx.latest"
        )
    if not os.path.lexists(folder / NAME):
        return None
    body = FORMAT.read(folder / NAME)
    try:
        files = {name: Checksums(**entry) for name, entry in body["files"].items()}
        if (body["algorithm"], body["chunk_bytes"]) == (_ALGORITHM, CHUNK_BYTES) and all(
            is_inside(name) and len(chunks) == -(-size // CHUNK_BYTES) * DIGITS
            for name, (size, chunks, _) in files.items()
        ):
            return Manifest(folder, files)
    except (AttributeError, KeyError, TypeError):
        pass
    raise FORMAT.malformed(folder / NAME)


def checksums_of(path: Path, manifest: Manifest | None) -> Checksums | None:
    if manifest is None:
        return None
    listed = manifest.files.get(path.relative_to(manifest.folder).as_posix())
    if listed is None:
        _log.warning("%s: the folder's manifest does not list it, so it is read unchecked.", path)
    return listed


def read_small_file(path: Path, manifest: Manifest | None, limit: int = jsontext.MAX_BYTES) -> bytes:
    listed = checksums_of(path, manifest)
    with OpenFile(path) as file:
        size = file.fingerprint.size
        if size > limit:
            raise CheckpointError(path, f"it has {size:,} bytes, above the limit of {limit:,}", COPY_AGAIN)
        raw = file.read(0, size)
        # A flipped bit keeps the size, and an editor seldom does.
        if listed and not (size != listed.size and _is_harmless_edit(path, raw, listed)):
            file.expect(listed)
            file.check([raw], 0)
    return raw


def _is_harmless_edit(path: Path, text: bytes, listed: Checksums) -> bool:
    """Another layout of the same values, or a new configuration, such as save_pretrained writes."""
    values = listed.values and values_checksum(text)
    return bool(values) and (values == listed.values or path.name.endswith("config.json"))


def values_checksum(text: bytes) -> str | None:
    try:
        return records.checksum(jsontext.parse_object(jsontext.as_utf8(text), infinite=True))
    except ValueError:
        return None

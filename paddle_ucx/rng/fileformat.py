"""One rank's state as a JSON file with a version and a checksum. docs/rng.md describes it."""

import json
import os
import re
import secrets
from contextlib import suppress
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path
from typing import Any

from paddle_ucx import jsontext
from paddle_ucx.errors import RngError
from paddle_ucx.rng.state import RngState

FORMAT, VERSION = "paddle-ucx-rng", 1
MAX_BYTES = 64_000_000
NAME_PATTERN = re.compile(r"ucx_rng_\d+\.json")
DAMAGED = (
    "Copy the file again, use an earlier checkpoint, or pass reseed=SEED to go on with new random numbers"
)


def file_name(rank: int) -> str:
    return f"ucx_rng_{rank}.json"


def write(state: RngState, path: Path) -> None:
    body = asdict(state)
    text = json.dumps({"format": FORMAT, "version": VERSION, "sha256": _checksum(body), "state": body})
    if len(text) > MAX_BYTES:
        raise RngError(
            path, f"the state is above the limit of {MAX_BYTES:,} bytes", "Register fewer generators"
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _replace(path, text.encode())
    except OSError as error:
        raise RngError(
            path, f"writing failed ({error.strerror})", "Check the folder and its free space"
        ) from None


def _replace(path: Path, content: bytes) -> None:
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    # Some network filesystems cannot sync a folder.
    with suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        if path.stat().st_size > limit or not path.is_file():
            raise RngError(path, f"it is damaged: not a file of at most {limit:,} bytes", DAMAGED)
        return path.read_bytes()
    except OSError as error:
        raise RngError(path, f"reading failed ({error.strerror})", DAMAGED) from None


def read(path: Path) -> RngState:
    content = read_bytes(path, MAX_BYTES)
    try:
        document = jsontext.parse_object(jsontext.as_utf8(content))
        if document["format"] != FORMAT:
            raise ValueError("is of another format")
        if document["version"] > VERSION:
            raise RngError(path, f"it has format version {document['version']}", "Upgrade paddle-ucx")
        body = document["state"]
        if document["version"] != VERSION or document["sha256"] != _checksum(body):
            raise ValueError("does not match its checksum")
        return RngState(**body | {"topology": tuple(map(tuple, body["topology"]))})
    except (KeyError, TypeError):
        raise RngError(path, "it is damaged: a field is missing or malformed", DAMAGED) from None
    except ValueError as error:
        raise RngError(path, f"it is damaged: the file {error}", DAMAGED) from None


def _checksum(body: dict[str, Any]) -> str:
    # Of the values, not of the text, which an editor may lay out again.
    return sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()

"""The file in which `partition` keeps its cut. docs/formats.md describes it."""

import json
import logging
from pathlib import Path
from typing import NamedTuple

from paddle_ucx import storage
from paddle_ucx._util.jsontext import parse_file
from paddle_ucx.errors import PipelineError

FORMAT, VERSION = "paddle_ucx.cut", 1

_MAX_BYTES = 2**24
_log = logging.getLogger("paddle_ucx")


class CutRequest(NamedTuple):
    """What a cut is for."""

    layers: list[str]  # their classes' names
    ranks: int
    micro_batches: int
    max_activations: int | None
    memory_limit: int | None


def read(path: Path, request: CutRequest) -> list[int] | None:
    """None if there is no file, or if its cut is for something else."""
    if not storage.exists(path):
        return None
    try:
        stored = parse_file(storage.read_bytes(path, _MAX_BYTES))
    except ValueError as error:
        raise _unusable(path, f"it {error}") from None
    if stored.get("format") != FORMAT:
        raise _unusable(path, "it holds no cut")
    if stored.get("version") != VERSION:
        cause = f"it has version {stored.get('version')!r} of its format, and this release reads {VERSION}"
        raise PipelineError(path, cause, "Upgrade paddle-ucx, or name another file")
    if changed := [name for name, value in request._asdict().items() if stored.get(name) != value]:
        _log.warning("The cut in %s is for other %s, so a new one replaces it.", path, " and ".join(changed))
        return None
    cut, stages = stored.get("seg_method"), 2 * request.ranks
    are_indices = (
        isinstance(cut, list) and len(cut) == stages + 1 and all(type(index) is int for index in cut)
    )
    if not (
        cut and are_indices and cut == sorted(set(cut)) and (cut[0], cut[-1]) == (0, len(request.layers))
    ):
        raise _unusable(
            path, f"its seg_method is not {stages + 1} rising indices from 0 to {len(request.layers)}"
        )
    return list(cut)


def write(path: Path, request: CutRequest, boundaries: list[int]) -> None:
    fields = {"format": FORMAT, "version": VERSION, "seg_method": boundaries, **request._asdict()}
    lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items())
    try:
        storage.make_folder(path.parent)
        storage.put(path, f"{{\n{lines}\n}}\n".encode())
    except OSError as error:
        cause = f"the cut {boundaries} cannot be written there ({error.strerror})"
        raise PipelineError(path, cause, "Name a file that rank 0 can write") from None


def _unusable(path: Path, cause: str) -> PipelineError:
    return PipelineError(path, cause, "Name another file, or delete this one to measure again")

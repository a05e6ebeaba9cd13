"""One rank's state as a JSON file. docs/formats.md describes it."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from paddle_ucx.errors import RngError
from paddle_ucx.records import RecordFormat
from paddle_ucx.rng.state import RngState

NAME_PATTERN = re.compile(r"ucx_rng_\d+\.json")
DAMAGED = (
    "Copy the file again, use an earlier checkpoint, or pass reseed=SEED to go on with new random numbers"
)
FORMAT = RecordFormat("paddle-ucx-rng", 1, 64_000_000, RngError, DAMAGED)


class RngFile(NamedTuple):
    """What a rank's file holds."""

    state: RngState
    overwrites: int  # equal in all ranks' files if they are of one save


def file_name(rank: int) -> str:
    return f"ucx_rng_{rank}.json"


def write(state: RngState, path: Path, overwrites: int) -> None:
    """`overwrites` counts the run's earlier saves into this folder."""
    FORMAT.write(path, asdict(state) | ({"overwrites": overwrites} if overwrites else {}))


def read(path: Path) -> RngFile:
    body = FORMAT.read(path)
    try:
        overwrites = int(body.pop("overwrites", 0))
        body["topology"] = tuple(map(tuple, body["topology"]))
        return RngFile(RngState(**body), overwrites)
    except (KeyError, TypeError):
        raise FORMAT.malformed(path) from None

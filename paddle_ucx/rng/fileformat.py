"""One rank's state as a JSON file. docs/formats.md describes it."""

import re
from dataclasses import asdict
from pathlib import Path

from paddle_ucx.errors import RngError
from paddle_ucx.records import RecordFormat
from paddle_ucx.rng.state import RngState

NAME_PATTERN = re.compile(r"ucx_rng_\d+\.json")
DAMAGED = (
    "Copy the file again, use an earlier checkpoint, or pass reseed=SEED to go on with new random numbers"
)
FORMAT = RecordFormat("paddle-ucx-rng", 1, 64_000_000, RngError, DAMAGED)


def file_name(rank: int) -> str:
    return f"ucx_rng_{rank}.json"


def write(state: RngState, path: Path) -> None:
    FORMAT.write(path, asdict(state))


def read(path: Path) -> RngState:
    body = FORMAT.read(path)
    try:
        body["topology"] = tuple(map(tuple, body["topology"]))
        return RngState(**body)
    except (KeyError, TypeError):
        raise FORMAT.malformed(path) from None

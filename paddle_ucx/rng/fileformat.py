"""One rank's state as a JSON file. docs/formats.md describes it."""

import re
from pathlib import Path
from typing import NamedTuple

from paddle_ucx.errors import RngError
from paddle_ucx.rng.state import RngState
from paddle_ucx.storage.records import RecordFormat

NAME_PATTERN = re.compile(r"ucx_rng_\d+\.json")
DAMAGED = (
    "Copy the file again, use an earlier checkpoint, or pass reseed=SEED to continue with new random numbers"
)
FORMAT = RecordFormat("paddle-ucx-rng", 1, 64_000_000, RngError, DAMAGED)
_OPTIONAL = "overwrites", "unrepeatable"


class RngFile(NamedTuple):
    """The content of a rank's RNG file."""

    state: RngState
    overwrites: int  # the run's earlier saves into the folder: equal in all ranks' files of one save


def file_name(rank: int) -> str:
    return f"ucx_rng_{rank}.json"


def write(state: RngState, path: Path, overwrites: int) -> None:
    body = vars(state) | {"overwrites": overwrites}
    FORMAT.write(path, {name: value for name, value in body.items() if value or name not in _OPTIONAL})


def read(path: Path) -> RngFile:
    body = FORMAT.read(path)
    try:
        overwrites = int(body.pop("overwrites", 0))
        body["topology"] = tuple(map(tuple, body["topology"]))
        body["unrepeatable"] = tuple(map(str, body.get("unrepeatable", ())))
        return RngFile(RngState(**body), overwrites)
    except (KeyError, TypeError):
        raise FORMAT.malformed(path) from None

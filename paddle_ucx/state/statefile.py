"""What `save` keeps for each rank beside its tensors and RNG. docs/formats.md describes it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paddle_ucx._util import jsontext
from paddle_ucx._util.jsontext import Json
from paddle_ucx.backend import copies, tensors
from paddle_ucx.backend.ranks import Topology
from paddle_ucx.errors import CheckpointError
from paddle_ucx.storage.failures import COPY_AGAIN
from paddle_ucx.storage.records import RecordFormat

FORMAT = RecordFormat("paddle-ucx-state", 1, jsontext.MAX_BYTES, CheckpointError, COPY_AGAIN)

_STORED_NAMES = {"sharded_parts": "shared_out", "rank_files": "own"}


@dataclass(frozen=True)
class RankState:
    """One rank's state that is not tensors, and where its tensors lie."""

    extra: Json
    world_size: int
    topology: Topology
    optimizer: str | None = None  # its class
    schedule: dict[str, Any] | None = None  # see `lr_scheduler.capture`
    scaler: dict[str, Json] | None = None
    same_extra: bool = True  # on all ranks
    sharded_parts: list[str] = field(default_factory=list)
    rank_files: dict[str, dict[str, int]] = field(default_factory=dict)  # by part, as in `RankPlan`
    differing: list[str] = field(default_factory=list)


def write(path: Path, state: RankState) -> None:
    FORMAT.write(path, {_STORED_NAMES.get(name, name): value for name, value in vars(state).items()})


def read(path: Path) -> RankState:
    stored = FORMAT.read(path)
    try:
        values = {name: stored[_STORED_NAMES.get(name, name)] for name in RankState.__dataclass_fields__}
        values["topology"] = tuple(map(tuple, values["topology"]))
        return RankState(**values)
    except (KeyError, TypeError):
        raise FORMAT.malformed(path) from None


def file_name(rank: int) -> str:
    return f"ucx_state_{rank}.json"


def as_json(value: object, subject: str) -> Any:
    """`jsontext.to_json`, with tensors too. Their `tolist` would download the whole buffer of a view."""
    return jsontext.to_json(
        value, subject, lambda array: copies.as_list(array) if tensors.is_tensor(array) else array.tolist()
    )

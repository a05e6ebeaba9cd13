"""What a checkpoint keeps for each rank beside its tensors and RNG. docs/formats.md describes it."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from paddle_ucx._util import jsontext
from paddle_ucx._util.jsontext import Json
from paddle_ucx.backend.ranks import Topology
from paddle_ucx.checkpoint.formats.part_names import STATE_PART
from paddle_ucx.errors import CheckpointError
from paddle_ucx.state.merging import Agreement, Record
from paddle_ucx.state.objects import EXTRA, OPTIMIZER
from paddle_ucx.state.tensor_files import RankPlan
from paddle_ucx.state.values import plain_node
from paddle_ucx.storage.failures import COPY_AGAIN
from paddle_ucx.storage.records import RecordFormat

FORMAT = RecordFormat("paddle-ucx-state", 2, jsontext.MAX_BYTES, CheckpointError, COPY_AGAIN)

_STORED_NAMES = {"sharded_parts": "shared_out", "rank_files": "own"}


@dataclass(frozen=True)
class RankState:
    """One rank's state that is not tensors, and where its tensors lie."""

    world_size: int
    topology: Topology
    objects: dict[str, Record]
    optimizer: str | None = None  # its class
    scaler: dict[str, Json] | None = None
    sharded_parts: list[str] = field(default_factory=list)
    rank_files: dict[str, dict[str, int]] = field(default_factory=dict)  # by part, as in `RankPlan`
    differing: list[str] = field(default_factory=list)  # in rank 0's
    numbers_experts: bool = True  # among those of all ranks, and not from 0 on each
    # The fields of an `Agreement`, in rank 0's.
    sources: list[int] = field(default_factory=list)
    disagreements: dict[str, list[str]] = field(default_factory=dict)

    def completed(self, plans: dict[str, RankPlan], agreement: Agreement) -> "RankState":
        """With what the ranks have found out together."""
        disagreements = defaultdict(list, {name: [*paths] for name, paths in agreement.disagreements.items()})
        for key in plans[STATE_PART].differing if STATE_PART in plans else ():
            name, _, path = key.partition("/")
            disagreements[name].append(f"/{path}")
        return replace(
            self,
            sharded_parts=[part for part, plan in plans.items() if not plan.is_indexed],
            rank_files={part: plan.rank_files for part, plan in plans.items()},
            differing=[key for part, plan in plans.items() if part != STATE_PART for key in plan.differing],
            sources=agreement.sources,
            disagreements=dict(disagreements),
        )


def write(path: Path, state: RankState) -> None:
    FORMAT.write(path, {_STORED_NAMES.get(name, name): value for name, value in vars(state).items()})


def read(path: Path) -> RankState:
    stored = FORMAT.read(path)
    try:
        stored |= {} if "objects" in stored else _from_version_1(stored)
        stored.setdefault("numbers_experts", False)
        values = {name: stored[_STORED_NAMES.get(name, name)] for name in RankState.__dataclass_fields__}
        values["topology"] = tuple(map(tuple, values["topology"]))
        return RankState(**values)
    except (KeyError, TypeError):
        raise FORMAT.malformed(path) from None


def file_name(rank: int) -> str:
    return f"ucx_state_{rank}.json"


def _from_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    objects = {EXTRA: {"kind": "object", "state": plain_node(stored["extra"])}}
    if stored["schedule"]:
        objects[OPTIMIZER] = {
            "kind": "optimizer",
            "state": plain_node({"rates": {"schedule": stored["schedule"]}}),
        }
    return {
        "objects": objects,
        "sources": [0],
        "disagreements": {} if stored["same_extra"] else {EXTRA: [""]},
    }

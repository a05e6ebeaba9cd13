"""One rank's random state, as plain data."""

from dataclasses import dataclass, field
from typing import Any

from paddle_ucx.backend.ranks import Topology

RESEED = "Resume as the job was saved, or pass reseed=SEED to continue with new random numbers"


@dataclass(frozen=True)
class RngState:
    """A copy of one rank's random state, made by `capture`. It can be restored any number of times."""

    rank: int
    world_size: int
    device_kind: str  # the one that was current
    topology: Topology | None  # None from a trainer's file, which does not say
    streams: dict[str, Any] = field(repr=False)  # by provider, in JSON's types
    unrepeatable: tuple[str, ...] = ()  # the operators used so far that draw from no saved stream

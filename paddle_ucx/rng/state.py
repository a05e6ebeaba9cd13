"""One rank's random state, as plain data."""

from dataclasses import dataclass, field
from typing import Any

RESEED = "Resume as the job was saved, or pass reseed=SEED to go on with new random numbers"


@dataclass(frozen=True)
class RngState:
    """Made by `capture`. It shares nothing with the generators, so it can be restored any number of times."""

    rank: int
    world_size: int
    device_kind: str  # the one that was current
    topology: tuple[tuple[str, int], ...] | None  # None from a stock file, which doesn't say
    streams: dict[str, Any] = field(repr=False)  # by provider, in JSON's types

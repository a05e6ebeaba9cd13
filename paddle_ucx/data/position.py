"""How far a data loader has been read, as plain values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from paddle_ucx.rng.streams import RngStates

SamplerCounters = Mapping[str, int]  # `epoch` and `consumed_samples`, if the sampler has them


class LoaderConfig(NamedTuple):
    """The sizes that say which samples a number of batches stands for."""

    batches_per_epoch: int | None  # None for iterable data
    accumulation_steps: int
    batch_size: int
    replicas: int


@dataclass(frozen=True)
class DataPosition:
    """A point in the data, and what it takes to read up to it again.

    Its origin is the start of the epoch. For iterable data, it is the start of the first epoch.
    """

    epoch: int = 0
    batches: int = 0  # read since the origin
    last_digest: str | None = None  # of the last batch; None if unknown
    origin_rng: RngStates | None = None
    origin_counters: SamplerCounters = field(default_factory=dict)


@dataclass(frozen=True)
class LoaderState:
    """A loader at the moment of a save."""

    position: DataPosition
    is_exhausted: bool = False  # the epoch is known to have no batch left
    counters: SamplerCounters = field(default_factory=dict)
    held_rng: RngStates = field(default_factory=dict)  # of the dataset's, sampler's and collator's generators

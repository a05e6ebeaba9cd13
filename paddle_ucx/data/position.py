"""How far a data loader has been read, as plain values. docs/formats.md describes their stored form."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from paddle_ucx._util.jsontext import Json
from paddle_ucx.data.order import Order
from paddle_ucx.rng.streams import RngStates

SamplerCounters = Mapping[str, int]  # `epoch` and `consumed_samples`, if the sampler has them

# How the data gets its random numbers. A run keeps the way with which it began.
SHARED, SEEDED = 1, 2


class StreamPosition(NamedTuple):
    """How far one worker has read its copy of an iterable dataset. Without workers there is one."""

    samples: int = 0
    digest: str | None = None  # of the last sample
    is_done: bool = False


@dataclass(frozen=True)
class DataPosition:
    """A point in the data, and what it takes to find it again."""

    epoch: int = 0
    samples: int | None = 0  # taken in this epoch, by all replicas together. None if only `batches` is known.
    length: int | None = None  # of the dataset
    order: Order | None = None  # None for iterable data, and for a sampler of the user's own
    probes: tuple[tuple[int, str], ...] = ()  # some indices, each with the digest of its sample
    seeding: int = SEEDED

    # For a sampler that is run. Unlike the fields above, these may differ by replica.
    batches: int = 0  # in this epoch. For iterable data without `samples`, in all epochs.
    last_digest: str | None = None  # of the last batch; None if unknown
    index_sum: int | None = None  # see `digests.sum_of_indices`
    origin_rng: RngStates | None = None  # as the epoch began. For iterable data, as the first one did.
    origin_counters: SamplerCounters = field(default_factory=dict)

    # For iterable data.
    streams: tuple[StreamPosition, ...] = ()
    workers: tuple[tuple[int, ...], ...] = ()  # rows of a first epoch, their number, and 1 if they persist
    next_stream: int = 0
    short_epochs: tuple[tuple[int, ...], ...] = ()  # each was ended early: its number, its streams' samples

    def after(self, **changes: object) -> "DataPosition":
        """As `dataclasses.replace`, which is too slow to call for every batch."""
        position = object.__new__(DataPosition)
        vars(position).update(vars(self), **changes)
        return position


@dataclass(frozen=True)
class LoaderState:
    """A loader at the moment of a save."""

    position: DataPosition
    is_exhausted: bool = False  # the epoch is known to have no batch left
    counters: SamplerCounters = field(default_factory=dict)
    held_rng: RngStates = field(default_factory=dict)  # of the dataset's, sampler's and collator's generators
    objects: Mapping[str, Any] = field(default_factory=dict)  # their `state_dict`s, which may hold tensors

    def to_json(self) -> dict[str, Json]:
        """All but `objects`."""
        position = {
            member.name: _listed(getattr(self.position, member.name)) for member in fields(self.position)
        }
        return {
            "position": position,
            "is_exhausted": self.is_exhausted,
            "counters": self.counters,
            "held_rng": self.held_rng,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "LoaderState":
        """Raises KeyError or TypeError."""
        position = stored["position"]
        rebuilt = {
            "order": position["order"] and Order(*position["order"]),
            "probes": tuple(map(tuple, position["probes"])),
            "streams": tuple(StreamPosition(*stream) for stream in position["streams"]),
            "workers": tuple(map(tuple, position["workers"])),
            "short_epochs": tuple(map(tuple, position["short_epochs"])),
        }
        return cls(
            DataPosition(**position | rebuilt), stored["is_exhausted"], stored["counters"], stored["held_rng"]
        )


def _listed(value: Any) -> Any:
    return list(map(_listed, value)) if isinstance(value, tuple) else value

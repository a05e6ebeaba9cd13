"""`ucx_data_<rank>.json`: what a trainer's resume needs and the library does not save."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from paddle_ucx.data.position import SHARED, DataPosition, LoaderState
from paddle_ucx.errors import CheckpointError
from paddle_ucx.integrations.early_stop import Stop
from paddle_ucx.integrations.pending_microbatches import PendingRecord
from paddle_ucx.rng.streams import RngStates
from paddle_ucx.storage.failures import COPY_AGAIN
from paddle_ucx.storage.records import RecordFormat

FORMAT = RecordFormat("paddle-ucx-data", 3, 200_000_000, CheckpointError, COPY_AGAIN)
NAME_PATTERN = re.compile(r"ucx_data_\d+\.json")


def file_name(rank: int) -> str:
    return f"ucx_data_{rank}.json"


class LoaderConfig(NamedTuple):
    """How a trainer makes steps of its samples."""

    batches_per_epoch: int | None  # None for iterable data
    accumulation_steps: int
    batch_size: int
    replicas: int
    replica: int | None = None  # this rank's; None in version 1
    shards_itself: bool = False  # the loader is not told of the replicas

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.accumulation_steps, self.batch_size, self.replicas

    def has_same_steps(self, other: "LoaderConfig") -> bool:
        return (self.batches_per_epoch, self.sizes) == (other.batches_per_epoch, other.sizes)


class EpochBegin(NamedTuple):
    """What the callbacks saw in `on_epoch_begin`, where they may prepare the epoch's data."""

    epoch: float  # of the trainer's state
    rng: RngStates  # of the generators from which they drew


@dataclass(frozen=True)
class DataProgress:
    """A loader's state, and how far the trainer had come with that epoch."""

    config: LoaderConfig
    loader: LoaderState
    epoch_stopped: bool = False  # by a callback
    epoch_ended: bool = False  # `on_epoch_end` has run, and the next epoch follows
    # Set if an ended epoch had batches after its last step. No checkpoint holds their gradients, which count
    # toward the next step, so the position and this state are from before them and they run again.
    last_step_rng: RngStates | None = None
    trained: LoaderState | None = None  # before the micro-batches that a pipeline has pending, if it has any
    has_changed: bool = False  # whether the run's config ever has
    epoch_begin: EpochBegin | None = None

    @property
    def has_no_batch(self) -> bool:
        """Whether the next epoch comes first."""
        return (self.loader.is_exhausted or self.epoch_stopped or self.epoch_ended) and not self.last_step_rng

    def objects(self) -> dict[str, Any]:
        """What the file leaves to the checkpoint's other state, since it may hold tensors."""
        states = {"loader": self.loader, "trained": self.trained}
        return {name: dict(state.objects) for name, state in states.items() if state and state.objects}

    def with_objects(self, objects: Mapping[str, Any]) -> "DataProgress":
        return replace(
            self,
            loader=replace(self.loader, objects=objects.get("loader", {})),
            trained=self.trained and replace(self.trained, objects=objects.get("trained", {})),
        )


class Interruption(NamedTuple):
    """What was still due at the step of a checkpoint that SIGTERM has caused."""

    evaluations_done: int | None = None  # of several datasets; None if no evaluation was due
    should_save: bool = False  # after it, which may make this checkpoint the best


@dataclass(frozen=True)
class DataRecord:
    """The content of one rank's file."""

    progress: DataProgress | None  # None if the library read the loader itself
    pending: PendingRecord | None
    epochs: float | None = None  # the run's length, if it is counted in epochs
    stop: Stop | None = None
    # Only version 1 has these.
    scheduler: list[dict[str, float]] = field(default_factory=list)  # what its `state_dict` leaves out
    patience: list[int] = field(default_factory=list)  # the count of each early stopping callback
    interruption: Interruption | None = None  # since version 3

    def write(self, path: Path) -> None:
        progress = self.progress and _progress_to_json(self.progress)
        stop = self.stop and self.stop._asdict()
        fields = {"progress": progress, "pending": self.pending, "epochs": self.epochs, "stop": stop}
        FORMAT.write(path, fields | {"interruption": self.interruption and self.interruption._asdict()})

    @classmethod
    def read(cls, path: Path) -> "DataRecord":
        fields = FORMAT.read(path)
        try:
            if "progress" not in fields:
                progress = fields["data"] and _progress_from_version_1(fields["data"])
                return cls(
                    progress, fields.get("waiting"), None, None, fields["schedule"], fields["patience"]
                )
            progress = fields["progress"] and _progress_from_json(fields["progress"])
            stop, interruption = fields["stop"] and Stop(**fields["stop"]), fields.get("interruption")
            record = cls(progress, fields["pending"], fields["epochs"], stop)
            return replace(record, interruption=interruption and Interruption(**interruption))
        except (KeyError, TypeError):
            raise FORMAT.malformed(path) from None


def _progress_to_json(progress: DataProgress) -> dict[str, object]:
    return vars(progress) | {
        "config": progress.config._asdict(),
        "loader": progress.loader.to_json(),
        "trained": progress.trained and progress.trained.to_json(),
    }


def _progress_from_json(stored: dict[str, Any]) -> DataProgress:
    rebuilt: dict[str, Any] = {
        "config": LoaderConfig(**stored["config"]),
        "loader": LoaderState.from_json(stored["loader"]),
        "trained": stored["trained"] and LoaderState.from_json(stored["trained"]),
        "epoch_begin": stored.get("epoch_begin") and EpochBegin(*stored["epoch_begin"]),
    }
    return DataProgress(**stored | rebuilt)


def _progress_from_version_1(data: dict[str, Any]) -> DataProgress:
    stored = data["place"]
    position = DataPosition(
        data["epoch"],
        samples=None,
        seeding=SHARED,
        batches=stored["taken"],
        last_digest=stored["last"],
        origin_rng=stored["start"],
        origin_counters=stored["sampler"],
    )
    loader = LoaderState(position, data["at_the_end"], data["sampler"], data["own"])
    config = LoaderConfig(*data["geometry"])
    return DataProgress(config, loader, data["epoch_stopped"], data["epoch_over"], data["last_step"])

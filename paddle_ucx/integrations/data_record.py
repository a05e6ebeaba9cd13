"""`ucx_data_<rank>.json`: what a trainer's resume needs and the library does not save."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddle_ucx._util.jsontext import Json
from paddle_ucx.data.position import DataPosition, LoaderConfig, LoaderState
from paddle_ucx.errors import CheckpointError
from paddle_ucx.integrations.pending_microbatches import PendingRecord
from paddle_ucx.rng.streams import RngStates
from paddle_ucx.storage.failures import COPY_AGAIN
from paddle_ucx.storage.records import RecordFormat

FORMAT = RecordFormat("paddle-ucx-data", 1, 200_000_000, CheckpointError, COPY_AGAIN)


def file_name(rank: int) -> str:
    return f"ucx_data_{rank}.json"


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


@dataclass(frozen=True)
class DataRecord:
    """The content of one rank's file."""

    progress: DataProgress | None  # None if the library read the loader itself
    pending: PendingRecord | None
    scheduler: list[dict[str, float]]  # what its `state_dict` leaves out
    patience: list[int]  # the count of each early stopping callback

    def write(self, path: Path) -> None:
        data = self.progress and _progress_to_json(self.progress)
        fields = {
            "data": data,
            "waiting": self.pending,
            "schedule": self.scheduler,
            "patience": self.patience,
        }
        FORMAT.write(path, fields)

    @classmethod
    def read(cls, path: Path) -> "DataRecord":
        fields = FORMAT.read(path)
        try:
            progress = fields["data"] and _progress_from_json(fields["data"])
            return cls(progress, fields.get("waiting"), fields["schedule"], fields["patience"])
        except (KeyError, TypeError):
            raise FORMAT.malformed(path) from None


def _progress_to_json(progress: DataProgress) -> Json:
    loader, position = progress.loader, progress.loader.position
    return {
        "geometry": list(progress.config),
        "epoch": position.epoch,
        "at_the_end": loader.is_exhausted,
        "epoch_stopped": progress.epoch_stopped,
        "epoch_over": progress.epoch_ended,
        "place": {
            "taken": position.batches,
            "last": position.last_digest,
            "start": position.origin_rng,
            "sampler": position.origin_counters,
        },
        "last_step": progress.last_step_rng,
        "sampler": loader.counters,
        "own": loader.held_rng,
    }


def _progress_from_json(data: dict[str, Any]) -> DataProgress:
    stored = data["place"]
    position = DataPosition(
        data["epoch"], stored["taken"], stored["last"], stored["start"], stored["sampler"]
    )
    loader = LoaderState(position, data["at_the_end"], data["sampler"], data["own"])
    config = LoaderConfig(*data["geometry"])
    return DataProgress(config, loader, data["epoch_stopped"], data["epoch_over"], data["last_step"])

"""The micro-batches that a pipeline trainer has read and not yet trained on.

It gathers a step's micro-batches in a list. If an epoch's length is not a multiple of the accumulation, the
leftover ones carry over to the next epoch, and from then on the list is not empty at a step's end.
"""

import logging
from contextlib import AbstractContextManager
from copy import copy
from pathlib import Path
from typing import Any, TypedDict

from paddle_ucx import storage
from paddle_ucx._util import patching
from paddle_ucx._util.jsontext import Json
from paddle_ucx.backend import ranks, tensors
from paddle_ucx.backend.loaders import Batch
from paddle_ucx.checkpoint.io import staging, writer
from paddle_ucx.checkpoint.load import load
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import PipelineError
from paddle_ucx.integrations.adapter import Event, Trainer, TrainerControl
from paddle_ucx.pipeline.runtime.flat_tensors import FlatTensors, flatten, unflatten

_TASK = "restoring the pending micro-batches"
_log = logging.getLogger("paddle_ucx")


class PendingRecord(TypedDict):
    """The stored description of pending micro-batches."""

    sizes: list[int]  # the accumulation and the batch size
    nest: Json  # their treespec, or None if they could not be stored
    tensors: int


class PendingMicrobatches:
    """A trainer's list of them, which only a pipeline trainer has."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._at_step_end: list[Batch] = []

    @property
    def count(self) -> int:
        return len(self._current())

    def tracking(self) -> AbstractContextManager[None]:
        """Keep them as they are now, and then as they are at each step's end."""

        def on_step_end(event: Event, *arguments: Any) -> TrainerControl:
            self._keep()
            return event(*arguments)

        self._keep()
        return patching.wrapped(self._trainer.callback_handler, on_step_end=on_step_end)

    def write(self, folder: Path, as_at_step_end: bool) -> PendingRecord | None:
        """Returns None if there are none."""
        if not (batches := self._at_step_end if as_at_step_end else self._current()):
            return None
        try:
            treespec, leaves, *_ = flatten(batches, with_numpy=False)
        except PipelineError:
            _log.warning(
                "%s will resume with other steps: its pending micro-batches hold more than tensors and plain "
                "values, and are read again.",
                folder,
            )
            return PendingRecord(sizes=self._sizes(), nest=None, tensors=0)
        memories = {str(number): tensors.memory_of(tensor) for number, tensor in enumerate(leaves)}
        for key, memory in memories.items():
            writer.require_storable(key, memory)
        if memories:
            staging.wait_for(memories.values())
            storage.delete(folder / _file_name())
            writer.write_files(folder, {_file_name(): memories}, None)
        return PendingRecord(sizes=self._sizes(), nest=treespec, tensors=len(memories))

    def restore(self, folder: Path, record: PendingRecord | None, same_ranks: bool) -> None:
        """A collective call, since all stages must fill their lists at the same batch."""
        fits = not record or (same_ranks and record["nest"] is not None and record["sizes"] == self._sizes())
        coordinator, batches = current_coordinator(), []
        if coordinator.all(_TASK, fits):
            batches = coordinator.run(_TASK, lambda: _read(folder, record) if record else [])
        else:
            _log.warning("The pending micro-batches of %s cannot be used, and are dropped.", folder)
        if batches or self._current():
            self._trainer._pp_data_buffer = batches

    def _keep(self) -> None:
        # Copies, because the trainer empties each batch when it trains on it.
        self._at_step_end = list(map(copy, self._current()))

    def _current(self) -> list[Batch]:
        return list(getattr(self._trainer, "_pp_data_buffer", ()))

    def _sizes(self) -> list[int]:
        args = self._trainer.args
        return [args.gradient_accumulation_steps, args.per_device_train_batch_size]


def count_of(record: PendingRecord | None) -> int:
    treespec: Any = record and record["nest"]
    return len(treespec[1]) if treespec else 0


def _file_name() -> str:
    return f"ucx_batches_{ranks.rank()}.safetensors"


def _read(folder: Path, record: PendingRecord) -> list[Batch]:
    stored = load(folder / _file_name(), progress=False) if record["tensors"] else {}
    leaves = [stored[str(number)] for number in range(record["tensors"])]
    return list(unflatten(FlatTensors(record["nest"], leaves)))

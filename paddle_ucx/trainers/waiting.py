"""The batches that a pipeline trainer has read and not yet trained on.

It gathers a step's batches in a list, and an epoch's odd ones stay there, so from then on it trains behind
its reading. A checkpoint needs them.
"""

import logging
from copy import copy
from pathlib import Path
from typing import Any

from paddle_ucx.agreement import on_each, together
from paddle_ucx.backend import ranks, tensors
from paddle_ucx.checkpoint import writer
from paddle_ucx.checkpoint.load import load
from paddle_ucx.errors import PipelineError
from paddle_ucx.pipeline.parcels import Parcel, pack, unpack

_TASK = "restoring the waiting batches"
_log = logging.getLogger("paddle_ucx")


def file_name(rank: int) -> str:
    return f"ucx_batches_{rank}.safetensors"


class WaitingBatches:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._at_step_end: list[Any] = []

    def note_step_end(self) -> None:
        # Copies, because the trainer empties each batch when it trains on it.
        self._at_step_end = list(map(copy, self._now()))

    def write(self, folder: Path, as_at_step_end: bool) -> dict[str, Any] | None:
        """Returns their record, or None if there are none."""
        if not (batches := self._at_step_end if as_at_step_end else self._now()):
            return None
        try:
            nest, found = pack(batches)
        except PipelineError:
            _log.warning(
                "%s cannot resume exactly: a batch holds more than tensors and plain values.", folder
            )
            nest, found = None, []
        memories = {str(number): tensors.memory_of(tensor) for number, tensor in enumerate(found)}
        for key, memory in memories.items():
            writer.require_storable(key, memory)
        if memories:
            (folder / file_name(ranks.rank())).unlink(missing_ok=True)
            writer.write_files(folder, {file_name(ranks.rank()): memories}, None)
        return {"sizes": self._sizes(), "nest": nest, "tensors": len(memories)}

    def restore(self, folder: Path, record: dict[str, Any] | None, same_ranks: bool) -> None:
        """A collective call: the stages must all reach a full list at the same batch."""
        fits = not record or (same_ranks and record["nest"] is not None and record["sizes"] == self._sizes())

        def read() -> list[Any]:
            if not record:
                return []
            found = load(folder / file_name(ranks.rank()), progress=False) if record["tensors"] else {}
            return list(unpack(Parcel(record["nest"], [found[str(n)] for n in range(record["tensors"])])))

        batches = []
        if together(_TASK, lambda: fits, all):
            batches = on_each(_TASK, read)
        else:
            _log.warning(
                "The batches that waited for their step at %s cannot be used, and are dropped.", folder
            )
        if batches or self._now():
            self._trainer._pp_data_buffer = batches
        self.note_step_end()

    def _now(self) -> list[Any]:
        return list(getattr(self._trainer, "_pp_data_buffer", ()))

    def _sizes(self) -> list[int]:
        args = self._trainer.args
        return [args.gradient_accumulation_steps, args.per_device_train_batch_size]

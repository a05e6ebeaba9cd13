"""`ucx_metric.json`: the number by which a `Checkpointer` keeps the best checkpoints."""

from math import isfinite
from pathlib import Path

from paddle_ucx import storage
from paddle_ucx.errors import CheckpointError
from paddle_ucx.storage.failures import COPY_AGAIN
from paddle_ucx.storage.records import RecordFormat

NAME = "ucx_metric.json"
FORMAT = RecordFormat("paddle-ucx-metric", 1, 10_000, CheckpointError, COPY_AGAIN)


def as_files(metric: float | None) -> dict[str, bytes]:
    """NaN and infinity are no checkpoint's score."""
    return (
        {NAME: FORMAT.encode(Path(NAME), {"metric": metric})}
        if metric is not None and isfinite(metric)
        else {}
    )


def read(checkpoint: Path) -> float | None:
    path = storage.files_folder(checkpoint) / NAME
    return float(FORMAT.read(path)["metric"]) if storage.exists(path) else None

"""Fast, crash-safe checkpoints, exact resumes and DualPipeV for PaddlePaddle.

Importing the package loads neither Paddle nor NumPy, and patches nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from paddle_ucx.errors import (
    CheckpointError,
    PaddleMissingError,
    PipelineError,
    RngError,
    TrainerError,
    UcxError,
)

if TYPE_CHECKING:
    from paddle_ucx import pipeline, rng
    from paddle_ucx.checkpoint.load import LoadReport, load, load_into
    from paddle_ucx.checkpoint.selection import Slice
    from paddle_ucx.trainers.attach import attach
    from paddle_ucx.trainers.pretrained import fast_loading
    from paddle_ucx.training.latest import latest
    from paddle_ucx.training.resume import resume
    from paddle_ucx.training.save import save

__version__ = "0.1.0"
__all__ = [
    "CheckpointError",
    "LoadReport",
    "PaddleMissingError",
    "PipelineError",
    "RngError",
    "Slice",
    "TrainerError",
    "UcxError",
    "attach",
    "fast_loading",
    "latest",
    "load",
    "load_into",
    "pipeline",
    "resume",
    "rng",
    "save",
]

_LAZY_NAMES = {
    "LoadReport": "checkpoint.load",
    "Slice": "checkpoint.selection",
    "attach": "trainers.attach",
    "fast_loading": "trainers.pretrained",
    "latest": "training.latest",
    "load": "checkpoint.load",
    "load_into": "checkpoint.load",
    "resume": "training.resume",
    "save": "training.save",
}


def __getattr__(name: str) -> Any:
    if name in ("pipeline", "rng"):
        return import_module(f"{__name__}.{name}")
    if name not in _LAZY_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_NAMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

"""Fast, crash-safe checkpoints, exact resumes and DualPipeV for PaddlePaddle.

Importing the package loads neither Paddle nor NumPy. Once Paddle is there, it wraps the few random operators
that no saved state reaches (`backend.random_kernels`), notes the first rates of optimizers and schedulers
(`backend.rates`), counts backward passes (`backend.gradients`), notes the ranges of sharding stage 3
(`backend.flat_shards`), and lets DataLoader workers survive a preemption (`backend.worker_signals`).
"""

from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from paddle_ucx._util.importing import after_import
from paddle_ucx.errors import (
    CheckpointError,
    DataChangedError,
    PaddleMissingError,
    PipelineError,
    RngError,
    TrainerError,
    UcxError,
)

if TYPE_CHECKING:
    from paddle_ucx import pipeline, rng
    from paddle_ucx.checkpoint.export.run import export
    from paddle_ucx.checkpoint.load import LoadReport, load, load_into
    from paddle_ucx.checkpoint.planning.keys import Slice
    from paddle_ucx.data.data_loader import DataLoader
    from paddle_ucx.integrations.attach import attach
    from paddle_ucx.integrations.pretrained import fast_loading
    from paddle_ucx.state.checkpointer import Checkpointer
    from paddle_ucx.state.latest import latest
    from paddle_ucx.state.resume import resume
    from paddle_ucx.state.save import save

__version__ = "0.1.0"
__all__ = [
    "CheckpointError",
    "Checkpointer",
    "DataChangedError",
    "DataLoader",
    "LoadReport",
    "PaddleMissingError",
    "PipelineError",
    "RngError",
    "Slice",
    "TrainerError",
    "UcxError",
    "attach",
    "export",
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
    "Checkpointer": "state.checkpointer",
    "DataLoader": "data.data_loader",
    "LoadReport": "checkpoint.load",
    "Slice": "checkpoint.planning.keys",
    "attach": "integrations.attach",
    "export": "checkpoint.export.run",
    "fast_loading": "integrations.pretrained",
    "latest": "state.latest",
    "load": "checkpoint.load",
    "load_into": "checkpoint.load",
    "resume": "state.resume",
    "save": "state.save",
}


def __getattr__(name: str) -> Any:
    if name in ("pipeline", "rng"):
        return import_module(f"{__name__}.{name}")
    if name not in _LAZY_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_NAMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _load_backend() -> None:
    # A Paddle that is too old is refused by the first feature that needs it, and not by its own import.
    with suppress(PaddleMissingError):
        import_module(f"{__name__}.backend")


# The random operators are wrapped at once, so that a job's numbers do not depend on when it first saves.
after_import("paddle", _load_backend)

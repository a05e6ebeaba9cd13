"""An optimizer's learning rate or LR scheduler, as a checkpoint stores it."""

import logging
import warnings
from pathlib import Path
from typing import Any, TypedDict

from paddle_ucx.backend import optimizers
from paddle_ucx.backend.protocols import LRScheduler, Optimizer
from paddle_ucx.errors import CheckpointError
from paddle_ucx.state.exactness import Exactness

SCHEDULER_FILE, SCALER_FILE = "scheduler.pdparams", "scaler.pdparams"

_log = logging.getLogger("paddle_ucx")


class SavedSchedule(TypedDict, total=False):
    """A constant `rate`, or a scheduler's other fields."""

    rate: float
    kind: str | None  # its class
    state: dict[str, Any]  # its state dict
    undeclared: list[dict[str, float]]  # what its state dict leaves out


def capture(optimizer: Optimizer) -> SavedSchedule:
    scheduler = optimizers.scheduler_of(optimizer)
    if scheduler is None:
        return {"rate": optimizers.innermost(optimizer).get_lr()}
    return {**state_of(scheduler), "kind": type(scheduler).__name__}


def check_fit(optimizer: Optimizer, saved: SavedSchedule, folder: Path, exactness: Exactness) -> None:
    """Raise unless `restore` will work. Nothing changes."""
    scheduler = optimizers.scheduler_of(optimizer)
    if scheduler is None:
        if "rate" not in saved:
            exactness.check_kinds("other_lr_scheduler", folder, saved.get("kind", "an LR scheduler"), None)
        return
    if "state" not in saved:
        raise _misfit(f"it was saved with the constant rate {saved['rate']}", scheduler)
    try:
        set_state(optimizers.copy_of_scheduler(scheduler), saved)
    except (KeyError, RuntimeError, TypeError):
        raise _misfit(f"the saved one has only {list(saved['state'])}", scheduler) from None
    exactness.check_kinds("other_lr_scheduler", folder, saved.get("kind"), type(scheduler).__name__)


def restore(optimizer: Optimizer, saved: SavedSchedule) -> None:
    inner = optimizers.innermost(optimizer)
    if (scheduler := optimizers.scheduler_of(optimizer)) is not None:
        set_state(scheduler, saved)
    elif "rate" in saved and saved["rate"] != inner.get_lr():
        _log.warning("The learning rate goes back from %g to the saved %g.", inner.get_lr(), saved["rate"])
        inner.set_lr(float(saved["rate"]))


def state_of(scheduler: LRScheduler) -> SavedSchedule:
    return {"state": scheduler.state_dict(), "undeclared": optimizers.undeclared_state(scheduler)}


def set_state(scheduler: LRScheduler, saved: SavedSchedule) -> None:
    with warnings.catch_warnings():
        if len(optimizers.nested_schedulers(scheduler)) > 1:
            # A warm-up takes its inner scheduler's state for unused values.
            warnings.filterwarnings("ignore", "There are some unused values")
        scheduler.set_state_dict(saved["state"])
    optimizers.set_undeclared_state(scheduler, saved.get("undeclared", []))


def _misfit(cause: str, scheduler: LRScheduler) -> CheckpointError:
    return CheckpointError(
        "LR schedule",
        f"{cause}, which does not fit a {type(scheduler).__name__}",
        "Resume with the saved kind of schedule, then call optimizer.set_lr_scheduler",
    )

"""The small state beside the tensors: the LR schedule and the loss scale."""

import logging
import warnings
from collections.abc import Callable
from copy import copy
from itertools import pairwise
from pathlib import Path
from typing import Any

from paddle_ucx.backend import optimizers
from paddle_ucx.backend.optimizers import Optimizer
from paddle_ucx.errors import CheckpointError
from paddle_ucx.training.exactness import Exactness

SCHEDULER_FILE, SCALER_FILE = "scheduler.pdparams", "scaler.pdparams"

# CosineAnnealingWarmRestarts moves these at each step, and leaves them out of its state_dict.
_UNDECLARED = ("T_cur", "T_i")
_log = logging.getLogger("paddle_ucx")


def capture(optimizer: Optimizer) -> dict[str, Any]:
    scheduler = optimizers.schedule_of(optimizer)
    if scheduler is None:
        return {"rate": optimizers.innermost(optimizer).get_lr()}
    return state_of(scheduler) | {"kind": type(scheduler).__name__}


def state_of(scheduler: Any) -> dict[str, Any]:
    return {"state": scheduler.state_dict(), "undeclared": undeclared_state(scheduler)}


def undeclared_state(scheduler: Any) -> list[dict[str, Any]]:
    return [{key: vars(one)[key] for key in _UNDECLARED if key in vars(one)} for one in _nested(scheduler)]


def set_undeclared_state(scheduler: Any, states: list[dict[str, Any]]) -> None:
    for one, state in zip(_nested(scheduler), states, strict=False):
        vars(one).update({key: value for key, value in state.items() if key in vars(one)})


def restorer(
    optimizer: Optimizer, saved: dict[str, Any], folder: Path, exactness: Exactness
) -> Callable[[], None]:
    """Check that the saved schedule fits, and return what restores it."""
    scheduler = optimizers.schedule_of(optimizer)
    if scheduler is None and "rate" in saved:
        return lambda: _restore_rate(optimizers.innermost(optimizer), saved["rate"])
    if scheduler is None:
        exactness.check_kinds("other_lr_scheduler", folder, saved.get("kind", "an LR scheduler"), None)
        return lambda: None
    if "state" not in saved:
        raise _misfit(f"it was saved with the constant rate {saved['rate']}", scheduler)
    trials = [copy(one) for one in _nested(scheduler)]
    for outer, inner in pairwise(trials):
        outer.learning_rate = inner
    try:
        set_state(trials[0], saved)
    except (KeyError, RuntimeError, TypeError):
        raise _misfit(f"the saved one has only {list(saved['state'])}", scheduler) from None
    exactness.check_kinds("other_lr_scheduler", folder, saved.get("kind"), type(scheduler).__name__)
    return lambda: set_state(scheduler, saved)


def set_state(scheduler: Any, saved: dict[str, Any]) -> None:
    with warnings.catch_warnings():
        if len(_nested(scheduler)) > 1:
            # A warm-up says this of its own inner schedule's state.
            warnings.filterwarnings("ignore", "There are some unused values")
        scheduler.set_state_dict(saved["state"])
    set_undeclared_state(scheduler, saved.get("undeclared", []))


def _nested(scheduler: Any) -> list[Any]:
    """A warm-up holds the schedule that follows it."""
    inner = vars(scheduler).get("learning_rate")
    return [scheduler, *(_nested(inner) if hasattr(inner, "set_state_dict") else ())]


def _restore_rate(optimizer: Optimizer, saved: float) -> None:
    if saved != (rate := optimizer.get_lr()):
        _log.warning("The learning rate goes back from %g to the saved %g.", rate, saved)
        optimizer.set_lr(float(saved))


def _misfit(cause: str, scheduler: Any) -> CheckpointError:
    return CheckpointError(
        "LR schedule",
        f"{cause}, which does not fit a {type(scheduler).__name__}",
        "Resume with the saved kind of schedule, then call optimizer.set_lr_scheduler",
    )

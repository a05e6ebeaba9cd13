"""Whether a callback ended a run for good, as early stopping does, or only for now, as at a preemption."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from typing import Any, NamedTuple

from paddle_ucx import rng
from paddle_ucx._util import patching
from paddle_ucx.data.stateful import StatefulObjects, has_state_dict
from paddle_ucx.integrations.adapter import Trainer, TrainerControl

_EVALUATION = "on_evaluate"
_ASKED_AGAIN = ("on_step_end", "on_epoch_end", "on_log")


class Stop(NamedTuple):
    """The callback that set `should_training_stop`."""

    callback: str  # its class
    event: str
    patience: int | None  # its `early_stopping_patience`

    def stands(self, trainer: Trainer, may_ask: bool) -> bool:
        """A verdict on an evaluation stands, unless the callback is gone or has more patience.

        Any other stands if the callback would stop the next step too, which one that watches a signal or a
        clock would not.
        """
        for callback in trainer.callback_handler.callbacks:
            if type(callback).__name__ != self.callback:
                continue
            if self.event == _EVALUATION:
                if (_patience_of(callback) or 0) <= (self.patience or 0):
                    return True
            elif may_ask and self.event in _ASKED_AGAIN and _has_reached_goal(trainer, callback, self.event):
                return True
        return False


class StopWatch:
    """The first request of a callback to stop training before its last step."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._events: list[str] = []  # a callback may cause another event
        self.stop: Stop | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        handler = self._trainer.callback_handler
        callbacks = handler.callbacks
        handler.callbacks = _Observed(callbacks, self._observe)
        try:
            with patching.wrapped(handler, call_event=self._call_event):
                yield
        finally:
            callbacks[:], handler.callbacks = handler.callbacks, callbacks

    def _call_event(
        self, call: Callable[..., TrainerControl], event: str, *arguments: Any, **named: Any
    ) -> Any:
        self._events.append(event)
        try:
            return call(event, *arguments, **named)
        finally:
            self._events.pop()

    def _observe(self, callback: object) -> Iterator[object]:
        had_stopped = self._trainer.control.should_training_stop
        yield callback
        if self._events and self._trainer.control.should_training_stop and not had_stopped:
            state = self._trainer.state
            if self.stop is None and state.global_step < state.max_steps:
                self.stop = Stop(type(callback).__name__, self._events[-1], _patience_of(callback))


class _Observed(list[object]):
    """A list of callbacks that notices what each does, since a handler calls them in one loop."""

    def __init__(self, callbacks: list[object], observe: Callable[[object], Iterator[object]]) -> None:
        super().__init__(callbacks)
        self._observe = observe

    def __iter__(self) -> Iterator[object]:
        for callback in super().__iter__():
            yield from self._observe(callback)


def _patience_of(callback: object) -> int | None:
    patience = getattr(callback, "early_stopping_patience", getattr(callback, "patience", None))
    return patience if type(patience) is int else None


def _has_reached_goal(trainer: Trainer, callback: object, event: str) -> bool:
    step, epoch = trainer.state.global_step, trainer.state.epoch
    if not _stops_at(trainer, callback, event, step + 1, epoch + (event == "on_epoch_end")):
        return False
    # One that stops wherever it is asked only limits each job, to an epoch for example.
    return event == "on_log" or has_state_dict(callback) or not _stops_at(trainer, callback, event, 0, 0)


def _stops_at(trainer: Trainer, callback: object, event: str, step: int, epoch: float) -> bool:
    handler, state, control = copy(trainer.callback_handler), copy(trainer.state), type(trainer.control)()
    handler.callbacks = [stand_in := copy(callback)]
    containers = {
        name: value for name, value in vars(callback).items() if isinstance(value, list | dict | set | deque)
    }
    vars(stand_in).update({name: copy(value) for name, value in containers.items()})
    state.global_step, state.epoch = step, epoch
    logs = {"logs": dict(state.log_history[-1]) if state.log_history else {}} if event == "on_log" else {}
    stateful = StatefulObjects({"callback": callback})
    before = stateful.get()
    with rng.fork(), suppress(ArithmeticError):  # it has never been asked at step 0
        control = type(handler).call_event(handler, event, trainer.args, state, control, **logs)
    stateful.set(before)
    return bool(control.should_training_stop)

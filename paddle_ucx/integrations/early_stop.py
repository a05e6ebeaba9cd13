"""Whether a callback ended a run for good, as early stopping does, or only for now, as at a preemption."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from inspect import signature
from numbers import Real
from typing import Any, NamedTuple

from paddle_ucx import rng
from paddle_ucx._util import patching
from paddle_ucx.backend import optimizers, rates, tensors
from paddle_ucx.data.stateful import has_state_dict, setter_of
from paddle_ucx.integrations.adapter import Trainer, TrainerControl
from paddle_ucx.integrations.callback_states import light_copy

_EVALUATION = "on_evaluate"
_ASKED_AGAIN = ("on_step_end", "on_epoch_end", "on_log")
_FIRST_TIMESTAMP = 1e9


class Stop(NamedTuple):
    """The callback that set `should_training_stop`."""

    callback: str  # its class
    event: str
    patience: int | None  # its `early_stopping_patience`
    settings: Mapping[str, float] = {}  # its other numbers that the run had not changed, such as a target
    logs: Mapping[str, float] = {}  # that it got in `on_log`

    def stands(self, trainer: Trainer, may_ask: bool, was_interrupted: bool) -> bool:
        """A verdict on an evaluation stands, unless the callback is gone, more patient or set otherwise.

        Any other stands if the callback would stop the next step too, which one that watches a signal or a
        clock would not. If SIGTERM kept the job from ending, it is enough that it stops this step again.
        """
        asks = may_ask and self.event in _ASKED_AGAIN
        for callback in trainer.callback_handler.callbacks:
            if type(callback).__name__ != self.callback:
                continue
            if self.event == _EVALUATION:
                is_alike = self.settings.items() <= _numbers_of(callback).items()
                if is_alike and (_patience_of(callback) or 0) <= (self.patience or 0):
                    return True
            elif asks and _has_reached_goal(trainer, callback, self, was_interrupted):
                return True
        return False


class StopWatch:
    """The first request of a callback to stop training before its last step."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._events: list[tuple[str, Any]] = []  # with their logs. A callback may cause another event.
        self._first_numbers: dict[int, dict[str, float]] = {}
        self.stop: Stop | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        handler = self._trainer.callback_handler
        callbacks = handler.callbacks
        self._first_numbers = {id(callback): _numbers_of(callback) for callback in callbacks}
        handler.callbacks = _Observed(callbacks, self._observe)
        try:
            with patching.wrapped(handler, call_event=self._call_event):
                yield
        finally:
            callbacks[:], handler.callbacks = handler.callbacks, callbacks

    def _call_event(
        self, call: Callable[..., TrainerControl], event: str, *arguments: Any, **named: Any
    ) -> Any:
        self._events.append((event, named.get("logs") or {}))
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
                first, now = self._first_numbers.get(id(callback), {}), _numbers_of(callback)
                settings = {name: first[name] for name in first if first[name] == now.get(name)}
                event, logs = self._events[-1]
                logs = {name: float(value) for name, value in logs.items() if isinstance(value, Real)}
                self.stop = Stop(type(callback).__name__, event, _patience_of(callback), settings, logs)


class _Observed(list[object]):
    """A list of callbacks that notices what each does, since a handler calls them in one loop."""

    def __init__(self, callbacks: list[object], observe: Callable[[object], Iterator[object]]) -> None:
        super().__init__(callbacks)
        self._observe = observe

    def __iter__(self) -> Iterator[object]:
        for callback in super().__iter__():
            yield from self._observe(callback)


def _numbers_of(callback: object) -> dict[str, float]:
    """Those that it was built with, apart from its patience and from times, which differ in each job."""
    arguments = signature(type(callback).__init__).parameters
    return {
        name: value
        for name, value in getattr(callback, "__dict__", {}).items()
        if name.lstrip("_") in arguments and "patience" not in name
        if type(value) in (int, float) and abs(value) < _FIRST_TIMESTAMP
    }


def _patience_of(callback: object) -> int | None:
    patience = getattr(callback, "early_stopping_patience", getattr(callback, "patience", None))
    return patience if type(patience) is int else None


def _has_reached_goal(trainer: Trainer, callback: object, stop: Stop, was_interrupted: bool) -> bool:
    step, epoch = trainer.state.global_step, trainer.state.epoch
    if not _stops_at(trainer, callback, stop, step + 1, epoch + (stop.event == "on_epoch_end")):
        # One that also stops at other multiples of this step only cuts the run into portions.
        return (
            was_interrupted
            and _stops_at(trainer, callback, stop, step, epoch)
            and not any(
                _stops_at(trainer, callback, stop, factor * step, factor * epoch) for factor in (0, 2)
            )
        )
    # One that stops wherever it is asked only limits each job, to an epoch for example.
    return stop.event == "on_log" or has_state_dict(callback) or not _stops_at(trainer, callback, stop, 0, 0)


def _stops_at(trainer: Trainer, callback: Any, stop: Stop, step: int, epoch: float) -> bool:
    """A copy of it is asked, and what it does to the job is ignored or undone."""
    handler, state, control = copy(trainer.callback_handler), copy(trainer.state), type(trainer.control)()
    handler.callbacks = [stand_in := copy(callback)]
    vars(stand_in).update(light_copy(vars(callback)))
    logs = {"logs": dict(stop.logs)} if stop.event == "on_log" else {}
    state.global_step, state.epoch = step, epoch
    with ExitStack() as stack:
        if optimizers.is_optimizer(trainer.optimizer):
            stack.enter_context(rates.kept(trainer.optimizer))
        before = light_copy(callback.state_dict()) if has_state_dict(callback) else None
        stack.enter_context(rng.fork())
        stack.enter_context(tensors.ignoring_writes())
        with suppress(Exception):  # it may rely on an event before this one, or on a step above 0
            control = type(handler).call_event(handler, stop.event, trainer.args, state, control, **logs)
        if has_state_dict(callback):
            setter_of(callback)(before)  # for the helpers that it shares with its copy
    return bool(control.should_training_stop)

"""Where a trainer stops after SIGTERM: at a step's end, in an evaluation or a long step, or at its end."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

from paddle_ucx._util import patching
from paddle_ucx.backend import tensors
from paddle_ucx.checkpoint.io.digests import Digests
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.integrations import async_writes
from paddle_ucx.integrations.adapter import Event, Trainer, TrainerControl, TrainerState, TrainingArguments
from paddle_ucx.integrations.data_hooks import DataHooks
from paddle_ucx.integrations.data_record import Interruption
from paddle_ucx.integrations.save_hooks import SaveHooks
from paddle_ucx.state import state_dict
from paddle_ucx.state.preemption import Preemption

# A step with more than this to go is given up, and its micro-batches run again after the resume.
LONG_SECONDS = 10.0

_TASK = "stopping"
_log = logging.getLogger("paddle_ucx")


class _EvaluationStopped(BaseException):
    """It leaves an evaluation, past any `except Exception` of a subclass."""


class PreemptionHooks:
    """For one call of `train`. `data` and `saves` are None if the library saves by itself."""

    def __init__(
        self, trainer: Trainer, preemption: Preemption, data: DataHooks | None, saves: SaveHooks | None
    ) -> None:
        self._trainer, self._preemption, self._data, self._saves = trainer, preemption, data, saves
        self._evaluations: int | None = None  # that are done, while the loop logs, evaluates and saves
        self._may_stop_evaluation = self._has_declined = self._is_epoch_over = False
        self._weights: list[str] | None = None  # their first bytes, before callbacks prepared an evaluation

    @contextmanager
    def installed(self) -> Iterator[None]:
        async_writes.restart_pool(self._trainer)
        with (
            patching.wrapped(
                self._trainer,
                _maybe_log_save_evaluate=self._maybe_log_save_evaluate,
                _save_checkpoint=self._save_checkpoint,
                evaluate=self._evaluate,
            ),
            patching.wrapped(
                self._trainer.callback_handler,
                on_train_begin=self._on_train_begin,
                on_substep_end=self._on_substep_end,
                on_step_end=self._on_step_end,
                on_epoch_end=self._on_epoch_end,
                on_prediction_step=self._on_prediction_step,
                call_event=self._call_event,
            ),
        ):
            yield

    def _must_stop(self) -> bool:
        self._preemption.reach(self._trainer.state.global_step)
        return self._preemption.is_stopping

    def _on_train_begin(self, event: Event, *arguments: Any) -> TrainerControl:
        self._preemption.begin_at(self._trainer.state.global_step)
        return event(*arguments)

    def _on_substep_end(self, event: Event, *arguments: Any) -> TrainerControl:
        control, preemption = event(*arguments), self._preemption
        if self._must_stop() and not self._has_declined:
            spent = time.monotonic() - preemption.step_began
            is_long = preemption.step_seconds - spent > LONG_SECONDS
            can_repeat = self._data is not None and self._data.can_repeat_step
            if current_coordinator().reduce(_TASK, lambda: (is_long, can_repeat), _any_and_all):
                self._save_and_leave(Interruption())
            self._has_declined = True
        return control

    def _on_step_end(
        self, event: Event, args: TrainingArguments, state: TrainerState, control: TrainerControl
    ) -> TrainerControl:
        self._has_declined, stops = False, self._must_stop()
        if (
            _is(args.evaluation_strategy, "steps")
            and args.eval_steps
            and not state.global_step % args.eval_steps
        ):
            self._weights = self._first_bytes()
        elif stops and state.global_step < state.max_steps:
            control.should_save = True  # now, for the callbacks that prepare a save
            if self._data:
                self._data.interruption = Interruption()
        return event(args, state, control)

    def _on_epoch_end(self, event: Event, *arguments: Any) -> TrainerControl:
        if _is(self._trainer.args.evaluation_strategy, "epoch"):
            self._weights = self._first_bytes()
        self._is_epoch_over = True
        return event(*arguments)

    def _maybe_log_save_evaluate(
        self, method: Callable[..., object], tr_loss: object, *arguments: Any, **named: Any
    ) -> object:
        control, self._evaluations = self._trainer.control, 0
        try:
            result = method(tr_loss, *arguments, **named)
        except _EvaluationStopped:
            self._save_and_leave(Interruption(self._evaluations, control.should_save))
        finally:
            self._evaluations = self._weights = None
        # A run's last step is followed by its epoch's end, which a resume of a finished run would leave out.
        is_ending = self._trainer.control.should_training_stop
        has_more, self._is_epoch_over = is_ending and not self._is_epoch_over, False
        if self._must_stop() and not has_more:
            self._save_and_leave(Interruption())
        is_last_call = is_ending and not has_more and tr_loss is not None  # None is from a resume
        if is_last_call and self._loads_best() and self._preemption.has_any_rank_heard():
            self._save_and_leave(Interruption())
        return result

    def _loads_best(self) -> bool:
        return bool(self._trainer.args.load_best_model_at_end)

    def _call_event(self, call: Event, name: str, *arguments: Any, **named: Any) -> TrainerControl:
        event = partial(call, name, *arguments, **named)
        return self._on_train_end(event) if name == "on_train_end" else event()

    def _on_train_end(self, event: Callable[[], TrainerControl]) -> TrainerControl:
        """The last step can be saved for as long as the model has that step's weights."""
        trainer, preemption = self._trainer, self._preemption
        if not self._saves or preemption.saved_step == trainer.state.global_step:
            return event()
        coordinator = current_coordinator()
        if coordinator.any(_TASK, self._loads_best() and bool(trainer.state.best_model_checkpoint)):
            return event()
        if preemption.has_any_rank_heard():
            self._save_after_loop()
        weights, control = self._first_bytes(), event()
        if preemption.has_any_rank_heard() and coordinator.all(_TASK, weights == self._first_bytes()):
            self._save_after_loop()
        return control

    def _save_after_loop(self) -> NoReturn:
        """The library has ended the writers of `async_save` by now, and would wait for them."""
        self._preemption.is_stopping = True
        self._wait_for_save()
        async_writes.stop_writers(self._trainer)
        with patching.replaced(self._trainer, is_in_train=True):
            self._save_and_leave(Interruption())

    def _evaluate(self, method: Callable[..., object], *arguments: Any, **named: Any) -> object:
        if self._evaluations is None or self._may_stop_evaluation:  # it is a callback's or a subclass's own
            return method(*arguments, **named)
        if self._data and self._evaluations < self._data.evaluations_done:
            self._evaluations += 1
            return None
        self._weights = self._weights or self._first_bytes()
        if self._data:
            self._data.note_evaluation()
        self._may_stop_evaluation, self._has_declined = True, False
        try:
            self._stop_evaluation()
            metrics = method(*arguments, **named)
        finally:
            self._may_stop_evaluation = False
        self._evaluations += 1
        return metrics

    def _on_prediction_step(self, event: Event, *arguments: Any) -> TrainerControl:
        if self._may_stop_evaluation:
            self._stop_evaluation()
        return event(*arguments)

    def _stop_evaluation(self) -> None:
        if self._must_stop() and not self._has_declined:
            if current_coordinator().all(_TASK, self._weights == self._first_bytes()):
                raise _EvaluationStopped
            _log.warning("This evaluation runs on other weights than training, so the save must wait for it.")
            self._has_declined = True

    def _save_checkpoint(self, method: Callable[..., object], *arguments: Any, **named: Any) -> object:
        with self._preemption.saving():
            self._wait_for_save()
            result = method(*arguments, **named)
        self._preemption.note_save(self._trainer.state.global_step)
        return result

    def _wait_for_save(self) -> None:
        if self._saves:
            self._saves.finish(wait=False)
        self._preemption.wait_for_save()

    def _save_and_leave(self, interruption: Interruption) -> NoReturn:
        """If this step has a checkpoint already, a resume from it repeats all that has followed."""
        trainer, self._preemption.is_stopping = self._trainer, True
        self._wait_for_save()
        if self._preemption.saved_step != trainer.state.global_step:
            if self._data:
                self._data.interruption = interruption
            trainer._save_checkpoint(trainer.model_wrapped, metrics=None)
            trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
        if self._saves:
            self._saves.finish()
        self._preemption.leave()

    def _first_bytes(self) -> list[str]:
        """Enough to notice that a moving average has been swapped in, or an adapter merged."""
        weights, digests = state_dict.all_weights(self._trainer.model).values(), Digests()
        memories = map(tensors.memory_with_values, map(tensors.local_storage, weights))
        return [digests.of_head(memory) for memory in memories if memory]


def _is(strategy: Any, name: str) -> bool:
    return bool(getattr(strategy, "value", strategy) == name)


def _any_and_all(by_rank: list[tuple[bool, bool]]) -> bool:
    return any(first for first, _ in by_rank) and all(second for _, second in by_rank)

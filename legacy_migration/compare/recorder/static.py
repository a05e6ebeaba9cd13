"""The steps of a job that builds its own programs: each call of `Executor.run` with a feed or a result."""

from __future__ import annotations

import inspect
from contextlib import contextmanager
from typing import Any, Iterator, Mapping

import numpy as np
import paddle

from . import hooks
from .hooks import Function
from .recording import LOSS, OWN_PROGRAMS, TRAIN, Recording
from .summaries import Summary, decode_bfloat16, fields, summarize
from .weights import InitialWeights


def summarize_results(results: Mapping[str, Any]) -> dict[str, Summary]:
    """Of what an executor has returned."""
    leaves = (leaf for name, value in results.items() for leaf in fields(name, value))
    return {name: summarize(decode_bfloat16(np.array(value))) for name, value in leaves}


def summarize_feed(feed: Any) -> dict[str, Summary]:
    (feed,) = feed if isinstance(feed, (list, tuple)) else (feed or {},)  # a loader gives one for each device
    return {name: summarize(value) for name, value in feed.items()}


class StaticSteps:
    """Records the runs of all executors but an Engine's."""

    def __init__(self, recording: Recording, weights: InitialWeights) -> None:
        self._recording, self._weights = recording, weights
        self._is_suspended = False
        self._losses: list[Any] = []  # that an optimizer minimizes
        self._signature = inspect.signature(paddle.static.Executor.run)
        hooks.wrap(paddle.static.Executor, "run", self._run)
        for optimizer in hooks.classes_defining(paddle.optimizer.Optimizer, "backward"):
            hooks.wrap(optimizer, "backward", self._note_loss)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        was_suspended, self._is_suspended = self._is_suspended, True
        try:
            yield
        finally:
            self._is_suspended = was_suspended

    def _note_loss(
        self, backward: Function, /, optimizer: Any, loss: Any, *arguments: Any, **named: Any
    ) -> Any:
        if not self._is_suspended and not paddle.in_dynamic_mode():
            self._losses.append(loss)
        return backward(optimizer, loss, *arguments, **named)

    def _run(self, run: Function, /, *arguments: Any, **named: Any) -> Any:
        self._recording.exit_if_all_have_ended()
        if self._is_suspended or not self._recording.is_active:
            return run(*arguments, **named)
        call = self._signature.bind(*arguments, **named)
        given = call.arguments
        fetches = given.get("fetch_list")
        fetches = (
            [] if fetches is None else list(fetches) if isinstance(fetches, (list, tuple)) else [fetches]
        )
        # Jobs fetch their loss only now and then. A pruned program computes only what they do fetch.
        loss = None if given.get("use_prune") else self._loss_of(given.get("program"))
        if loss is not None:
            given["fetch_list"] = [*fetches, loss]
        batch = summarize_feed(given.get("feed"))
        with self.suspended():
            values = run(*call.args, **call.kwargs)
        results = {} if loss is None else {LOSS: values.pop()}
        results.update((f"fetch_list[{index}]", value) for index, value in enumerate(values or ()))
        if batch or results:
            self._recording.fact(OWN_PROGRAMS)
            self._recording.step("eval" if loss is None else TRAIN, batch, summarize_results(results))
            self._recording.exit_if_all_have_ended()
        else:  # such as the startup program
            self._weights.share_variables(
                given.get("scope") or paddle.static.global_scope(), given["self"].place
            )
        return values

    def _loss_of(self, program: Any) -> Any:
        program = paddle.static.default_main_program() if program is None else program
        program = getattr(program, "_program", program)  # a CompiledProgram's
        return next((loss for loss in reversed(self._losses) if loss.block.program is program), None)

"""The steps of an Engine on today's Paddle. They all go through its `run`."""

from __future__ import annotations

import sys
from typing import Any

from paddle.distributed.auto_parallel.static import engine as paddle_engine

from . import hooks, randomness
from .dynamic import DynamicSteps
from .hooks import Function
from .recording import LOSS, Recording
from .static import StaticSteps, summarize_feed, summarize_results
from .summaries import Summary
from .weights import InitialWeights


class NewEngineSteps:
    """Records the runs of all Engines."""

    def __init__(
        self,
        recording: Recording,
        weights: InitialWeights,
        dynamic_steps: DynamicSteps,
        static_steps: StaticSteps,
    ) -> None:
        self._recording, self._weights = recording, weights
        self._dynamic_steps, self._static_steps = dynamic_steps, static_steps
        self._batch: dict[str, Summary] = {}
        # `dist.to_static` uses Paddle's own Engine, on both versions.
        self._watch(paddle_engine.Engine, "_prepare_program")
        hooks.wrap(paddle_engine.Engine, "_prepare_feed", self._prepare_feed)
        hooks.after_import("legacy_migration.runtime.engine", self._watch_ours)

    def _watch_ours(self) -> None:
        self._watch(sys.modules["legacy_migration.runtime.engine"].Engine, "_build")
        program = sys.modules["legacy_migration.runtime.program"].Program
        hooks.wrap(program, "__init__", self._init_program)
        hooks.wrap(program, "run", self._feed)

    def _watch(self, engine: type, build: str) -> None:
        hooks.before(engine, "__init__", self._note_engine)
        hooks.wrap(engine, build, self._build)
        hooks.wrap(engine, "run", self._run)

    def _note_engine(self) -> None:
        self._recording.has_engine = True

    def _build(self, build: Function, /, *arguments: Any, **named: Any) -> Any:
        self._weights.share_tensors(initialize=True)
        with self._dynamic_steps.suspended(), self._static_steps.suspended():
            result = build(*arguments, **named)
        randomness.seed_paddle()
        return result

    def _init_program(self, init: Function, /, program: Any, *arguments: Any, **named: Any) -> None:
        init(program, *arguments, **named)
        self._weights.share_traced(program.scope, program.place)

    def _run(self, run: Function, /, engine: Any, *arguments: Any, **named: Any) -> Any:
        self._recording.exit_if_all_have_ended()
        self._batch = {}
        with self._dynamic_steps.suspended(), self._static_steps.suspended():
            logs = run(engine, *arguments, **named)
        if self._recording.is_active:
            results = {LOSS: logs[LOSS]} if LOSS in logs else logs.get("outputs", {})
            self._recording.step(engine._mode, self._batch, summarize_results(results))
        self._recording.exit_if_all_have_ended()
        return logs

    def _feed(self, run: Function, /, program: Any, feed: Any, *arguments: Any, **named: Any) -> Any:
        if self._recording.is_active:
            self._batch = summarize_feed(feed)
        return run(program, feed, *arguments, **named)

    def _prepare_feed(self, prepare: Function, /, *arguments: Any, **named: Any) -> Any:
        feed = prepare(*arguments, **named)
        if self._recording.is_active:
            self._batch = summarize_feed(feed)
        return feed

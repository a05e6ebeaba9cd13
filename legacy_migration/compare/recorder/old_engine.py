"""The steps of Paddle 2.6's Engine. Its loops and its `run` all call its executor, and then make the logs."""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import Any, Iterator, NamedTuple

import numpy as np
import paddle
from paddle.distributed.auto_parallel.static.utils import get_dist_attr
from paddle.distributed.fleet import auto

from . import hooks, randomness
from .hooks import Function
from .recording import ENGINE, LOSS, TRAIN, Recording
from .static import StaticSteps, summarize_feed, summarize_results
from .summaries import Array, Summary
from .weights import InitialWeights


class _Run(NamedTuple):
    """A run of the executor that has not been logged yet."""

    batch: dict[str, Summary]
    values: list[Any]


class _ReadAhead:
    """The batches that a generator loader has queued. The program reads them itself, without a feed."""

    def __init__(self, loader: Any) -> None:
        self._names, self._batches_per_run = (
            [variable.name for variable in loader.feed_list],
            loader.acc_steps,
        )
        self._queue: deque[list[Array]] = deque()
        hooks.wrap(loader._inner_dataloader, "_tensor_reader", self._read)
        hooks.wrap(loader._inner_dataloader, "_reset", self._reset)

    def take(self) -> dict[str, Array]:
        batches = [self._queue.popleft() for _ in range(self._batches_per_run)]
        return {
            name: np.concatenate(parts) if len(parts) > 1 else parts[0]
            for name, *parts in zip(self._names, *batches)
        }

    def _read(self, read: Function) -> Iterator[list[Array]]:
        for batch in read():
            self._queue.append(batch)
            yield batch

    def _reset(self, reset: Function) -> None:
        reset()
        self._queue.clear()


class OldEngineSteps:
    """Records the runs of all Engines."""

    def __init__(self, recording: Recording, weights: InitialWeights, static_steps: StaticSteps) -> None:
        self._recording, self._weights, self._static_steps = recording, weights, static_steps
        self._loaders: dict[int, _ReadAhead] = {}  # by the `id` of the program that reads from it
        self._unlogged: list[_Run] = []
        self._trained: set[str] = set()  # names in the scope
        hooks.before(auto.Engine, "__init__", self._note_engine)
        hooks.wrap(auto.Engine, "_prepare_program", self._prepare_program)
        hooks.wrap(auto.Engine, "_initialize", self._initialize)
        hooks.wrap(auto.Engine, "_set_state_dict", self._load)
        hooks.wrap(auto.Engine, "_prepare_dataloader_from_generator", self._prepare_generator_loader)
        hooks.wrap(auto.Engine, "_prepare_logger", self._log)
        for loop in "evaluate", "predict":
            hooks.wrap(auto.Engine, loop, self._infer)

    def _note_engine(self) -> None:
        self._recording.has_engine = True
        self._recording.fact(ENGINE)

    def _prepare_program(self, prepare: Function, /, engine: Any, *arguments: Any, **named: Any) -> None:
        self._weights.share_tensors()
        is_first = engine._executor is None
        with self._static_steps.suspended():
            prepare(engine, *arguments, **named)
        if is_first:
            hooks.wrap(engine._executor, "run", partial(self._execute, engine))
        randomness.seed_paddle()

    def _initialize(
        self, initialize: Function, /, engine: Any, mode: str, *arguments: Any, **named: Any
    ) -> None:
        """In dynamic mode this copies the model's weights over the trained ones, each time."""
        scope, names = paddle.static.global_scope(), self._trained & set(engine._parameter_list or ())
        is_reset = (
            engine._dygraph_mode and not engine.program_helper.lazy_init and engine._executor is not None
        )
        keep = is_reset and self._recording.settings.keep_trained_weights
        tensors = [variable.get_tensor() for variable in map(scope.find_var, names) if variable is not None]
        trained = [(tensor, np.array(tensor)) for tensor in tensors if keep and tensor._is_initialized()]
        initialize(engine, mode, *arguments, **named)
        self._share_weights(engine, mode)
        for tensor, values in trained:
            tensor.set(values, engine._place)
        if is_reset and names:
            self._recording.write("reset", mode=mode, was_undone=keep)

    def _load(self, load: Function, /, engine: Any, mode: str, *arguments: Any) -> None:
        self._share_weights(engine, mode)  # first, so that what is loaded is compared and not copied
        load(engine, mode, *arguments)

    def _share_weights(self, engine: Any, mode: str) -> None:
        context = engine._dist_contexts[mode]
        placements = get_dist_attr(context.dist_main_programs[engine._cur_rank], context)
        self._weights.share_variables(paddle.static.global_scope(), engine._place, placements)

    def _prepare_generator_loader(
        self, prepare: Function, /, engine: Any, *arguments: Any, **named: Any
    ) -> Any:
        loader = prepare(engine, *arguments, **named)
        self._loaders[id(engine.main_program)] = _ReadAhead(loader)
        return loader

    def _execute(
        self, engine: Any, run: Function, program: Any = None, feed: Any = None, *arguments: Any, **named: Any
    ) -> Any:
        self._recording.exit_if_all_have_ended()
        with self._static_steps.suspended():
            values = run(program, feed, *arguments, **named)
        if program is engine.main_program:
            loader = self._loaders.get(id(program))
            batch = {**(feed or {}), **loader.take()} if loader else feed
            if self._recording.is_active:
                self._unlogged.append(_Run(summarize_feed(batch), values))
        return values

    def _log(
        self,
        make_logs: Function,
        /,
        engine: Any,
        outs: Any,
        epoch: Any = None,
        step: Any = None,
        lr: Any = None,
        fetch_names: Any = None,
        fetch_indices: Any = None,
        mode: Any = None,
    ) -> Any:
        """With gradient merge, `evaluate` and `predict` log once for several runs."""
        runs, self._unlogged = self._unlogged, []
        for batch, values in runs:
            results = [values[index] for index in fetch_indices[0]]
            names = [f"out{index}" for index in range(len(results))] if mode == "predict" else [LOSS]
            self._recording.step(mode, batch, summarize_results(dict(zip(names, results))))
        if mode == TRAIN:
            self._trained.update(engine._parameter_list or ())
        self._recording.exit_if_all_have_ended()
        return make_logs(engine, outs, epoch, step, lr, fetch_names, fetch_indices, mode)

    def _infer(self, infer: Function, /, *arguments: Any, **named: Any) -> Any:
        """When told a number of steps, these run one more and drop its results."""
        try:
            return infer(*arguments, **named)
        finally:
            self._unlogged.clear()

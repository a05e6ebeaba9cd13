"""The core of the Engine: its modes, and building and running their programs."""

import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar, TypeAlias

import numpy as np
import paddle
from paddle import pir
from paddle.distributed.auto_parallel import Strategy
from paddle.io import Dataset
from paddle.metric import Metric
from paddle.static import InputSpec

from legacy_migration import removed
from legacy_migration.errors import MigrationError
from legacy_migration.runtime import (
    annotations,
    communication,
    global_scope,
    result_names,
    state,
    static_mode,
    variables,
)
from legacy_migration.runtime import strategy as strategies
from legacy_migration.runtime.layout import Layout, LossFunction, distribute_parameters
from legacy_migration.runtime.layout_inference import infer_layout
from legacy_migration.runtime.loaders import (
    Feed,
    GeneratorLoader,
)
from legacy_migration.runtime.program import Program
from legacy_migration.runtime.progress import Progress
from legacy_migration.runtime.specs import BatchSpec, as_list, infer_batch_spec
from legacy_migration.runtime.stage_losses import RunLogs, share_loss
from legacy_migration.runtime.tracing import ProgramTracer
from paddle_ucx.backend.protocols import Layer, Optimizer

# As on 2.6, and with the names of the user's metrics among its keys.
Logs: TypeAlias = dict[str, Any]

MODES = "train", "eval", "predict"
_USE_A_LAYER = "Put the computation in a paddle.nn.Layer, and describe its inputs with InputSpecs"


class EngineBase:
    """What the other parts of the Engine build on."""

    _training_runs: ClassVar[int] = 0  # of all Engines in the process, since they may share weights

    def __init__(
        self,
        model: paddle.nn.Layer | None = None,
        loss: LossFunction | None = None,
        optimizer: paddle.optimizer.Optimizer | None = None,
        metrics: Metric | Sequence[Metric] | None = None,
        cluster: object = None,
        strategy: Strategy | None = None,
        *,
        new_executor: bool | None = None,
    ) -> None:
        if not isinstance(model, paddle.nn.Layer) or not (loss is None or callable(loss)):
            raise MigrationError(
                "Engine", "it needs a Layer and a loss function, not a program", _USE_A_LAYER
            )
        if not paddle.in_dynamic_mode():
            raise MigrationError(
                "Engine",
                "Paddle is in static graph mode",
                "Call legacy_migration.runtime.enable_static() in place of paddle.enable_static()",
            )
        self._model: Layer = model
        self._loss, self._metrics = loss, as_list(metrics)
        self.optimizer: Any = optimizer
        self._optimizer = optimizer  # Paddle's callbacks use this name
        self._strategy = Strategy() if strategy is None else strategy
        strategies.check(self._strategy)
        self._chosen_executor = new_executor
        self._mode: str | None = None
        self._layout: Layout | None = None
        self._distributed_optimizer: Optimizer | None = None
        self._programs: dict[str, Program] = {}
        self._resized_programs: dict[object, Program] = {}
        self._generator_loaders: dict[str, GeneratorLoader] = {}
        self._fetch_names: list[str] = []
        self._progress = Progress(optimizer)
        self.enable_job_schedule_profiler = False
        # Paddle restarts its numbering of layers after each build, so Engines in one scope would mix weights.
        self.scope = paddle.static.Scope()
        # A loaded checkpoint is kept for each new program, until the training program has taken it.
        self._pending_restore: Callable[[Program], None] | None = None
        self._loads = 0
        communication.join()

    def to_mode(self, mode: str) -> None:
        if mode not in MODES:
            raise MigrationError("mode", f"it is {mode!r}", f"Use one of {MODES}")
        self._mode = mode

    def prepare(
        self,
        inputs_spec: InputSpec | Sequence[InputSpec] | None = None,
        labels_spec: InputSpec | Sequence[InputSpec] | None = None,
        inputs: object = None,
        labels: object = None,
        main_program: object = None,
        startup_program: object = None,
        mode: str | None = None,
        init_parameters: bool = True,
    ) -> None:
        """The specs describe a global batch: that of all replicas and gradient accumulation steps."""
        if any(argument is not None for argument in (inputs, labels, main_program, startup_program)):
            raise MigrationError(
                "prepare", "a program that was built by hand cannot be carried over", _USE_A_LAYER
            )
        if self._select_mode(mode) not in self._programs:
            if not inputs_spec:
                raise MigrationError(
                    "prepare", "the inputs are unknown", "Pass inputs_spec, or make a loader first"
                )
            with self._progress.building(self._select_mode()):
                self._build(BatchSpec(as_list(inputs_spec), as_list(labels_spec)))

    def run(
        self, data: Any = None, feed: Any = None, fetch_list: Any = None, mode: str | None = None
    ) -> RunLogs:
        """Run one micro-batch, or all of a pipeline's step. Without data it reads the generator loader."""
        mode, program = self._select_mode(mode), self._program()
        self._fetch_names += [
            name for name in map(self._fetch_name, as_list(fetch_list)) if name not in self._fetch_names
        ]
        batch = {**as_feed(data), **as_feed(feed)}
        if not batch and mode in self._generator_loaders:
            batch = self._generator_loaders[mode].next_feed()
        program = self._program_for(batch)
        if program.is_training:
            self._progress.start_training()
        # As on 2.6, they hold for later runs and other modes, and those that a program lacks are left out.
        requested = annotations.fetches_by_name | {name: name for name in self._fetch_names}
        for name in requested.values():
            program.add_result(name)
        program.profiles_jobs = self.enable_job_schedule_profiler
        with global_scope.showing(program):
            values, names = program.run(batch), program.results

        logs = RunLogs({"loss": values[names.loss]} if names.loss in values else {})
        if program.is_training:
            EngineBase._training_runs += 1
            share_loss(logs, program.layout)
        for metric, arguments in zip(self._metrics, names.metrics, strict=False):
            if all(name in values for name in arguments):
                metric.update(*(values[name] for name in arguments))
                logs |= zip(as_list(metric.name()), as_list(metric.accumulate()), strict=False)
        if mode == "predict":
            logs["outputs"] = {
                f"out{index}": values[name] for index, name in enumerate(names.outputs) if name in values
            }
        logs["fetches"] = {key: values[name] for key, name in names.fetches.items() if name in values}
        for key, name in requested.items():
            if (value := values.get(name, batch.get(name, state.find_tensor(program, name)))) is not None:
                logs["fetches"][key] = np.array(value)
        return logs

    def _run_as_executor(self, mode: str, feed: object, fetch_list: object) -> list[Any]:
        """For loops that run `main_program` themselves. Paddle's executor would miss our schedule."""
        self.to_mode(mode)
        names = list(map(self._fetch_name, as_list(fetch_list)))
        fetches = self.run(feed, fetch_list=names)["fetches"]
        return list(map(fetches.get, names))

    @property
    def _new_executor(self) -> bool:
        return removed.use_new_executor() if self._chosen_executor is None else self._chosen_executor

    def _select_mode(self, mode: str | None = None) -> str:
        """Switch to the mode, if one is given. Returns the current one."""
        if mode is not None:
            self.to_mode(mode)
        if self._mode is None:
            raise MigrationError("mode", "none has been chosen", f"Pass one of {MODES}")
        return self._mode

    def _program(self, mode: str | None = None) -> Program:
        if (mode := mode or self._select_mode()) not in self._programs:
            raise MigrationError(
                mode, "this mode is not prepared", "Call prepare or make a loader for it first"
            )
        return self._programs[mode]

    def _build_for(
        self, dataset: Dataset, sample_split: int | None, batch_size: int | None, mode: str | None
    ) -> Layout:
        if self._select_mode(mode) not in self._programs:
            with self._progress.building(self._select_mode()):
                shards = self._strategy.dataset.num_shards
                self._build(infer_batch_spec(dataset, sample_split, batch_size, shards))
        return self._program().layout

    def _build(self, batch: BatchSpec) -> None:
        """Build the current mode's program. The first build also distributes the model."""
        mode = self._select_mode()
        is_training = mode == "train"
        if (mode != "predict" and not self._loss) or (is_training and not self.optimizer):
            raise MigrationError(
                mode, "the Engine lacks a loss or an optimizer", "Pass them when you make it"
            )
        strategies.check(self._strategy)
        variables.add_missing_members()
        static_mode.allow_static_calls()
        # With the new executor, 2.6 pipelined only training.
        is_pipelined = is_training or not self._new_executor
        strategy = self._strategy if is_pipelined else strategies.without_pipeline(self._strategy)
        micro_batch = batch.split(strategies.accumulation_steps(strategy))
        if mode == "predict":
            micro_batch = BatchSpec(micro_batch.inputs, [])
        layout = self._layout or infer_layout(self._model, self._loss, micro_batch)
        mode_layout = layout if is_training or not self._programs else layout.for_later_mode()
        if strategy.seed:
            for seed in paddle.seed, np.random.seed, random.seed:
                seed(strategy.seed + mode_layout.batch_part)
        if self._layout is None:
            self._layout = layout
            communication.job_id()  # now, since not every rank may call `save`
            distribute_parameters(self._model, layout)
            strategies.decorate_for_amp(self._model, self.optimizer, strategy)
        # Stage 3 shards the weights, which all modes share, so it cannot wait for the training program.
        is_needed = is_training or strategies.shards_weights(strategy)
        if self.optimizer and is_needed and not self._distributed_optimizer:
            self._distributed_optimizer = strategies.distribute_optimizer(
                self.optimizer, self._model, strategy, layout
            )
        if is_training:
            strategies.forget_programs(self.optimizer)
        program = self._new_program(mode, mode_layout, strategy, micro_batch)
        if self._pending_restore:
            self._pending_restore(program)
        self._programs[mode] = program
        if is_training:
            self._pending_restore = None
            self._progress.follow(program.generators)
        variables.equip(program, partial(self._run_as_executor, mode))
        global_scope.show(program)

    def _new_program(self, mode: str, layout: Layout, strategy: Strategy, micro_batch: BatchSpec) -> Program:
        is_training, loss = mode == "train", None if mode == "predict" else self._loss
        # With loss scaling, the LossScaler averages the gradients instead.
        factor = (
            1 if strategies.scales_loss(strategy) else strategies.gradient_factor(strategy, layout.replicas)
        )
        tracer = ProgramTracer(layout, loss, self._metrics, len(micro_batch.labels), factor, is_training)
        optimizer = self._distributed_optimizer if is_training else None
        return Program(self._model, optimizer, tracer, strategy, micro_batch, self.scope)

    def _program_for(self, batch: Feed) -> Program:
        """2.6's programs took any size. Where today's cannot, evaluation gets one for each size."""
        mode, program = self._select_mode(), self._program()
        if program.is_training or (resized := program.spec_for_other_sizes(batch)) is None:
            return program
        key = mode, tuple(tuple(spec.shape) for spec in resized.inputs + resized.labels)
        if key not in self._resized_programs:
            with ExitStack() as modes:
                for layer, is_training in program.layer_modes:  # as when the mode was prepared
                    modes.callback(setattr, layer, "training", layer.training)
                    layer.training = is_training
                self._resized_programs[key] = self._new_program(
                    mode, program.layout, program.strategy, resized
                )
        return self._resized_programs[key]

    def _fetch_name(self, item: object) -> str:
        if isinstance(item, pir.Value):
            item = result_names.name_of(item)
        name, program = item.name if isinstance(item, paddle.Tensor | InputSpec) else item, self._program()
        if isinstance(name, str) and (
            name in program.feed_specs
            or name in program.results.fetches
            or state.find_tensor(program, name) is not None
            or program.add_result(name)
        ):
            return name
        raise MigrationError(
            f"fetch_list's {name if isinstance(name, str) else type(item).__name__!r}",
            "it is no input, weight or state, and nothing that this mode computes outside branches and loops",
            "Pass the tensor or its `name`, or call fetch(tensor, name) in the model. 2.6's own names, "
            "such as linear_0.tmp_1, are gone",
        )


def as_feed(data: object) -> Feed:
    (feed,) = data if isinstance(data, list | tuple) and len(data) == 1 else (data,)
    if not isinstance(feed, Mapping | None):
        raise MigrationError(
            "data", f"it is a {type(feed).__name__}", "Pass a loader's item, or a dict of arrays"
        )
    return dict(feed or {})

"""`auto.Engine` as Paddle 2.6 had it."""

import os
import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NoReturn

import numpy as np
import paddle
from paddle import pir
from paddle.distributed.auto_parallel import Strategy
from paddle.io import Dataset
from paddle.metric import Metric
from paddle.static import InputSpec

from legacy_migration import removed
from legacy_migration.errors import MigrationError
from legacy_migration.runtime import checkpoints, communication, state
from legacy_migration.runtime import strategy as strategies
from legacy_migration.runtime.checkpoint_format import DistAttr
from legacy_migration.runtime.layout import Layout, LossFunction, distribute_parameters
from legacy_migration.runtime.layout_inference import infer_layout
from legacy_migration.runtime.loaders import (
    BatchLoader,
    CollateFunction,
    DataShard,
    Feed,
    GeneratorLoader,
    Loader,
    split_feed,
)
from legacy_migration.runtime.loops import Logs, Loops
from legacy_migration.runtime.program import Program
from legacy_migration.runtime.specs import BatchSpec, as_list, divide_batch_size, infer_batch_spec
from legacy_migration.runtime.tracing import ProgramTracer
from paddle_ucx.backend import ranks
from paddle_ucx.backend.protocols import Array, Layer, Optimizer, internals

_MODES = "train", "eval", "predict"
_USE_A_LAYER = "Put the computation in a paddle.nn.Layer, and describe its inputs with InputSpecs"


class Engine(Loops):
    """A stand-in for Paddle 2.6's `auto.Engine`, which trains, evaluates and predicts with static programs.

    `new_executor` is what FLAGS_new_executor_micro_batching chose, and by default still does: which loader
    `fit` uses, and what `batch_size` means. `cluster` served only 2.6's cost model.
    """

    _training_runs: ClassVar[int] = 0  # of all Engines in the process, since they may share weights
    _last_save: ClassVar[checkpoints.LastSave | None] = None  # one Engine may load what another has saved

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
            raise MigrationError("Engine", "Paddle is in static graph mode", "Remove paddle.enable_static()")
        self._model: Layer = model
        self._loss, self._metrics = loss, as_list(metrics)
        self.optimizer = self._optimizer = optimizer  # Paddle's callbacks use the second name
        self._strategy = Strategy() if strategy is None else strategy
        strategies.check(self._strategy)
        self._chosen_executor = new_executor
        self._mode: str | None = None
        self._layout: Layout | None = None
        self._distributed_optimizer: Optimizer | None = None
        self._programs: dict[str, Program] = {}
        self._generator_loaders: dict[str, GeneratorLoader] = {}
        self._fetch_names: list[str] = []
        # Paddle restarts its numbering of layers after each build, so Engines in one scope would mix weights.
        self.scope = paddle.static.Scope()
        # A loaded checkpoint is kept for each new program, until the training program has taken it.
        self._pending_restore: Callable[[Program], None] | None = None
        self._loads = 0
        communication.join()

    def to_mode(self, mode: str) -> None:
        if mode not in _MODES:
            raise MigrationError("mode", f"it is {mode!r}", f"Use one of {_MODES}")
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
            self._build(BatchSpec(as_list(inputs_spec), as_list(labels_spec)))

    def run(
        self, data: Any = None, feed: Any = None, fetch_list: Any = None, mode: str | None = None
    ) -> Logs:
        """Run one micro-batch, or all of a pipeline's step. Without data it reads the generator loader."""
        mode, program = self._select_mode(mode), self._program()
        self._fetch_names += [
            name for name in map(self._fetch_name, as_list(fetch_list)) if name not in self._fetch_names
        ]
        batch = {**_as_feed(data), **_as_feed(feed)}
        if not batch and mode in self._generator_loaders:
            batch = self._generator_loaders[mode].next_feed()
        values, names = program.run(batch), program.results
        if program.is_training:
            Engine._training_runs += 1

        logs: Logs = {"loss": values[names.loss]} if names.loss in values else {}
        for metric, arguments in zip(self._metrics, names.metrics, strict=False):
            if all(name in values for name in arguments):
                metric.update(*(values[name] for name in arguments))
                logs |= zip(as_list(metric.name()), as_list(metric.accumulate()), strict=False)
        if mode == "predict":
            logs["outputs"] = {
                f"out{index}": values[name] for index, name in enumerate(names.outputs) if name in values
            }
        logs["fetches"] = {key: values[name] for key, name in names.fetches.items() if name in values}
        for name in self._fetch_names:
            if (value := batch[name] if name in batch else state.find_tensor(program, name)) is not None:
                logs["fetches"][name] = np.array(value)
        return logs

    def dataloader(
        self,
        dataset: Dataset,
        batch_size: int | None = 1,
        shuffle: bool = False,
        drop_last: bool = True,
        collate_fn: CollateFunction | None = None,
        num_workers: int = 0,
        use_buffer_reader: bool = True,
        use_shared_memory: bool = True,
        timeout: int = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        epochs: int = 1,
        steps_per_epoch: int | None = None,
        sample_split: int | None = 1,
        mode: str | None = None,
        places: object = None,
    ) -> BatchLoader:
        """As on 2.6, `epochs` and `steps_per_epoch` have no effect here."""
        layout = self._build_for(dataset, sample_split, batch_size, mode)
        return BatchLoader(
            dataset,
            list(self._program().feed_specs),
            DataShard(layout.replica, layout.replicas),
            self._loader_batch_size(batch_size, layout),
            shuffle=shuffle,
            drop_last=drop_last,
            collate_fn=collate_fn,
            num_workers=num_workers,
            use_buffer_reader=use_buffer_reader,
            use_shared_memory=use_shared_memory,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            places=places,
        )

    def dataloader_from_generator(
        self,
        dataset: Dataset,
        capacity: int = 70,
        use_double_buffer: bool = True,
        iterable: bool = True,
        use_multiprocess: bool = False,
        drop_last: bool = True,
        batch_size: int | None = 1,
        epochs: int = 1,
        steps_per_epoch: int | None = None,
        collate_fn: CollateFunction | None = None,
        sample_split: int | None = 1,
        mode: str | None = None,
    ) -> GeneratorLoader:
        layout = self._build_for(dataset, sample_split, batch_size, mode)
        return self._prepare_dataloader_from_generator(
            dataset,
            capacity,
            drop_last=drop_last,
            batch_size=self._loader_batch_size(batch_size, layout),
            steps_per_epoch=steps_per_epoch,
            collate_fn=collate_fn,
        )

    def save(self, path: str | os.PathLike[str], training: bool = True) -> None:
        """Each rank writes `{path}_dist{rank}.pdparams`, `.pdopt` and `.pdattr`, and waits for no other."""
        if not training:
            raise MigrationError(
                "save(training=False)",
                "2.6's inference programs are gone",
                "Load the weights into a new model, and export that with paddle.jit.save",
            )
        program = self._programs.get("train") or self._program()
        meshes = (internals(parameter).process_mesh for parameter in self._model.parameters())
        save_id = checkpoints.save_id_of(communication.job_id(), Engine._training_runs, self._loads)
        checkpoints.save(
            path,
            state.capture(program),
            save_id=save_id,
            rank=ranks.rank(),
            world_size=ranks.world_size(),
            stage_ranks={min(mesh.process_ids) for mesh in meshes},
            parameter_names=self._parameter_names(),
        )
        Engine._last_save = checkpoints.LastSave(ranks.rank(), save_id)

    def load(
        self, path: str | os.PathLike[str], strict: bool = True, load_optimizer: bool = True
    ) -> tuple[dict[str, list[Array]], dict[str, DistAttr]]:
        """Load what any number of ranks saved, here or on 2.6. Returns each variable's shards and mesh."""
        checkpoint = checkpoints.load(
            path,
            with_optimizer=load_optimizer,
            strict=strict,
            parameter_names=self._parameter_names(),
            last_save=Engine._last_save,
        )
        self._loads += 1
        restore = partial(
            state.restore, tensors=checkpoint.tensors, strict=strict, with_optimizer=load_optimizer
        )
        for mode in filter(self._programs.__contains__, _MODES):
            restore(self._programs[mode])
        self._pending_restore = None if "train" in self._programs else restore
        return checkpoint.shards, checkpoint.dist_attrs

    @property
    def main_program(self) -> pir.Program:
        return self._program().main

    @property
    def inputs(self) -> list[InputSpec]:
        return self._program().micro_batch.inputs

    @property
    def labels(self) -> list[InputSpec]:
        return self._program().micro_batch.labels

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"This Engine has no {name!r}. Paddle 2.6's programs and variables are gone: use `main_program`, "
            "`inputs` and `labels`, `scope` for the weights, and fetch() for what the model computes."
        )

    def _prepare_dataloader_from_generator(
        self,
        dataset: Dataset,
        capacity: int | None = None,
        use_double_buffer: bool = True,
        iterable: bool = True,
        return_list: bool = False,
        use_multiprocess: bool = False,
        drop_last: bool = True,
        batch_size: int | None = 1,
        epochs: int = 1,
        steps_per_epoch: int | None = None,
        collate_fn: CollateFunction | None = None,
    ) -> GeneratorLoader:
        """Old jobs call this too. Its batch is one micro-batch of all replicas."""
        program, mode = self._program(), self._select_mode()
        assert self._layout
        shard = (
            DataShard(self._layout.replica, self._layout.replicas)
            if self._strategy.split_data
            else DataShard()
        )
        self._generator_loaders[mode] = GeneratorLoader(
            dataset,
            {name: shard if spec.is_sharded else DataShard() for name, spec in program.feed_specs.items()},
            batch_size=batch_size,
            batches_per_run=strategies.micro_batches_per_run(self._strategy),
            steps=steps_per_epoch,
            capacity=capacity or 70,
            drop_last=drop_last,
            collate_fn=collate_fn,
        )
        return self._generator_loaders[mode]

    def _validate_batch(self, batch: object) -> Sequence[Feed | None]:
        """Old loops call this to split a batch of `dataloader` into the runs of one optimizer step."""
        return (
            [None]
            if batch is None
            else split_feed(_as_feed(batch), strategies.runs_per_update(self._strategy))
        )

    @property
    def _new_executor(self) -> bool:
        return removed.use_new_executor() if self._chosen_executor is None else self._chosen_executor

    def _loader_batch_size(self, batch_size: int | None, layout: Layout) -> int | None:
        parts = layout.replicas if self._new_executor else strategies.accumulation_steps(self._strategy)
        return None if batch_size is None else divide_batch_size(batch_size, parts)

    def _default_loader(self) -> Callable[..., Loader]:
        return self.dataloader if self._new_executor else self.dataloader_from_generator

    def _parameter_names(self) -> dict[str, str]:
        return {key: parameter.name for key, parameter in self._model.named_parameters()}

    def _select_mode(self, mode: str | None = None) -> str:
        """Switch to the mode, if one is given. Returns the current one."""
        if mode is not None:
            self.to_mode(mode)
        if self._mode is None:
            raise MigrationError("mode", "none has been chosen", f"Pass one of {_MODES}")
        return self._mode

    def _program(self) -> Program:
        if (mode := self._select_mode()) not in self._programs:
            raise MigrationError(
                mode, "this mode is not prepared", "Call prepare or make a loader for it first"
            )
        return self._programs[mode]

    def _build_for(
        self, dataset: Dataset, sample_split: int | None, batch_size: int | None, mode: str | None
    ) -> Layout:
        if self._select_mode(mode) not in self._programs:
            self._build(
                infer_batch_spec(dataset, sample_split, batch_size, self._strategy.dataset.num_shards)
            )
        assert self._layout
        return self._layout

    def _build(self, batch: BatchSpec) -> None:
        """Build the current mode's program. The first build also distributes the model."""
        mode, strategy = self._select_mode(), self._strategy
        is_training = mode == "train"
        if (mode != "predict" and not self._loss) or (is_training and not self.optimizer):
            raise MigrationError(
                mode, "the Engine lacks a loss or an optimizer", "Pass them when you make it"
            )
        strategies.check(strategy)
        micro_batch, loss = batch.split(strategies.accumulation_steps(strategy)), self._loss
        if mode == "predict":
            micro_batch, loss = BatchSpec(micro_batch.inputs, []), None
        layout = self._layout or infer_layout(self._model, loss, micro_batch)
        if strategy.seed:
            for seed in paddle.seed, np.random.seed, random.seed:
                seed(strategy.seed + layout.replica)
        if self._layout is None:
            self._layout = layout
            communication.job_id()  # now, since not every rank may call `save`
            distribute_parameters(self._model, layout)
            strategies.decorate_for_amp(self._model, self.optimizer, strategy)
        # Stage 3 shards the weights, which all modes share, so it cannot wait for the training program.
        if (
            self.optimizer
            and not self._distributed_optimizer
            and (is_training or strategies.shards_weights(strategy))
        ):
            self._distributed_optimizer = strategies.distribute_optimizer(
                self.optimizer, self._model, strategy, layout
            )
        optimizer = self._distributed_optimizer if is_training else None
        # With loss scaling, the LossScaler averages the gradients instead.
        factor = (
            1 if strategies.scales_loss(strategy) else strategies.gradient_factor(strategy, layout.replicas)
        )
        tracer = ProgramTracer(layout, loss, self._metrics, len(micro_batch.labels), factor, is_training)
        program = Program(self._model, optimizer, tracer, strategy, micro_batch, self.scope)
        if self._pending_restore:
            self._pending_restore(program)
        self._programs[mode] = program
        if is_training:
            self._pending_restore = None

    def _fetch_name(self, item: object) -> str:
        name = item.name if isinstance(item, paddle.Tensor | InputSpec) else item
        name, program = name if isinstance(name, str) else None, self._program()
        if name and (
            name in program.feed_specs
            or name in program.results.fetches
            or state.find_tensor(program, name) is not None
        ):
            return str(name)
        raise MigrationError(
            f"fetch_list's {name or type(item).__name__!r}",
            "it names no input, weight or state, and what a model computes has no names any more",
            "Call fetch(tensor, name) where the model computes it",
        )


def _as_feed(data: object) -> Feed:
    (feed,) = data if isinstance(data, list | tuple) and len(data) == 1 else (data,)
    if not isinstance(feed, Mapping | None):
        raise MigrationError(
            "data", f"it is a {type(feed).__name__}", "Pass a loader's item, or a dict of arrays"
        )
    return dict(feed or {})

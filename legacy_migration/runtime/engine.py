"""`auto.Engine` as Paddle 2.6 had it."""

import os
import random
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.distributed.auto_parallel import Strategy

from legacy_migration import removed
from legacy_migration.errors import MigrationError
from legacy_migration.runtime import checkpoints, communication, specs, state
from legacy_migration.runtime import strategy as strategies
from legacy_migration.runtime.layout import Layout, discover, place_parameters
from legacy_migration.runtime.loaders import BatchLoader, Feed, GeneratorLoader, split_feed
from legacy_migration.runtime.loops import Logs, Loops
from legacy_migration.runtime.program import Program
from legacy_migration.runtime.tracing import Tracer
from paddle_ucx.backend import ranks

_MODES = "train", "eval", "predict"
_AS_A_LAYER = "Put the computation in a paddle.nn.Layer, and describe its inputs with InputSpecs"


class Engine(Loops):
    """`new_executor` is what FLAGS_new_executor_micro_batching chose, and by default still does.

    It decides which loader `fit` uses and what `batch_size` means. `cluster` served only 2.6's cost model.
    """

    def __init__(
        self,
        model: Any = None,
        loss: Any = None,
        optimizer: Any = None,
        metrics: Any = None,
        cluster: Any = None,
        strategy: Any = None,
        *,
        new_executor: bool | None = None,
    ) -> None:
        if not isinstance(model, paddle.nn.Layer) or not (loss is None or callable(loss)):
            raise MigrationError("Engine", "it needs a Layer and a loss function, not a program", _AS_A_LAYER)
        if not paddle.in_dynamic_mode():
            raise MigrationError("Engine", "Paddle is in static graph mode", "Remove paddle.enable_static()")
        self._model, self._loss, self.optimizer, self._metrics = model, loss, optimizer, specs.listed(metrics)
        self._optimizer = optimizer  # the name that callbacks know
        if isinstance(loss, paddle.nn.Layer):  # 2.6 trained only the model
            for parameter in set(loss.parameters()) - set(model.parameters()):
                parameter.stop_gradient = True
        self._strategy = Strategy() if strategy is None else strategy
        strategies.check(self._strategy)
        self._chosen_executor = new_executor
        self._mode: str | None = None
        self._layout: Layout | None = None
        self._updater: Any = None  # the optimizer, sharded if the strategy says so
        self._programs: dict[str, Program] = {}
        self._readers: dict[str, GeneratorLoader] = {}
        self._fetched: list[str] = []
        # Paddle names layers afresh after each build, so in one scope two Engines would mix their weights.
        self.scope = paddle.static.Scope()
        # Each new program takes its part of a checkpoint, up to the one that has the optimizer's state.
        self._pending_restore: Callable[[Program], None] | None = None
        communication.join()

    def to_mode(self, mode: str) -> None:
        if mode not in _MODES:
            raise MigrationError("mode", f"it is {mode!r}", f"Use one of {_MODES}")
        self._mode = mode

    def prepare(
        self,
        inputs_spec: Any = None,
        labels_spec: Any = None,
        inputs: Any = None,
        labels: Any = None,
        main_program: Any = None,
        startup_program: Any = None,
        mode: str | None = None,
        init_parameters: bool = True,
    ) -> None:
        """The specs are those of a whole batch, of all replicas and merged steps."""
        if any(one is not None for one in (inputs, labels, main_program, startup_program)):
            raise MigrationError(
                "prepare", "a program that was built by hand cannot be carried over", _AS_A_LAYER
            )
        if self._enter(mode) not in self._programs:
            if not inputs_spec:
                raise MigrationError(
                    "prepare", "the inputs are unknown", "Pass inputs_spec, or make a loader first"
                )
            self._build(inputs_spec, labels_spec)

    def run(
        self, data: Any = None, feed: Any = None, fetch_list: Any = None, mode: str | None = None
    ) -> Logs:
        """One micro-batch, or a pipeline's whole batch. Without data it reads the generator loader."""
        mode, program = self._enter(mode), self._program()
        self._fetched += [
            name for name in map(self._fetchable, specs.listed(fetch_list)) if name not in self._fetched
        ]
        given = {**_as_feed(data), **_as_feed(feed)}
        if not given and mode in self._readers:
            given = self._readers[mode].take()
        found, marks = program.run(given), program.marks
        logs = {"loss": found[marks.loss]} if marks.loss in found else {}
        for metric, names in zip(self._metrics, marks.metrics, strict=False):
            if all(name in found for name in names):
                metric.update(*(found[name] for name in names))
                logs |= zip(specs.listed(metric.name()), specs.listed(metric.accumulate()), strict=False)
        if mode == "predict":
            logs["outputs"] = {
                f"out{at}": found[name] for at, name in enumerate(marks.outputs) if name in found
            }
        logs["fetches"] = {name: found[mark] for name, mark in marks.fetches.items() if mark in found}
        for name in self._fetched:
            if (value := np.array(given[name]) if name in given else state.read(program, name)) is not None:
                logs["fetches"][name] = value
        return logs

    def dataloader(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool = False,
        drop_last: bool = True,
        collate_fn: Any = None,
        num_workers: int = 0,
        use_buffer_reader: bool = True,
        use_shared_memory: bool = True,
        timeout: int = 0,
        worker_init_fn: Any = None,
        epochs: int = 1,
        steps_per_epoch: int | None = None,
        sample_split: int | None = 1,
        mode: str | None = None,
        places: Any = None,
    ) -> BatchLoader:
        """As on 2.6, `epochs` and `steps_per_epoch` have no effect here."""
        layout = self._build_for(dataset, sample_split, batch_size, mode)
        return BatchLoader(
            dataset,
            list(self._program().is_cut),
            layout.replica,
            layout.replicas,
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
        dataset: Any,
        capacity: int = 70,
        use_double_buffer: bool = True,
        iterable: bool = True,
        use_multiprocess: bool = False,
        drop_last: bool = True,
        batch_size: int | None = 1,
        epochs: int = 1,
        steps_per_epoch: int | None = None,
        collate_fn: Any = None,
        sample_split: int | None = 1,
        mode: str | None = None,
    ) -> GeneratorLoader:
        layout = self._build_for(dataset, sample_split, batch_size, mode)
        size = self._loader_batch_size(batch_size, layout)
        return self._prepare_dataloader_from_generator(
            dataset,
            capacity,
            drop_last=drop_last,
            batch_size=size,
            steps_per_epoch=steps_per_epoch,
            collate_fn=collate_fn,
        )

    def save(self, path: str | os.PathLike[str], training: bool = True) -> None:
        """Each rank writes `{path}_dist{rank}.pdparams`, `.pdopt` and `.pdattr`."""
        if not training:
            raise MigrationError(
                "save(training=False)",
                "2.6's inference programs are gone",
                "Load the weights into a new model, and export that with paddle.jit.save",
            )
        program = self._programs.get("train") or self._program()
        checkpoints.write(
            path, ranks.rank(), ranks.world_size(), state.capture(program), self._parameter_names()
        )

    def load(
        self, path: str | os.PathLike[str], strict: bool = True, load_optimizer: bool = True
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """What any number of ranks saved, here or on 2.6. Returns each variable's parts and their places."""
        parts, placements, whole = checkpoints.read(path, load_optimizer, self._parameter_names())
        restore = partial(state.restore, whole=whole, strict=strict, with_optimizer=load_optimizer)
        for mode in filter(self._programs.__contains__, _MODES):
            restore(self._programs[mode])
        self._pending_restore = None if "train" in self._programs else restore
        return parts, placements

    @property
    def main_program(self) -> Any:
        return self._program().main

    @property
    def inputs(self) -> list[Any]:
        return self._program().inputs

    @property
    def labels(self) -> list[Any]:
        return self._program().labels

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"This Engine has no {name!r}. Paddle 2.6's programs and variables are gone: use `main_program`, "
            "`inputs` and `labels`, `scope` for the weights, and fetch() for what the model computes."
        )

    def _prepare_dataloader_from_generator(
        self,
        dataset: Any,
        capacity: int | None = None,
        use_double_buffer: bool = True,
        iterable: bool = True,
        return_list: bool = False,
        use_multiprocess: bool = False,
        drop_last: bool = True,
        batch_size: int | None = 1,
        epochs: int = 1,
        steps_per_epoch: int | None = None,
        collate_fn: Any = None,
    ) -> GeneratorLoader:
        """Old jobs call this too. Its batch is one micro-batch of all replicas."""
        program, mode = self._program(), self._enter(None)
        assert self._layout
        own = (self._layout.replica, self._layout.replicas) if self._strategy.split_data else (0, 1)
        self._readers[mode] = GeneratorLoader(
            dataset,
            {name: own if is_cut else (0, 1) for name, is_cut in program.is_cut.items()},
            batch_size=batch_size,
            batches_a_run=strategies.micro_steps(self._strategy) // strategies.merged_runs(self._strategy),
            steps=steps_per_epoch,
            capacity=capacity or 70,
            drop_last=drop_last,
            collate_fn=collate_fn,
        )
        return self._readers[mode]

    def _validate_batch(self, batch: Any) -> list[Any]:
        """Old loops cut `dataloader`'s batches into the runs of a merged step with this."""
        return (
            [None] if batch is None else split_feed(_as_feed(batch), strategies.merged_runs(self._strategy))
        )

    @property
    def _new_executor(self) -> bool:
        return removed.use_new_executor() if self._chosen_executor is None else self._chosen_executor

    def _loader_batch_size(self, batch_size: int | None, layout: Layout) -> int | None:
        parts = layout.replicas if self._new_executor else strategies.micro_steps(self._strategy)
        return None if batch_size is None else specs.divided(batch_size, parts)

    def _loader_for_loop(
        self, mode: str, data: Any, split: Any, size: Any, steps: Any, collate_fn: Any
    ) -> Any:
        make = self.dataloader if self._new_executor else self.dataloader_from_generator
        return make(
            data, batch_size=size, steps_per_epoch=steps, collate_fn=collate_fn, sample_split=split, mode=mode
        )

    def _parameter_names(self) -> dict[str, str]:
        return {key: parameter.name for key, parameter in self._model.named_parameters()}

    def _enter(self, mode: str | None) -> str:
        if mode is not None:
            self.to_mode(mode)
        if self._mode is None:
            raise MigrationError("mode", "none has been chosen", f"Pass one of {_MODES}")
        return self._mode

    def _program(self) -> Program:
        if (mode := self._enter(None)) not in self._programs:
            raise MigrationError(
                mode, "this mode is not prepared", "Call prepare or make a loader for it first"
            )
        return self._programs[mode]

    def _build_for(self, dataset: Any, split: Any, batch_size: Any, mode: str | None) -> Layout:
        if self._enter(mode) not in self._programs:
            self._build(*specs.of_dataset(dataset, split, batch_size, self._strategy.dataset.num_shards))
        assert self._layout
        return self._layout

    def _build(self, inputs: Any, labels: Any) -> None:
        mode, strategy = self._enter(None), self._strategy
        if (mode != "predict" and not self._loss) or (mode == "train" and not self.optimizer):
            raise MigrationError(
                mode, "the Engine lacks a loss or an optimizer", "Pass them when you make it"
            )
        strategies.check(strategy)
        inputs, labels = (
            specs.for_one_micro_batch(one, strategies.micro_steps(strategy)) for one in (inputs, labels)
        )
        labels, loss = ([], None) if mode == "predict" else (labels, self._loss)
        layout = self._layout or discover(self._model, loss, inputs, labels)
        if strategy.seed:
            for seed in paddle.seed, np.random.seed, random.seed:
                seed(strategy.seed + layout.replica)
        if self._layout is None:
            self._layout = layout
            place_parameters(self._model, layout)
            strategies.decorate_for_amp(self._model, self.optimizer, strategy)
        # All modes share the weights, so they are cut before the first is built.
        if not self._updater and self.optimizer and (mode == "train" or strategies.shards_weights(strategy)):
            self._updater = strategies.for_optimizer(self.optimizer, self._model, strategy, layout)
        optimizer = self._updater if mode == "train" else None
        factor = (
            1 if strategies.scales_loss(strategy) else strategies.gradient_factor(strategy, layout.replicas)
        )
        tracer = Tracer(layout, loss, self._metrics, len(labels), factor, is_training=mode == "train")
        program = Program(self._model, optimizer, tracer, strategy, inputs, labels, self.scope)
        if self._pending_restore:
            self._pending_restore(program)
        self._programs[mode] = program
        if mode == "train":
            self._pending_restore = None

    def _fetchable(self, item: Any) -> str:
        name = item.name if isinstance(item, paddle.Tensor | paddle.static.InputSpec) else item
        name, program = name if isinstance(name, str) else None, self._program()
        if (
            name in program.is_cut
            or name in program.marks.fetches
            or (name and state.read(program, name, False) is not None)
        ):
            return str(name)
        raise MigrationError(
            f"fetch_list's {name or type(item).__name__!r}",
            "it names no input, weight or state, and what a model computes has no names any more",
            "Call fetch(tensor, name) where the model computes it",
        )


def _as_feed(data: Any) -> Feed:
    (feed,) = data if isinstance(data, list | tuple) and len(data) == 1 else (data,)
    if not isinstance(feed, Mapping | None):
        raise MigrationError(
            "data", f"it is a {type(feed).__name__}", "Pass a loader's item, or a dict of arrays"
        )
    return dict(feed or {})

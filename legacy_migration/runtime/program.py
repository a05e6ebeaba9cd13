"""One mode of a job, run by Paddle's executor."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import pir
from paddle.base import core
from paddle.base.data_feeder import convert_dtype
from paddle.base.dygraph.base import switch_to_static_graph
from paddle.distributed.auto_parallel import Strategy
from paddle.static import Executor, InputSpec, Scope

from legacy_migration.errors import MigrationError
from legacy_migration.runtime import building, fallbacks, result_names
from legacy_migration.runtime import strategy as strategies
from legacy_migration.runtime.blocks import is_written
from legacy_migration.runtime.cpu_sends import CpuSends
from legacy_migration.runtime.layout import Layout
from legacy_migration.runtime.loaders import Feed
from legacy_migration.runtime.specs import BatchSpec
from legacy_migration.runtime.tracing import ProgramTracer
from paddle_ucx._util import patching
from paddle_ucx.backend import places
from paddle_ucx.backend.protocols import Array, Layer, Optimizer


class FeedSpec(NamedTuple):
    """One field of what a rank is fed in one run."""

    dtype: str
    shape: list[int]  # -1 stands for any size
    is_sharded: bool  # among the replicas


class Program:
    """The static program of one mode, with its executors. Without an optimizer it only evaluates."""

    def __init__(
        self,
        model: Layer,
        optimizer: Optimizer | None,
        tracer: ProgramTracer,
        strategy: Strategy,
        micro_batch: BatchSpec,
        scope: Scope,
    ) -> None:
        self.micro_batch, self.scope, self.layout = micro_batch, scope, tracer.layout
        self.strategy = strategy
        self.layer_modes = [(layer, layer.training) for layer in model.sublayers(include_self=True)]
        self.is_training, self.replicas = optimizer is not None, tracer.layout.replicas
        self.merge_factor = strategies.gradient_factor(strategy, replicas=1)
        self.runs_since_update = 0
        self.runs_per_update = strategies.runs_per_update(strategy) if self.is_training else 1
        self.place = places.place_of(places.current_device())
        self.profiles_jobs = False
        self._return_numpy = strategy.return_numpy
        micro_batches = strategies.micro_batches_per_run(strategy)
        self.feed_specs = _feed_specs(micro_batch, tracer.layout, micro_batches)
        # As on 2.6, operators take any size. What Paddle puts between stages and shards does not.
        self._has_fixed_shapes = not self.layout.has_only_replicas or micro_batches > 1

        dist_model = building.build(model, optimizer, tracer, strategy, micro_batch, scope)
        self._engine, self._tracer = dist_model._engine, tracer  # they own the programs
        self.results, self.fetch_vars, self.generators = tracer.results, tracer.fetch_vars, tracer.generators
        helper = self._engine.program_helper
        self.serial, self.distributed = helper.main_program, dist_model.dist_main_program()
        self.main, self._job_programs = self._engine.main_program, building.job_programs(dist_model)
        weights = (*model.parameters(), *helper.concrete_program.parameters[0])
        self.parameter_names = {
            weight.name for weight in weights if isinstance(weight, paddle.base.framework.EagerParamBase)
        }
        stored = self.parameter_names | {tensor.name for tensor in model.state_dict().values()}
        # Tensors that the model only reads, such as a table of sines. Their names are not stable.
        self.constant_names = {
            value.name for value in self.serial.global_block().all_parameters() if not is_written(value)
        } - stored
        self._cpu_sends = CpuSends(self._job_programs)
        self._needs_synchronizing = fallbacks.make_safe(self._job_programs, self.place)
        fed = {op.attrs()["name"] for op in self.main.global_block().ops if op.name() == "pd_op.data"}
        self._fed_names = [name for name in self.feed_specs if name in fed]
        self._local_results = _find_results(self.results.all(), self._job_programs)
        self._asked_for: dict[str, bool] = {}
        self._make_executors()

    def add_result(self, name: str) -> bool:
        """Have each run return this value of the model, if this rank computes it. False if there is none."""
        if name not in self._asked_for:
            self._asked_for[name] = self._add_result(name)
        return self._asked_for[name]

    def _add_result(self, name: str) -> bool:
        traced = result_names.find(name, [self.serial])
        if traced is not None and traced.is_dist() and traced.dist_attr().partial_dims:
            cause = "each rank has only a part of this sum when the operator ends"
            raise MigrationError(name, cause, "Call fetch(tensor, name) where the model computes it")
        value = result_names.find(name, self._job_programs)
        if traced is None and self._engine._job_plan is None:  # else most runs have no update
            value = result_names.find_gradient(name, self.main)
        if value is not None:
            self._local_results[name] = value
            self._make_executors()
        return traced is not None or value is not None

    def spec_for_other_sizes(self, feed: Feed) -> BatchSpec | None:
        """None if this program takes the feed, or if none would."""
        shapes = {name: _shape_of(feed[name]) for name in self.feed_specs if name in feed}
        if not self._has_fixed_shapes or not any(
            self._differs(name, shape) for name, shape in shapes.items()
        ):
            return None
        if any(len(shape) != len(self.feed_specs[name].shape) for name, shape in shapes.items()):
            return None

        def resized(spec: InputSpec) -> InputSpec:
            _, built, is_sharded = self.feed_specs[spec.name]
            rows, *others = shapes.get(spec.name, built)
            return InputSpec([rows * self.replicas if is_sharded else rows, *others], spec.dtype, spec.name)

        whole = BatchSpec(*(list(map(resized, specs)) for specs in self.micro_batch))
        return whole.split(strategies.micro_batches_per_run(self.strategy))

    def run(self, feed: Feed) -> dict[str, "Array | core.DenseTensor"]:
        """Returns the results that this rank holds, by name."""
        arrays = {name: self._validate_feed(name, feed) for name in self._fed_names}
        is_update = self.runs_since_update + 1 >= self.runs_per_update
        values = self._execute(self._updater if is_update else self._accumulator, arrays)
        self.runs_since_update = 0 if is_update else self.runs_since_update + 1
        if not self._return_numpy:
            values = [value._copy(value._place()) for value in values]  # the next run reuses their memory
        return dict(zip(self._local_results, values, strict=True))

    @switch_to_static_graph  # type: ignore[untyped-decorator]
    def _execute(self, executor: Executor, feed: dict[str, object]) -> list[object]:
        fetch_list = list(self._local_results.values())
        executor.enable_job_schedule_profiler = self.profiles_jobs
        # The executor writes the learning rate to the global scope.
        with (
            paddle.static.scope_guard(self.scope),
            self._cpu_sends.running(),
            fallbacks.synchronized() if self._needs_synchronizing else nullcontext(),
        ):
            return list(
                executor.run(self.main, feed=feed, fetch_list=fetch_list, return_numpy=self._return_numpy)
            )

    def _validate_feed(self, name: str, feed: Feed) -> "Array | core.DenseTensor":
        if name not in feed:
            raise MigrationError(
                name, "this input is not fed", f"Give Engine.run a batch with {list(self.feed_specs)}"
            )
        value: Any = feed[name]
        dtype, expected, _ = self.feed_specs[name]
        if isinstance(value, paddle.Tensor):
            value = value.value().get_tensor()
        elif not isinstance(value, core.DenseTensor | np.ndarray):
            value = np.array(value, dtype)
        shape = _shape_of(value)
        if len(shape) != len(expected) or (self._has_fixed_shapes and self._differs(name, shape)):
            raise MigrationError(
                name,
                f"this rank's batch has the shape {shape}, and the program was built for {expected}",
                "With tensor or pipeline parallelism, give all training batches one shape",
            )
        return value

    def _differs(self, name: str, shape: list[int]) -> bool:
        return any(
            0 <= built != size for built, size in zip(self.feed_specs[name].shape, shape, strict=False)
        )

    def _make_executors(self) -> None:
        plan = self._engine._job_plan
        if self.runs_per_update == 1:
            self._accumulator = self._updater = self._new_executor(plan)
        else:
            # Paddle's plan does all micro-batches in one run. Old jobs run them one at a time.
            forward, backward, *_, update = plan.job_list()
            self._accumulator = self._new_executor(_plan_of([forward, backward], plan))
            self._updater = self._new_executor(_plan_of([forward, backward, update], plan))

    def _new_executor(self, plan: "core.Plan | None") -> Executor:
        executor = Executor(self.place)
        if plan is not None:
            executor._set_plan(plan)
        patching.wrap(executor._executor_cache, get_pir_program_and_executor=_SingleEntryCache())
        return executor


class _SingleEntryCache:
    """The cache of an executor that has one program.

    Paddle's key is the program's text, which takes as long to print as a small model takes to run.
    """

    _entry: tuple[pir.Program, object, list[object]] | None = None

    def __call__(self, look_up: Callable[..., Any], *key: object) -> object:
        if self._entry is None:
            program, executor, feeds = look_up(*key)
            # Sizes are left open, since `Program` checks them itself.
            feeds = [
                (name, dtype, [-1] * len(shape), persistable) for name, dtype, shape, persistable in feeds
            ]
            self._entry = program, executor, feeds
        return self._entry


def _shape_of(value: Any) -> list[int]:
    if isinstance(value, core.DenseTensor):
        return list(value.shape())
    return list(value.shape if isinstance(value, paddle.Tensor) else np.shape(value))


def _feed_specs(micro_batch: BatchSpec, layout: Layout, micro_batches: int) -> dict[str, FeedSpec]:
    inputs, labels = layout.local_batch(micro_batch)
    return {
        spec.name: FeedSpec(
            convert_dtype(spec.dtype),
            [spec.shape[0] * micro_batches, *spec.shape[1:]],
            layout.shards_field(spec),
        )
        for spec in inputs + labels
    }


def _find_results(names: list[str], programs: list[pir.Program]) -> dict[str, pir.Value]:
    results: dict[str, pir.Value] = {}
    for name in names:
        for program in programs:
            if not pir.is_fake_value(value := program.get_output_value_by_name(name)):
                results.setdefault(name, value)
    return results


def _plan_of(jobs: list[core.Job], full_plan: core.Plan) -> core.Plan:
    return core.Plan(jobs, {job.type(): full_plan.ir_program(job.type()) for job in jobs})

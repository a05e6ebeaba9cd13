"""One mode of a job, built by `dist.to_static` and run by Paddle's executor."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import pir
from paddle.base import core, libpaddle
from paddle.base.data_feeder import convert_dtype
from paddle.base.dygraph.base import switch_to_static_graph
from paddle.distributed.auto_parallel import Strategy
from paddle.distributed.auto_parallel.static import pir_pass
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec
from paddle.distributed.auto_parallel.static.helper import ProgramHelper
from paddle.distributed.passes.auto_parallel_recompute_pir import AutoParallelRecomputePIRPass
from paddle.static import Executor, InputSpec, Scope

from legacy_migration.errors import MigrationError
from legacy_migration.runtime import communication, fallbacks, precision, randomness
from legacy_migration.runtime import strategy as strategies
from legacy_migration.runtime.annotations import not_to_static
from legacy_migration.runtime.blocks import operators
from legacy_migration.runtime.layout import Layout
from legacy_migration.runtime.loaders import Feed
from legacy_migration.runtime.optimizer_patches import paddle26_optimizer_patches
from legacy_migration.runtime.specs import BatchSpec, divide_batch_size
from legacy_migration.runtime.tracing import ProgramTracer
from paddle_ucx._util import patching
from paddle_ucx.backend import places, ranks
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
        self.micro_batch, self.scope, self.results = micro_batch, scope, tracer.results
        self.is_training, self.replicas = optimizer is not None, tracer.layout.replicas
        layers = [layer for layer in (model, tracer.loss) if isinstance(layer, paddle.nn.Layer)]
        self.parameter_names = {parameter.name for layer in layers for parameter in layer.parameters()}
        self.merge_factor = strategies.gradient_factor(strategy, replicas=1)
        self.runs_since_update = 0
        self.runs_per_update = strategies.runs_per_update(strategy) if self.is_training else 1
        self._return_numpy = strategy.return_numpy
        self._place = places.place_of(places.current_device())

        specs = BatchSpec(
            [_distribute_spec(spec, tracer.layout, is_label=False) for spec in micro_batch.inputs],
            [_distribute_spec(spec, tracer.layout, is_label=True) for spec in micro_batch.labels],
        )
        micro_batches = strategies.micro_batches_per_run(strategy)
        self.feed_specs = {spec.name: _feed_spec(spec, micro_batches) for spec in specs.inputs + specs.labels}
        # As on 2.6, operators take other sizes as they come. What Paddle puts between ranks does not.
        self._has_fixed_shapes = ranks.world_size() > 1 or micro_batches > 1

        try:
            dist_model = _to_static(model, optimizer, tracer, strategy, specs, scope)
        finally:
            paddle.disable_static(self._place)
        self._engine = dist_model._engine  # owns the programs
        self.main, self.distributed = self._engine.main_program, dist_model.dist_main_program()
        plan = self._engine._job_plan
        programs = list(map(plan.ir_program, plan.job_types())) if plan else [self.main]
        if not self.is_training:
            _share_weights(self._engine.program_helper, scope)
            for program in programs:
                _set_is_test(program)
        self._needs_synchronizing = fallbacks.make_safe(programs, self._place)
        fed = {op.attrs()["name"] for op in self.main.global_block().ops if op.name() == "pd_op.data"}
        self._fed_names = [name for name in self.feed_specs if name in fed]
        self._local_results = _find_results(self.results.all(), programs)
        if self.runs_per_update == 1:
            self._accumulator = self._updater = self._new_executor(plan)
        else:
            # Paddle's plan does all micro-batches in one run. Old jobs run them one at a time.
            forward, backward, *_, update = plan.job_list()
            self._accumulator = self._new_executor(_plan_of([forward, backward], plan))
            self._updater = self._new_executor(_plan_of([forward, backward, update], plan))

    def run(self, feed: Feed) -> dict[str, "Array | core.DenseTensor"]:
        """Returns the results that this rank holds, by their `ResultNames`."""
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
        # The executor writes the learning rate to the global scope.
        with (
            paddle.static.scope_guard(self.scope),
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
        shape = list(value.shape() if isinstance(value, core.DenseTensor) else value.shape)
        differs = any(0 <= wanted != size for wanted, size in zip(expected, shape, strict=False))
        if len(shape) != len(expected) or (differs and self._has_fixed_shapes):
            raise MigrationError(
                name,
                f"this rank's batch has the shape {shape}, and the program was built for {expected}",
                "On several ranks or in a pipeline, give all batches of a mode one shape",
            )
        return value

    def _new_executor(self, plan: "core.Plan | None") -> Executor:
        executor = Executor(self._place)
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


def _to_static(
    model: Layer,
    optimizer: Optimizer | None,
    tracer: ProgramTracer,
    strategy: Strategy,
    specs: BatchSpec,
    scope: Scope,
) -> dist.DistModel:
    layout, scaler = tracer.layout, None
    if strategies.scales_loss(strategy):
        scaler = precision.LossScaler(strategy.amp, strategies.gradient_factor(strategy, layout.replicas))
    translated = strategies.translate(strategy, layout, is_training=optimizer is not None)
    trainable = [parameter.name for parameter in model.parameters() if not parameter.stop_gradient]
    loss = not_to_static(lambda *values: tracer.trace_loss(*values))
    with (
        paddle.static.scope_guard(scope),
        communication.gloo_communicators(),
        patching.wrapped(libpaddle.pir, apply_dist2dense_pass=_post_dist2dense),
        precision.half_passes_dtype_checks(),
        randomness.keep_unrepeatable_results(),
        patching.wrapped(AutoParallelRecomputePIRPass, _apply_single_impl=_recompute_if_marked),
        paddle26_optimizer_patches(model, optimizer, scaler),
        # Paddle's method serves only training, and takes the weights away from the model.
        patching.replaced(ProgramHelper, init_pir=lambda helper, *_: _share_weights(helper, scope)),
        # Paddle assumes that the stages are consecutive ranks, in ascending order.
        patching.replaced(pir_pass, get_pp_stage_by_pp_degree=lambda _: layout.stage),
        tracer.recording(model),
    ):
        dist_model = dist.to_static(model, None, loss, optimizer, translated, input_spec=list(specs))
        dist_model._engine._parameter_name_list = trainable  # as on 2.6, whatever the optimizer was given
        dist_model.eval() if optimizer is None else dist_model.train()
    return dist_model


def _post_dist2dense(dist2dense: Callable[[pir.Program], None], program: pir.Program) -> None:
    """Our passes. They need one rank's program, before Paddle splits it into forward, backward and update."""
    dist2dense(program)
    fallbacks.use_unscaled_gradients(program)
    randomness.add_seeds(program)


def _recompute_if_marked(apply: Callable[..., None], program: pir.Program, *others: object) -> None:
    """Paddle's pass fails if the model marks nothing to recompute."""
    if any(op.has_attr("fwd_recompute_id") for op in program.global_block().ops):
        apply(program, *others)


def _set_is_test(program: pir.Program) -> None:
    """Paddle leaves dropout and BatchNorm training, and its `set_is_test_attr` skips branches and loops."""
    for op in operators(program.global_block()):
        if op.has_attr("is_test"):
            op.set_bool_attr("is_test", True)


def _share_weights(helper: ProgramHelper, scope: Scope) -> None:
    """Put this rank's weights into the scope without a copy, so that the model and all modes share them."""
    for tensor, value in zip(*helper.concrete_program.parameters, strict=True):
        is_local = not tensor.is_dist() or ranks.rank() in tensor.process_mesh.process_ids
        if is_local and scope.find_var(value.name) is None:
            shard = tensor._local_value() if tensor.is_dist() else tensor
            scope.var(value.name).get_tensor()._share_data_with(shard.get_tensor())


def _distribute_spec(spec: InputSpec, layout: Layout, is_label: bool) -> DistributedInputSpec:
    annotation, local_shape = layout.feed_annotation(spec, is_label), list(spec.shape)
    if annotation.spec and annotation.spec[0]:
        local_shape[0] = divide_batch_size(local_shape[0], layout.replicas)
    return DistributedInputSpec(
        spec.shape, spec.dtype, spec.name, True, annotation.mesh, annotation.placements(), local_shape
    )


def _feed_spec(spec: DistributedInputSpec, micro_batches: int) -> FeedSpec:
    shape = [spec.local_shape[0] * micro_batches, *spec.local_shape[1:]]
    return FeedSpec(convert_dtype(spec.dtype), shape, is_sharded=spec.dims_mapping[0] >= 0)


def _find_results(names: list[str], programs: list[pir.Program]) -> dict[str, pir.Value]:
    results: dict[str, pir.Value] = {}
    for name in names:
        for program in programs:
            if not pir.is_fake_value(value := program.get_output_value_by_name(name)):
                results.setdefault(name, value)
    return results


def _plan_of(jobs: list[core.Job], full_plan: core.Plan) -> core.Plan:
    return core.Plan(jobs, {job.type(): full_plan.ir_program(job.type()) for job in jobs})

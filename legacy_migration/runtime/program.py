"""One mode of a job, built by `dist.to_static` and run by Paddle's executor."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.base import core, libpaddle
from paddle.base.data_feeder import convert_dtype
from paddle.base.dygraph.base import switch_to_static_graph
from paddle.distributed.auto_parallel.static import pir_pass
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec
from paddle.distributed.auto_parallel.static.helper import ProgramHelper

from legacy_migration.errors import MigrationError
from legacy_migration.runtime import communication, fallbacks, precision, randomness, strategy, updates
from legacy_migration.runtime.annotations import as_it_is
from legacy_migration.runtime.blocks import operators
from legacy_migration.runtime.layout import Layout
from legacy_migration.runtime.specs import divided
from legacy_migration.runtime.tracing import Tracer
from paddle_ucx.backend import places, ranks
from paddle_ucx.patching import around


class Program:
    def __init__(
        self,
        model: Any,
        optimizer: Any,
        tracer: Tracer,
        old_strategy: Any,
        inputs: list[Any],
        labels: list[Any],
        scope: Any,
    ) -> None:
        """The specs are those of one micro-batch of all replicas. Without an optimizer it only evaluates."""
        self.inputs, self.labels, self.scope = inputs, labels, scope
        self.trains, self.replicas = optimizer is not None, tracer.layout.replicas
        owners = [one for one in (model, tracer.loss) if isinstance(one, paddle.nn.Layer)]
        self.parameter_names = {one.name for owner in owners for one in owner.parameters()}
        self.merge_factor = strategy.gradient_factor(old_strategy, 1)
        self.runs = 0  # since the last update
        self.runs_an_update = strategy.merged_runs(old_strategy) if optimizer else 1
        self._micro_batches = strategy.micro_steps(old_strategy) if old_strategy.pipeline.enable else 1
        self._return_numpy = old_strategy.return_numpy
        self._place = places.place_of(places.current_device())
        specs = [[_placed(one, tracer.layout, own is labels) for one in own] for own in (inputs, labels)]
        self.is_cut = {one.name: one.dims_mapping[0] >= 0 for own in specs for one in own}
        self.local_shapes = {one.name: one.local_shape for own in specs for one in own}
        self._dtypes = {one.name: convert_dtype(one.dtype) for one in (*inputs, *labels)}

        new_strategy = strategy.translated(old_strategy, tracer.layout, training=optimizer is not None)
        trained = [one.name for one in model.parameters() if not one.stop_gradient]
        loss = as_it_is(lambda *values: tracer.finish(*values))
        scaler = None
        if strategy.scales_loss(old_strategy):
            scaler = precision.LossScaler(
                old_strategy.amp, strategy.gradient_factor(old_strategy, self.replicas)
            )
        to_dense = around(libpaddle.pir.apply_dist2dense_pass, _mended)
        try:
            with (
                paddle.static.scope_guard(scope),
                communication.while_building(),
                patch.object(libpaddle.pir, "apply_dist2dense_pass", to_dense),
                precision.half_for_float32(),
                randomness.unrepeatable_kept(),
                updates.as_on_two_six(model, optimizer, scaler),
                patch.object(ProgramHelper, "init_pir", lambda helper, *_: _put_in_scope(helper, scope)),
                # Paddle takes the stages to be runs of ranks, in ascending order.
                patch.object(pir_pass, "get_pp_stage_by_pp_degree", lambda _: tracer.layout.stage),
                tracer.watching(model),
            ):
                built = dist.to_static(model, None, loss, optimizer, new_strategy, input_spec=specs)
                built._engine._parameter_name_list = trained  # as on 2.6, whatever the optimizer was given
                built.train() if optimizer else built.eval()
        finally:
            paddle.disable_static(self._place)
        self.marks, self._engine = tracer.marks, built._engine
        self.main, self.distributed = self._engine.main_program, built.dist_main_program()
        self._plan = self._engine._job_plan
        self._parts = (
            [self._plan.ir_program(one) for one in self._plan.job_types()] if self._plan else [self.main]
        )
        if optimizer is None:
            _put_in_scope(self._engine.program_helper, scope)
            for part in self._parts:
                _set_for_inference(part)
        self._running = fallbacks.waiting if fallbacks.prepare(self._parts, self._place) else nullcontext
        self._fed = {op.attrs()["name"] for op in self.main.global_block().ops if op.name() == "pd_op.data"}
        self._results = {name: value for name in self.marks.all() if (value := self._find(name)) is not None}
        self._updating = self._executor(self._plan)
        self._accumulating = self._updating
        if self.runs_an_update > 1:
            # The plan does all micro-batches in one run. An old job does one, and may act before the next.
            jobs = self._plan.job_list()
            self._accumulating = self._executor(self._plan_of(jobs[:2]))
            self._updating = self._executor(self._plan_of([*jobs[:2], jobs[-1]]))

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The marked results that this rank holds, by name."""
        arrays = {name: self._checked(name, feed) for name in self._dtypes if name in self._fed}
        is_update = self.runs + 1 >= self.runs_an_update
        found = self._run(self._updating if is_update else self._accumulating, arrays)
        self.runs = 0 if is_update else self.runs + 1
        if not self._return_numpy:
            found = [one._copy(one._place()) for one in found]  # the next run writes to the same memory
        return dict(zip(self._results, found, strict=True))

    @switch_to_static_graph  # type: ignore[untyped-decorator]
    def _run(self, executor: Any, feed: dict[str, Any]) -> Sequence[Any]:
        fetched = list(self._results.values())
        # The learning rate is written to the global scope.
        with paddle.static.scope_guard(self.scope), self._running():
            return list(
                executor.run(self.main, feed=feed, fetch_list=fetched, return_numpy=self._return_numpy)
            )

    def _checked(self, name: str, feed: Mapping[str, Any]) -> Any:
        if name not in feed:
            raise MigrationError(
                name, "this input is not fed", f"Give Engine.run a batch with {list(self._dtypes)}"
            )
        value = feed[name]
        if isinstance(value, paddle.Tensor):
            value = value.value().get_tensor()
        elif not isinstance(value, core.DenseTensor):
            value = value if isinstance(value, np.ndarray) else np.array(value, self._dtypes[name])
        shape = list(value.shape() if isinstance(value, core.DenseTensor) else value.shape)
        wanted = [self.local_shapes[name][0] * self._micro_batches, *self.local_shapes[name][1:]]
        # As on 2.6, operators take other sizes as they come. What Paddle puts between ranks does not.
        differs = any(0 <= size != got for size, got in zip(wanted, shape, strict=False))
        if len(shape) != len(wanted) or (differs and (ranks.world_size() > 1 or self._micro_batches > 1)):
            raise MigrationError(
                name,
                f"this rank's batch has the shape {shape}, and the program was built for {wanted}",
                "On several ranks or in a pipeline, give all batches of a mode one shape",
            )
        return value

    def _find(self, name: str) -> Any:
        found = (part.get_output_value_by_name(name) for part in self._parts)
        return next((one for one in found if not paddle.pir.is_fake_value(one)), None)

    def _executor(self, plan: Any) -> Any:
        executor = paddle.static.Executor(self._place)
        if plan is not None:
            executor._set_plan(plan)
        programs = executor._executor_cache
        made: list[Any] = []
        look_up = programs.get_pir_program_and_executor

        def only_program(*key: Any) -> Any:
            """Paddle's key for its cache is the whole program as text, which takes as long as a small run."""
            if not made:
                program, runner, fed = look_up(*key)
                made.append((program, runner, [(*one[:2], [-1] * len(one[2]), one[3]) for one in fed]))
            return made[0]

        programs.get_pir_program_and_executor = only_program
        return executor

    def _plan_of(self, jobs: list[Any]) -> Any:
        return core.Plan(jobs, {job.type(): self._plan.ir_program(job.type()) for job in jobs})


def _mended(to_dense: Callable[[Any], None], program: Any) -> None:
    """The first moment at which the program is one rank's, and the last before it is cut into parts."""
    to_dense(program)
    fallbacks.use_unscaled_gradients(program)
    randomness.add_seeds(program)


def _set_for_inference(program: Any) -> None:
    """Paddle leaves dropout and BatchNorm training, and its `set_is_test_attr` skips branches and loops."""
    for op in operators(program.global_block()):
        if op.has_attr("is_test"):
            op.set_bool_attr("is_test", True)


def _put_in_scope(helper: Any, scope: Any) -> None:
    """The model's weights, once, for all modes. Paddle's way serves only training, and empties the model."""
    for eager, value in zip(*helper.concrete_program.parameters, strict=True):
        is_here = not eager.is_dist() or ranks.rank() in eager.process_mesh.process_ids
        if is_here and scope.find_var(value.name) is None:
            local = eager._local_value() if eager.is_dist() else eager
            scope.var(value.name).get_tensor()._share_data_with(local.get_tensor())


def _placed(spec: Any, layout: Layout, is_label: bool) -> Any:
    annotation = layout.of_data(spec.name, len(spec.shape), is_label)
    local = list(spec.shape)
    if annotation.spec and annotation.spec[0]:
        local[0] = divided(local[0], layout.replicas)
    return DistributedInputSpec(
        spec.shape, spec.dtype, spec.name, True, annotation.mesh, annotation.placements(), local
    )

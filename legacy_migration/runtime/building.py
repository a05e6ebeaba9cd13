"""Building one mode's program with `dist.to_static`, and our passes among Paddle's."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import pir
from paddle.autograd import ir_backward
from paddle.base import libpaddle
from paddle.distributed.auto_parallel import Strategy
from paddle.distributed.auto_parallel.static import engine as paddle_engine
from paddle.distributed.auto_parallel.static import pir_pass
from paddle.distributed.auto_parallel.static.helper import ProgramHelper
from paddle.distributed.fleet.meta_optimizers.common import OpRole
from paddle.distributed.passes.auto_parallel_recompute_pir import AutoParallelRecomputePIRPass
from paddle.static import Scope
from paddle.static.amp.decorator import OptimizerWithMixedPrecision

from legacy_migration.runtime import (
    aliases,
    communication,
    dist_attrs,
    fallbacks,
    partial_sums,
    precision,
    randomness,
    replicas,
    result_names,
    sizes,
    stages,
)
from legacy_migration.runtime import strategy as strategies
from legacy_migration.runtime.annotations import not_to_static
from legacy_migration.runtime.blocks import operators
from legacy_migration.runtime.layout import initialize
from legacy_migration.runtime.local_batch import LocalBatch
from legacy_migration.runtime.optimizer_patches import paddle26_optimizer_patches
from legacy_migration.runtime.precision import ParamsGrads
from legacy_migration.runtime.specs import BatchSpec
from legacy_migration.runtime.tracing import ProgramTracer
from legacy_migration.runtime.warning import warn
from paddle_ucx._util import patching
from paddle_ucx.backend import places, ranks
from paddle_ucx.backend.protocols import Layer, Optimizer


def build(
    model: Layer,
    optimizer: Optimizer | None,
    tracer: ProgramTracer,
    strategy: Strategy,
    micro_batch: BatchSpec,
    scope: Scope,
) -> dist.DistModel:
    layout, scaler = tracer.layout, None
    if strategies.scales_loss(strategy):
        scaler = precision.LossScaler(strategy.amp, strategies.gradient_factor(strategy, layout.replicas))
    translated = strategies.translate(strategy, layout, is_training=optimizer is not None)
    loss = not_to_static(lambda *values: tracer.trace_loss(*values))
    backward = partial(_backward, tracer)
    place, specs = places.place_of(places.current_device()), layout.local_batch(micro_batch)
    try:
        with (
            paddle.static.scope_guard(scope),
            communication.gloo_communicators(),
            patching.wrapped(libpaddle.pir, apply_dist2dense_pass=partial(_post_dist2dense, tracer)),
            precision.half_passes_dtype_checks(),
            stages.sends_to_any_user(),
            randomness.keep_unrepeatable_results(),
            patching.wrapped(AutoParallelRecomputePIRPass, _apply_single_impl=_recompute_if_marked),
            paddle26_optimizer_patches(model, optimizer, scaler),
            patching.wrapped(ProgramHelper, build_program=partial(_trace, tracer, micro_batch)),
            patching.wrapped(
                paddle_engine, apply_mix2dist_pass=partial(_pre_mix2dist, tracer, micro_batch, translated)
            ),
            # Paddle's method serves only training, and takes the weights away from the model.
            patching.replaced(ProgramHelper, init_pir=lambda helper, *_: _share_weights(helper, scope)),
            # It is left from the old IR, and fails for a model that lists no parameter.
            patching.replaced(ProgramHelper, _build_startup_program=lambda _: None),
            # Paddle calls the first, or with AMP the second.
            patching.wrapped(ir_backward, append_backward=backward),
            patching.wrapped(OptimizerWithMixedPrecision, backward=backward),
            # Paddle assumes that the stages are consecutive ranks, in ascending order.
            patching.replaced(pir_pass, get_pp_stage_by_pp_degree=lambda _: layout.stage),
        ):
            dist_model = dist.to_static(model, None, loss, optimizer, translated, input_spec=list(specs))
            dist_model._engine._parameter_name_list = tracer.trainable
            dist_model.eval() if optimizer is None else dist_model.train()
    finally:
        paddle.disable_static(place)
    if optimizer is None:
        _share_weights(dist_model._engine.program_helper, scope)
        for program in job_programs(dist_model):
            _set_is_test(program)
    return dist_model


def job_programs(dist_model: dist.DistModel) -> list[pir.Program]:
    """What the executor runs: the entire program, or its forward pass, backward pass and update."""
    plan = dist_model._engine._job_plan
    return list(map(plan.ir_program, plan.job_types())) if plan else [dist_model._engine.main_program]


def _trace(tracer: ProgramTracer, micro_batch: BatchSpec, trace: Any, mode: str) -> None:
    """`trace` is the method of Paddle's helper, which has one replica's specs."""
    helper: ProgramHelper = trace.__self__
    model, batch = helper.proxy_layer.inner_layer, LocalBatch(tracer.layout)
    is_split = tracer.layout.batch_parts > 1
    if is_split:
        global_helper = ProgramHelper(model, helper.proxy_layer.loss_func, [], *micro_batch)
        with tracer.recording(model), batch.global_trace(), paddle.utils.unique_name.guard():
            trace.__func__(global_helper, mode)
        tracer.programs.append(global_helper.main_program)
    with tracer.recording(model), batch.local_trace() if is_split else nullcontext():
        trace(mode)
    result_names.label_operators(helper.main_program)
    tracer.reshapes = sizes.reshape_targets(helper.main_program)
    # As on 2.6, the model's own parameters train, whatever the optimizer was given, and no others.
    used = {tensor.name for tensor in helper.concrete_program.parameters[0]}
    tracer.trainable += [
        tensor.name for tensor in model.parameters() if not tensor.stop_gradient and tensor.name in used
    ]
    if tracer.is_training and not tracer.trainable:
        warn(
            "Nothing trains, as on 2.6: `model.parameters()` lists no trainable parameter that the loss uses."
        )


def _pre_mix2dist(
    tracer: ProgramTracer,
    micro_batch: BatchSpec,
    strategy: dist.Strategy,
    mix2dist: Callable[..., None],
    program: pir.Program,
) -> None:
    """Our passes on the forward program. Paddle calls its own pass again after the backward pass."""
    layout = tracer.layout
    if all(op.op_role < 0 for op in program.global_block().ops):
        if len(layout.meshes) > 1:
            sources = {name: attribute.process_mesh for name, attribute in tracer.weights.items()}
            sources |= {spec.name: layout.feed_mesh(spec, is_label=False) for spec in micro_batch.inputs}
            sources |= {spec.name: layout.feed_mesh(spec, is_label=True) for spec in micro_batch.labels}
            if stages.place_operators(program, layout.meshes, sources):
                strategies.check_sending_back(strategy)
        aliases.remove_aliases(program)
        partial_sums.restrict(program.global_block().ops)
        if not tracer.is_training:
            _declare_ranks(program, tracer)
        else:
            randomness.label_streams(program, layout.replica)
            if layout.has_only_replicas:
                return  # its tensors stay plain for the backward pass
    else:
        for op in program.global_block().ops:
            # State of the optimizer that no operator uses, as for a parameter without a gradient.
            if op.name() == "pd_op.data" and not op.result(0).is_dist():
                dist_attrs.move_operator(op, layout.first_mesh)
    mix2dist(program)


def _declare_ranks(program: pir.Program, tracer: ProgramTracer) -> None:
    for op in program.global_block().ops if tracer.layout.has_only_replicas else ():
        if not op.name().startswith("dist_op."):
            dist_attrs.move_operator(op, tracer.layout.first_mesh)
    # The operators ask for entire weights, so Paddle gathers those that the replicas have sharded.
    dist_attrs.declare_weights(program, tracer.weights)


def _backward(
    tracer: ProgramTracer,
    backward: Callable[..., ParamsGrads],
    loss: pir.Value,
    *arguments: object,
    **named: object,
) -> ParamsGrads:
    program, trainable = loss.block.program, set(tracer.trainable)
    # Such as the loss scale's. Paddle gives roles only in a distributed program.
    paddle_engine.set_all_ops_op_role(program.global_block(), OpRole.Forward)
    for weight in program.global_block().all_parameters():
        weight.stop_gradient = weight.name not in trainable
    # That step serves only VPP, and fails where plain and distributed tensors meet.
    without_chunks = patching.replaced(ir_backward, _complete_grad_op_chunk_id=lambda *_: None)
    with without_chunks if tracer.layout.has_only_replicas else nullcontext():
        params_grads = [pair for pair in backward(loss, *arguments, **named) if pair[0].name in trainable]
    partial_sums.restrict(op for op in program.global_block().ops if op.op_role < 0)
    _declare_ranks(program, tracer)
    data_axis = tracer.layout.data_axis
    return replicas.sum_gradients(params_grads, data_axis) if data_axis else params_grads


def _post_dist2dense(
    tracer: ProgramTracer, dist2dense: Callable[[pir.Program], None], program: pir.Program
) -> None:
    """Our passes. They need one rank's program, before Paddle splits it into forward, backward and update."""
    dist2dense(program)
    sizes.reopen_reshapes(program, tracer.reshapes)
    fallbacks.use_unscaled_gradients(program)
    tracer.generators |= randomness.add_seeds(program)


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
        initialize(tensor)
        is_local = not tensor.is_dist() or ranks.rank() in tensor.process_mesh.process_ids
        if is_local and scope.find_var(value.name) is None:
            shard = tensor._local_value() if tensor.is_dist() else tensor
            scope.var(value.name).get_tensor()._share_data_with(shard.get_tensor())

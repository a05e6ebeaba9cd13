"""The first step of a save: describing this rank's model, optimizer and other objects as shards."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from paddle_ucx import rng
from paddle_ucx._util.jsontext import to_json
from paddle_ucx.backend import optimizers, ranks, tensors
from paddle_ucx.backend.protocols import Optimizer, Tensor
from paddle_ucx.checkpoint import geometry
from paddle_ucx.checkpoint.formats.part_names import STATE_PART
from paddle_ucx.checkpoint.planning.keys import Slice
from paddle_ucx.checkpoint.planning.save import Role
from paddle_ucx.errors import CheckpointError
from paddle_ucx.rng import RngState
from paddle_ucx.state import describe_job, lr_scheduler, objects, sharding, shards, state_dict
from paddle_ucx.state.finetuning import FineTuning
from paddle_ucx.state.job import JobDescription
from paddle_ucx.state.object_save import ObjectSnapshot
from paddle_ucx.state.objects import OPTIMIZER, Objects, State
from paddle_ucx.state.shards import LocalShard, Parts
from paddle_ucx.state.statefile import RankState


@dataclass(frozen=True)
class TrainingState:
    """All that one rank contributes to a checkpoint. Its shards are views, and the rest is a snapshot."""

    model: Any
    parts: Parts
    rank_state: RankState
    rng_state: RngState
    job: JobDescription
    tuning: FineTuning
    scheduler_file: bytes | None


def describe(
    model: Any,
    optimizer: Optimizer | None,
    extra: Any,
    state: State | None,
    scaler: Any,
    slices: Mapping[str, Slice] | None,
) -> TrainingState:
    """Raises CheckpointError for whatever cannot be saved."""
    with geometry.declared_experts(model, slices) as slices:
        tuning, named = FineTuning(model), objects.checked(state)
        weights = tuning.completed(state_dict.weights_of(model))
        if not weights and ranks.world_size() == 1:
            raise CheckpointError("model", "it has no tensors", "Pass a Layer or a dict of tensors")
        for key, weight in weights.items():
            if not isinstance(key, str) or not tensors.is_tensor(weight):
                remedy = "Pass only Paddle tensors, under string keys; see extra="
                raise CheckpointError(key, f"it is a {type(weight).__name__}", remedy)
        known = sharding.slices_for(model, weights, objects.model_slices(slices, named))
        parts = {"model": shards.of_weights(weights, known)}
        live = Objects(model, weights, named | ({} if optimizer is None else {OPTIMIZER: optimizer}), slices)
        snapshot = ObjectSnapshot(live, with_pending_gradients=True)
        snapshot.add_extra(extra)
        for name in *live.of_kind("weights", "object"), *live.of_kind("optimizer", "scheduler"):
            if name != OPTIMIZER:
                snapshot.add(name)
        rank_state, scheduler_file = RankState(ranks.world_size(), ranks.topology(), snapshot.records), None
        if optimizer is not None:
            state_dict.checked_optimizer(optimizer)
            outside = live.kept_parameters()
            parts = _with_optimizer_state(parts["model"], weights, optimizer, outside)
            snapshot.add_with_rates(OPTIMIZER, outside)
            rank_state = replace(rank_state, optimizer=optimizers.kind_of(optimizer))
            if (scheduler := optimizers.scheduler_of(optimizer)) is not None:
                scheduler_file = lr_scheduler.as_upstream_file(scheduler)
        if scaler is not None:
            rank_state = replace(rank_state, scaler=to_json(scaler.state_dict(), "scaler"))
        parts[STATE_PART] = snapshot.shards
        shards.wait_until_readable(parts)
        job = describe_job.describe_save(model, optimizer, tuning, weights)
        return TrainingState(model, parts, rank_state, rng.capture(), job, tuning, scheduler_file)


def _with_optimizer_state(
    weight_shards: Mapping[str, LocalShard],
    weights: Mapping[str, Tensor],
    optimizer: Optimizer,
    outside: Collection[str],
) -> dict[str, dict[str, LocalShard]]:
    """The state of the parameters `outside` the model is no part of the unified format."""
    state = {name: slots for name, slots in optimizers.state_of(optimizer).items() if name not in outside}
    trained = [name for name in optimizers.parameters(optimizer) if name not in outside]
    keys = state_dict.keys_by_parameter(weights, [*state, *trained])
    ranges = optimizers.flat_ranges(optimizer) or {}
    model, accumulators, masters = dict(weight_shards), {}, {}
    for name, slots in state.items():
        for tied in keys[name]:
            model[tied] = replace(model[tied], request=replace(model[tied].request, role=Role.TRAINED))
        key = keys[name][0]
        for slot, tensor in slots.accumulators.items():
            accumulators[f"{key}/{slot}"] = shards.of_state(
                f"{key}/{slot}", tensor, model[key], ranges.get(name)
            )
        if slots.master is not None:
            masters[key] = shards.of_state(key, slots.master, model[key], ranges.get(name))
    return {"model": model, "optimizer": accumulators, "master_weights": masters}

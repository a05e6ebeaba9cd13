"""The first step of a save: describing this rank's model and optimizer as shards of global tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from paddle_ucx import rng
from paddle_ucx.backend import layers, optimizers, ranks, tensors
from paddle_ucx.backend.protocols import Optimizer, Tensor
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint import failed_loads
from paddle_ucx.checkpoint.io import staging, writer
from paddle_ucx.checkpoint.metadata import ShardSpec
from paddle_ucx.checkpoint.planning.keys import Slice, is_step_count, matching_any, slices_by_key
from paddle_ucx.checkpoint.planning.save import UNKNOWN_SPLIT, Role, WriteRequest
from paddle_ucx.errors import CheckpointError
from paddle_ucx.rng import RngState
from paddle_ucx.state import describe_job, lr_scheduler, sharding, state_dict
from paddle_ucx.state.finetuning import FineTuning
from paddle_ucx.state.job import JobDescription
from paddle_ucx.state.statefile import RankState, as_json

_SPLIT_AMONG_REPLICAS = "they are experts, or flat shards of sharding stage 3"
_SPLIT_PARAM = "sharding's split_param flattens them"
_UNKNOWN_STATE = "they are optimizer state of sharded weights, with another shape than those"


@dataclass(frozen=True, slots=True)
class LocalShard:
    """A live tensor of this rank, with the request that describes it to the planner."""

    request: WriteRequest
    memory: Memory
    weight_key: str  # of the weight that it is, or whose state it is
    is_flat: bool = False  # a stretch of the flattened weight's state, under sharding's split_param


Parts = Mapping[str, Mapping[str, LocalShard]]


@dataclass(frozen=True)
class TrainingState:
    """All that one rank contributes to a checkpoint. Its shards are views, and the rest is a snapshot."""

    model: Any
    parts: Parts
    rank_state: RankState
    rng_state: RngState
    job: JobDescription
    tuning: FineTuning


def describe(
    model: Any, optimizer: Optimizer | None, extra: Any, scaler: Any, slices: Mapping[str, Slice] | None
) -> TrainingState:
    """Raises CheckpointError for whatever cannot be saved."""
    tuning = FineTuning(model)
    weights = tuning.completed(state_dict.weights_of(model))
    if not weights and ranks.world_size() == 1:
        raise CheckpointError("model", "it has no tensors", "Pass a Layer or a dict of tensors")
    parts = {"model": _weight_shards(model, weights, slices)}
    rank_state = RankState(as_json(extra, "extra"), ranks.world_size(), ranks.topology())
    if optimizer is not None:
        parts = _with_optimizer_state(parts["model"], weights, optimizer)
        schedule = as_json(lr_scheduler.capture(optimizer), "LR schedule")
        rank_state = replace(rank_state, optimizer=optimizers.kind_of(optimizer), schedule=schedule)
    if scaler is not None:
        rank_state = replace(rank_state, scaler=as_json(scaler.state_dict(), "scaler"))
    memories = [shard.memory for shards in parts.values() for shard in shards.values()]
    failed_loads.require_loaded(memory.tensor for memory in memories)
    staging.wait_for(memories)
    job = describe_job.describe_save(model, optimizer, tuning, weights)
    return TrainingState(model, parts, rank_state, rng.capture(), job, tuning)


def _weight_shards(
    model: Any, weights: Mapping[str, Tensor], slices: Mapping[str, Slice] | None
) -> dict[str, LocalShard]:
    memories = {key: _memory_of(key, weight) for key, weight in weights.items()}
    sharded = {key: weight for key, weight in weights.items() if layers.is_sharded(weight)}
    if isinstance(slices, Mapping) and ranks.is_pipeline():
        slices = matching_any(slices, weights)
    known = (sharding.known_slices(model, sharded) if sharded else {}) | slices_by_key(
        slices, "model", weights
    )
    stage, position = ranks.pipeline_stage(), ranks.tensor_parallel_group().index(ranks.rank())
    shards = {}
    for key, weight in weights.items():
        memory, specs, why_unknown = memories[key], list[ShardSpec](), ""
        if key in sharded and layers.is_split_among_replicas(weight):
            why_unknown = _SPLIT_AMONG_REPLICAS
        elif key in known:
            specs = known[key].specs(key, known[key].global_shape(memory.shape))
            specs = specs if known[key].ranks > 1 else [ShardSpec.whole(memory.shape)]
        elif key in sharded:
            why_unknown = UNKNOWN_SPLIT
        else:
            specs = [ShardSpec.whole(memory.shape)]
        role = (
            Role.TRAINED
            if tensors.has_gradient(weight)
            else Role.FROZEN
            if weight.stop_gradient
            else Role.IDLE
        )
        request = WriteRequest(
            tuple(specs), memory.dtype, memory.nbytes, role, stage, "", why_unknown, position
        )
        shards[key] = LocalShard(request, memory, key)
    return shards


def _with_optimizer_state(
    weight_shards: Mapping[str, LocalShard], weights: Mapping[str, Tensor], optimizer: Optimizer
) -> dict[str, dict[str, LocalShard]]:
    state_dict.checked_optimizer(optimizer)
    state, is_flat = optimizers.state_of(optimizer), optimizers.splits_parameters(optimizer)
    keys = state_dict.keys_by_parameter(weights, [*state, *optimizers.parameters(optimizer)])
    model, accumulators, masters = dict(weight_shards), {}, {}
    for name, slots in state.items():
        for tied in keys[name]:
            model[tied] = replace(model[tied], request=replace(model[tied].request, role=Role.TRAINED))
        key = keys[name][0]
        for slot, tensor in slots.accumulators.items():
            accumulators[f"{key}/{slot}"] = _state_shard(f"{key}/{slot}", tensor, model[key], is_flat)
        if slots.master is not None:
            masters[key] = _state_shard(key, slots.master, model[key], is_flat)
    return {"model": model, "optimizer": accumulators, "master_weights": masters}


def _state_shard(key: str, tensor: Tensor, weight: LocalShard, is_flat: bool) -> LocalShard:
    """State of the weight's shape is sharded as the weight is."""
    memory, like = _memory_of(key, tensor), weight.request
    specs, why_unknown = like.specs, like.why_unknown
    if is_flat:
        specs, why_unknown = (), _SPLIT_PARAM
    elif like.is_whole or (specs and is_step_count(key)):
        specs = (ShardSpec.whole(memory.shape),)
    elif specs and memory.shape != weight.memory.shape:
        specs, why_unknown = (), _UNKNOWN_STATE
    request = WriteRequest(
        specs, memory.dtype, memory.nbytes, Role.TRAINED, like.stage, why_unknown=why_unknown
    )
    return LocalShard(request, memory, weight.weight_key, is_flat)


def _memory_of(key: str, tensor: Tensor) -> Memory:
    if not isinstance(key, str) or not tensors.is_tensor(tensor):
        raise CheckpointError(
            key, f"it is a {type(tensor).__name__}", "Pass only Paddle tensors, under string keys; see extra="
        )
    try:
        if tensors.is_lazy(tensor):
            raise ValueError("it has not been initialized")
        memory = tensors.memory_of(tensors.local_storage(tensor))
    except ValueError as error:
        raise CheckpointError(
            key, f"it cannot be saved: {error}", "Save a dense tensor with values"
        ) from None
    writer.require_storable(key, memory)
    return memory

"""What a Layer holds, and which of its weights a PyTorch-layout file stores transposed."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear, PipelineLayer, RowParallelLinear
from paddle.distributed.fleet.meta_parallel.meta_parallel_base import MetaParallelBase
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2 import GroupShardedStage2
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3
from paddle.distributed.fleet.utils.sequence_parallel_utils import (
    ColumnSequenceParallelLinear,
    RowSequenceParallelLinear,
    is_sequence_parallel_parameter,
)
from paddle.incubate.nn import FusedLinear
from paddle.incubate.nn.functional.fused_matmul_bias import fused_linear as _fused_linear

from paddle_ucx.backend import ranks
from paddle_ucx.backend.tensors import Tensor

Layer = Any
plain_linear = paddle.nn.functional.common.linear  # also once a library has replaced F.linear
fused_linear = _fused_linear  # likewise

PARALLEL_LINEARS = (
    ColumnParallelLinear,
    RowParallelLinear,
    ColumnSequenceParallelLinear,
    RowSequenceParallelLinear,
)
_LINEARS = (paddle.nn.Linear, *PARALLEL_LINEARS, FusedLinear)


def is_layer(value: object) -> bool:
    return isinstance(value, paddle.nn.Layer)


def is_base_class(candidate: type) -> bool:
    return candidate is paddle.nn.Layer


def unwrapped(model: Any) -> Any:
    """The layer whose keys a checkpoint has: inside data parallel, fleet's wrappers and PEFT models."""
    model = without_parallelism(model)
    return unwrapped(model.model) if is_adapter(model) else model


def without_parallelism(model: Any) -> Any:
    if isinstance(model, paddle.DataParallel | MetaParallelBase):
        return without_parallelism(model._layers)
    if isinstance(model, GroupShardedStage2 | GroupShardedStage3):
        return without_parallelism(model._layer)
    return model


def is_adapter(model: Any) -> bool:
    """Whether it is a PEFT model that holds all of its tensors in the model that it wraps."""
    model = without_parallelism(model)
    if not (
        is_layer(model) and hasattr(type(model), "get_trainable_state_dict") and "model" in model._sub_layers
    ):
        return False
    return set(map(id, state_of(model).values())) <= set(map(id, state_of(model.model).values()))


def is_share(tensor: Tensor) -> bool:
    """Whether Paddle marks it as this rank's part of something larger."""
    if ranks.world_size() == 1:
        return False
    split = getattr(tensor, "is_distributed", False) and "model" in dict(ranks.topology())
    return bool(split or is_split_among_replicas(tensor))


def is_split_among_replicas(tensor: Tensor) -> bool:
    """Whether each data-parallel rank holds another part: an expert, or a shard of sharding stage 3."""
    return ranks.world_size() > 1 and bool(getattr(tensor, "no_sync", False) or hasattr(tensor, "fw_storage"))


def is_tensor_parallel(tensor: Tensor) -> bool:
    """Whether it is certain to be cut along an axis. Experts are marked as distributed too, but are whole."""
    expert = getattr(tensor, "mp_moe", False) or getattr(tensor, "no_sync", False)
    return hasattr(tensor, "split_axis") and not expert and is_share(tensor)


def is_sequence_parallel(tensor: Tensor) -> bool:
    """Whether it is marked for fleet's hooks, which reduce its gradient after one for each micro-batch."""
    return bool(is_sequence_parallel_parameter(tensor)) and "model" in dict(ranks.topology())


def with_stable_names(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Name a pipeline's layers by their place in the whole model, however it is cut into chunks."""
    if not isinstance(model, PipelineLayer) or type(model).state_dict is not PipelineLayer.state_dict:
        return state
    shared = {id(tensor) for key, tensor in state.items() if key.startswith("shared_layers.")}
    chunked = bool(getattr(model, "_model_chunks", None)) and not model.use_cudagraph
    renamed = {}
    for key, tensor in state.items():
        if id(tensor) in shared and not key.startswith("shared_layers."):
            continue
        place = re.fullmatch(r"(\d+)\.(\d+)(\..*)", key) if chunked else None
        renamed[f"{int(place[1]) + int(place[2])}{place[3]}" if place else key] = tensor
    return renamed


def is_v(model: object) -> bool:
    return isinstance(model, PipelineLayer) and bool(getattr(model, "_use_dualpipev", False))


def is_one_stage_of_many(model: Any) -> bool:
    return isinstance(model, PipelineLayer) and model._num_stages > 1


def is_for_other_stages(model: Any, stored: Iterable[str]) -> bool:
    """Whether a pipeline's stage rightly finds no key of its own, as a head in a backbone's checkpoint."""
    if not is_one_stage_of_many(model):
        return False
    if hasattr(model, "get_sequential_name_prefixes"):  # a library's pipeline has the plain model's keys
        names = list(model.get_sequential_name_prefixes().values())
    else:
        names = ["shared_layers", *map(str, range(len(model._layers_desc)))]
    keys = list(with_stable_names(model, state_of(model)))
    prefixes = {f"{name}." for name in names}
    others = tuple(prefix for prefix in prefixes if not any(key.startswith(prefix) for key in keys))
    return not keys or any(key.startswith(others) for key in stored)


def declares_transposes(layer: Layer) -> bool:
    return any(declared for _, declared in _with_declarations(layer, None))


def state_of(layer: Layer) -> dict[str, Tensor]:
    """The state dict without its hooks: AMP's hook hands out cast copies."""
    try:
        state = dict(layer.state_dict(use_hook=False))
    except TypeError:
        state = dict(layer.state_dict())
    return state | _interventions(layer)


def omitted_parameters(layer: Layer) -> dict[str, Tensor]:
    """Those that an overridden state_dict leaves out."""
    state = state_of(layer)
    held = set(map(id, state.values()))
    omitted = {key: tensor for key, tensor in layer.named_parameters() if id(tensor) not in held}
    return {} if omitted and copies_in(layer, state) else omitted


def tensors_near(layer: Layer) -> list[Tensor]:
    """The parameters and buffers of a layer and of its children, without those further down."""
    return [
        tensor
        for owner in (layer, *layer.children())
        for tensor in (*owner._parameters.values(), *owner._buffers.values())
        if tensor is not None
    ]


def runs_eagerly() -> bool:
    return bool(paddle.in_dynamic_mode())


def _interventions(layer: Layer) -> dict[str, Tensor]:
    """ReFT keeps what it trains in a plain dict, which no state_dict reaches."""
    if "interventions" not in vars(layer):
        return {}
    return {key: tensor for key, tensor in layer.named_parameters() if not key.startswith("model.")}


def copies_in(layer: Layer, state: Mapping[str, Tensor]) -> list[str]:
    """The keys under which an overridden state_dict handed out something else than the layer's memory."""
    own = {
        id(tensor): tensor
        for sublayer in layer.sublayers(include_self=True)
        for tensor in (*sublayer._parameters.values(), *sublayer._buffers.values())
        if tensor is not None
    } | {id(tensor): tensor for tensor in _interventions(layer).values()}
    return [
        key
        for key, tensor in state.items()
        if id(tensor) not in own and not any(map(tensor._is_shared_buffer_with, own.values()))
    ]


def stored_transposed(layer: Layer, state: Mapping[str, Tensor]) -> set[str]:
    """The keys whose [in, out] weight a PyTorch-layout file holds as [out, in]."""
    owners = defaultdict(list)
    for owner, declared in _with_declarations(layer, None):
        owners[id(owner._parameters.get("weight"))].append((owner, declared))
    return {
        key
        for key, tensor in state.items()
        if id(tensor) in owners
        and tensor.ndim == 2
        and all(_is_transposed(key, *owner) for owner in owners[id(tensor)])
    }


def _with_declarations(layer: Layer, declared: list[str] | None) -> Iterator[tuple[Layer, list[str] | None]]:
    # A PaddleFormers model lists the layers that it transposes when saving; not all are linears.
    if declared is None and hasattr(type(layer), "transpose_weight_keys"):
        declared = list(layer.transpose_weight_keys or ())
    yield layer, declared
    for child in layer.children():
        yield from _with_declarations(child, declared)


def _is_transposed(key: str, owner: Layer, declared: list[str] | None) -> bool:
    if declared is None:
        return isinstance(owner, _LINEARS) and not getattr(owner, "transpose_weight", False)
    return is_declared(key, declared)


def is_declared(key: str, declared: Iterable[str]) -> bool:
    """Whether it is among a PaddleFormers model's transpose_weight_keys."""
    return "lora" not in key and any(re.search(rf"(^|\.)({name})\.weight$", key) for name in declared)

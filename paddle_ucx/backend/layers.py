"""What a Layer holds: under which keys, how it is sharded, and what PyTorch's layout stores transposed."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeGuard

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

from paddle_ucx._util import patching
from paddle_ucx.backend import auto_parallel, conventions, experts, ranks
from paddle_ucx.backend.protocols import Layer, Tensor, internals

# Paddle's own functions, which a library may replace in `paddle.nn.functional`.
plain_linear = paddle.nn.functional.common.linear
fused_linear = _fused_linear

PARALLEL_LINEARS = (
    ColumnParallelLinear,
    RowParallelLinear,
    ColumnSequenceParallelLinear,
    RowSequenceParallelLinear,
)
_LINEARS = (paddle.nn.Linear, *PARALLEL_LINEARS, FusedLinear)


def is_layer(value: object) -> TypeGuard[Layer]:
    return isinstance(value, paddle.nn.Layer)


def is_base_class(candidate: type) -> bool:
    return candidate is paddle.nn.Layer


def runs_eagerly() -> bool:
    return bool(paddle.in_dynamic_mode())


def without_parallelism(model: Any) -> Any:
    """The layer inside the wrappers of data parallelism, fleet and sharding. Anything else is returned."""
    if isinstance(model, paddle.DataParallel | MetaParallelBase):
        return without_parallelism(model._layers)
    if isinstance(model, GroupShardedStage2 | GroupShardedStage3):
        return without_parallelism(model._layer)
    return model


def unwrapped(model: Any) -> Any:
    """The layer whose keys a checkpoint has: also inside a PEFT model that has no tensors of its own."""
    model = without_parallelism(model)
    base = conventions.base_model(model) if is_layer(model) else None
    if base is not None and _identities(state_of(model)) <= _identities(state_of(base)):
        return unwrapped(base)
    return model


def state_of(layer: Layer) -> dict[str, Tensor]:
    """The state dict without its hooks: AMP's hook hands out cast copies."""
    try:
        state = dict(layer.state_dict(use_hook=False))
    except TypeError:
        state = dict(layer.state_dict())
    return state | conventions.unregistered_parameters(layer)


def omitted_parameters(layer: Layer) -> dict[str, Tensor]:
    """The parameters that an overridden state_dict leaves out."""
    state = state_of(layer)
    included = _identities(state)
    omitted = {key: tensor for key, tensor in layer.named_parameters() if id(tensor) not in included}
    return {} if omitted and copies_in(layer, state) else omitted


def copies_in(layer: Layer, state: Mapping[str, Tensor]) -> list[str]:
    """The keys under which an overridden state_dict handed out something other than the layer's memory."""
    held = [
        *_tensors_of(layer.sublayers(include_self=True)),
        *conventions.unregistered_parameters(layer).values(),
    ]
    identities = set(map(id, held))
    return [
        key
        for key, tensor in state.items()
        if id(tensor) not in identities and not any(map(internals(tensor)._is_shared_buffer_with, held))
    ]


def tensors_near(layer: Layer) -> list[Tensor]:
    """The parameters and buffers of a layer and of its children, without those further down."""
    return _tensors_of([layer, *layer.children()])


def is_sharded(tensor: Tensor) -> bool:
    """Whether Paddle marks it as this rank's part of something larger."""
    return ranks.world_size() > 1 and (is_distributed(tensor) or is_split_among_replicas(tensor))


def is_split_among_replicas(tensor: Tensor) -> bool:
    """Whether each data-parallel rank may hold another part: of the experts, by stage 3, or on a mesh."""
    is_split = is_unsynchronized(tensor) or hasattr(tensor, "fw_storage")
    return ranks.world_size() > 1 and (
        is_split or (isinstance(tensor, paddle.Tensor) and auto_parallel.is_sharded(tensor))
    )


def is_unsynchronized(tensor: Tensor) -> bool:
    """Whether it is marked as an expert's, which other data-parallel ranks lack."""
    return ranks.world_size() > 1 and bool(getattr(tensor, "no_sync", False))


def is_distributed(tensor: Tensor) -> bool:
    """Whether it is marked as one that differs among the tensor-parallel ranks."""
    return bool(getattr(tensor, "is_distributed", False)) and "model" in dict(ranks.topology())


def is_tensor_parallel(tensor: Tensor) -> bool:
    """Whether it is certain to be split along an axis."""
    return (
        hasattr(tensor, "split_axis") and not conventions.is_whole_expert(tensor) and is_distributed(tensor)
    )


def is_sequence_parallel(tensor: Tensor) -> bool:
    """Whether it is marked for fleet's hooks, which all-reduce its gradient after the last micro-batch."""
    return bool(is_sequence_parallel_parameter(tensor)) and "model" in dict(ranks.topology())


@contextmanager
def fused_row_biases_scaled(model: Layer) -> Iterator[None]:
    """With `fuse_matmul_bias`, each rank adds its fraction of the bias but gets the full gradient.

    The ranks then sum a sequence parallel parameter's gradients, so each must get only its fraction.
    """
    with ExitStack() as changes:
        for layer in model.sublayers():
            is_fused = isinstance(layer, RowSequenceParallelLinear) and getattr(layer, "mp_scale", None)
            if is_fused and is_sequence_parallel(internals(layer).bias):
                changes.enter_context(patching.replaced(layer, mp_scale=_fraction))
        yield


def with_stable_names(model: object, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Under keys that are the same in every parallel layout."""
    return experts.with_global_numbers(model, by_layer_index(model, state))


def by_layer_index(model: object, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Name a pipeline's layers by their index in the full model, however it is divided into chunks."""
    if not isinstance(model, PipelineLayer) or type(model).state_dict is not PipelineLayer.state_dict:
        return state
    shared = {id(tensor) for key, tensor in state.items() if key.startswith("shared_layers.")}
    is_chunked = bool(getattr(model, "_model_chunks", None)) and not model.use_cudagraph
    renamed = {}
    for key, tensor in state.items():
        if id(tensor) in shared and not key.startswith("shared_layers."):
            continue
        # A chunk is named by the index of its first layer.
        match = re.fullmatch(r"(\d+)\.(\d+)(\..*)", key) if is_chunked else None
        renamed[f"{int(match[1]) + int(match[2])}{match[3]}" if match else key] = tensor
    return renamed


def uses_dualpipev(model: object) -> bool:
    return isinstance(model, PipelineLayer) and bool(getattr(model, "_use_dualpipev", False))


def is_one_stage_of_many(model: object) -> bool:
    return isinstance(model, PipelineLayer) and bool(model._num_stages > 1)


def is_for_other_stages(model: Any, stored: Iterable[str]) -> bool:
    """Whether it is a pipeline stage that may match no stored key, as a head in a backbone's checkpoint."""
    if not is_one_stage_of_many(model):
        return False
    if (names := conventions.pipeline_layer_names(model)) is None:
        names = ["shared_layers", *map(str, range(len(model._layers_desc)))]
    keys = list(with_stable_names(model, state_of(model)))
    prefixes = {f"{name}." for name in names}
    others = tuple(prefix for prefix in prefixes if not any(key.startswith(prefix) for key in keys))
    return not keys or any(key.startswith(others) for key in stored)


def stored_transposed(layer: Layer, state: Mapping[str, Tensor]) -> set[str]:
    """The keys whose [in, out] weight a PyTorch-layout file holds as [out, in]."""
    owners = defaultdict(list)
    for owner, declared in conventions.with_transpose_keys(layer):
        owners[id(internals(owner)._parameters.get("weight"))].append((owner, declared))
    return {
        key
        for key, tensor in state.items()
        if id(tensor) in owners
        and tensor.ndim == 2
        and all(_is_transposed(key, *owner) for owner in owners[id(tensor)])
    }


def _is_transposed(key: str, owner: Layer, declared: list[str] | None) -> bool:
    if declared is None:
        return isinstance(owner, _LINEARS) and not getattr(owner, "transpose_weight", False)
    return conventions.is_declared(key, declared)


def _identities(state: Mapping[str, Tensor]) -> set[int]:
    return set(map(id, state.values()))


def _tensors_of(owners: Iterable[Layer]) -> list[Tensor]:
    tables = (table for owner in map(internals, owners) for table in (owner._parameters, owner._buffers))
    return [tensor for table in tables for tensor in table.values() if tensor is not None]


def _fraction(bias: Tensor, degree: int) -> object:
    return paddle.scale(bias, 1 / degree)


def noting_eval(model: Any, note: Callable[[], None]) -> AbstractContextManager[None]:
    """Report each call of `eval` on the model, or on its wrappers."""
    inner = without_parallelism(model)

    def evaluate(method: Any) -> Any:
        if without_parallelism(method.__self__) is inner:
            note()
        return method()

    # On the class, since a deep copy of the model would take its attributes along.
    return patching.wrapped(paddle.nn.Layer, eval=evaluate)

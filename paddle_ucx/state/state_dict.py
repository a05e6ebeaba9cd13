"""The names under which a model's tensors and their optimizer state are stored."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from paddle_ucx.backend import layers, optimizers, tensors
from paddle_ucx.backend.protocols import Optimizer, Tensor
from paddle_ucx.checkpoint.matching import state_of_target
from paddle_ucx.errors import CheckpointError, some_of


def weights_of(model: Any) -> dict[str, Tensor]:
    inner = layers.unwrapped(model)
    return layers.with_stable_names(inner, state_of_target(inner))


def all_weights(model: Any) -> dict[str, Tensor]:
    """Unlike `weights_of`, it refuses no model: the libraries' writers take more than ours."""
    inner = layers.unwrapped(model)
    state = layers.state_of(inner) if layers.is_layer(inner) else dict(inner)
    return {
        key: value
        for key, value in layers.with_stable_names(inner, state).items()
        if tensors.is_tensor(value)
    }


def trained_weights(model: Any) -> dict[str, Tensor]:
    return {key: weight for key, weight in all_weights(model).items() if not weight.stop_gradient}


def checked_optimizer(optimizer: Optimizer) -> None:
    try:
        optimizers.innermost(optimizer)
    except ValueError as error:
        raise CheckpointError(
            "optimizer", str(error), "Leave it out, and pass it in state= if its state_dict() holds all"
        ) from None


def keys_by_parameter(weights: Mapping[str, Tensor], required: Iterable[str]) -> dict[str, list[str]]:
    """The keys for each of Paddle's generated names. A tied parameter has several."""
    keys = defaultdict(list)
    for key, tensor in weights.items():
        if tensors.is_tensor(tensor):
            keys[tensors.local_storage(tensor).name].append(key)
    if strangers := [name for name in required if name not in keys]:
        raise CheckpointError(
            "optimizer",
            f"it updates {some_of(strangers)}, which the model does not hold",
            "Pass the model that the optimizer was made for, and in state= what holds its other parameters; "
            "turn off sharding's tensor_fusion and comm_overlap, which fuse them",
        )
    return dict(keys)

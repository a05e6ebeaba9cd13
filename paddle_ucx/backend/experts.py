"""The experts of a mixture under expert parallelism, named by their number among those of all ranks."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from paddle import nn

from paddle_ucx._util import patching
from paddle_ucx.backend import ranks
from paddle_ucx.backend.protocols import Layer, Tensor, internals

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_MOE_LAYER = "paddle.incubate.distributed.models.moe.moe_layer", "MoELayer"


def lists_in(model: Layer) -> dict[str, Layer]:
    """The lists of layers, by name."""
    return {
        name: layer
        for name, layer in model.named_sublayers()
        if isinstance(layer, nn.LayerList | nn.Sequential)
    }


@contextmanager
def declared(positions: list[tuple[Layer, int]]) -> Iterator[None]:
    """Within the block, each list holds the experts of the rank with that position in their group."""
    with ExitStack() as stack:
        for experts, position in positions:
            stack.enter_context(patching.replaced(experts, _ucx_expert_rank=position))
        yield


def counted_locally(model: object) -> AbstractContextManager[None]:
    """Within the block, the experts have the keys of the model's own state dict."""
    return declared([(experts, 0) for experts, _ in _numbered_lists(model)])


def with_global_numbers(model: object, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Paddle's `MoELayer` and its like count their experts from 0 on every rank."""
    suffixes: dict[int, list[tuple[str, str]]] = {}
    for experts, first in _numbered_lists(model):
        for index, (label, expert) in enumerate(internals(experts)._sub_layers.items()) if first else ():
            for name, tensor in _tensors_in(expert).items():
                renaming = f".{label}.{name}", f".{first + index}.{name}"
                suffixes.setdefault(id(tensor), []).append(renaming)
    if not suffixes:
        return state

    def renamed(key: str, tensor: Tensor) -> str:
        fitting = (pair for pair in suffixes.get(id(tensor), ()) if key.endswith(pair[0]))
        local, numbered = next(fitting, ("", ""))
        return key.removesuffix(local) + numbered

    return {renamed(key, tensor): tensor for key, tensor in state.items()}


def numbered_tensors(model: object) -> set[int]:
    """The `id` of each expert's tensor whose key says which expert it is."""
    return {id(tensor) for experts, _ in _numbered_lists(model) for tensor in _tensors_in(experts).values()}


def are_siblings(model: object, state: Mapping[str, Tensor], keys: Iterable[str]) -> bool:
    """Whether each key is like that of one of this rank's experts, but for its numbers."""
    numbered = numbered_tensors(model)
    patterns = {_NUMBER.sub("", key) for key, tensor in state.items() if id(tensor) in numbered}
    return all(_NUMBER.sub("", key) in patterns for key in keys)


def _numbered_lists(model: object) -> Iterator[tuple[Layer, int]]:
    """Each with the number to add to its indices."""
    if ranks.world_size() == 1 or not isinstance(model, nn.Layer):
        return
    for layer in model.sublayers(include_self=True):
        members = layer._sub_layers
        if "_ucx_expert_rank" in vars(layer):
            yield layer, vars(layer)["_ucx_expert_rank"] * len(members)
        elif isinstance(layer, nn.LayerList) and any(member is None for member in members.values()):
            yield layer, 0  # the libraries leave gaps for the other ranks' experts
        experts, group = members.get("experts"), vars(layer).get("group")
        if _counts_locally(layer, experts) and "_ucx_expert_rank" not in vars(experts):
            yield experts, max(getattr(group, "rank", 0), 0) * len(experts)


def _counts_locally(layer: Any, experts: Any) -> bool:
    if not isinstance(experts, nn.LayerList):
        return False
    if any((kind.__module__, kind.__name__) == _MOE_LAYER for kind in type(layer).__mro__):
        return True
    # As in ERNIE's own layers. Its group is that of the data in a job without expert parallelism.
    return (
        vars(layer).get("num_local_experts") == len(experts)
        and hasattr(vars(layer).get("group"), "rank")
        and all(getattr(parameter, "no_sync", False) for parameter in experts.parameters())
    )


def _tensors_in(layer: Any) -> Mapping[str, Tensor]:
    return dict(layer.named_parameters()) | dict(layer.named_buffers())

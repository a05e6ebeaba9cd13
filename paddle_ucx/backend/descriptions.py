"""A pipeline's layers one by one, outside any PipelineLayer."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import paddle
from paddle.distributed import collective
from paddle.distributed.fleet.meta_parallel import LayerDesc, SharedLayerDesc
from paddle.distributed.fleet.meta_parallel.parallel_layers.pp_layers import LocalSharedLayerDesc

from paddle_ucx.backend import tensors
from paddle_ucx.backend.layers import is_layer
from paddle_ucx.backend.protocols import Layer, Tensor, internals
from paddle_ucx.backend.weight_proxies import WeightProxy

Description: TypeAlias = Any  # a LayerDesc, a layer or a function


class BuiltLayer(NamedTuple):
    """What a description stands for."""

    forward: Callable[..., Any]
    layers: Layer  # a container, which is empty for a function
    new_parameters: list[Tensor]  # without those that are tied to an earlier layer's


def name_of(description: Description) -> str:
    if isinstance(description, LayerDesc):
        description = getattr(description, "layer_func", None) or description.layer_spec.layer
    return str(getattr(description, "__name__", type(description).__name__))


def on_one_rank(descriptions: Sequence[Description]) -> list[list[int]]:
    """The groups of layers whose shared weight Paddle would not keep equal if they were on several ranks."""
    groups: dict[tuple[bool, object], list[int]] = defaultdict(list)
    for index, description in enumerate(descriptions):
        if isinstance(description, SharedLayerDesc | LocalSharedLayerDesc):
            groups[isinstance(description, SharedLayerDesc), description.layer_name].append(index)
        elif is_layer(description):
            for parameter in description.parameters():
                if not parameter.stop_gradient:
                    groups[False, id(parameter)].append(index)
    # A SharedLayerDesc may be on two ranks, and the model's ends are on one.
    ends = 0, len(descriptions) - 1
    for (may_span_two, _), indices in groups.items():
        if may_span_two:
            inner = [index for index in indices if index not in ends]
            indices[:] = inner if len(inner) < len(indices) else inner[1:]
    return [list(group) for group in {tuple(group): None for group in groups.values() if len(group) > 1}]


@contextmanager
def trial_builds(descriptions: Sequence[Description]) -> Iterator[Callable[[Description], BuiltLayer]]:
    """Yields a function that builds each description in turn. Running the results leaves no trace.

    Parameters are numbered as they are made, and pickled optimizers are keyed by those numbers.
    """
    given = {id(weight): weight for layer in filter(is_layer, descriptions) for weight in layer.parameters()}
    # A function among the descriptions may use a given layer's weight.
    proxies = [WeightProxy(weight, lambda: None) for weight in given.values() if not weight.stop_gradient]
    with paddle.utils.unique_name.guard(), paddle.enable_grad():
        for proxy in proxies:
            proxy.install()
        try:
            yield partial(_build, {}, set())
        finally:
            for proxy in proxies:
                proxy.remove()


def _build(tied: dict[str, dict[str, Tensor]], copied: set[int], description: Description) -> BuiltLayer:
    repeated: list[Tensor] = []
    if isinstance(description, SharedLayerDesc | LocalSharedLayerDesc):
        is_local, earlier = isinstance(description, LocalSharedLayerDesc), tied.get(description.layer_name)
        layer = description.build_layer(**earlier if is_local and earlier else {})
        weights = {name: getattr(layer, name) for name in description.shared_weight_attr}
        repeated = [] if earlier is None else list(weights.values())
        tied.setdefault(description.layer_name, weights if is_local else {})
    elif isinstance(description, LayerDesc):
        layer = description.build_layer()
    elif is_layer(description):
        layer = _copy_of(description)
        for original, parameter in zip(description.parameters(), layer.parameters(), strict=True):
            repeated += [parameter] if id(original) in copied else []
            copied.add(id(original))
    else:
        return BuiltLayer(description, paddle.nn.LayerList(), [])
    for parameter in filter(tensors.is_lazy, layer.parameters()):  # as in from_pretrained
        internals(parameter).initialize()
    function = getattr(description, "forward_func", None)
    new = [parameter for parameter in layer.parameters() if id(parameter) not in map(id, repeated)]
    return BuiltLayer(partial(function, layer) if function else layer, paddle.nn.LayerList([layer]), new)


def _copy_of(layer: Layer) -> Layer:
    """Process groups cannot be copied, and neither can a weight that is computed, as by weight_norm."""
    kept: dict[int, object] = {id(group): group for group in collective._group_map.values()}
    for value in (value for part in layer.sublayers(include_self=True) for value in vars(part).values()):
        for tensor in value.values() if isinstance(value, dict) else [value]:
            if tensors.is_tensor(tensor) and not tensor.is_leaf:
                kept[id(tensor)] = tensor.detach()
    return copy.deepcopy(layer, kept)

"""The names that a tied weight has, on this rank and in other layouts."""

from collections import defaultdict
from collections.abc import Mapping

from paddle.distributed.fleet.meta_parallel import PipelineLayer, SharedLayerDesc

from paddle_ucx.backend.protocols import Tensor, internals

# Starts a name that no key has, and that all stages give to a weight that they keep equal.
TIE = "@"


def names_of_shared(model: object, weights: Mapping[str, Tensor]) -> list[list[str]]:
    """For each weight with several: its keys, and those that it would have outside a pipeline."""
    names = defaultdict(list)
    for key, weight in weights.items():
        names[id(weight)].append(key)
    descriptions = internals(model)._layers_desc if isinstance(model, PipelineLayer) else ()
    for index, description in enumerate(descriptions):
        if (
            isinstance(description, SharedLayerDesc)
            and description.layer_name in internals(model).shared_layers
        ):
            for weight, name in _other_names(model, index, description):
                if id(weight) in names and name not in names[id(weight)]:
                    names[id(weight)].append(name)
    return [group for group in names.values() if len(group) > 1]


def _other_names(model: object, index: int, description: SharedLayerDesc) -> list[tuple[Tensor, str]]:
    layer, attributes = internals(model).shared_layers[description.layer_name], description.shared_weight_attr
    if type(layer) is not description.layer_func:
        return []  # the other stage's class, whose tensors have other names
    attributes = [attributes] if isinstance(attributes, str) else attributes
    names = [
        (getattr(layer, attribute, None), f"{TIE}{description.layer_name}.{number}")
        for number, attribute in enumerate(attributes)
    ]
    # A library's pipeline has the plain model's keys already.
    if type(model).state_dict is PipelineLayer.state_dict:  # type: ignore[attr-defined]
        names += [(tensor, f"{index}.{key}") for key, tensor in layer.state_dict().items()]
    return [(weight, name) for weight, name in names if weight is not None]

"""What the models of PaddleNLP and PaddleFormers do differently from Paddle's layers. Neither is imported."""

import re
from collections.abc import Iterable, Iterator

from paddle_ucx.backend.protocols import Layer, Tensor, internals


def base_model(layer: Layer) -> Layer | None:
    """The model that a PEFT model wraps."""
    is_peft = hasattr(type(layer), "get_trainable_state_dict")
    return internals(layer)._sub_layers.get("model") if is_peft else None


def unregistered_parameters(layer: Layer) -> dict[str, Tensor]:
    """ReFT keeps what it trains in a plain dict, which no state_dict reaches."""
    if "interventions" not in vars(layer):
        return {}
    return {key: tensor for key, tensor in layer.named_parameters() if not key.startswith("model.")}


def is_expert(tensor: Tensor) -> bool:
    """Whether it belongs to an expert of a mixture, which is marked as distributed but is not split."""
    return bool(getattr(tensor, "mp_moe", False) or getattr(tensor, "no_sync", False))


def pipeline_layer_names(model: Layer) -> list[str] | None:
    """A library's pipeline model names its layers as the plain model does. None for any other."""
    prefixes = getattr(model, "get_sequential_name_prefixes", None)
    return list(prefixes().values()) if prefixes else None


def with_transpose_keys(
    layer: Layer, declared: list[str] | None = None
) -> Iterator[tuple[Layer, list[str] | None]]:
    """Each sublayer, with the `transpose_weight_keys` of the PaddleFormers model that it is in, if any.

    They name the weights that the model transposes when it saves. Not all belong to linear layers.
    """
    if declared is None and hasattr(type(layer), "transpose_weight_keys"):
        declared = list(internals(layer).transpose_weight_keys or ())
    yield layer, declared
    for child in layer.children():
        yield from with_transpose_keys(child, declared)


def declares_transposes(layer: Layer) -> bool:
    return any(declared for _, declared in with_transpose_keys(layer))


def is_declared(key: str, declared: Iterable[str]) -> bool:
    """Whether PaddleFormers transposes the weight, given these `transpose_weight_keys`."""
    return "lora" not in key and any(re.search(rf"(^|\.)({name})\.weight$", key) for name in declared)

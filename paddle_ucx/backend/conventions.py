"""What the models of PaddleNLP and PaddleFormers do differently from Paddle's layers. Neither is imported."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from paddle_ucx.backend.protocols import Layer, Tensor, internals

_FUSING = re.compile(r"->[^,]*\.(?P<name>\w+)\.weight\s*,\s*(?P<macro>fused_(ffn|qkv_old|qkv))\b")


def base_model(layer: Layer) -> Layer | None:
    """The model that a PEFT model wraps."""
    is_peft = hasattr(type(layer), "get_trainable_state_dict")
    return internals(layer)._sub_layers.get("model") if is_peft else None


def unregistered_parameters(layer: Layer) -> dict[str, Tensor]:
    """ReFT keeps what it trains in a plain dict, which no state_dict reaches."""
    if "interventions" not in vars(layer):
        return {}
    return {key: tensor for key, tensor in layer.named_parameters() if not key.startswith("model.")}


def overrides(model: object, *methods: str) -> bool:
    """Such a model may rearrange its tensors as it gives or takes them. A pipeline only renames them."""
    return any(
        kind.__name__ not in ("Layer", "PipelineLayer", "PipelinePretrainedModel")
        for kind in type(model).__mro__
        if vars(kind).keys() & methods
    )


def is_whole_expert(tensor: Tensor) -> bool:
    """Whether it is an expert's that one tensor-parallel rank has, marked as distributed but not split."""
    return bool(getattr(tensor, "mp_moe", False))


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


def is_formers_layer(layer: object) -> bool:
    """Whether PaddleFormers has written its forward pass."""
    return str(getattr(getattr(type(layer), "forward", None), "__module__", "")).startswith("paddleformers.")


def is_librarys_head(layer: object) -> bool:
    """Whether it is a library's LM head, which holds one range of the vocabulary."""
    return any(
        kind.__module__.startswith(("paddlenlp.", "paddleformers.")) and "LMHead" in kind.__name__
        for kind in type(layer).__mro__
    )


def fusion_in(layer: object, attribute: str) -> tuple[int, ...] | None:
    """For the gate and up projections of PaddleFormers' MLP."""
    fields = vars(layer)
    return (1, 1) if fields.get("fuse_up_gate") and fields.get("gate_up_proj_name") == attribute else None


def fused_projections(model: object) -> dict[str, tuple[int, ...]]:
    """By a linear layer's own name, the ratio of the projections that lie end to end on each rank.

    A PaddleFormers model says so in the statements by which it loads Hugging Face's files.
    """
    if not hasattr(model, "_gen_aoa_config"):
        return {}
    ratios: dict[str, set[tuple[int, ...]]] = defaultdict(set)
    for statement in internals(model)._gen_aoa_config(internals(model).config)["aoa_statements"]:
        if match := _FUSING.search(statement):
            counts = {name: int(number) for name, number in re.findall(r"(\w+)\s*=\s*(\d+)", statement)}
            if match["macro"] == "fused_qkv_old":
                heads, groups = counts["num_heads"], counts["num_key_value_groups"]
                ratios[match["name"]].add((heads, groups, groups))
            else:  # with fused_qkv, each key's queries lie beside it, so the heads are simply dealt out
                ratios[match["name"]].add((1, 1) if match["macro"] == "fused_ffn" else (1,))
    return {name: ratio.pop() for name, ratio in ratios.items() if len(ratio) == 1}

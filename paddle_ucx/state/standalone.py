"""A standalone adapter: one whose file also holds each weight in which its base differs from the original."""

import dataclasses
from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any

from paddle_ucx._util import patching
from paddle_ucx.backend import adapters, layers, tensors
from paddle_ucx.backend.adapters import AdapterModel
from paddle_ucx.backend.protocols import Tensor, internals

_LAYER_ADAPTERS = ("lora", "vera", "lokr")  # the kinds that replace layers of the base model
# The libraries drop settings that they do not know. So the frozen weights in an adapter's file are recorded
# in `trainable_modules`, as patterns that never match. A model that was loaded from it saves them again.
_NEVER, _REWRITTEN = "(?!)", "rewritten"


def is_needed(model: AdapterModel, changed: Collection[str]) -> bool:
    """Whether the library's own files would not reproduce this adapter model."""
    if adapters.kind_of(model) not in _LAYER_ADAPTERS:
        return False
    # The library's loader initializes a PiSSA adapter anew, and its writer needs LoRA-GA's initial values.
    if adapters.is_lora_ga(model) and not internals(model).loraga_init_dict:
        return True
    is_pissa = any(layer.apply_pissa for layer in adapters.pissa_layers(model))
    return is_pissa or bool(_recorded_keys(model) or _unsaved(model, changed))


def state_of(adapter: AdapterModel, changed: Collection[str]) -> dict[str, Tensor]:
    """What a loader must put into a fresh base model: the adapter, and each frozen weight that differs."""
    state = adapters.trained_state(adapter)
    if adapters.kind_of(adapter) not in _LAYER_ADAPTERS:
        return state
    recorded = _recorded_keys(adapter)
    rewriting = (
        adapters.lora_layers(adapter) if _REWRITTEN in recorded else adapters.rewriting_layers(adapter)
    )
    layer_of = {id(layer.weight): layer for layer in rewriting}
    frozen = {*recorded, *_unsaved(adapter, changed), *adapters.random_projections(adapter)}
    for key, weight in layers.state_of(adapter.model).items():
        if layer := layer_of.get(id(weight)):
            state[key] = weight - layer.get_delta_weight() if layer.merged else weight
        elif key in frozen:
            state[key] = weight
    return state


def config_of(adapter: AdapterModel, changed: Collection[str] = ()) -> Any:
    """The configuration that goes with `state_of`. PiSSA and LoRA-GA become a plain LoRA."""
    config = adapters.config_of(adapter)
    changes: dict[str, object] = {"dtype": tensors.dtype_name(config.dtype)}
    recorded = _unsaved(adapter, changed)
    if adapters.rewriting_layers(adapter):
        recorded, changes["loraga"] = [*recorded, _REWRITTEN], False
        if getattr(config, "pissa", False):
            changes |= {"pissa": False, "rslora": False, "lora_alpha": config.r}
    if recorded:
        patterns = [*(config.trainable_modules or ()), *(_NEVER + key for key in recorded)]
        changes["trainable_modules"] = list(dict.fromkeys(patterns))
    return dataclasses.replace(config, **changes)


def with_config(adapter: AdapterModel) -> AbstractContextManager[None]:
    """Within the block, the library writes the standalone configuration."""
    return patching.replaced(adapter, **{f"{adapters.kind_of(adapter)}_config": config_of(adapter)})


def _recorded_keys(adapter: AdapterModel) -> list[str]:
    """The frozen weights that were in the file from which the adapter was loaded."""
    patterns = adapters.config_of(adapter).trainable_modules or ()
    return [pattern.removeprefix(_NEVER) for pattern in patterns if pattern.startswith(_NEVER)]


def _unsaved(adapter: AdapterModel, changed: Collection[str]) -> list[str]:
    """The changed weights that must be added to the adapter's file."""
    # Merged weights hold the adapter, so a loader would add it twice. The library saves quantizers itself.
    if adapters.kind_of(adapter) not in _LAYER_ADAPTERS or adapters.is_merged(adapter):
        return []
    return sorted(key for key in changed if "_quanter" not in key)

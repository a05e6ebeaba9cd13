"""A standalone adapter: one whose file also holds each weight in which its base differs from the original."""

import dataclasses
from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any

from paddle_ucx import patching
from paddle_ucx.backend import adapters, layers, tensors
from paddle_ucx.backend.layers import Layer
from paddle_ucx.backend.tensors import Tensor

_WITHIN_LAYERS = ("lora", "vera", "lokr")  # the kinds that replace layers of the base model
# The loaders keep only the settings that they know. So a configuration names the frozen weights in its file
# by patterns in `trainable_modules` that can never match, and a model that was loaded saves them again.
_NEVER, _REWRITTEN = "(?!)", "rewritten"


def is_needed(model: Any, changed: Collection[str]) -> bool:
    """Whether it is an adapter model that its library would not give back from its own files."""
    if adapters.kind_of(model) not in _WITHIN_LAYERS:
        return False
    # The library's loader initialises a PiSSA adapter anew, and its writer needs LoRA-GA's first values.
    if adapters.is_lora_ga(model) and not model.loraga_init_dict:
        return True
    is_pissa = any(layer.apply_pissa for layer in adapters.pissa_layers(model))
    return is_pissa or bool(_marks(model) or _unsaved(model, changed))


def state_of(adapter: Layer, changed: Collection[str]) -> dict[str, Tensor]:
    """What a loader must put into a fresh base model: the adapter, and each frozen weight that differs."""
    state = adapters.trained_state(adapter)
    if adapters.kind_of(adapter) not in _WITHIN_LAYERS:
        return state
    marks = _marks(adapter)
    rewriting = adapters.lora_layers(adapter) if _REWRITTEN in marks else adapters.rewriting_layers(adapter)
    layer_of = {id(layer.weight): layer for layer in rewriting}
    frozen = {*marks, *_unsaved(adapter, changed), *adapters.random_projections(adapter)}
    for key, weight in layers.state_of(adapter.model).items():
        if layer := layer_of.get(id(weight)):
            state[key] = weight - layer.get_delta_weight() if layer.merged else weight
        elif key in frozen:
            state[key] = weight
    return state


def config_of(adapter: Layer, changed: Collection[str] = ()) -> Any:
    """For `state_of`. PiSSA and LoRA-GA become a plain LoRA, which needs no initialising."""
    config = adapters.config_of(adapter)
    changes: dict[str, Any] = {"dtype": tensors.dtype_name(config.dtype)}
    marks = _unsaved(adapter, changed)
    if adapters.rewriting_layers(adapter):
        marks, changes["loraga"] = [*marks, _REWRITTEN], False
        if getattr(config, "pissa", False):
            changes |= {"pissa": False, "rslora": False, "lora_alpha": config.r}
    if marks:
        patterns = [*(config.trainable_modules or ()), *(_NEVER + mark for mark in marks)]
        changes["trainable_modules"] = list(dict.fromkeys(patterns))
    return dataclasses.replace(config, **changes)


def with_config(adapter: Layer) -> AbstractContextManager[None]:
    return patching.replaced(adapter, **{f"{adapters.kind_of(adapter)}_config": config_of(adapter)})


def _marks(adapter: Layer) -> list[str]:
    """The frozen weights that the file from which it was loaded held."""
    patterns = adapters.config_of(adapter).trainable_modules or ()
    return [pattern.removeprefix(_NEVER) for pattern in patterns if pattern.startswith(_NEVER)]


def _unsaved(adapter: Layer, changed: Collection[str]) -> list[str]:
    """The library saves the quantisers' state itself, and would add a merged adapter a second time."""
    if adapters.kind_of(adapter) not in _WITHIN_LAYERS or adapters.is_merged(adapter):
        return []
    return sorted(key for key in changed if "_quanter" not in key)

"""Layers that initialize themselves in their first forward pass, which would overwrite what a load put there.

Such a layer notes that pass in a plain attribute, which no checkpoint holds.
"""

import dis
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from inspect import isfunction, unwrap
from typing import Any, cast

from paddle_ucx import rng
from paddle_ucx._util import patching
from paddle_ucx.backend import adapters, layers, tensors
from paddle_ucx.backend.protocols import Layer, Tensor
from paddle_ucx.checkpoint.io.digests import Digests

_GUARD = "_ucx_first_pass"

Flags = dict[str, int]  # a layer's attributes, each a bool or a counter


def keep_loaded(
    model: Any,
    loaded: Iterable[Tensor],
    stored: Iterable[Tensor] = (),
    saved_flags: Mapping[str, Flags] | None = None,
) -> None:
    """Keep such layers from overwriting what has just been loaded.

    Args:
        stored: The tensors that the checkpoint holds beside the loaded ones.
        saved_flags: The `flags_of` the saved model, if they are known.
    """
    model = layers.without_parallelism(model)
    if not layers.is_layer(model):
        # Only an adapter's dict leads back to its layers.
        is_lora = any("lora_" in str(key) for key in model)
        if not is_lora or (model := adapters.adapter_of(model)) is None:
            return
    was_loaded = set(map(id, loaded))
    is_stored = was_loaded | set(map(id, stored))
    for lora_layer in adapters.pissa_layers(model):
        _settle_pissa(lora_layer, was_loaded, is_stored)
    for name, layer in _flagged_layers(model).items():
        saved = saved_flags and saved_flags.get(name)
        if saved != _flags(layer):  # or else the saved layer's first pass was still to come too
            near = [tensor for tensor in layers.tensors_near(layer) if id(tensor) in was_loaded]
            _FirstPass.of(layer).keep(near, saved or {})


def flags_of(model: Any) -> dict[str, Flags]:
    """Of each layer whose forward pass sets any, such as `initialized`."""
    model = layers.without_parallelism(model)
    flagged = _flagged_layers(model) if layers.is_layer(model) else {}
    return {name: _flags(layer) for name, layer in flagged.items()}


def _flagged_layers(model: Layer) -> dict[str, Layer]:
    """Named by their class and their first trained tensor, whose key is the same in any pipeline."""
    pissa = set(map(id, adapters.pissa_layers(model)))
    flagged = [
        layer for layer in model.sublayers(include_self=True) if _flags(layer) and id(layer) not in pissa
    ]
    if not flagged:
        return {}
    inner = layers.unwrapped(model)
    keys = {
        id(tensor): key for key, tensor in layers.with_stable_names(inner, layers.state_of(inner)).items()
    }
    named = {}
    for layer in flagged:
        trained = (tensor for tensor in layers.tensors_near(layer) if not tensor.stop_gradient)
        if key := next((keys[id(tensor)] for tensor in trained if id(tensor) in keys), None):
            named[f"{type(layer).__name__} {key}"] = layer
    return named


def _settle_pissa(layer: adapters.LoraLayer, was_loaded: set[int], is_stored: set[int]) -> None:
    """Run PiSSA's initialization now, since `merge` and `save` may come before any forward pass."""
    if was_loaded.isdisjoint((id(layer.weight), id(layer.lora_B))):
        return
    if id(layer.weight) in was_loaded:
        # Beside its adapter, a weight is stored as PiSSA has left it.
        is_unused = id(layer.lora_B) in was_loaded and not adapters.has_values(layer)
        layer.apply_pissa = id(layer.lora_B) in is_stored and not is_unused
    if not tensors.is_lazy(layer.weight) and not tensors.is_lazy(layer.lora_B) and adapters.has_values(layer):
        adapters.initialize_pissa(layer)


class _FirstPass:
    """A wrapper of `forward` that lets a layer initialize itself, restores the loaded values, and reruns."""

    def __init__(self, layer: Layer) -> None:
        self._layer, self._loaded = layer, dict[int, Tensor]()
        self._saved_flags: Flags = {}
        self._has_evaluated = False
        self._instance_forward = layer.__dict__.get("forward")
        layer.__dict__.update({"forward": patching.around(layer.forward, self._forward), _GUARD: self})

    @classmethod
    def of(cls, layer: Layer) -> "_FirstPass":
        return vars(layer).get(_GUARD) or cls(layer)

    def keep(self, loaded: Iterable[Tensor], saved_flags: Flags) -> None:
        self._saved_flags = saved_flags
        self._loaded |= {id(tensor): tensor for tensor in loaded}
        if all(tensor.stop_gradient for tensor in self._loaded.values()):
            self._remove()

    def _remove(self) -> None:
        fields = self._layer.__dict__
        del fields[_GUARD], fields["forward"]
        if self._instance_forward:
            fields["forward"] = self._instance_forward

    def _forward(self, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        layer = self._layer
        # A wrapper may have kept this method, as LoRAModel keeps its model's.
        is_over = vars(layer).get(_GUARD) is not self
        if is_over or not layers.runs_eagerly() or (self._has_evaluated and not layer.training):
            return forward(*arguments, **named)
        flags, random_state = _flags(layer), rng.capture()
        copies = [(tensor, tensor.detach().clone()) for tensor in self._loaded.values()]
        output = forward(*arguments, **named)
        has_flipped = _flags(layer) != flags
        self._has_evaluated = not layer.training  # some wait for a pass in training mode
        if (has_flipped or layer.training) and vars(layer).get(_GUARD) is self:
            self._remove()
        if has_flipped and any(not tensor.stop_gradient and _differ(tensor, copy) for tensor, copy in copies):
            for tensor, copy in copies:
                tensor.set_value(copy)
            layer.__dict__.update(self._saved_flags)
            rng.restore(random_state)
            return forward(*arguments, **named)
        return output


def _differ(first: Tensor, second: Tensor) -> bool:
    digests = Digests()
    return digests.of_all(tensors.memory_of(first)) != digests.of_all(tensors.memory_of(second))


def _flags(layer: Layer) -> Flags:
    fields, layer_class = vars(layer), cast(Any, type(layer))
    return {
        name: fields[name] for name in _set_in_forward(layer_class) if type(fields.get(name)) in (bool, int)
    }


@cache
def _set_in_forward(layer_class: type) -> frozenset[str]:
    """The attributes that `forward` assigns, itself or through the class's other methods."""
    assigned: set[str] = set()
    methods = ["forward"]
    for name in methods:  # which grows by those that they name
        for base in layer_class.__mro__:
            method = vars(base).get(name)
            if isfunction(method) and not layers.is_base_class(base):
                method = unwrap(method)
                steps = dis.get_instructions(method)
                assigned |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
                methods += [used for used in method.__code__.co_names if used not in methods]
    return frozenset(assigned - {"training"})

"""Layers that initialise themselves in their first forward pass, which would overwrite what a load put there.

Such a layer notes that pass in a plain attribute, which no checkpoint holds.
"""

import dis
from collections.abc import Callable, Collection, Iterable
from functools import cache
from inspect import isfunction, unwrap
from typing import Any, cast

from paddle_ucx import patching, rng
from paddle_ucx.backend import adapters, layers, tensors
from paddle_ucx.backend.layers import Layer
from paddle_ucx.backend.tensors import Tensor
from paddle_ucx.checkpoint.writer import content_digest

_GUARD = "_ucx_first_pass"


def keep_loaded(
    model: Any,
    loaded: Iterable[Tensor],
    stored: Iterable[Tensor] = (),
    saved_flags: Collection[str] | None = None,
) -> None:
    """After a load.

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
    pissa = {id(layer) for layer in adapters.pissa_layers(model)}
    for layer in model.sublayers(include_self=True):
        if id(layer) in pissa:
            _settle_pissa(layer, was_loaded, is_stored)
        elif flags := _flags(layer):
            flipped = {_flag_text(layer, name, not value) for name, value in flags.items()}
            # If the saved model had not run yet, its first pass is still to come.
            if saved_flags is None or not flipped.isdisjoint(saved_flags):
                _FirstPass.of(layer).keep(own for own in layers.tensors_near(layer) if id(own) in was_loaded)


def flags_of(model: Any) -> list[str]:
    """The present values of the flags that forward passes set, such as `ActNorm.initialized=True`."""
    model = layers.without_parallelism(model)
    if not layers.is_layer(model):
        return []
    return sorted(
        {
            _flag_text(layer, name, value)
            for layer in model.sublayers(include_self=True)
            for name, value in _flags(layer).items()
        }
    )


def _settle_pissa(layer: Layer, was_loaded: set[int], is_stored: set[int]) -> None:
    """At once, since `merge` and `save` may come before any forward pass."""
    if was_loaded.isdisjoint((id(layer.weight), id(layer.lora_B))):
        return
    if id(layer.weight) in was_loaded:
        # Beside its adapter, a weight is stored as PiSSA has left it.
        is_unused = id(layer.lora_B) in was_loaded and not adapters.has_values(layer)
        layer.apply_pissa = id(layer.lora_B) in is_stored and not is_unused
    if not tensors.is_lazy(layer.weight) and not tensors.is_lazy(layer.lora_B) and adapters.has_values(layer):
        adapters.initialise_pissa(layer)


class _FirstPass:
    """Lets a layer initialise itself, gives it the loaded values back, and runs it again."""

    def __init__(self, layer: Layer) -> None:
        self._layer, self._loaded = layer, dict[int, Tensor]()
        self._has_evaluated = False
        self._own_forward = layer.__dict__.get("forward")
        layer.__dict__.update({"forward": patching.around(layer.forward, self._forward), _GUARD: self})

    @classmethod
    def of(cls, layer: Layer) -> "_FirstPass":
        return vars(layer).get(_GUARD) or cls(layer)

    def keep(self, loaded: Iterable[Tensor]) -> None:
        self._loaded |= {id(tensor): tensor for tensor in loaded}
        if all(tensor.stop_gradient for tensor in self._loaded.values()):
            self._remove()

    def _remove(self) -> None:
        fields = self._layer.__dict__
        del fields[_GUARD], fields["forward"]
        if self._own_forward:
            fields["forward"] = self._own_forward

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
            rng.restore(random_state)
            return forward(*arguments, **named)
        return output


def _differ(first: Tensor, second: Tensor) -> bool:
    return content_digest(tensors.memory_of(first)) != content_digest(tensors.memory_of(second))


def _flags(layer: Layer) -> dict[str, bool]:
    fields, layer_class = vars(layer), cast(Any, type(layer))
    return {name: fields[name] for name in _set_in_forward(layer_class) if type(fields.get(name)) is bool}


def _flag_text(layer: Layer, name: str, value: bool) -> str:
    return f"{type(layer).__name__}.{name}={value}"


@cache
def _set_in_forward(layer_class: type) -> frozenset[str]:
    """The attributes that `forward` assigns, itself or through the class's other methods."""
    assigned: set[str] = set()
    methods = ["forward"]
    for name in methods:  # which grows by those that they name
        for base in layer_class.__mro__:
            method = vars(base).get(name)
            if isfunction(method) and not base.__module__.startswith("paddle."):
                method = unwrap(method)
                steps = dis.get_instructions(method)
                assigned |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
                methods += [used for used in method.__code__.co_names if used not in methods]
    return frozenset(assigned - {"training"})

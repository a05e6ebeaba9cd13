"""Keeping a model that a failed load has half written from being trained, run or saved.

To read everything twice would halve the speed of every load. So the targets are marked afterwards: each
gets a NaN as its first element, which shows even in what Paddle saves by itself, and hooks that raise. A mark
ends when a load of ours succeeds, or when any other overwrites the NaN.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from paddle_ucx._util import patching
from paddle_ucx.backend import copies, layers, optimizers, places, tensors
from paddle_ucx.backend.protocols import Optimizer, Tensor
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint.planning import strides
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import CheckpointError, some_of

PARTLY_WRITTEN = "The target is partly written, and refuses to be used until a load has succeeded"

_MARK, _GUARD = "_ucx_failed_load", "_ucx_guard"


class _Guard:
    """A check of a layer's or an optimizer's marked tensors before each use. Once passed, it is free."""

    def __init__(self, owner: Any, methods: Iterable[str]) -> None:
        self.marked: list[Tensor] = []
        for name in methods:
            if hasattr(type(owner), name):
                vars(owner)[name] = patching.around(getattr(owner, name), self._call)
        if layers.is_layer(owner):
            owner.register_forward_pre_hook(self._check)

    @classmethod
    def of(cls, owner: Any, *methods: str) -> "_Guard":
        if _GUARD not in vars(owner):
            vars(owner)[_GUARD] = cls(owner, methods)
        guard: _Guard = vars(owner)[_GUARD]
        return guard

    def _check(self, *_: object) -> None:
        require_loaded(self.marked)
        self.marked = []

    def _call(self, method: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self._check()
        return method(*arguments, **named)


def mark(
    source: object, weights: Iterable[Tensor], model: Any = None, optimizer: Optimizer | None = None
) -> None:
    """Mark the weights, and the optimizer's state, as partly written from `source`."""
    marked = _mark(source, weights)
    for layer in filter(layers.is_layer, (model, layers.without_parallelism(model), layers.unwrapped(model))):
        _Guard.of(layer, "save_pretrained").marked += marked
    if optimizer is not None and optimizers.is_optimizer(optimizer):
        _Guard.of(optimizer, "step", "minimize").marked += marked + _mark(
            source, optimizers.tensors_of(optimizer)
        )


@contextmanager
def filling_all(source: object, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """A collective call, around a loader that may skip a tensor without a word."""
    _put_nan_first(filter(None, map(tensors.memory_with_values, weights.values())))
    yield
    current_coordinator().run("checking what was loaded", lambda: _require_filled(source, weights))


def _require_filled(source: object, weights: Mapping[str, Tensor]) -> None:
    memories = {
        key: memory for key, weight in weights.items() if (memory := tensors.memory_with_values(weight))
    }
    if skipped := [key for key, memory in memories.items() if _starts_with_nan(memory)]:
        raise CheckpointError(
            source,
            f"the library's loader has not filled {some_of(skipped)}, or has filled them with NaN",
            "Use a checkpoint of this model from before it diverged. If this is one, save and load as "
            "'unified_checkpoint', or pass allow=['missing_weights'] to attach to resume without them",
        )


def clear(tensor: Tensor) -> None:
    tensor.__dict__.pop(_MARK, None)


def require_loaded(targets: Iterable[Tensor]) -> None:
    for tensor in targets:
        if (source := getattr(tensor, "__dict__", {}).get(_MARK)) is None:
            continue
        memory = tensors.memory_with_values(tensor)
        if memory and ("float" not in memory.dtype or _starts_with_nan(memory)):
            raise CheckpointError(
                source,
                "loading it failed midway, so the model or its optimizer is partly written",
                "Load or resume from a complete checkpoint first, or build them anew",
            )
        clear(tensor)


def _mark(source: object, targets: Iterable[Tensor]) -> list[Tensor]:
    memories = [memory for memory in map(tensors.memory_with_values, targets) if memory]
    # Only a float can show that something else has loaded it since.
    floats = [memory for memory in memories if "float" in memory.dtype]
    _put_nan_first(floats)
    marked = [memory.tensor for memory in floats or memories]
    for tensor in marked:
        if not tensor.stop_gradient and _MARK not in vars(tensor):
            # For a caller that has no Layer, or that calls its parts.
            tensor.register_hook(partial(_refuse_gradient, weakref.ref(tensor)))
        vars(tensor)[_MARK] = str(source)
    return marked


def _refuse_gradient(reference: Callable[[], Tensor | None], gradient: Tensor) -> None:
    if (tensor := reference()) is not None:
        require_loaded([tensor])


def _put_nan_first(memories: Iterable[Memory]) -> None:
    for memory in memories:
        if "float" in memory.dtype:
            _set_first(memory, np.array([np.nan], memory.dtype))


def _starts_with_nan(memory: Memory) -> bool:
    return "float" in memory.dtype and bool(np.isnan(_first(memory).astype("float32")).all())


def _first(memory: Memory) -> strides.Array:
    origin = (0,) * len(memory.shape)
    if memory.device == places.HOST:
        return np.array([memory.array()[origin]])
    return copies.download(memory, origin, np.empty(memory.itemsize, np.uint8)).view(memory.dtype)


def _set_first(memory: Memory, value: strides.Array) -> None:
    origin = (0,) * len(memory.shape)
    if memory.device == places.HOST:
        memory.array()[origin] = value[0]
    else:
        copies.upload(memory, origin, strides.as_bytes(value))

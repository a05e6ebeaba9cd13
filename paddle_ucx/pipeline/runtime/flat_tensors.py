"""Nests of tuples, lists and dicts with tensors in them, such as a batch or a stage's output."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from paddle_ucx._util.jsontext import Json
from paddle_ucx.backend import tensors
from paddle_ucx.backend.protocols import Tensor
from paddle_ucx.backend.streams import Stream
from paddle_ucx.errors import PipelineError

# What a model or its data holds, in a structure that only the user knows.
Nest: TypeAlias = Any
# ["tensor", requires a gradient], ["plain", value], or [a container's name, its children's specs].
# Checkpoints store it. Between stages there is also ["numpy", [dtype, an array's shape or None, hex bytes]].
TreeSpec: TypeAlias = Json
_Node = tuple[str, Any]

_CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list, "dict": dict}


class FlatTensors(NamedTuple):
    """A nest, taken apart into its structure and its tensors."""

    treespec: TreeSpec
    tensors: list[Tensor]
    stream: Stream | None = None  # on which the tensors are ready sooner than on the compute stream


def flatten(nest: Nest, *, with_numpy: bool = True) -> FlatTensors:
    """The tensors are not copied."""
    leaves: list[Tensor] = []
    return FlatTensors(_describe(nest, leaves, with_numpy), leaves)


def unflatten(flat: FlatTensors) -> Nest:
    return _build(flat.treespec, iter(flat.tensors))


def map_leaves(
    function: Callable[[Any], Any], nest: Nest, into: tuple[type, ...] = (tuple, list, dict)
) -> Nest:
    """Anything but the containers in `into` is a leaf."""
    if not isinstance(nest, into):
        return function(nest)
    if isinstance(nest, dict):
        return {key: map_leaves(function, child, into) for key, child in nest.items()}
    children = [map_leaves(function, child, into) for child in cast(list[Nest], nest)]
    return tuple(children) if isinstance(nest, tuple) else children


def gradient_flags(treespec: TreeSpec) -> Iterator[bool]:
    """For each tensor, whether it requires a gradient."""
    kind, content = cast(_Node, treespec)
    if kind == "tensor":
        yield content
    elif kind in _CONTAINERS:
        for child in content:
            yield from gradient_flags(child)


def requires_gradient(tensor: Tensor) -> bool:
    # Recompute clears stop_gradient on its integer outputs too.
    return not tensor.stop_gradient and tensors.is_differentiable(tensor)


# Not closures: a recursive one is a reference cycle, which would keep its tensors until the collector runs.
def _describe(nest: Nest, leaves: list[Tensor], with_numpy: bool) -> TreeSpec:
    if tensors.is_tensor(nest):
        leaves.append(nest)
        return ["tensor", requires_gradient(nest)]
    if with_numpy and isinstance(nest, np.generic | np.ndarray) and nest.dtype.kind in "biufc":
        shape = list(nest.shape) if isinstance(nest, np.ndarray) else None
        return ["numpy", [nest.dtype.str, shape, nest.tobytes().hex()]]
    if nest is None or isinstance(nest, bool | int | float | str):
        return ["plain", nest]
    for name, container in _CONTAINERS.items():
        if isinstance(nest, container):
            children = nest.items() if name == "dict" else nest
            return [name, [_describe(child, leaves, with_numpy) for child in children]]
    raise PipelineError(
        "a stage's output",
        f"a {type(nest).__name__} cannot be handed to another stage",
        "Return tensors, numbers, arrays of numbers, strings or None, in tuples, lists or dicts",
    )


def _build(treespec: TreeSpec, leaves: Iterator[Tensor]) -> Nest:
    kind, content = cast(_Node, treespec)
    if kind == "tensor":
        return next(leaves)
    if kind == "numpy":
        dtype, shape, digits = content
        values = np.frombuffer(bytearray.fromhex(digits), dtype)
        return values[0] if shape is None else values.reshape(shape)
    return content if kind == "plain" else _CONTAINERS[kind](_build(child, leaves) for child in content)

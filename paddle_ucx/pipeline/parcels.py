"""What one stage hands to the next: tensors, in any nest of tuples, lists and dicts."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from paddle_ucx.backend import tensors
from paddle_ucx.backend.tensors import Tensor
from paddle_ucx.errors import PipelineError

_CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list, "dict": dict}


class Parcel(NamedTuple):
    nest: Any  # in JSON's types; it says which tensors want a gradient
    tensors: list[Tensor]


def pack(value: Any) -> Parcel:
    """The parcel's tensors are the value's own."""
    found: list[Tensor] = []
    return Parcel(_describe(value, found), found)


def unpack(parcel: Parcel) -> Any:
    return _build(parcel.nest, iter(parcel.tensors))


def detached(parcel: Parcel) -> Parcel:
    """With tensors at which a backward pass ends."""
    leaves = [one.detach() for one in parcel.tensors]
    for leaf, wants in zip(leaves, _flags(parcel.nest), strict=True):
        leaf.stop_gradient = not wants
    return Parcel(parcel.nest, leaves)


# Not closures: one that calls itself is a cycle, and would keep its tensors until the collector runs.
def _describe(part: Any, found: list[Tensor]) -> Any:
    if tensors.is_tensor(part):
        found.append(part)
        return ["tensor", wants_gradient(part)]
    if part is None or isinstance(part, bool | int | float | str):
        return ["plain", part]
    for name, container in _CONTAINERS.items():
        if isinstance(part, container):
            return [name, [_describe(one, found) for one in (part.items() if name == "dict" else part)]]
    raise PipelineError(
        "a stage's output",
        f"a {type(part).__name__} cannot be handed to another stage",
        "Return tensors, numbers, strings or None, in tuples, lists or dicts",
    )


def _build(nest: Any, left: Iterator[Tensor]) -> Any:
    kind, content = nest
    if kind == "tensor":
        return next(left)
    return content if kind == "plain" else _CONTAINERS[kind](_build(part, left) for part in content)


def _flags(nest: Any) -> Iterator[bool]:
    kind, content = nest
    if kind == "tensor":
        yield content
    elif kind != "plain":
        for part in content:
            yield from _flags(part)


def wants_gradient(tensor: Tensor) -> bool:
    # Recompute marks its integer outputs too.
    return not tensor.stop_gradient and (tensor.is_floating_point() or tensor.is_complex())

"""Tracing one replica's part of the batch from code that was written for all of it.

On 2.6 a model saw the shapes of the global batch, and its program then ran on each replica's part. So
`loss.sum() / x.shape[0]` divided by the global size, and that size could be written into a `reshape` or a
constant. Here the model is traced at the global size first, and that trace corrects the one that counts.
"""

import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from math import prod
from typing import Any, NamedTuple

import paddle
import paddle.distributed as dist
from paddle import pir
from paddle.distributed.auto_parallel.api import dtensor_from_local, dtensor_to_local

from legacy_migration.errors import MigrationError
from legacy_migration.runtime.dist_attrs import with_placement
from legacy_migration.runtime.layout import Layout
from paddle_ucx._util import patching

Shape = list[int]

_ELEMENTWISE = (
    *("add", "subtract", "multiply", "divide", "maximum", "minimum", "equal", "not_equal"),
    *(
        "logical_and",
        "logical_or",
        "bitwise_and",
        "bitwise_or",
        "where",
        "concat",
        "cross_entropy_with_softmax",
    ),
)
# Paddle implements some of these in C++, past `_C_ops`.
_METHODS = (
    "__mul__",
    "__pow__",
    "__and__",
    "__or__",
    "__lt__",
    "__le__",
    "__gt__",
    "__ge__",
    "__eq__",
    "__ne__",
)
# For each operator, the positions of the numbers that it computes with.
_NUMBERS = {"scale": (1, 2), "full": (1,), "assign_value_": (3,)}
_OPERATORS = "reshape", "expand", *_ELEMENTWISE, "slice", *_NUMBERS


class _Call(NamedTuple):
    """A call of an operator in the trace of the global batch."""

    arguments: tuple[Any, ...]
    shapes: list[Shape]  # of the tensors among the arguments
    result_shape: Shape


class LocalBatch:
    """The two traces of one mode on one replica."""

    def __init__(self, layout: Layout) -> None:
        self._replica, self._replicas, self._data_axis = layout.replica, layout.replicas, layout.data_axis
        self._mesh = layout.first_mesh
        self._slice = paddle._C_ops.slice  # ours are no part of the model
        self._calls: dict[str, deque[_Call]] = defaultdict(deque)

    def global_trace(self) -> AbstractContextManager[None]:
        return _intercepted(self._record)

    @contextmanager
    def local_trace(self) -> Iterator[None]:
        with _intercepted(self._correct):
            yield
        if any(self._calls.values()):
            raise _other_operators()

    def _record(self, name: str, operator: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        result = operator(*arguments, **named)
        if not paddle.in_dynamic_mode():
            self._calls[name].append(_Call(arguments, _shapes(arguments), _shapes([result])[0]))
        return result

    def _correct(self, name: str, operator: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        if paddle.in_dynamic_mode():
            return operator(*arguments, **named)
        if not self._calls[name]:
            raise _other_operators()
        call, shapes = self._calls[name].popleft(), _shapes(arguments)
        if name in _NUMBERS:
            arguments = _with_global_numbers(name, arguments, call)
        elif list(map(len, shapes)) != list(map(len, call.shapes)):
            pass  # as after `squeeze()` of a batch of one
        elif name in _ELEMENTWISE or name in _METHODS:
            arguments = self._with_own_rows(arguments, shapes, call.shapes)
        elif name == "slice":
            arguments = self._with_all_rows(arguments, call)
        elif _is_literal([arguments[1], call.arguments[1]]) and arguments[1] == call.arguments[1]:
            arguments = arguments[0], self._local_shape(name, shapes[0], call), *arguments[2:]
        return operator(*arguments, **named)

    def _local_shape(self, name: str, shape: Shape, call: _Call) -> Shape:
        """The target of a `reshape` or an `expand` that does not follow the batch's size by itself."""
        target, global_shape = list(call.arguments[1]), call.shapes[0]
        axis = next((axis for axis, size in enumerate(shape) if size != global_shape[axis]), None)
        if axis is None or -1 in (*shape, *call.result_shape):
            return target
        if name == "expand":
            axis += len(target) - len(shape)
        else:  # the axis of the result at which the batch's begins
            outer = prod(global_shape[:axis])
            axis = next(index for index in range(len(target)) if prod(call.result_shape[: index + 1]) > outer)
        if target[axis] > 0 and target[axis] % self._replicas == 0:
            target[axis] //= self._replicas
        return target

    def _with_all_rows(self, arguments: tuple[Any, ...], call: _Call) -> tuple[Any, ...]:
        """To slice along the batch's axis, 2.6 gathered the samples of all replicas."""
        (tensor, axes, *_), global_shape = arguments, call.shapes[0]
        for axis in axes:
            if 0 < tensor.shape[axis] * self._replicas == global_shape[axis]:
                whole = self._gather(tensor, axis % len(global_shape))
                return whole, *(call.arguments if _is_literal(arguments[1:]) else arguments)[1:]
        return arguments

    def _gather(self, tensor: pir.Value, axis: int) -> pir.Value:
        mesh, is_dist = self._mesh, tensor.is_dist()
        placements = tensor.placements if is_dist else [dist.Replicate()] * mesh.ndim
        sharded = with_placement(mesh, placements, self._data_axis, dist.Shard(axis))
        local = dtensor_to_local(tensor, mesh, placements) if is_dist else tensor
        whole = dist.reshard(dtensor_from_local(local, mesh, sharded), mesh, placements)
        return whole if is_dist else dtensor_to_local(whole, mesh, placements)

    def _with_own_rows(
        self, arguments: tuple[Any, ...], shapes: list[Shape], global_shapes: list[Shape]
    ) -> tuple[Any, ...]:
        """Of a tensor that has a row for each sample of all replicas, this replica takes its own."""
        batch_axes = {
            (axis, global_shape[axis])
            for shape, global_shape in zip(shapes, global_shapes, strict=True)
            for axis in range(-len(shape), 0)
            if 0 < shape[axis] * self._replicas == global_shape[axis]
        }

        def own_rows(value: Any) -> Any:
            for axis, size in sorted(batch_axes) if _is_tensor(value) else ():
                if len(value.shape) >= -axis and value.shape[axis] == size:
                    rows = size // self._replicas
                    bounds = [self._replica * rows], [(self._replica + 1) * rows]
                    value = self._slice(value, [len(value.shape) + axis], *bounds, [1], [])
            return value

        return tuple(paddle.utils.map_structure(own_rows, arguments)) if batch_axes else arguments


@contextmanager
def _intercepted(handle: Callable[..., Any]) -> Iterator[None]:
    """`handle` gets each call's name, Paddle's function and the arguments."""

    def method(name: str) -> Callable[..., Any]:
        paddles = getattr(pir.Value, name)
        return lambda value, other: (
            handle(name, paddles, value, other) if _is_tensor(other) else paddles(value, other)
        )

    with (
        patching.wrapped(paddle._C_ops, **{name: partial(handle, name) for name in _OPERATORS}),
        patching.replaced(pir.Value, **{name: method(name) for name in _METHODS}),
    ):
        yield


def _with_global_numbers(name: str, arguments: tuple[Any, ...], call: _Call) -> tuple[Any, ...]:
    """Integers stay, since they are sizes and indexes."""
    dtype = arguments[0].dtype if name == "scale" else arguments[2]
    same_shape = name != "assign_value_" or arguments[1] == call.arguments[1]
    changed = [
        position
        for position in _NUMBERS[name]
        if _is_literal(arguments[position]) and arguments[position] != call.arguments[position]
    ]
    if not changed or not same_shape or "float" not in str(dtype).lower() or _is_in_kl_div():
        return arguments
    return tuple(
        (call.arguments if index in changed else arguments)[index] for index in range(len(arguments))
    )


def _is_in_kl_div() -> bool:
    """On 2.6 its `batchmean` read the size at run time, and so got the replica's."""
    return any(frame.f_code.co_name == "kl_div" for frame, _ in traceback.walk_stack(None))


def _is_literal(argument: object) -> bool:
    return not any(map(_is_tensor, paddle.utils.flatten(argument)))


def _is_tensor(value: object) -> bool:
    return isinstance(value, pir.Value | paddle.Tensor)


def _shapes(arguments: Sequence[object]) -> list[Shape]:
    return [list(value.shape) for value in paddle.utils.flatten(arguments) if _is_tensor(value)]


def _other_operators() -> MigrationError:
    return MigrationError(
        "the model",
        "it calls other operators for one replica's batch than for the global batch",
        "Replace Python's loops and branches over the batch's size by operators on the entire tensor",
    )

"""Splitting a step's data into micro-batches, from the forms that fleet takes."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from numbers import Integral
from typing import NamedTuple

from paddle_ucx.backend import amp, tensors
from paddle_ucx.errors import PipelineError
from paddle_ucx.pipeline.runtime.flat_tensors import Nest, map_leaves

_DATA_REMEDY = "Pass [inputs, labels], or an iterator that gives one such pair for each micro-batch"


class Batch(NamedTuple):
    """The first stage's inputs and the loss function's labels, of a micro-batch or of a step."""

    inputs: Nest
    labels: Nest


def check_sizes(count: object, size: object) -> None:
    for name, value in ("accumulate_steps", count), ("micro_batch_size", size):
        check_count(name, value, " in pipeline_configs")


def check_count(name: str, value: object, where: str = "") -> None:
    if not isinstance(value, Integral) or value < 1:
        raise PipelineError(name, f"it is {value!r}", f"Give a whole number above zero{where}")


def micro_batches(data: Nest, count: int, size: int) -> Iterator[Batch]:
    """A step's batch is checked at once, and cut as needed. An iterator is read as needed."""
    if isinstance(data, tuple | list):
        batch = _as_batch(data)
        first = _micro_batch(batch, count, size, 0)
        return chain([first], map(partial(_micro_batch, batch, count, size), range(1, count)))
    if not hasattr(data, "__next__"):
        raise PipelineError("data", f"the pipeline's first rank got {type(data).__name__}", _DATA_REMEDY)
    return _read(data, count)


def _micro_batch(batch: Batch, count: int, size: int, index: int) -> Batch:
    with amp.no_casts():
        return Batch(*map_leaves(partial(_take, index, count, size), batch, into=(tuple, dict)))


def _read(data: Iterator[Nest], count: int) -> Iterator[Batch]:
    for index in range(count):
        if (item := next(data, None)) is None:
            cause = f"it ended after {index} of {count} micro-batches"
            raise PipelineError("data", cause, "Give accumulate_steps of them")
        yield _as_batch(item)


def _as_batch(data: Nest) -> Batch:
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise PipelineError("data", "it is not a pair", _DATA_REMEDY)
    return Batch(*data)


def _take(index: int, count: int, size: int, field: Nest) -> Nest:
    """A tensor is sliced along its first axis. A list holds the micro-batches already."""
    if isinstance(field, list):
        if len(field) != count:
            raise PipelineError(
                "data",
                f"a list in it has {len(field)} entries, and accumulate_steps is {count}",
                "A list holds one entry for each micro-batch; put several inputs in a tuple",
            )
        return map_leaves(lambda leaf: leaf.detach() if tensors.is_tensor(leaf) else leaf, field[index])
    if field is None:
        return None
    if not tensors.is_tensor(field):
        raise PipelineError("data", f"it holds a {type(field).__name__}", "Convert it with paddle.to_tensor")
    if list(field.shape[:1]) != [count * size]:
        raise PipelineError(
            "data",
            f"a tensor of shape {list(field.shape)} does not hold {count} micro-batches of {size}",
            "Make its first axis accumulate_steps times micro_batch_size, or pass a list of micro-batches",
        )
    return field[index * size : (index + 1) * size].detach()

"""Cutting a step's data into micro-batches, in the forms that fleet takes."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any

from paddle_ucx.backend import amp, fleet_pipeline, tensors
from paddle_ucx.errors import PipelineError

_FORMS = "Pass [inputs, labels], or an iterator that gives one such pair for each micro-batch"


def check_sizes(count: Any, size: Any) -> None:
    for name, value in ("accumulate_steps", count), ("micro_batch_size", size):
        if not isinstance(value, Integral) or value < 1:
            raise PipelineError(
                name, f"it is {value!r}", "Give a whole number above zero in pipeline_configs"
            )


def micro_batches(data: Any, count: int, size: int) -> Iterator[tuple[Any, Any]]:
    """Pairs of inputs and labels. A whole batch is checked at once, and an iterator is read as needed."""
    data = fleet_pipeline.prepared(data)
    if isinstance(data, tuple | list):
        with amp.no_casts():
            return iter([_cut(_pair(data), number, count, size) for number in range(count)])
    if not hasattr(data, "__next__"):
        raise PipelineError("data", f"the pipeline's first rank got {type(data).__name__}", _FORMS)
    return _counted(data, count)


def _counted(data: Iterator[Any], count: int) -> Iterator[tuple[Any, Any]]:
    for given in range(count):
        if (item := next(data, None)) is None:
            cause = f"it ended after {given} of {count} micro-batches"
            raise PipelineError("data", cause, "Give accumulate_steps of them")
        yield _pair(item)


def _pair(data: Any) -> tuple[Any, Any]:
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise PipelineError("data", "it is not a pair", _FORMS)
    return data[0], data[1]


def _cut(part: Any, number: int, count: int, size: int) -> Any:
    """A tensor is cut along its first axis. A list holds the micro-batches already."""
    if isinstance(part, tuple):
        return tuple(_cut(one, number, count, size) for one in part)
    if isinstance(part, dict):
        return {key: _cut(one, number, count, size) for key, one in part.items()}
    if isinstance(part, list):
        if len(part) != count:
            raise PipelineError(
                "data",
                f"a list in it has {len(part)} entries, and accumulate_steps is {count}",
                "A list holds one entry for each micro-batch; put several inputs in a tuple",
            )
        return _detached(part[number])
    if part is None:
        return None
    if not tensors.is_tensor(part):
        raise PipelineError("data", f"it holds a {type(part).__name__}", "Convert it with paddle.to_tensor")
    if list(part.shape[:1]) != [count * size]:
        raise PipelineError(
            "data",
            f"a tensor of shape {list(part.shape)} does not hold {count} micro-batches of {size}",
            "Make its first axis accumulate_steps times micro_batch_size, or pass a list of micro-batches",
        )
    return part[number * size : (number + 1) * size].detach()


def _detached(part: Any) -> Any:
    if isinstance(part, tuple | list):
        return (tuple if isinstance(part, tuple) else list)(map(_detached, part))
    if isinstance(part, dict):
        return {key: _detached(one) for key, one in part.items()}
    return part.detach() if tensors.is_tensor(part) else part

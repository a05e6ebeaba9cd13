"""The names, shapes and dtypes of a job's data."""

from numbers import Number
from typing import Any

import numpy as np
import paddle
from paddle.static import InputSpec

from legacy_migration.errors import MigrationError


def listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def of_dataset(
    dataset: Any, split: int | None, batch_size: int | None, shards: int
) -> tuple[list[Any], list[Any]]:
    """Of a whole batch. `shards` is the number of parts of which a ready-made batch is one."""
    if not isinstance(dataset, paddle.io.Dataset):
        raise MigrationError(
            "dataset", f"it is a {type(dataset).__name__}", "Pass a Dataset or an IterableDataset"
        )
    sample = next(iter(dataset)) if isinstance(dataset, paddle.io.IterableDataset) else dataset[0]
    if not isinstance(sample, list | tuple) or (split is None and len(sample) != 2):
        raise MigrationError(
            "dataset",
            "a sample is not a pair of input and label",
            "Return a tuple, and give the number of its inputs as sample_split",
        )
    inputs, labels = map(listed, sample) if split is None else (sample[:split], sample[split:])
    return (
        [_of_item(one, f"input{number}", batch_size, shards) for number, one in enumerate(inputs)],
        [_of_item(one, f"label{number}", batch_size, shards) for number, one in enumerate(labels)],
    )


def _of_item(item: Any, name: str, batch_size: int | None, shards: int) -> Any:
    if not isinstance(item, np.ndarray | np.generic | paddle.Tensor | Number):
        raise MigrationError(name, f"it is a {type(item).__name__}", "Return arrays, tensors or numbers")
    array = item if isinstance(item, paddle.Tensor) else np.asarray(item)
    shape = list(array.shape)
    if batch_size is not None:
        shape.insert(0, batch_size)
    elif len(shape) > 1:
        shape[0] *= shards
    return InputSpec(shape, array.dtype, name, stop_gradient=True)


def for_one_micro_batch(specs: Any, micro_steps: int) -> list[Any]:
    found = []
    for spec in listed(specs):
        if not isinstance(spec, InputSpec) or spec.name is None or not spec.shape:
            raise MigrationError(
                repr(spec), "it does not describe a batch", "Pass InputSpecs that have names"
            )
        found.append(
            InputSpec([divided(spec.shape[0], micro_steps), *spec.shape[1:]], spec.dtype, spec.name, True)
        )
    return found


def divided(batch_size: int, parts: int) -> int:
    """A size of -1 stands for any."""
    if batch_size > 0 and batch_size % parts:
        cause = f"{batch_size} cannot be cut into {parts} equal parts"
        raise MigrationError("batch_size", cause, "Make it a multiple of the replicas times the merged steps")
    return batch_size // parts if batch_size > 0 else batch_size

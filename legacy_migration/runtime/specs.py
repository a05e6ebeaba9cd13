"""The names, shapes and dtypes of a job's data."""

from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.io import Dataset, IterableDataset
from paddle.static import InputSpec

from legacy_migration.errors import MigrationError


class BatchSpec(NamedTuple):
    """The fields of a batch of all replicas."""

    inputs: list[InputSpec]
    labels: list[InputSpec]

    def split(self, parts: int) -> "BatchSpec":
        """The spec of one of its micro-batches."""
        return BatchSpec(*([split_spec(spec, parts) for spec in specs] for specs in self))


def as_list(value: object) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def infer_batch_spec(
    dataset: Dataset, sample_split: int | None, batch_size: int | None, num_shards: int
) -> BatchSpec:
    """Without a `batch_size`, each item of the dataset is one of `num_shards` parts of a batch."""
    if not isinstance(dataset, Dataset):
        raise MigrationError(
            "dataset", f"it is a {type(dataset).__name__}", "Pass a Dataset or an IterableDataset"
        )
    sample = next(iter(dataset)) if isinstance(dataset, IterableDataset) else dataset[0]
    if not isinstance(sample, list | tuple) or (sample_split is None and len(sample) != 2):
        raise MigrationError(
            "dataset",
            "a sample is not a pair of input and label",
            "Return a tuple, and give the number of its inputs as sample_split",
        )
    if sample_split is None:
        inputs, labels = map(as_list, sample)
    else:
        inputs, labels = list(sample[:sample_split]), list(sample[sample_split:])
    return BatchSpec(
        [_field_spec(field, f"input{index}", batch_size, num_shards) for index, field in enumerate(inputs)],
        [_field_spec(field, f"label{index}", batch_size, num_shards) for index, field in enumerate(labels)],
    )


def divide_batch_size(batch_size: int, parts: int) -> int:
    """A size of -1 stands for any."""
    if batch_size > 0 and batch_size % parts:
        cause = f"{batch_size} cannot be split into {parts} equal parts"
        remedy = "Make it a multiple of the replicas times the gradient accumulation steps"
        raise MigrationError("batch_size", cause, remedy)
    return batch_size // parts if batch_size > 0 else batch_size


def _field_spec(field: object, name: str, batch_size: int | None, num_shards: int) -> InputSpec:
    if not isinstance(field, np.ndarray | np.generic | paddle.Tensor | Number):
        raise MigrationError(name, f"it is a {type(field).__name__}", "Return arrays, tensors or numbers")
    array = field if isinstance(field, paddle.Tensor) else np.asarray(field)
    shape = list(array.shape)
    if batch_size is not None:
        shape.insert(0, batch_size)
    elif len(shape) > 1:
        shape[0] *= num_shards
    return InputSpec(shape, array.dtype, name, stop_gradient=True)


def split_spec(spec: InputSpec, parts: int) -> InputSpec:
    if not isinstance(spec, InputSpec) or spec.name is None or not spec.shape:
        raise MigrationError(repr(spec), "it does not describe a batch", "Pass InputSpecs that have names")
    shape = [divide_batch_size(spec.shape[0], parts), *spec.shape[1:]]
    return InputSpec(shape, spec.dtype, spec.name, stop_gradient=True)

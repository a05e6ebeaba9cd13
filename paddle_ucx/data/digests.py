"""Digests by which a resume tells that the data still gives what it gave."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from numbers import Integral, Number

import numpy as np

from paddle_ucx._util.jsontext import to_json
from paddle_ucx.backend import loaders, tensors
from paddle_ucx.backend.loaders import Batch, Indices
from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.io.staging import read_first
from paddle_ucx.errors import CheckpointError

MODULUS = 2**61 - 1  # of `sum_of_indices`

_TENSOR_BYTES, _ELEMENTS, _MEMBERS, _DEPTH = 64 << 10, 256, 32, 4


def of_indices(indices: Indices | None) -> str:
    with suppress(CheckpointError):  # an index of another type counts by its repr
        indices = to_json(indices, "indices")
    return checksums.digest([ascii(indices).encode()])


def sum_of_indices(indices: Indices) -> int:
    """A digest that adds up over batches and replicas, however the indices are cut and dealt."""
    numbers = (
        int(index) if isinstance(index, Integral) else int(of_indices([index]), 16) for index in indices
    )
    return sum((number + 0x9E3779B97F4A7C15) ** 5 % MODULUS for number in numbers) % MODULUS


def of_batch(batch: Batch) -> str:
    """Of its tensors alone, since other fields may hold a time or an id."""
    memories = map(tensors.memory_of, loaders.tensors_in(batch))
    return checksums.digest(read_first(memory, _TENSOR_BYTES) for memory in memories)


def of_sample(sample: object) -> str:
    """Of its arrays and lists of numbers. Other fields may be times or ids, and count only beside labels."""
    leaves = list(_leaves(sample, _DEPTH))
    has_content = any(size > 1 for size, _ in leaves) or all(size >= 0 for size, _ in leaves)
    has_arrays = has_content and any(size > 0 for size, _ in leaves)
    return checksums.digest([leaf for size, leaf in leaves if size > 0 or not has_arrays])


def _leaves(value: object, depth: int) -> Iterator[tuple[int, bytes]]:
    """Each with its number of elements, which is 0 for a plain number and -1 for a text."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.size, value.flat[:: value.size // _ELEMENTS + 1].tobytes()
    elif isinstance(value, str | bytes | Number):
        text = value if isinstance(value, bytes) else str(value).encode(errors="replace")
        if b" " not in text:  # the folder of a path may be another in each job
            text = text.rpartition(b"/")[2]
        yield 0 if isinstance(value, Number) else -1, text
    elif isinstance(value, list) and value and isinstance(value[0], Number):
        yield len(value), " ".join(map(str, value[:: len(value) // _ELEMENTS * 4 + 1])).encode()
    elif isinstance(value, Mapping | list | tuple):
        members = list(value.values()) if isinstance(value, Mapping) else value
        for member in members[:_MEMBERS] if depth else ():
            yield from _leaves(member, depth - 1)
    elif tensors.is_tensor(value):
        yield value.size, read_first(tensors.memory_of(value), _TENSOR_BYTES).tobytes()
    elif isinstance(value, np.ndarray):
        yield from _leaves(list(value.flat[:_MEMBERS]), depth)
    elif hasattr(type(value), "__array_interface__") and depth:  # an image
        yield from _leaves(np.asarray(value), 0)
    elif depth:
        names = (
            [field.name for field in fields(value)] if is_dataclass(value) else getattr(value, "__dict__", ())
        )
        yield from _leaves({name: getattr(value, name, None) for name in names if name[0] != "_"}, depth)

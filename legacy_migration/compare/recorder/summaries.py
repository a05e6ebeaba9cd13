"""Summaries of arrays. Each has a bounded size, and two can still be compared within a tolerance."""

from __future__ import annotations

import hashlib
from functools import lru_cache
from typing import Any, Iterator, Mapping, TypedDict

import numpy as np

Array = Any  # NumPy 1 and 2 spell it differently
KEPT = 32  # values, and blocks of a longer array


class Summary(TypedDict, total=False):
    """An array of numbers has `values`. One of floats has the rest too, `sums` and `norms` if it is long."""

    shape: list[int]
    digest: str  # of the values, whatever their width
    values: list[float]  # the first ones
    has_nan: bool
    non_finite: str  # a digest of them and their positions; empty if there are none
    sums: list[float]  # of each block, with random weights, so that they depend on the order
    norms: list[float]


def as_array(value: Any) -> Array:
    """From NumPy's, Python's or any of Paddle's tensors."""
    if not hasattr(value, "stop_gradient"):
        return np.array(value)
    return decode_bfloat16((value.to_dense() if value.is_sparse() else value).numpy())


def decode_bfloat16(array: Array) -> Array:
    """Paddle hands bfloat16 to NumPy as uint16."""
    return (array.astype(np.uint32) << np.uint32(16)).view(np.float32) if array.dtype == np.uint16 else array


def fields(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The leaves of nested lists and dicts, with names such as `batch[0]`."""
    if isinstance(value, Mapping):
        for key, member in value.items():
            yield from fields(f"{name}[{key!r}]", member)
    elif isinstance(value, (list, tuple)) and not all(isinstance(item, (int, float, str)) for item in value):
        for index, member in enumerate(value):
            yield from fields(f"{name}[{index}]", member)
    elif value is not None:
        yield name, value


def digest_of(array: Array) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()[:32]


def summarize(value: Any) -> Summary:
    array = as_array(value)
    summary = Summary(shape=list(array.shape))
    flat = array.reshape(-1)
    if array.dtype.kind in "biu":
        summary["digest"], summary["values"] = digest_of(flat.astype(np.int64)), flat[:KEPT].tolist()
    elif array.dtype.kind in "fc":
        summary.update(
            _summarize_floats(
                np.stack([flat.real, flat.imag], 1).reshape(-1) if array.dtype.kind == "c" else flat
            )
        )
    else:
        # The text of other objects may hold their address.
        items = [
            item if isinstance(item, (str, bytes, int, float)) else type(item).__name__
            for item in flat.tolist()
        ]
        summary["digest"] = hashlib.sha256(ascii(items).encode()).hexdigest()[:32]
    return summary


def _summarize_floats(flat: Array) -> Summary:
    digests, non_finite, sums, norms = [], [], [], []
    for index, part in enumerate(np.array_split(flat, KEPT if flat.size > KEPT else 1)):
        block = part.astype(np.float64)
        digests.append(digest_of(block))
        if not (is_finite := np.isfinite(block)).all():
            signs = np.where(is_finite, 0, np.nan_to_num(block, nan=1, posinf=2, neginf=3))
            non_finite.append(f"{index} {digest_of(signs)}")
            block[~is_finite] = 0
        sums.append(float(block @ _weights(block.size)))
        norms.append(float(np.linalg.norm(block)))
    summary = Summary(
        digest=digest_of(np.array(digests)),
        values=flat[:KEPT].astype(np.float64).tolist(),
        has_nan=bool(np.isnan(flat).any()),
        non_finite=digest_of(np.array(non_finite)) if non_finite else "",
    )
    if flat.size > KEPT:
        summary["sums"], summary["norms"] = sums, norms
    return summary


@lru_cache(maxsize=16)
def _weights(count: int) -> Array:
    """Between 0.5 and 1.5 in size, so that every value counts. RandomState is alike in all NumPy versions."""
    drawn = np.random.RandomState(0).uniform(-1, 1, count)
    return drawn + np.copysign(0.5, drawn)

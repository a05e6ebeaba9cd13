"""Comparing two arrays by their summaries."""

import math
from typing import NamedTuple

import numpy as np

from legacy_migration.compare.recorder.summaries import Summary

_SHOWN = 6


class Tolerance(NamedTuple):
    """Two floats agree if they are no further apart than `absolute` + `relative` x the old one's size."""

    relative: float
    absolute: float


class Mismatch(NamedTuple):
    """Where two arrays differ, and what each has there."""

    where: str  # such as "at [0, 3]". Empty for a single number.
    old: object
    new: object


def find_mismatch(old: Summary, new: Summary, tolerance: Tolerance) -> Mismatch | None:
    size = math.prod(old["shape"])
    # Paddle has changed many results from the shape [1] to [].
    if old["shape"] != new["shape"] and not size == math.prod(new["shape"]) == 1:
        return Mismatch("in shape", old["shape"], new["shape"])
    if old["digest"] == new["digest"] and ("has_nan" in old) == ("has_nan" in new):
        return None
    if "values" not in old or "values" not in new:  # text may be private, so it is not recorded
        return Mismatch("in the digest of its text", old["digest"], new["digest"])
    are_floats = "has_nan" in old and "has_nan" in new
    scale = _typical_size(old)
    for index, (first, second) in enumerate(zip(old["values"], new["values"], strict=False)):
        if first == second or (math.isnan(first) and math.isnan(second)):
            continue
        allowed = tolerance.absolute + tolerance.relative * max(abs(first), scale)
        if not (are_floats and math.isfinite(first) and abs(first - second) <= allowed):
            if size == 1:
                return Mismatch("", first, second)
            position = list(map(int, np.unravel_index(min(index, size - 1), old["shape"])))
            shown = slice(index, index + _SHOWN)
            return Mismatch(f"from {position} on", old["values"][shown], new["values"][shown])
    if max(len(old["values"]), len(new["values"])) >= size and "sums" not in old:
        return None
    if not are_floats or "sums" not in old or "sums" not in new:
        return Mismatch(
            f"after its first {len(old['values'])} values, by digest", old["digest"], new["digest"]
        )
    if old["non_finite"] != new["non_finite"]:
        return Mismatch("in its infinite or NaN values, by digest", old["non_finite"], new["non_finite"])
    return _block_mismatch(old, new, tolerance, size)


def relative_difference(old: Summary, new: Summary) -> float:
    """The largest among the recorded values. It is infinite if only one array is finite there."""
    scale = _typical_size(old)
    pairs = zip(old.get("values", ()), new.get("values", ()), strict=False)
    differences = (
        abs(first - second) / max(abs(first), abs(second), scale)
        for first, second in pairs
        if first != second and not (math.isnan(first) and math.isnan(second))
    )
    return max(
        (math.inf if math.isnan(difference) else difference for difference in differences), default=0.0
    )


def _typical_size(summary: Summary) -> float:
    """A value near zero has the rounding errors of its neighbors. The median ignores a mask's huge values."""
    sizes = [abs(value) for value in summary.get("values", ()) if math.isfinite(value)]
    return float(sorted(sizes)[(len(sizes) - 1) // 2]) if sizes else 0.0


def _block_mismatch(old: Summary, new: Summary, tolerance: Tolerance, size: int) -> Mismatch | None:
    count, start = len(old["sums"]), 0
    for index in range(count):
        length = size // count + (index < size % count)
        # Errors of random sign add up as a norm does. Three times that allows for chance.
        allowed = 3 * (tolerance.absolute * math.sqrt(length) + tolerance.relative * old["norms"][index])
        for name, first, second in (
            ("norm", old["norms"], new["norms"]),
            ("weighted sum", old["sums"], new["sums"]),
        ):
            if not abs(first[index] - second[index]) <= allowed:
                where = f"in the {name} of its values {start} to {start + length - 1}"
                return Mismatch(where, first[index], second[index])
        start += length
    return None

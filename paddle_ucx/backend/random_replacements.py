"""Replacements for an MLU's `gaussian` and `multinomial`, which draw from the generator that is saved.

They compute on the host. So does an MLU's own `uniform`, so the cost is about the same.
"""

from math import prod
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops
from paddle.base.data_feeder import convert_dtype

from paddle_ucx.backend import amp, copies, generators, places, tensors
from paddle_ucx.backend.protocols import Array, DType, Place

# The lower bound of `uniform`. Zero has no logarithm, and would choose a category of weight zero.
_TINY = 2.0**-64
# Derives a second seed. Adding 1 would give the next rank's or layer's seed.
_OTHER_SEED = 0x2545F491
_PIECE_ELEMENTS = 1 << 20


def is_narrow_float(dtype: DType) -> bool:
    return convert_dtype(dtype) in ("float32", "float16", "bfloat16", "uint16")


def gaussian(shape: Any, mean: float, std: float, seed: int, dtype: DType, place: Place) -> Any:
    if paddle.in_dynamic_mode():
        return _gaussian_from_host(tuple(map(int, shape)), mean, std, seed, dtype, places.full_name(place))
    # A graph cannot call the host, so it gets the Box-Muller transform.
    with amp.no_casts():
        lengths = _C_ops.uniform(shape, paddle.float32, _TINY, 1.0, seed, place)
        angles = _C_ops.uniform(shape, paddle.float32, -np.pi, np.pi, seed and seed ^ _OTHER_SEED, place)
        # `abs`, since a device's logarithm of almost 1 may be positive.
        values = (lengths.log() * 2).abs().sqrt() * angles.cos()
        return amp.cast(paddle.scale(values, std, mean), dtype)


def _gaussian_from_host(
    shape: tuple[int, ...], mean: float, std: float, seed: int, dtype: DType, device: str
) -> Any:
    """Piece by piece: every rank of a host may be initializing an embedding of several GB."""
    engine = np.random.default_rng(seed % 2**64 or generators.draw_seed(device))
    name = convert_dtype(dtype).replace("uint16", "bfloat16")
    memory, count = tensors.allocate(shape, name, device), prod(shape)
    for start in range(0, count, _PIECE_ELEMENTS):
        values = engine.standard_normal(min(_PIECE_ELEMENTS, count - start), np.float32)
        values *= std
        values += mean
        first = tuple(map(int, np.unravel_index(start, shape)))
        copies.upload(memory, first, values.astype(name, copy=False).view(np.uint8))
    return memory.tensor


def multinomial(weights: Any, samples: Any, replacement: bool) -> Any:
    """A static graph may take only one sample from each row."""
    if weights.ndim not in (1, 2):
        raise ValueError(f"multinomial takes weights of 1 or 2 dimensions, not {weights.ndim}.")
    with amp.no_casts():
        weights = amp.cast(weights.detach(), paddle.float32)
        if not paddle.in_dynamic_mode() or (int(samples) == 1 and 0 not in weights.shape):
            return _sample_once(weights)
    engine = np.random.default_rng(generators.draw_seed(places.device_of(weights.place)))
    rows = np.atleast_2d(weights.cpu().numpy()).astype(np.float64)
    chosen = _sample_on_host(engine, rows, int(samples), replacement)
    return paddle.to_tensor(chosen if weights.ndim == 2 else chosen[0], place=weights.place)


def _sample_once(weights: Any) -> Any:
    """One sample from each row. Generation does this for every token, so the weights stay on the device."""
    # A parallel sum may rise by rounding where the weight is zero, and such a category must not be chosen.
    bounds = weights.cumsum(-1) * (weights > 0).astype("float32")
    totals = bounds.max(-1, keepdim=True)
    if paddle.in_dynamic_mode():
        _require_weights(float(weights.min()), totals.numpy())
        fractions = _C_ops.uniform(totals.shape, paddle.float32, _TINY, 1.0, 0, weights.place)
    else:
        fractions = paddle.uniform(paddle.shape(totals), "float32", _TINY, 1.0)
    # The index of the first bound that reaches the fraction. A device's `argmax` may give any of them.
    reached = (bounds / totals >= fractions.clip(max=1 - 2.0**-22)).astype("float32").cumsum(-1)
    return (reached < 0.5).astype("float32").sum(-1, keepdim=True).astype("int32").astype("int64")


def _sample_on_host(engine: np.random.Generator, rows: Array, samples: int, replacement: bool) -> Array:
    if samples < 1:
        raise ValueError(f"multinomial takes a positive num_samples, not {samples}.")
    totals = rows.sum(-1)
    _require_weights(rows.min(initial=0), totals)
    if not replacement and (np.count_nonzero(rows, axis=-1) < samples).any():
        raise ValueError(
            f"multinomial cannot take {samples} samples from a row with fewer positive weights. "
            "Take fewer, or pass replacement=True."
        )
    chosen = np.empty((len(rows), samples), np.int64)
    for index, (row, total) in enumerate(zip(rows, totals, strict=True)):
        chosen[index] = engine.choice(len(row), samples, replace=replacement, p=row / total)
    return chosen


def _require_weights(least: float, totals: Array) -> None:
    if not (least >= 0 and np.isfinite(totals).all() and (totals > 0).all()):
        raise ValueError("multinomial takes finite weights that are not negative, and not all zero in a row.")

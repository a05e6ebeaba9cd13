"""Adam's moments from their O1 (8-bit) and O2 (4-bit) codes."""

import numpy as np

from paddle_ucx.checkpoint.formats.quantized import GROUP_ROWS
from paddle_ucx.checkpoint.io.files import OpenFile
from paddle_ucx.checkpoint.metadata import Quantization, Shape, StoredChunk
from paddle_ucx.checkpoint.planning.byte_ranges import STORED_DTYPES
from paddle_ucx.checkpoint.planning.strides import Array, dense_strides, distance, span

# The second moment v is stored as 1 / (sqrt(v) + epsilon).
_EPSILON = np.float32(1e-8)
_LARGEST_CODE = {("O1", 1): 127, ("O1", 2): 255, ("O2", 1): 7, ("O2", 2): 15}


def dequantize(codes: Array, origin: Shape, quantization: Quantization, file: OpenFile) -> Array:
    """The float32 values of the box of codes that starts at `origin`."""
    stage, moment = quantization.stage, quantization.moment
    if stage == "O2":
        codes = codes >> 4 if moment == 1 else codes & 0x0F
    scales_for = _column_scales if stage == "O1" else _group_scales
    scales = [scales_for(file, scale, origin, codes.shape) for scale in quantization.scales]
    values = codes.astype(np.float32)
    values /= _LARGEST_CODE[stage, moment]
    if moment == 1:
        values *= scales[0]
        return values
    low, high = scales
    values *= high - low
    values += low
    np.reciprocal(values, out=values)
    values -= _EPSILON
    values *= values
    return values


def _column_scales(file: OpenFile, scale: StoredChunk, origin: Shape, shape: Shape) -> Array:
    if scale.box.size == 1:
        return _read_scales(file, scale, scale.box.offset, scale.box.shape).reshape(())
    return _read_scales(file, scale, origin[-1:], shape[-1:])


def _group_scales(file: OpenFile, scale: StoredChunk, origin: Shape, shape: Shape) -> Array:
    groups = np.arange(origin[0], origin[0] + shape[0]) // GROUP_ROWS
    first, last = int(groups[0]), int(groups[-1])
    return _read_scales(file, scale, (first, origin[1]), (last - first + 1, shape[1]))[groups - first]


def _read_scales(file: OpenFile, scale: StoredChunk, origin: Shape, shape: Shape) -> Array:
    dtype = STORED_DTYPES[scale.dtype]
    strides = dense_strides(scale.box.shape, dtype.itemsize)
    raw = file.read(scale.byte_offset + distance(origin, strides), span(shape, strides, dtype.itemsize))
    return np.ndarray(shape, dtype, raw, strides=strides).astype(np.float32)

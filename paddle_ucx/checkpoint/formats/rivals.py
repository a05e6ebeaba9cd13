"""Whether a folder's two formats hold the same weights, as on the hubs, or one of them is stale.

Fine-tuning may change only a few tensors, or only the last rows of an embedding. So each tensor that both
have is sampled, at its start, its middle and its end.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from paddle_ucx.checkpoint.dtypes import FLOATS
from paddle_ucx.checkpoint.io.reader import Reader
from paddle_ucx.checkpoint.io.threads import thread_count
from paddle_ucx.checkpoint.metadata import Box, CheckpointMetadata, Shape, ShardSpec, StoredTensor
from paddle_ucx.checkpoint.planning.byte_ranges import STORED_DTYPES, Piece, pieces_of, plan_reads
from paddle_ucx.checkpoint.planning.load import plan_load
from paddle_ucx.checkpoint.planning.strides import Array

_WHOLE_ELEMENTS = 4096  # a tensor up to this size is compared in full
_BLOCK = 1, 256
_TRANSPOSED_BLOCK = 8, 8  # whose rows lie apart in one file, and whose columns do in the other
_PRECISIONS = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2**-23, "float64": 0}
_FLOAT16_MAX, _FLOAT16_STEP = 65504, 2**-24


class Comparison(NamedTuple):
    """The keys of the first part that the second has too, and those of them whose values differ."""

    shared: list[str]
    different: list[str]


def compare(first: CheckpointMetadata, second: CheckpointMetadata) -> Comparison:
    """A copy may have another dtype, another prefix before its keys, and its matrices transposed."""
    pairs = {
        key: (first.tensors[key].read_as("bfloat16"), second.tensors[other].read_as("bfloat16"))
        for key, other in _matched_keys(first.tensors, second.tensors).items()
        if first.tensors[key].loaded_dtype and second.tensors[other].loaded_dtype
    }
    # Both ways are tried. Starting with the likelier one saves reads.
    for key, (ours, theirs) in pairs.items():
        if len(ours.shape) == 2 and (ours.format == "pt") != (theirs.format == "pt") and "embed" not in key:
            pairs[key] = ours, theirs.transposed()
    with Reader(thread_count(None)) as reader:
        flipped = {key: (pairs[key][0], pairs[key][1].transposed()) for key in _different(pairs, reader)}
        return Comparison(list(pairs), _different(flipped, reader))


def _matched_keys(first: Collection[str], second: Collection[str]) -> dict[str, str]:
    """`llama.norm.weight` in PaddleNLP is `model.norm.weight` in Transformers, or `norm.weight`."""
    matched = {key: key for key in first if key in second}
    left = [[key for key in keys if key not in matched] for keys in (first, second)]
    whole = [{key: key for key in keys} for keys in left]
    stripped = list(map(_without_prefix, left))
    for ours, theirs in (stripped[0], whole[1]), (whole[0], stripped[1]), (stripped[0], stripped[1]):
        matched = {ours[name]: theirs[name] for name in ours if name in theirs} | matched
    return matched


def _without_prefix(keys: list[str]) -> dict[str, str]:
    """What remains must still name a layer, and only one."""
    names = {key: key.partition(".")[2] for key in keys if key.count(".") > 1}
    counts = Counter(names.values())
    return {name: key for key, name in names.items() if counts[name] == 1}


def _different(pairs: dict[str, tuple[StoredTensor, StoredTensor]], reader: Reader) -> list[str]:
    # A checksum covers a megabyte, which is far more than a sample. The load checks what it takes.
    unchecked = cache(lambda file: replace(file, checksums=None))
    pieces: list[Piece] = []
    samples: dict[str, list[list[Array]]] = {}

    def sample(tensor: StoredTensor, box: Box) -> Array:
        values = np.empty(box.shape, STORED_DTYPES[tensor.dtype])
        chunks = [
            replace(chunk, file=unchecked(chunk.file)) if chunk.file.checksums else chunk
            for chunk in tensor.chunks_in(box)
        ]
        spec = ShardSpec(tensor.shape, box, (0,) * len(box.shape))
        pieces.extend(pieces_of(plan_load(tensor.key, spec, chunks), values))
        return values.reshape(-1)

    for key, pair in pairs.items():
        if pair[0].shape == pair[1].shape or prod(pair[0].shape) == prod(pair[1].shape) == 1:
            block = _TRANSPOSED_BLOCK if pair[1].is_transposed else _BLOCK
            samples[key] = [[sample(tensor, box) for box in _boxes(tensor.shape, block)] for tensor in pair]
    reader.run(plan_reads(pieces))
    return [key for key in pairs if key not in samples or not _agree(*map(np.concatenate, samples[key]))]


def _boxes(shape: Shape, block: Shape) -> Iterator[Box]:
    if prod(shape) <= _WHOLE_ELEMENTS:
        yield Box.whole(shape)
        return
    sizes = tuple(map(min, shape, ((1,) * len(shape) + block)[-len(shape) :]))
    for half in range(3):
        yield Box(tuple((limit - size) * half // 2 for limit, size in zip(shape, sizes, strict=True)), sizes)


def _agree(first: Array, second: Array) -> bool:
    if first.dtype == second.dtype:
        return first.tobytes() == second.tobytes()
    names = first.dtype.name, second.dtype.name
    if not all(name in FLOATS for name in names):
        return bool(np.array_equal(first.astype(np.complex128), second.astype(np.complex128)))
    # One step of the coarser dtype, since Paddle's casts to bfloat16 round or truncate.
    limit, step = (_FLOAT16_MAX, _FLOAT16_STEP) if "float16" in names else (np.inf, 2**-126)
    first, second = (np.clip(values.astype(np.float64), -limit, limit) for values in (first, second))
    return bool(np.allclose(first, second, max(_PRECISIONS[name] for name in names), step, equal_nan=True))

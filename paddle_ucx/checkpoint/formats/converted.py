"""Weights that are stored as a library expects them, transposed or unfused, and read as the model holds them.

A file's metadata says how its tensors make up the model's. docs/formats.md describes it.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from paddle_ucx._util import jsontext
from paddle_ucx.checkpoint.formats.safetensors import LAYOUT_FIELD
from paddle_ucx.checkpoint.formats.tensor_file import TensorFile
from paddle_ucx.checkpoint.metadata import Box, Encoding, Shape, StoredChunk, StoredTensor, covers
from paddle_ucx.errors import CheckpointError, UnavailableError
from paddle_ucx.storage.failures import COPY_AGAIN

if TYPE_CHECKING:  # `inspect` and `verify` start without NumPy
    from paddle_ucx.checkpoint.planning.strides import Array

_VERSION = 1


class Block(NamedTuple):
    """A box of a model's tensor, and where a file in another layout has it."""

    origin: tuple[int, ...]
    shape: tuple[int, ...]
    stored_key: str
    stored_origin: tuple[int, ...]
    axes: tuple[int, ...]  # for each axis of the box, the stored tensor's

    @property
    def box(self) -> Box:
        return Box(self.origin, self.shape)

    @property
    def stored_box(self) -> Box:
        return Box(
            self.stored_origin, tuple(size for _, size in sorted(zip(self.axes, self.shape, strict=True)))
        )


def metadata(shapes: Mapping[str, Shape], blocks: Mapping[str, list[Block]]) -> dict[str, str]:
    tensors = {key: {"shape": shapes[key], "blocks": blocks[key]} for key in blocks}
    return {
        "format": "pt",
        LAYOUT_FIELD: json.dumps({"version": _VERSION, "tensors": tensors}, separators=(",", ":")),
    }


def as_in_model(
    files: Sequence[TensorFile], stored: Mapping[str, StoredTensor]
) -> Mapping[str, StoredTensor]:
    converted = {file.path: file for file in files if LAYOUT_FIELD in file.metadata}
    if not converted:
        return stored
    # Once the conversion is undone, nothing is left to transpose.
    stored = {
        key: replace(tensor, format="np") if tensor.path in converted else tensor
        for key, tensor in stored.items()
    }
    joined = [pair for file in converted.values() for pair in _joined_tensors(file, stored)]
    used = {block.stored_key for _, blocks in joined for block in blocks}
    unchanged = {key: tensor for key, tensor in stored.items() if key not in used}
    return unchanged | {tensor.key: tensor for tensor, _ in joined}


def both_views(block: Block, stored: Array, whole: Array) -> tuple[Array, Array]:
    """A block's elements in the stored tensor and in the model's, with the axes of the model's."""
    return stored[block.stored_box.slices].transpose(block.axes), whole[block.box.slices]


def _joined_tensors(
    file: TensorFile, stored: Mapping[str, StoredTensor]
) -> Iterator[tuple[StoredTensor, list[Block]]]:
    try:
        record = jsontext.parse_object(file.metadata[LAYOUT_FIELD].encode())
        if record["version"] != _VERSION:
            raise UnavailableError(
                file.path, f"its layout has version {record['version']!r}", "Upgrade paddle-ucx"
            )
        for key, fields in record["tensors"].items():
            shape = tuple(fields["shape"])
            blocks = [
                Block(tuple(origin), tuple(sizes), stored_key, tuple(stored_origin), tuple(axes))
                for origin, sizes, stored_key, stored_origin, axes in fields["blocks"]
            ]
            chunks = tuple(_chunk(block, stored[block.stored_key]) for block in blocks)
            if (
                not covers(shape, (chunk.box for chunk in chunks))
                or len({chunk.dtype for chunk in chunks}) > 1
            ):
                raise ValueError
            yield replace(stored[blocks[0].stored_key], key=key, shape=shape, chunks=chunks), blocks
    except (AttributeError, LookupError, TypeError, ValueError):
        raise CheckpointError(
            file.path, "the layout in its metadata does not fit its tensors", COPY_AGAIN
        ) from None


def _chunk(block: Block, stored: StoredTensor) -> StoredChunk:
    encoding = Encoding(stored.shape, block.stored_origin, block.axes)
    if not encoding.fits(block.shape):
        raise ValueError
    return replace(stored.only_chunk, box=block.box, encoding=encoding)

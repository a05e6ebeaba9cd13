"""The header of one safetensors file: where each tensor lies, checked against the file's size."""

from __future__ import annotations

from math import prod
from reprlib import repr as brief
from typing import Any

from paddle_ucx._util import jsontext
from paddle_ucx.checkpoint.dtypes import ELEMENT_TYPES
from paddle_ucx.checkpoint.formats import unsupported
from paddle_ucx.checkpoint.formats.tensor_file import Header, TensorFile
from paddle_ucx.checkpoint.io.checksums import Checksums
from paddle_ucx.checkpoint.io.files import OpenFile
from paddle_ucx.checkpoint.metadata import Box, StoredChunk, StoredTensor
from paddle_ucx.errors import CheckpointError
from paddle_ucx.storage.failures import COPY_AGAIN

MAX_DIMENSIONS = 32
# The values of a file's `format` that mean Paddle's conventions, and the field that `save` adds to "pt".
PADDLE_FORMATS = ("np", "pd", "paddle")
LAYOUT_FIELD = "ucx_layout"
_LENGTH_BYTES = 8
_MAX_SIZE = 2**63 - 1


def is_start(start: bytes) -> bool:
    """Whether a file's first bytes are a length below 4 GB and the brace of a header."""
    return start[4 : _LENGTH_BYTES + 1] == b"\0\0\0\0{"


def read_header(file: OpenFile, start: bytes, checksums: Checksums | None) -> Header:
    path, text = file.path, file.read(_LENGTH_BYTES, _header_length(file, start))
    data_start = _LENGTH_BYTES + len(text)
    try:
        entries = jsontext.parse_object(text)
        stored = TensorFile(path, file.fingerprint, _metadata(entries.pop("__metadata__", None)), checksums)
        tensors = {key: _tensor(key, entry, stored, data_start) for key, entry in entries.items()}
        data_end = data_start + _end_of_data(entries)
    except ValueError as error:
        raise CheckpointError(path, f"the header {error}", COPY_AGAIN) from None
    size = file.fingerprint.size
    if size < data_end:
        raise CheckpointError(
            path, f"the file is truncated: it has {size:,} of {data_end:,} bytes", COPY_AGAIN
        )
    if size > data_end:
        raise CheckpointError(path, f"{size - data_end:,} stray bytes follow the last tensor", COPY_AGAIN)
    return Header(stored, tensors)


def _header_length(file: OpenFile, start: bytes) -> int:
    size = file.fingerprint.size
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if not 0 < length <= jsontext.MAX_BYTES:
        unsupported.refuse_foreign_content(file.path, start)
    if length > jsontext.MAX_BYTES:
        raise CheckpointError(
            file.path,
            f"it claims a header of {length:,} bytes, above the limit of {jsontext.MAX_BYTES:,}, "
            "so it is damaged or not a safetensors file",
            COPY_AGAIN,
        )
    if _LENGTH_BYTES + length > size:
        raise CheckpointError(
            file.path, f"the file is truncated inside its header, at byte {size:,}", COPY_AGAIN
        )
    return length


def _metadata(value: Any) -> dict[str, str]:
    if value is None:
        return {}
    if not isinstance(value, dict) or not all(isinstance(text, str) for text in value.values()):
        raise ValueError("has metadata that is not a table of strings")
    return value


def are_sizes(values: Any) -> bool:
    if type(values) is not list or len(values) > MAX_DIMENSIONS:
        return False
    for value in values:  # noqa: SIM110  (three times as fast as `all`, and it runs for every tensor)
        if type(value) is not int or not 0 <= value <= _MAX_SIZE:
            return False
    return True


def _tensor(key: str, entry: Any, file: TensorFile, data_start: int) -> StoredTensor:
    try:
        dtype, shape, offsets = entry["dtype"], entry["shape"], entry["data_offsets"]
    except (KeyError, TypeError):
        raise ValueError(f"lacks the dtype, shape or data_offsets of {key!r}") from None
    if type(dtype) is not str or dtype not in ELEMENT_TYPES:
        raise ValueError(f"gives {key!r} the unknown dtype {brief(dtype)}")
    if not are_sizes(shape):
        raise ValueError(
            f"gives {key!r} the shape {brief(shape)}, not a list of up to {MAX_DIMENSIONS} sizes"
        )
    if not are_sizes(offsets) or len(offsets) != 2:
        raise ValueError(f"gives {key!r} the impossible offsets {brief(offsets)}")
    nbytes = offsets[1] - offsets[0]
    if prod(shape) * ELEMENT_TYPES[dtype].bits != nbytes * 8:
        raise ValueError(f"gives {key!r} {nbytes:,} bytes, which is not the size of {dtype} {shape}")
    # Paddle hands bfloat16 to NumPy as uint16, and its libraries store it so.
    is_bfloat16 = dtype == "U16" and (file.format in PADDLE_FORMATS or LAYOUT_FIELD in file.metadata)
    box = Box.whole(tuple(shape))
    chunk = StoredChunk(box, file, data_start + offsets[0], "BF16" if is_bfloat16 else dtype)
    return StoredTensor(key, box.shape, chunk.dtype, dtype, file.path, file.format, (chunk,))


def _end_of_data(entries: dict[str, Any]) -> int:
    end, previous = 0, ""
    for (start, stop), key in sorted((entry["data_offsets"], key) for key, entry in entries.items()):
        if start < end:
            raise ValueError(f"gives {previous!r} and {key!r} overlapping offsets")
        if start > end:
            raise ValueError(f"leaves a gap of {start - end:,} bytes before {key!r}")
        end, previous = stop, key
    return end

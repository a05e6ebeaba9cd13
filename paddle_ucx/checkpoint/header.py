"""The header of one safetensors file: where each tensor lies, checked against the file's size."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from operator import attrgetter
from pathlib import Path
from reprlib import repr as brief
from typing import Any, NamedTuple

from paddle_ucx import jsontext
from paddle_ucx.checkpoint import foreign
from paddle_ucx.checkpoint.checksums import Checksums
from paddle_ucx.checkpoint.dtypes import ELEMENT_TYPES
from paddle_ucx.checkpoint.files import COPY_AGAIN, Fingerprint, OpenFile
from paddle_ucx.errors import CheckpointError

MAX_DIMENSIONS = 32
# The values of a file's `format` that mean Paddle's conventions, and the field that `save` adds to "pt".
PADDLE_FORMATS = ("np", "pd", "paddle")
LAYOUT_FIELD = "ucx_layout"
_LENGTH_BYTES = 8
_MAX_SIZE = 2**63 - 1


@dataclass(frozen=True, eq=False)
class Shard:
    path: Path
    fingerprint: Fingerprint
    metadata: dict[str, str]
    checksums: Checksums | None = None

    @property
    def format(self) -> str | None:
        """The framework whose conventions the file says that it follows."""
        return self.metadata.get("format")


class Quantisation(NamedTuple):
    stage: str  # "O1" or "O2"
    moment: int  # 1 or 2
    scales: tuple[StoredTensor, ...]


class Block(NamedTuple):
    """A box of a model's tensor, and where a file in another layout has it."""

    origin: tuple[int, ...]
    shape: tuple[int, ...]
    stored_key: str
    stored_origin: tuple[int, ...]
    axes: tuple[int, ...]  # for each axis of the box, the stored tensor's


class StoredTensor(NamedTuple):
    key: str
    shard: Shard
    dtype: str  # as the header spells it
    shape: tuple[int, ...]
    offset: int  # from the start of the file
    nbytes: int
    quantisation: Quantisation | None = None
    blocks: tuple[tuple[Block, StoredTensor], ...] = ()  # if it is put together from those, not from `offset`

    @property
    def element_type(self) -> str:
        """What `dtype` means. Paddle hands bfloat16 to NumPy as uint16, and its libraries store it so."""
        is_paddles = self.shard.format in PADDLE_FORMATS or LAYOUT_FIELD in self.shard.metadata
        return "BF16" if self.dtype == "U16" and is_paddles else self.dtype

    @property
    def loaded_dtype(self) -> str | None:
        return "float32" if self.quantisation else ELEMENT_TYPES[self.element_type].name

    @property
    def may_be_bfloat16(self) -> bool:
        """Whether its file does not say which of the two meanings its U16 has."""
        return self.element_type == "U16" and self.shard.format is None

    def read_as(self, dtype: str | None) -> StoredTensor:
        """Where the file leaves the meaning of U16 open, a reader that wants bfloat16 settles it."""
        return self._replace(dtype="BF16") if dtype == "bfloat16" and self.may_be_bfloat16 else self


class Header(NamedTuple):
    shard: Shard
    tensors: dict[str, StoredTensor]


def read_header(path: Path, listed: Checksums | None = None) -> Header:
    with OpenFile(path, listed=listed) as file:
        text = file.read(_LENGTH_BYTES, _header_length(file))
    data_start = _LENGTH_BYTES + len(text)
    try:
        entries = jsontext.parse_object(text)
        shard = Shard(path, file.fingerprint, _metadata(entries.pop("__metadata__", None)), listed)
        tensors = {key: _tensor(key, entry, shard, data_start) for key, entry in entries.items()}
        data_end = _end_of_data(tensors, data_start)
    except ValueError as error:
        raise CheckpointError(path, f"the header {error}", COPY_AGAIN) from None
    size = file.fingerprint.size
    if size < data_end:
        raise CheckpointError(
            path, f"the file is truncated: it has {size:,} of {data_end:,} bytes", COPY_AGAIN
        )
    if size > data_end:
        raise CheckpointError(path, f"{size - data_end:,} stray bytes follow the last tensor", COPY_AGAIN)
    return Header(shard, tensors)


def _header_length(file: OpenFile) -> int:
    size = file.fingerprint.size
    start = file.read(0, min(size, foreign.SNIFFED_BYTES))
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if not 0 < length <= jsontext.MAX_BYTES:
        foreign.refuse_foreign_content(file.path, start)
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


def _are_sizes(values: Any) -> bool:
    if type(values) is not list or len(values) > MAX_DIMENSIONS:
        return False
    return all(type(value) is int and 0 <= value <= _MAX_SIZE for value in values)


def _tensor(key: str, entry: Any, shard: Shard, data_start: int) -> StoredTensor:
    try:
        dtype, shape, offsets = entry["dtype"], entry["shape"], entry["data_offsets"]
    except (KeyError, TypeError):
        raise ValueError(f"lacks the dtype, shape or data_offsets of {key!r}") from None
    if type(dtype) is not str or dtype not in ELEMENT_TYPES:
        raise ValueError(f"gives {key!r} the unknown dtype {brief(dtype)}")
    if not _are_sizes(shape):
        raise ValueError(
            f"gives {key!r} the shape {brief(shape)}, not a list of up to {MAX_DIMENSIONS} sizes"
        )
    if not _are_sizes(offsets) or len(offsets) != 2:
        raise ValueError(f"gives {key!r} the impossible offsets {brief(offsets)}")
    nbytes = offsets[1] - offsets[0]
    if prod(shape) * ELEMENT_TYPES[dtype].bits != nbytes * 8:
        raise ValueError(f"gives {key!r} {nbytes:,} bytes, which is not the size of {dtype} {shape}")
    return StoredTensor(key, shard, dtype, tuple(shape), data_start + offsets[0], nbytes)


def _end_of_data(tensors: dict[str, StoredTensor], data_start: int) -> int:
    end, previous = data_start, ""
    for tensor in sorted(tensors.values(), key=attrgetter("offset", "nbytes")):
        if tensor.offset < end:
            raise ValueError(f"gives {previous!r} and {tensor.key!r} overlapping offsets")
        if tensor.offset > end:
            raise ValueError(f"leaves a gap of {tensor.offset - end:,} bytes before {tensor.key!r}")
        end, previous = end + tensor.nbytes, tensor.key
    return end

"""The header of one safetensors file: where each tensor lies, checked against the file's size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from pathlib import Path
from reprlib import repr as brief
from typing import Any, NamedTuple

from paddle_ucx._util import jsontext
from paddle_ucx._util.workers import run_all
from paddle_ucx.checkpoint.dtypes import ELEMENT_TYPES
from paddle_ucx.checkpoint.formats import unsupported
from paddle_ucx.checkpoint.io.checksums import Checksums
from paddle_ucx.checkpoint.io.files import OpenFile
from paddle_ucx.checkpoint.manifest import Manifest, checksums_of
from paddle_ucx.checkpoint.metadata import Box, StoredChunk, StoredTensor
from paddle_ucx.errors import CheckpointError, some_of
from paddle_ucx.storage import Status
from paddle_ucx.storage.failures import COPY_AGAIN

MAX_DIMENSIONS = 32
# The values of a file's `format` that mean Paddle's conventions, and the field that `save` adds to "pt".
PADDLE_FORMATS = ("np", "pd", "paddle")
LAYOUT_FIELD = "ucx_layout"
_LENGTH_BYTES = 8
# Headers cost round trips, not bandwidth; for a few of them threads cost more than they save.
_FEW_FILES = 8
_HEADER_THREADS = 16
_MAX_SIZE = 2**63 - 1


@dataclass(frozen=True, eq=False)
class SafetensorsFile:
    """A file whose header has been read."""

    path: Path
    fingerprint: Status
    metadata: dict[str, str]
    checksums: Checksums | None = None

    @cached_property
    def format(self) -> str | None:
        """The framework whose conventions the file says that it follows."""
        return self.metadata.get("format")


class Header(NamedTuple):
    """A file and its tensors."""

    file: SafetensorsFile
    tensors: dict[str, StoredTensor]


def read_headers(paths: Sequence[Path], manifest: Manifest | None) -> list[Header]:
    """If several files are unusable, the error names them all."""
    tasks = [partial(_header_or_error, path, manifest) for path in paths]
    few = len(paths) <= _FEW_FILES
    outcomes = [task() for task in tasks] if few else run_all(tasks, _HEADER_THREADS, "ucx-header")
    errors = [outcome for outcome in outcomes if isinstance(outcome, CheckpointError)]
    if len(errors) > 1:
        first, others = errors[0], some_of([Path(error.subject).name for error in errors[1:]])
        raise type(first)(first.subject, f"{first.cause} (also unusable: {others})", first.remedy)
    if errors:
        raise errors[0]
    return [outcome for outcome in outcomes if isinstance(outcome, Header)]


def _header_or_error(path: Path, manifest: Manifest | None) -> Header | CheckpointError:
    try:
        return read_header(path, checksums_of(path, manifest))
    except CheckpointError as error:
        return error


def read_header(path: Path, checksums: Checksums | None = None) -> Header:
    with OpenFile(path, listed=checksums) as file:
        text = file.read(_LENGTH_BYTES, _header_length(file))
    data_start = _LENGTH_BYTES + len(text)
    try:
        entries = jsontext.parse_object(text)
        stored = SafetensorsFile(
            path, file.fingerprint, _metadata(entries.pop("__metadata__", None)), checksums
        )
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


def _header_length(file: OpenFile) -> int:
    size = file.fingerprint.size
    start = file.read(0, min(size, unsupported.SNIFFED_BYTES))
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


def _are_sizes(values: Any) -> bool:
    if type(values) is not list or len(values) > MAX_DIMENSIONS:
        return False
    for value in values:  # noqa: SIM110  (three times as fast as `all`, and it runs for every tensor)
        if type(value) is not int or not 0 <= value <= _MAX_SIZE:
            return False
    return True


def _tensor(key: str, entry: Any, file: SafetensorsFile, data_start: int) -> StoredTensor:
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

"""A file of tensors, safetensors or pickle, once its header has been read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from paddle_ucx.checkpoint.dtypes import ELEMENT_TYPES
from paddle_ucx.checkpoint.io.checksums import Checksums
from paddle_ucx.checkpoint.io.files import OpenFile
from paddle_ucx.checkpoint.metadata import Box, StoredChunk, StoredTensor, boxes_of_range
from paddle_ucx.storage import Status, is_url


@dataclass(frozen=True, eq=False)
class TensorFile:
    """A file whose header has been read."""

    path: Path
    fingerprint: Status
    metadata: dict[str, str]
    checksums: Checksums | None = None
    # Of a pickle: Paddle's own name for each tensor, such as `linear_0.w_0`, by key.
    parameter_names: Mapping[str, str] = field(default_factory=dict)
    other_keys: tuple[str, ...] = ()  # those of a pickle's values that are no tensors

    @cached_property
    def format(self) -> str | None:
        """The framework whose conventions the file says that it follows."""
        return self.metadata.get("format")

    @cached_property
    def is_remote(self) -> bool:
        """Whether each read costs a request."""
        return is_url(self.path)

    def opened(self) -> OpenFile:
        """For reads at the byte offsets of its chunks."""
        return OpenFile(self.path, self.fingerprint, self.checksums)


class Header(NamedTuple):
    """A file and its tensors."""

    file: TensorFile
    tensors: dict[str, StoredTensor]


def chunks_of_range(flat: StoredChunk, box: Box, start: int) -> Iterator[StoredChunk]:
    """The chunks in a file's vector, which holds the elements of the flattened box from `start` on."""
    byte_offset, zeros = flat.byte_offset, (0,) * len(box.shape)
    for inner in boxes_of_range(box.shape, start, start + flat.box.size):
        yield StoredChunk(inner.moved(zeros, box.offset), flat.file, byte_offset, flat.dtype)
        byte_offset += inner.size * ELEMENT_TYPES[flat.dtype].bits // 8

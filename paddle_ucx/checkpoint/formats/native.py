"""The sharded parts that `save` writes: one file for each rank, and a table in the manifest that joins them.

docs/formats.md describes the table.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from paddle_ucx._util.jsontext import Json
from paddle_ucx.checkpoint import manifest as manifests
from paddle_ucx.checkpoint.dtypes import ELEMENT_TYPES, STORED_AS
from paddle_ucx.checkpoint.formats.detect import rank_file_name
from paddle_ucx.checkpoint.formats.headers import read_headers
from paddle_ucx.checkpoint.formats.tensor_file import Header
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.checkpoint.metadata import (
    Box,
    CheckpointMetadata,
    Encoding,
    Shape,
    StoredChunk,
    StoredTensor,
    covers,
)
from paddle_ucx.checkpoint.planning.save import GlobalTensor
from paddle_ucx.errors import CheckpointError, UnavailableError
from paddle_ucx.storage.failures import COPY_AGAIN
from paddle_ucx.storage.names import MANIFEST

_LINEAR_LAYOUT = "in_out"

# A chunk before its file's header has been read: the file's name, the box, its offset in the file's tensor,
# and the order of the axes there.
_Entry = tuple[str, Box, Shape, Shape]


def table_of(part: str, tensors: Mapping[str, GlobalTensor], per_rank: Mapping[str, str]) -> Json:
    writers = sorted({rank for tensor in tensors.values() for rank, _ in tensor.shards})
    file_numbers = {rank: number for number, rank in enumerate(writers)}
    shardings = {shards: None for tensor in tensors.values() if (shards := tensor.shards)}
    numbers = {shards: number for number, shards in enumerate(shardings)}
    return {
        "linear_layout": _LINEAR_LAYOUT,
        "files": [rank_file_name(part, rank) for rank in writers],
        "shardings": [
            [
                [
                    file_numbers[rank],
                    spec.box.offset,
                    spec.box.shape,
                    spec.local_offset,
                    [*range(len(spec.box.shape))],
                ]
                for rank, spec in shards
            ]
            for shards in shardings
        ],
        "tensors": {
            key: [
                "BF16" if tensor.dtype == "bfloat16" else STORED_AS[tensor.dtype],
                tensor.shape,
                numbers[tensor.shards],
            ]
            for key, tensor in tensors.items()
        },
        "per_rank": per_rank,
    }


def read_metadata(manifest: Manifest, part: str, every_file: bool = False) -> CheckpointMetadata:
    """No header is read until a chunk of its file is asked for, unless `every_file` is to be checked."""
    table: Any = manifest.parts[part]
    files = _Files(manifest)
    try:
        if table["linear_layout"] != _LINEAR_LAYOUT:
            cause = f"its linear weights have the layout {table['linear_layout']!r}"
            raise UnavailableError(manifest.folder, cause, "Upgrade paddle-ucx")
        shardings = [_Sharding(_entries(chunks, table["files"])) for chunks in table["shardings"]]
        tensors = {}
        for key, (dtype, sizes, number) in table["tensors"].items():
            shape = tuple(sizes)
            if dtype not in ELEMENT_TYPES or not shardings[number].covers(shape):
                raise ValueError
            stored_dtype = "U16" if dtype == "BF16" else dtype
            index, is_fused = _ChunkIndex(key, dtype, shardings[number], files), shardings[number].is_fused
            tensors[key] = StoredTensor(
                key, shape, dtype, stored_dtype, manifest.folder, "np", index, is_fused=is_fused
            )
        per_rank = {key: str(reason) for key, reason in table["per_rank"].items()}
    except (AttributeError, LookupError, TypeError, ValueError):
        raise manifests.FORMAT.malformed(manifest.folder / MANIFEST) from None
    for tensor in tensors.values() if every_file else ():
        tensor.chunks_in(Box.whole(tensor.shape))
    opened = [header.file for _, header in sorted(files.headers.items())]
    return CheckpointMetadata(part, manifest.folder, opened, tensors, per_rank=per_rank)


def with_rank_files(
    metadata: CheckpointMetadata, writers: Mapping[str, int], manifest: Manifest | None
) -> CheckpointMetadata:
    """Put one rank's tensors in place of the part's. `writers` has the rank whose file holds each."""
    paths = {rank: metadata.path / rank_file_name(metadata.name, rank) for rank in set(writers.values())}
    headers = dict(zip(paths, read_headers(list(paths.values()), manifest), strict=True))
    local = {key: _tensor_in(headers[rank], key) for key, rank in writers.items()}
    return replace(metadata, tensors={**metadata.tensors, **local})


def _entries(chunks: Iterable[Any], file_names: Sequence[str]) -> list[_Entry]:
    return [
        (str(file_names[number]), Box(tuple(offset), tuple(shape)), tuple(stored_offset), tuple(axes))
        for number, offset, shape, stored_offset, axes in chunks
    ]


def _tensor_in(header: Header, key: str) -> StoredTensor:
    if key not in header.tensors:
        raise CheckpointError(header.file.path, f"it lacks {key!r}", COPY_AGAIN)
    return header.tensors[key]


class _Sharding:
    """One way to cut a tensor. Thousands of tensors share it, so each answer is worked out once."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = entries
        self.is_fused = any(any(stored_offset) for _, _, stored_offset, _ in entries)
        self._covered: dict[Shape, bool] = {}
        self._overlaps: dict[Box, list[_Entry]] = {}

    def covers(self, shape: Shape) -> bool:
        if shape not in self._covered:
            self._covered[shape] = covers(shape, (box for _, box, _, _ in self._entries))
        return self._covered[shape]

    def overlapping(self, box: Box) -> list[_Entry]:
        if box not in self._overlaps:
            self._overlaps[box] = [entry for entry in self._entries if entry[1].intersection(box)]
        return self._overlaps[box]


class _Files:
    """The headers that have been read so far, by the names of their files."""

    def __init__(self, manifest: Manifest) -> None:
        self.headers: dict[str, Header] = {}
        self._manifest = manifest

    def read(self, names: Iterable[str]) -> None:
        missing = sorted(set(names) - self.headers.keys())
        if unlisted := [name for name in missing if name not in self._manifest.files]:
            raise CheckpointError(self._manifest.folder / unlisted[0], "the manifest omits it", COPY_AGAIN)
        paths: list[Path] = [self._manifest.folder / name for name in missing]
        self.headers.update(zip(missing, read_headers(paths, self._manifest), strict=True))


class _ChunkIndex:
    """The `ChunkIndex` of one tensor of the table."""

    def __init__(self, key: str, dtype: str, sharding: _Sharding, files: _Files) -> None:
        self._key, self._dtype, self._sharding, self._files = key, dtype, sharding, files

    def overlapping(self, box: Box) -> list[StoredChunk]:
        entries = self._sharding.overlapping(box)
        self._files.read(name for name, *_ in entries)
        return [self._chunk(*entry) for entry in entries]

    def _chunk(self, name: str, box: Box, stored_offset: Shape, axes: Shape) -> StoredChunk:
        stored = _tensor_in(self._files.headers[name], self._key)
        encoding = Encoding(stored.shape, stored_offset, axes)
        if stored.dtype != self._dtype or not encoding.fits(box.shape):
            raise CheckpointError(stored.path, f"its {self._key!r} is not as the manifest says", COPY_AGAIN)
        return replace(stored.only_chunk, box=box, encoding=encoding)

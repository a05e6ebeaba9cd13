"""Sharded parts: files of ranks, and a table in the manifest that joins them.

The files are those of `save`, or a trainer's own. docs/formats.md describes the table.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from paddle_ucx._util.jsontext import Json
from paddle_ucx.checkpoint import manifest as manifests
from paddle_ucx.checkpoint.dtypes import ELEMENT_TYPES, STORED_AS
from paddle_ucx.checkpoint.formats.headers import read_headers
from paddle_ucx.checkpoint.formats.part_names import rank_file_name
from paddle_ucx.checkpoint.formats.tensor_file import Header
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.checkpoint.metadata import (
    Box,
    CheckpointMetadata,
    Encoding,
    FlatBlock,
    SavedShard,
    Shape,
    ShardSpec,
    StoredChunk,
    StoredTensor,
    covers,
)
from paddle_ucx.checkpoint.planning.save import GlobalTensor
from paddle_ucx.errors import CheckpointError, UnavailableError
from paddle_ucx.storage.failures import COPY_AGAIN
from paddle_ucx.storage.names import MANIFEST

_LINEAR_LAYOUT = "in_out"


def row_of(spec: ShardSpec) -> list[Any]:
    """A chunk of the table, after its file's number."""
    row = [spec.box.offset, spec.box.shape, spec.local_offset, [*range(len(spec.box.shape))]]
    return [*row, [spec.block.start, spec.block.shape]] if spec.block else row


def spec_of(global_shape: Shape, row: Sequence[Any]) -> ShardSpec:
    offset, shape, stored_offset, _, *flat = row
    block = FlatBlock(flat[0][0], tuple(flat[0][1])) if flat else None
    return ShardSpec(global_shape, Box(tuple(offset), tuple(shape)), tuple(stored_offset), block)


def table_of(
    tensors: Mapping[str, GlobalTensor], per_rank: Mapping[str, str], file_of: Callable[[int], str]
) -> dict[str, Json]:
    """`file_of` names the file of a shard's writer."""
    # By identity first: to hash the shards of thousands of ranks for each key would take minutes.
    distinct = {id(tensor.shards): tensor.shards for tensor in tensors.values()}
    numbers = {shards: number for number, shards in enumerate(dict.fromkeys(distinct.values()))}
    number_of = {identity: numbers[shards] for identity, shards in distinct.items()}
    writers = sorted({rank for shards in numbers for rank, _ in shards})
    file_numbers = {rank: number for number, rank in enumerate(writers)}
    return {
        "linear_layout": _LINEAR_LAYOUT,
        "files": list(map(file_of, writers)),
        "shardings": [[[file_numbers[rank], *row_of(spec)] for rank, spec in shards] for shards in numbers],
        "tensors": {
            key: [
                "BF16" if tensor.dtype == "bfloat16" else STORED_AS[tensor.dtype],
                tensor.shape,
                number_of[id(tensor.shards)],
            ]
            for key, tensor in tensors.items()
        },
        "per_rank": per_rank,
    }


def read_metadata(manifest: Manifest, part: str, every_file: bool = False) -> CheckpointMetadata:
    """No header is read until a chunk of its file is asked for, unless `every_file` is to be checked."""
    table: Any = manifest.parts[part]
    files = _Files(manifest)
    with _parsing(manifest):
        if table["linear_layout"] != _LINEAR_LAYOUT:
            cause = f"its linear weights have the layout {table['linear_layout']!r}"
            raise UnavailableError(manifest.folder, cause, "Upgrade paddle-ucx")
        shardings = [_Sharding(chunks, table["files"]) for chunks in table["shardings"]]
        tensors, stored_keys = {}, table.get("stored_keys", {})
        for key, (dtype, sizes, number) in table["tensors"].items():
            shape = tuple(sizes)
            if dtype not in ELEMENT_TYPES or not Box.whole(shape).is_inside(shape):
                raise ValueError
            stored_dtype = "U16" if dtype == "BF16" else dtype
            index = _ChunkIndex(str(stored_keys.get(key, key)), dtype, shape, shardings[number], files)
            tensors[key] = StoredTensor(
                key,
                shape,
                dtype,
                stored_dtype,
                manifest.folder,
                "np",
                index,
                is_fused=shardings[number].is_fused,
            )
        per_rank = {key: str(reason) for key, reason in table["per_rank"].items()}
    for tensor in tensors.values() if every_file else ():
        tensor.chunks_in(Box.whole(tensor.shape))
    opened = [header.file for _, header in sorted(files.headers.items())]
    return CheckpointMetadata(part, manifest.folder, opened, tensors, per_rank=per_rank)


def with_rank_files(
    metadata: CheckpointMetadata, writers: Mapping[str, int], manifest: Manifest | None
) -> CheckpointMetadata:
    """Add one rank's tensors as they were saved. `writers` has the rank whose file holds each."""
    names = {rank: rank_file_name(metadata.name, rank) for rank in set(writers.values())}
    paths = [metadata.path / name for name in names.values()]
    headers = dict(zip(names, read_headers(paths, manifest), strict=True))
    saved, tensors = {}, dict(metadata.tensors)
    for key, rank in writers.items():
        local = _tensor_in(headers[rank], key)
        stored, specs = tensors.setdefault(key, local), None
        if isinstance(stored.chunks, _ChunkIndex):
            specs = stored.chunks.specs_in(names[rank])
        if specs is None and stored is not local and stored.shape == local.shape:
            tensors[key], specs = local, (ShardSpec.whole(local.shape),)  # this replica had values of its own
        saved[key] = SavedShard(local, specs)
    per_rank = {key: reason for key, reason in metadata.per_rank.items() if key not in saved}
    return replace(metadata, tensors=tensors, per_rank=per_rank, saved_shards=saved)


@contextmanager
def _parsing(manifest: Manifest) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError):
        raise manifests.FORMAT.malformed(manifest.folder / MANIFEST) from None


def _tensor_in(header: Header, key: str) -> StoredTensor:
    if key not in header.tensors:
        raise CheckpointError(header.file.path, f"it lacks {key!r}", COPY_AGAIN)
    return header.tensors[key]


class _Entry(NamedTuple):
    """A chunk before its file's header has been read."""

    file_name: str
    spec: ShardSpec
    axes: Shape


class _Sharding:
    """One way to cut a tensor. Thousands of tensors share it, so each answer is worked out once.

    A job that resumes at the saved layout parses only the rows of its own files.
    """

    def __init__(self, rows: list[Any], file_names: Sequence[str]) -> None:
        self._rows, self._file_names = rows, file_names
        self.is_fused = any(any(row[3]) for row in rows)
        self.is_flat = any(len(row) > 5 for row in rows)
        self._entries: dict[Shape, list[_Entry]] = {}
        self._overlaps: dict[tuple[Shape, Box], list[_Entry]] = {}
        self._specs: dict[tuple[Shape, str], tuple[ShardSpec, ...]] = {}

    def overlapping(self, shape: Shape, box: Box) -> list[_Entry]:
        if shape not in self._entries:
            entries = [
                _Entry(str(self._file_names[row[0]]), spec_of(shape, row[1:]), tuple(row[4]))
                for row in self._rows
            ]
            if not covers(shape, (entry.spec.box for entry in entries)):
                raise ValueError
            self._entries[shape] = entries
        if (shape, box) not in self._overlaps:
            self._overlaps[shape, box] = [
                entry for entry in self._entries[shape] if entry.spec.box.intersection(box)
            ]
        return self._overlaps[shape, box]

    def specs_in(self, shape: Shape, file_name: str) -> tuple[ShardSpec, ...]:
        if (shape, file_name) not in self._specs:
            rows = (row for row in self._rows if self._file_names[row[0]] == file_name)
            self._specs[shape, file_name] = tuple(spec_of(shape, row[1:]) for row in rows)
        return self._specs[shape, file_name]


class _Files:
    """The headers that have been read so far, by the names of their files."""

    def __init__(self, manifest: Manifest) -> None:
        self.headers: dict[str, Header] = {}
        self.manifest = manifest

    def read(self, names: Iterable[str]) -> None:
        missing = sorted(set(names) - self.headers.keys())
        if unlisted := [name for name in missing if name not in self.manifest.files]:
            raise CheckpointError(self.manifest.folder / unlisted[0], "the manifest omits it", COPY_AGAIN)
        paths: list[Path] = [self.manifest.folder / name for name in missing]
        self.headers.update(zip(missing, read_headers(paths, self.manifest), strict=True))


class _ChunkIndex:
    """The `ChunkIndex` of one tensor of the table."""

    def __init__(self, key: str, dtype: str, shape: Shape, sharding: _Sharding, files: _Files) -> None:
        self._key, self._dtype, self._shape, self._sharding, self._files = key, dtype, shape, sharding, files

    def overlapping(self, box: Box) -> list[StoredChunk]:
        with _parsing(self._files.manifest):
            entries = self._sharding.overlapping(self._shape, box)
        self._files.read(entry.file_name for entry in entries)
        return list(map(self._chunk, entries))

    def specs_in(self, file_name: str) -> tuple[ShardSpec, ...] | None:
        """None for a replica's file. A flat shard that the table omits is padding, and has none."""
        with _parsing(self._files.manifest):
            specs = self._sharding.specs_in(self._shape, file_name)
        return specs if specs or self._sharding.is_flat else None

    def _chunk(self, entry: _Entry) -> StoredChunk:
        stored, spec = _tensor_in(self._files.headers[entry.file_name], self._key), entry.spec
        chunk, block = stored.only_chunk, spec.block or FlatBlock(0, stored.shape)
        encoding = Encoding(block.shape, spec.local_offset, entry.axes)
        if (
            chunk.encoding
            or stored.dtype != self._dtype
            or not encoding.fits(spec.box.shape)
            or not Box((block.start,), (prod(block.shape),)).is_inside((prod(stored.shape),))
        ):
            raise CheckpointError(stored.path, f"its {self._key!r} is not as the manifest says", COPY_AGAIN)
        start = chunk.byte_offset + block.start * ELEMENT_TYPES[self._dtype].bits // 8
        is_plain = encoding == Encoding.plain(spec.box.shape)  # which is read with less planning
        return replace(chunk, box=spec.box, byte_offset=start, encoding=None if is_plain else encoding)

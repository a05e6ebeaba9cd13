"""The flex_checkpoint of `dist.save_state_dict`: a `.metadata` file, and a data file for each rank.

A save over an older one keeps the old metadata, so each file is held against all that it says.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path

from paddle_ucx.checkpoint.dtypes import ELEMENT_TYPES
from paddle_ucx.checkpoint.formats import flex_metadata
from paddle_ucx.checkpoint.formats.detect import Location
from paddle_ucx.checkpoint.formats.flex_metadata import FlexMetadata, Piece, ShardedTensor
from paddle_ucx.checkpoint.formats.headers import read_headers
from paddle_ucx.checkpoint.formats.tensor_file import Header, chunks_of_range
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.checkpoint.metadata import Box, CheckpointMetadata, StoredChunk, StoredTensor
from paddle_ucx.checkpoint.planning.keys import MASTER_SUFFIX, parameter_of
from paddle_ucx.errors import CheckpointError, some_of

# NumPy has none of these dtypes, so Paddle stores their bits as integers.
_STORED_AS = {"BF16": ("U16",), "F8_E4M3": ("I8", "U8"), "F8_E5M2": ("I8", "U8")}
_PROBED_FILES = 8
_COMPARED_BYTES = 256


def read_metadata(
    location: Location, manifest: Manifest | None, every_file: bool = False
) -> CheckpointMetadata:
    """A data file is scanned when a chunk of it is asked for, unless `every_file` is to be checked."""
    assert location.index_file
    metadata = flex_metadata.read(location.index_file, manifest)
    files = _Files(location.index_file, metadata, manifest)
    present = [file.name for file in location.files]
    if every_file:
        files.scan([*present, *metadata.contents])
    elif manifest is None:
        files.scan(_telltale_files(present, metadata))
    tensors = {
        key: StoredTensor(
            key,
            tensor.sharding.shape,
            tensor.dtype,
            tensor.dtype,
            location.folder,
            "np",
            _ChunkIndex(key, tensor, files),
            shard_count=tensor.sharding.shard_count,
            column_blocks=tensor.sharding.column_blocks,
        )
        for key, tensor in metadata.tensors.items()
    }
    warnings = _compare_replicas(files, present, every_file) if every_file or manifest is None else []
    scanned = [files.headers[name].file for name in sorted(files.headers, key=_rank_order)]
    return CheckpointMetadata(location.part, location.folder, scanned, tensors, warnings)


def with_unified_keys(part: CheckpointMetadata) -> CheckpointMetadata:
    """`<key>.moment1_0` becomes `<key>/moment1_0`, and a master weight's `<key>.w_0` becomes `<key>`."""
    stored: dict[str, str] = {}
    for key in (*part.tensors, *part.per_rank):
        unified = key
        if part.name == "master_weights":
            unified = key.removesuffix(MASTER_SUFFIX)
        elif part.name == "optimizer" and key.startswith(f"{(parameter := parameter_of(key))}."):
            unified = f"{parameter}/{key[len(parameter) + 1 :]}"
        if stored.setdefault(unified, key) != key:
            cause = f"two of its {part.name} tensors stand for {unified!r}"
            raise CheckpointError(part.path, cause, "Read them by their stored keys, with ucx.load")
    return part.with_keys({key: unified for unified, key in stored.items()}.get)


def _rank_order(name: str) -> tuple[int, str]:
    return int(name.partition("_")[0]), name


def _telltale_files(present: list[str], metadata: FlexMetadata) -> list[str]:
    """The few that show a later save even to a rank whose own files that save has left alone.

    It has rewritten the first rank's. With more ranks, it has added files that the metadata does not name.
    """
    names = sorted(present, key=_rank_order)
    unnamed = [name for name in names if name not in metadata.contents]
    return [*names[:1], *unnamed[:_PROBED_FILES], *unnamed[-_PROBED_FILES:]]


def _compare_replicas(files: "_Files", present: list[str], every_file: bool) -> list[str]:
    """With `save_replicas`, a later save by fewer ranks leaves files that all fit the old metadata.

    But replicas may also differ rightly, as running statistics do.
    """
    if not files.metadata.has_replicas:
        return []
    tensors, names = files.metadata.tensors, dict.fromkeys(sorted(present, key=_rank_order))
    firsts = cache(lambda key: dict(zip(tensors[key].sharding.pieces, tensors[key].files, strict=True)))
    pairs: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in islice(names, None if every_file else 1):
        for key, piece in files.metadata.contents.get(name, {}).items():
            if (first := firsts(key)[piece]) != name and first in names:
                pairs[name, first].append(key)
    for pair, keys in islice(pairs.items(), None if every_file else 1):
        files.scan(pair)
        ours, theirs = (_first_bytes(files.headers[name], keys) for name in pair)
        if different := [key for key in keys if ours[key] != theirs[key]]:
            return [
                f"{files.headers[pair[0]].file.path}: its replicas of {some_of(different)} differ from those "
                f"in {pair[1]}, which count. Unless the ranks had drifted apart, the files are from two saves"
            ]
    return []


def _first_bytes(header: Header, keys: list[str]) -> dict[str, bytes]:
    with header.file.opened() as file:
        return {
            tensor.key: file.read(tensor.only_chunk.byte_offset, min(tensor.nbytes, _COMPARED_BYTES))
            for tensor in map(header.tensors.__getitem__, keys)
        }


class _Files:
    """The data files that have been scanned so far, by name."""

    def __init__(self, path: Path, metadata: FlexMetadata, manifest: Manifest | None) -> None:
        self.headers: dict[str, Header] = {}
        self._path, self.metadata, self._manifest = path, metadata, manifest

    def scan(self, names: Iterable[str]) -> None:
        if missing := sorted({name for name in names if name not in self.headers}, key=_rank_order):
            headers = read_headers([self._path.parent / name for name in missing], self._manifest)
            for name, header in zip(missing, headers, strict=True):
                if difference := self._difference(name, header):
                    raise CheckpointError(
                        header.file.path,
                        f"{difference}, so the metadata is stale or the file is from another checkpoint",
                        "A save over an older one keeps the old metadata and some old files. Use another "
                        "checkpoint, and always save into an empty folder",
                    )
                self.headers[name] = header

    def _difference(self, name: str, header: Header) -> str | None:
        pieces, source = self.metadata.contents.get(name, {}), self._path.name
        if extra := [key for key, stored in header.tensors.items() if key not in pieces and stored.nbytes]:
            return f"it holds {some_of(extra)}, which {source} does not place in it"
        if absent := [key for key in pieces if key not in header.tensors]:
            return f"it lacks {some_of(absent)}, which {source} places in it"
        for key, piece in pieces.items():
            stored, dtype = header.tensors[key], self.metadata.tensors[key].dtype
            if stored.dtype not in (dtype, *_STORED_AS.get(dtype, ())) or not _holds(stored, piece):
                shape = [piece.size] if piece.flat_range else list(piece.shape)
                return (
                    f"it holds {key!r} as {stored.loaded_dtype} {list(stored.shape)}, and {source} says "
                    f"{ELEMENT_TYPES[dtype].name} {shape}"
                )
        return None


def _holds(stored: StoredTensor, piece: Piece) -> bool:
    """Equal sizes are not enough: half of a flattened matrix is as large as half of its columns."""
    if len(stored.chunks_in(Box.whole(stored.shape))) != 1:
        return False
    if stored.shape == piece.shape:
        return piece.size == piece.box.size
    if piece.flat_range:
        return stored.shape == (piece.size,)
    return {stored.shape, piece.shape} == {(), (1,)}


class _ChunkIndex:
    """The `ChunkIndex` of one tensor."""

    def __init__(self, key: str, tensor: ShardedTensor, files: _Files) -> None:
        self._key, self._tensor, self._files = key, tensor, files

    def overlapping(self, box: Box) -> list[StoredChunk]:
        positions = self._tensor.sharding.overlapping(box)
        self._files.scan(self._tensor.files[position] for position in positions)
        return [chunk for position in positions for chunk in self._chunks(position)]

    def _chunks(self, position: int) -> Iterator[StoredChunk]:
        piece = self._tensor.sharding.pieces[position]
        stored = self._files.headers[self._tensor.files[position]].tensors[self._key]
        chunk = replace(stored.only_chunk, dtype=self._tensor.dtype)
        if piece.flat_range and stored.shape != piece.shape:
            yield from chunks_of_range(chunk, piece.box, piece.flat_range[0])
        else:
            yield replace(chunk, box=piece.box)

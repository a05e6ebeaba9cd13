"""The `.metadata` file of a flex_checkpoint: the pieces of each tensor, and the file that holds each."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from paddle_ucx._util.pickle_walker import Admitted
from paddle_ucx._util.pickles import NUMPY_NAMES, Inert, InertScalar
from paddle_ucx.checkpoint.dtypes import ELEMENT_TYPES
from paddle_ucx.checkpoint.formats import pickled, unsupported
from paddle_ucx.checkpoint.formats.part_names import FLEX_DATA
from paddle_ucx.checkpoint.io.files import OpenFile
from paddle_ucx.checkpoint.manifest import Manifest, checksums_of
from paddle_ucx.checkpoint.metadata import MAX_PADDLE_DIMENSIONS, Box, Shape, boxes_of_range, covers
from paddle_ucx.errors import CheckpointError, UnavailableError
from paddle_ucx.storage.failures import COPY_AGAIN

_MAX_BYTES = 4_000_000_000
_ADMITTED: Admitted = NUMPY_NAMES | {
    (f"paddle.distributed.{package}.metadata", name): Inert
    for package in ("checkpoint", "flex_checkpoint.dcp")
    for name in ("Metadata", "LocalTensorMetadata", "LocalTensorIndex")
}
_CODES = {element.name: code for code, element in ELEMENT_TYPES.items() if element.name} | {"uint16": "BF16"}
_INT = {int}


class Piece(NamedTuple):
    """What one rank saved of a tensor: a box, or a range of the flattened box."""

    offset: Shape
    shape: Shape
    flat_range: Shape | None

    @property
    def box(self) -> Box:
        return Box(self.offset, self.shape)

    @property
    def size(self) -> int:
        return self.flat_range[1] - self.flat_range[0] if self.flat_range else prod(self.shape)

    def boxes(self) -> list[Box]:
        if not self.flat_range:
            return [self.box]
        zeros = (0,) * len(self.shape)
        return [box.moved(zeros, self.offset) for box in boxes_of_range(self.shape, *self.flat_range)]


class Sharding:
    """One way to cut a tensor. Thousands of tensors share it, so each answer is worked out once."""

    def __init__(self, shape: Shape, pieces: tuple[Piece, ...]) -> None:
        self.shape = shape
        self.pieces = [piece for piece in dict.fromkeys(pieces) if piece.size]
        self.shard_count = len({piece.offset for piece in pieces}) or 1
        widths = {piece.shape[-1:] for piece in self.pieces}
        self.column_blocks = len({piece.offset[-1:] for piece in self.pieces}) if len(widths) == 1 else 1
        self.boxes = [piece.boxes() for piece in self.pieces]
        self._overlaps: dict[Box, list[int]] = {}

    def overlapping(self, box: Box) -> list[int]:
        """The positions of those pieces."""
        if box not in self._overlaps:
            self._overlaps[box] = [
                position for position, boxes in enumerate(self.boxes) if any(map(box.intersection, boxes))
            ]
        return self._overlaps[box]


class ShardedTensor(NamedTuple):
    """A global tensor."""

    dtype: str
    sharding: Sharding
    files: list[str]  # for each piece of the sharding


class FlexMetadata(NamedTuple):
    """A `.metadata` file whose pieces make up their tensors."""

    tensors: dict[str, ShardedTensor]
    contents: dict[str, dict[str, Piece]]  # by file and key, replicas included

    @property
    def has_replicas(self) -> bool:
        return sum(map(len, self.contents.values())) > sum(
            len(tensor.files) for tensor in self.tensors.values()
        )


# By a piece's offset and range: its shape if the index has one, the number of the replica, and the file.
_Places = dict[tuple[Shape, Shape | None], list[tuple[Shape | None, int, str]]]


def read(path: Path, manifest: Manifest | None) -> FlexMetadata:
    with OpenFile(path, listed=checksums_of(path, manifest)) as file:
        size = file.fingerprint.size
        pickled.require_pickle(file, file.read(0, min(size, unsupported.SNIFFED_BYTES)))
        content = pickled.walk(file, _ADMITTED, _MAX_BYTES)
    try:
        described, index = content.fields["state_dict_metadata"], content.fields["storage_metadata"]
        if sum(map(len, described.values())) > size:  # through the memo, many keys can share one long list
            raise ValueError
        return _Parser(path, index).parse(described)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise CheckpointError(
            path, "it is damaged, or not the metadata of a flex_checkpoint", COPY_AGAIN
        ) from None


class _Parser:
    """The join of a `.metadata` file's two tables."""

    def __init__(self, path: Path, index: dict[Inert, Any]) -> None:
        self._path = path
        self._shardings: dict[tuple[Shape | None, tuple[Piece, ...]], Sharding] = {}
        self._contents: dict[str, dict[str, Piece]] = {}
        self._entries: dict[str, list[tuple[dict[str, Any], str]]] = defaultdict(list)
        for entry, name in index.items():
            key = entry.fields["tensor_key"]
            if not isinstance(key, str) or not isinstance(name, str):
                raise TypeError
            if name not in self._contents:
                if not FLEX_DATA.fullmatch(name):
                    cause = f"it names {name[:200]!r}, which is no data file of a flex_checkpoint"
                    raise CheckpointError(path, cause, "Name the folder that dist.save_state_dict wrote")
                self._contents[name] = {}
            self._entries[key].append((entry.fields, name))

    def parse(self, described: dict[str, list[Inert]]) -> FlexMetadata:
        if not all(isinstance(key, str) for key in described) or self._entries.keys() - described.keys():
            raise ValueError
        tensors = {
            str(key): self._tensor(str(key), [piece.fields for piece in pieces])
            for key, pieces in described.items()
        }
        return FlexMetadata(tensors, self._contents)

    def _tensor(self, key: str, described: list[dict[str, Any]]) -> ShardedTensor:
        dtypes = {str.lower(fields["dtype"]) for fields in described}
        shapes = {
            _integers(shape) for fields in described if (shape := fields.get("global_shape")) is not None
        }
        if len(dtypes) > 1 or len(shapes) > 1:
            values = sorted(dtypes) if len(dtypes) > 1 else sorted(map(list, shapes))
            raise self._inconsistent(f"its ranks saved {key!r} both as {values[0]} and as {values[1]}")
        [dtype] = dtypes
        if dtype not in _CODES:
            cause = f"its {key!r} has the dtype {dtype[:50]!r}, which paddle-ucx does not read"
            raise UnavailableError(self._path, cause, "Load it with dist.load_state_dict")
        pieces = tuple(
            Piece(_integers(fields["global_offset"]), _integers(fields["local_shape"]), _range(fields))
            for fields in described
        )
        identity = next(iter(shapes), None), pieces
        if (sharding := self._shardings.get(identity)) is None:
            sharding = self._shardings[identity] = self._checked_sharding(key, *identity)
        return ShardedTensor(_CODES[dtype], sharding, list(self._files(key, sharding)))

    def _checked_sharding(self, key: str, shape: Shape | None, pieces: tuple[Piece, ...]) -> Sharding:
        if shape is None:  # Paddle 3.0 and 3.1 do not record it
            shape = tuple(map(max, zip(*(piece.box.end for piece in pieces), strict=True)))
        for piece in pieces:
            start, stop = piece.flat_range or (0, 0)
            is_inside = piece.box.is_inside(shape) and 0 <= start <= stop <= prod(piece.shape)
            if min(shape, default=0) < 0 or (piece.size and not is_inside):
                raise self._inconsistent(f"a piece of {key!r} lies outside its shape {list(shape)}")
        sharding = Sharding(shape, pieces)
        if not covers(shape, chain.from_iterable(sharding.boxes)):
            held, size = sum(piece.size for piece in sharding.pieces), prod(shape)
            fault = "leave a gap" if held < size else "overlap" if held > size else "overlap and leave a gap"
            raise self._inconsistent(
                f"the pieces of {key!r} {fault}: they have {held:,} elements, and {list(shape)} has {size:,}"
            )
        return sharding

    def _files(self, key: str, sharding: Sharding) -> Iterator[str]:
        """The file of each piece's first replica."""
        places: _Places = defaultdict(list)
        for fields, name in self._entries.pop(key, ()):
            shape, replica = fields.get("local_shape"), fields.get("replica_id")
            places[_integers(fields["global_offset"]), _range(fields)].append(
                (shape if shape is None else _integers(shape), 1 if replica else 0, name)
            )
        for piece in sharding.pieces:
            first = []
            for shape, replica, name in places.get((piece.offset, piece.flat_range), ()):
                if shape is None or shape == piece.shape:
                    if self._contents[name].setdefault(key, piece) is not piece:
                        raise self._inconsistent(f"it places two pieces of {key!r} in {name!r}")
                    if not replica:
                        first.append(name)
            if len(first) != 1:
                cause = f"it names {len(first)} files for the piece of {key!r} at {list(piece.offset)}"
                raise CheckpointError(self._path, cause, COPY_AGAIN)
            yield first[0]

    def _inconsistent(self, cause: str) -> CheckpointError:
        return CheckpointError(
            self._path,
            cause,
            "Use another checkpoint. The job that saved this one must pass dist.save_state_dict a sharded "
            "state dict that is right, on every rank",
        )


def _range(fields: dict[str, Any]) -> Shape | None:
    if not fields.get("is_flattened"):
        return None
    start, stop = _integers(fields["flattened_range"])
    return start, stop


def _integers(values: Any) -> Shape:
    """Checked before they are hashed: through the memo, a short pickle can nest a tuple endlessly."""
    if type(values) not in (tuple, list) or len(values) > MAX_PADDLE_DIMENSIONS:
        raise TypeError
    return tuple(values if _INT.issuperset(map(type, values)) else map(_integer, values))


def _integer(value: Any) -> int:
    if type(value) is int:
        return value
    if type(value) is not InertScalar:
        raise TypeError
    dtype, payload = value.arguments
    if dtype.arguments[0] not in (f"i{payload.size}", f"u{payload.size}") or dtype.fields[1] not in (
        "<",
        "|",
    ):
        raise TypeError
    return int.from_bytes(payload.content, "little", signed=dtype.arguments[0][0] == "i")

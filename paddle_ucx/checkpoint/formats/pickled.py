"""The header of a state dict that `paddle.save` has pickled: a .pdparams, .pdopt or .distcp file.

A pickle has no header. Its opcodes, which lie between the arrays' bytes, say all that one would.
"""

import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from reprlib import repr as brief
from typing import Any, NamedTuple

from paddle_ucx._util import jsontext, pickle_walker
from paddle_ucx._util.pickle_walker import Admitted, Payload, Text
from paddle_ucx._util.pickles import NUMPY_NAMES, Inert, InertArray
from paddle_ucx.checkpoint.dtypes import ELEMENT_TYPES
from paddle_ucx.checkpoint.formats import unsupported
from paddle_ucx.checkpoint.formats.protocol2 import EncodedArray, Protocol2File
from paddle_ucx.checkpoint.formats.safetensors import are_sizes
from paddle_ucx.checkpoint.formats.tensor_file import Header, TensorFile, chunks_of_range
from paddle_ucx.checkpoint.io.checksums import Checksums
from paddle_ucx.checkpoint.io.files import OpenFile
from paddle_ucx.checkpoint.metadata import Box, CheckpointMetadata, Encoding, Shape, StoredChunk, StoredTensor
from paddle_ucx.checkpoint.planning.keys import parameter_of
from paddle_ucx.errors import CheckpointError, UnavailableError, UnmergeableError, some_of
from paddle_ucx.storage.failures import COPY_AGAIN

_NAME_TABLE = "StructuredToParameterName@@"
_CUT_ARRAYS = "UnpackBigParamInfor@@"
_SCHEDULER = "LR_Scheduler"
MASTER_WEIGHTS = "master_weights."
_MAX_ENTRIES = 1_000_000
_NUMPY_CODES = {"b1": "BOOL", "c8": "C64"} | {
    f"{kind}{size}": f"{kind.upper()}{size * 8}"
    for kind, sizes in (("i", (1, 2, 4, 8)), ("u", (1, 2, 4, 8)), ("f", (2, 4, 8)))
    for size in sizes
}


class _Tuple(Inert):
    """A tensor outside a plain state dict, which is pickled as `tuple((name, array))`."""


class _DenseTensor(Inert):
    """A tensor of a static program, which is pickled as a call that looks its array up."""


class _FromBuffer(Inert):
    """An array in protocol 5."""


class _Bytes(Inert):
    """A bytes object in protocol 2: a string to encode as Latin-1, or nothing."""


_BUILTINS = {"tuple": _Tuple, "eval": _DenseTensor, "bytes": _Bytes, "set": Inert, "frozenset": Inert}
_ADMITTED: Admitted = {
    **NUMPY_NAMES,
    **{(module, name): kind for module in ("builtins", "__builtin__") for name, kind in _BUILTINS.items()},
    **{(f"numpy.{core}.numeric", "_frombuffer"): _FromBuffer for core in ("core", "_core")},
    ("_codecs", "encode"): _Bytes,
}


class _Array(NamedTuple):
    """A pickled array of numbers."""

    dtype: str
    shape: Shape
    axes: Shape | None  # as in `Encoding`, unless it is in row-major order
    payload: Payload

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ELEMENT_TYPES[self.dtype].bits // 8


def walk(file: OpenFile, admitted: Admitted, limit: int) -> Any:
    """The file's value, with stand-ins for what it names and with its data left in place."""
    try:
        return pickle_walker.walk(file.read, file.fingerprint.size, admitted, limit)
    except pickle_walker.TruncatedError as error:
        raise CheckpointError(file.path, f"the file is truncated: {error}", COPY_AGAIN) from None
    except pickle_walker.UnknownNameError as error:
        raise UnavailableError(
            file.path,
            f"its pickle names {str(error)[:200]!r}, which is no part of such a file and could run code",
            "If you trust it, read it with paddle.load and save only its tensors",
        ) from None
    except ValueError as error:
        raise CheckpointError(file.path, f"the pickle is damaged: {error}", COPY_AGAIN) from None


def require_pickle(file: OpenFile, start: bytes) -> None:
    if not unsupported.starts_a_pickle(start):
        unsupported.refuse_foreign_content(file.path, start)
        raise CheckpointError(file.path, "it is no pickle, so it is damaged or not Paddle's", COPY_AGAIN)


def read_header(file: OpenFile, start: bytes, checksums: Checksums | None) -> Header:
    """The keys of nested dicts are joined with dots."""
    require_pickle(file, start)
    state = walk(file, _ADMITTED, jsontext.MAX_BYTES)
    if type(state) is not dict:
        raise UnavailableError(
            file.path, "it holds no state dict", "Read it with paddle.load, if you trust it"
        )
    try:
        return _header(state, TensorFile(file.path, file.fingerprint, {"format": "np"}, checksums))
    except NotImplementedError as error:
        raise UnavailableError(file.path, str(error), "Read it with paddle.load, if you trust it") from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        detail = str(error) if type(error) is ValueError else "it has a malformed entry"
        raise CheckpointError(file.path, f"the pickle is damaged: {detail}", COPY_AGAIN) from None


def as_part(part: CheckpointMetadata) -> CheckpointMetadata:
    """An optimizer's file holds the master weights too, which are a part of their own."""
    tensors = dict(part.tensors)
    if part.name in ("optimizer", "master_weights"):
        nested = {key: tensors.pop(key) for key in part.tensors if key.startswith(MASTER_WEIGHTS)}
        if part.name == "master_weights" and (
            nested or any(file.path.suffix == ".pdopt" for file in part.files)
        ):
            names = {key.removeprefix(MASTER_WEIGHTS): tensor for key, tensor in nested.items()}
            tensors = {key: replace(tensor, key=key) for key, tensor in names.items()}
    warnings = [
        f"{file.path}: {some_of(file.other_keys)} are no tensors, so they are left out"
        for file in part.files
        if file.other_keys
    ]
    return replace(part, tensors=tensors, warnings=[*part.warnings, *warnings])


def with_unified_keys(part: CheckpointMetadata, weights: CheckpointMetadata) -> CheckpointMetadata:
    """For an optimizer, whose keys start with Paddle's own names. Only the weights' file has those."""
    key_of = {name: key for file in weights.files for key, name in reversed([*file.parameter_names.items()])}

    def unified(key: str) -> str:
        name = key if part.name == "master_weights" else parameter_of(key)
        if len(weights.files) > 1 or name not in key_of:  # each stage of a pipeline has the same names
            cause = f"nothing tells which weight its {key!r} belongs to"
            raise UnmergeableError(part.path, cause, "Resume with the trainer, at the saved parallel layout")
        slot = re.sub(r"^(_fp32_master_\d+)?_", "/", key.removeprefix(name))
        return key_of[name] + slot

    return part.with_keys(unified)


def _header(state: dict[Any, Any], file: TensorFile) -> Header:
    table, cut = state.pop(_NAME_TABLE, {}), state.pop(_CUT_ARRAYS, {})
    names = {str(key): sys.intern(str(name)) for key, name in table.items() if isinstance(name, str)}
    arrays: dict[str, _Array] = {}
    others = []
    for key, value in _entries(state):
        if named := _named_array(value):
            names[key], value = str(named[0]), named[1]
        if (array := _array(key, value)) is None:
            others.append(key)
        elif arrays.setdefault(key, array) is not array:
            raise NotImplementedError(f"two of its nested tensors have the key {key!r}")
    if lost := [key for key in names if key not in state and key not in arrays and key not in cut]:
        raise ValueError(f"it names {lost[0]!r}, and has no such tensor")
    file = replace(file, parameter_names=names, other_keys=tuple(others))
    if encoded := {array.payload.offset: array for array in arrays.values() if _is_encoded(array)}:
        places = tuple(
            EncodedArray(start, array.payload.size, array.nbytes) for start, array in encoded.items()
        )
        file = Protocol2File(**vars(file), arrays=tuple(sorted(places, key=lambda place: place.offset)))
    tensors = {key: _tensor(key, array, file) for key, array in arrays.items()}
    for key, fields in cut.items():
        vectors = [tensors.pop(name) for name in fields["slices"]]
        tensors[str(key)] = _joined(str(key), fields["OriginShape"], vectors)
    return Header(file, tensors)


def _entries(state: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    """The leaves, in order. Through the memo a small pickle can have endlessly many."""
    pending: list[tuple[str, Iterator[tuple[Any, Any]]]] = [("", iter(state.items()))]
    count = characters = 0
    while pending:
        prefix, members = pending[-1]
        for name, value in members:
            key = f"{prefix}{name}" if isinstance(name, (str, int)) else f"{prefix}?"
            count, characters = count + 1, characters + len(key)
            if count > _MAX_ENTRIES or characters > jsontext.MAX_BYTES or len(pending) > jsontext.MAX_DEPTH:
                raise ValueError("it has too many entries, or they are nested too deeply")
            if name in (_SCHEDULER, _NAME_TABLE):
                continue
            if type(value) is dict:
                pending.append((f"{key}.", iter(value.items())))
                break
            if type(value) in (list, tuple) and not _named_array(value):
                pending.append((f"{key}.", enumerate(value)))
                break
            yield key, value
        else:
            pending.pop()


def _named_array(value: Any) -> tuple[str, Inert] | None:
    pair = value.arguments[0] if type(value) is _Tuple else value
    is_named = type(pair) is tuple and len(pair) == 2 and isinstance(pair[0], str)
    return pair if is_named and type(pair[1]) in (InertArray, _FromBuffer) else None


def _array(key: str, value: Any) -> _Array | None:
    """None for any other value, and for an array of strings or objects."""
    if type(value) is _DenseTensor:
        if value.arguments[0] != "data":
            raise NotImplementedError(f"its {key!r} is Python code")
        value = value.arguments[1]["data"]
    order: Any = None  # the array's axes, from the slowest in the file to the fastest
    if type(value) is InertArray:
        _, shape, dtype, by_columns, data = value.fields
    elif type(value) is _FromBuffer:
        data, dtype, shape, letter, order = (*value.arguments, None)[:5]
        by_columns = letter == "F"
    else:
        return None
    code, byte_order = dtype.arguments[0], dtype.fields[1]
    if not isinstance(code, str) or type(by_columns) is not bool or not _is_shape(shape):
        raise ValueError(f"{key!r} has an impossible dtype, order or shape")
    if code[:1] in ("O", "S", "U"):
        return None
    if code not in _NUMPY_CODES or byte_order not in ("<", "|"):
        raise NotImplementedError(f"its {key!r} has NumPy's dtype {brief(code)}, or is not little-endian")
    axes = tuple(reversed(range(len(shape)))) if by_columns and len(shape) > 1 else None
    if order is not None:  # NumPy then gives the shape as it is stored
        if not _is_shape(order) or sorted(order) != list(range(len(shape))):
            raise ValueError(f"{key!r} has an impossible order of axes")
        axes, shape = order, tuple(shape[axis] for axis in order)
    array = _Array(_NUMPY_CODES[code], shape, axes, _payload(data))
    size = array.payload.size
    if not array.nbytes <= size <= array.nbytes * (2 if array.payload.is_utf8 else 1):
        raise ValueError(f"{key!r} has {size:,} bytes, which is not the size of {array.dtype} {list(shape)}")
    return array


def _is_shape(value: Any) -> bool:
    return type(value) is tuple and are_sizes(list(value[:64]))


def _payload(data: Any) -> Payload:
    if type(data) is _Bytes:
        if data.arguments and data.arguments[1] != "latin1":
            raise TypeError
        data = data.arguments[0] if data.arguments else Payload(0, 0, False, b"")
    payload = data.payload if type(data) is Text else data
    if type(payload) is not Payload:
        raise TypeError
    return payload


def _is_encoded(array: _Array) -> bool:
    return array.payload.is_utf8 and array.nbytes > 0


def _tensor(key: str, array: _Array, file: TensorFile) -> StoredTensor:
    dtype = "BF16" if array.dtype == "U16" else array.dtype  # Paddle hands bfloat16 to NumPy as uint16
    encoding = None
    if array.axes:
        encoding = Encoding((), (0,) * len(array.shape), array.axes)
        encoding = replace(encoding, stored_shape=encoding.in_stored_order(array.shape))
    offset = array.payload.offset + (file.fingerprint.size if _is_encoded(array) else 0)
    chunk = StoredChunk(Box.whole(array.shape), file, offset, dtype, encoding)
    return StoredTensor(key, array.shape, dtype, array.dtype, file.path, file.format, (chunk,))


def _joined(key: str, shape: Any, vectors: list[StoredTensor]) -> StoredTensor:
    """Protocols 2 and 3 cannot hold 4 GB in one object, so Paddle cuts a large array into vectors."""
    if (
        not _is_shape(shape)
        or {(len(vector.shape), vector.dtype) for vector in vectors} != {(1, vectors[0].dtype)}
        or sum(vector.shape[0] for vector in vectors) != prod(shape)
    ):
        raise ValueError(f"the slices of {key!r} do not make up its shape")
    chunks: list[StoredChunk] = []
    start = 0
    for vector in vectors:
        chunks += chunks_of_range(vector.only_chunk, Box.whole(shape), start)
        start += vector.shape[0]
    return replace(vectors[0], key=key, shape=shape, chunks=tuple(chunks))

"""Pickles from Paddle and its trainers, read without running anything that they name."""

import io
import pickle
import pickletools
from collections.abc import Callable, Mapping
from typing import Any

from paddle_ucx._util.jsontext import Json


class Inert:
    """A stand-in for a class or function that a pickle names. It only keeps what it is given."""

    arguments: tuple[Any, ...] = ()
    fields: Any

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, fields: Any) -> None:
        self.fields = fields


class InertScalar(Inert):
    """The stand-in for a NumPy scalar."""


class InertArray(Inert):
    """The stand-in for a NumPy array."""


NUMPY_NAMES: dict[tuple[str, str], type[Inert]] = {
    ("numpy", "dtype"): Inert,
    ("numpy", "ndarray"): Inert,
    **{(f"numpy.{core}.multiarray", "_reconstruct"): InertArray for core in ("core", "_core")},
    **{(f"numpy.{core}.multiarray", "scalar"): InertScalar for core in ("core", "_core")},
}


def load(raw: bytes, admitted: Mapping[tuple[str, str], type[Inert]]) -> Any:
    """Unpickle with the `admitted` stand-ins only. A damaged pickle can raise almost anything."""

    class Unpickler(pickle.Unpickler):
        """An unpickler that imports nothing."""

        def find_class(self, module: str, name: str) -> type[Inert]:
            if (module, name) not in admitted:
                raise pickle.UnpicklingError(f"it names {module}.{name}, which no such file contains")
            return admitted[module, name]

    return Unpickler(io.BytesIO(raw)).load()


def scan(raw: bytes) -> tuple[dict[str, Json], set[str]]:
    """From the opcodes of any pickle: the booleans and numbers under each name, and every string.

    Raises ValueError if it is damaged.
    """
    values: dict[str, Json] = {}
    strings, last = set(), None
    for opcode, argument, _ in pickletools.genops(raw):
        if isinstance(last, str) and opcode.name in ("NEWTRUE", "NEWFALSE", "BINFLOAT"):
            values[last] = argument if isinstance(argument, float) else opcode.name == "NEWTRUE"
        elif isinstance(last, str) and opcode.name.startswith("BININT"):
            values[last] = argument
        if opcode.name not in ("MEMOIZE", "BINPUT", "LONG_BINPUT", "FRAME"):
            last = argument
        if isinstance(argument, str):
            strings.add(argument)
    return values, strings


def load_numbers(raw: bytes) -> Any:
    """Nested dicts of numbers, with NumPy's scalars and arrays as Python's numbers and flat lists."""
    return _with_numpy(
        load(raw, NUMPY_NAMES), lambda array, is_scalar: array.item() if is_scalar else array.ravel().tolist()
    )


def load_arrays(raw: bytes) -> Any:
    """Nested dicts with NumPy's arrays, which are read-only."""
    return _with_numpy(load(raw, NUMPY_NAMES), lambda array, _: array)


def _with_numpy(value: Any, convert: Callable[[Any, bool], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _with_numpy(member, convert) for key, member in value.items()}
    if not isinstance(value, Inert):
        return value
    import numpy as np  # `inspect` and `verify` start without it

    is_scalar = isinstance(value, InertScalar)
    shape, dtype, by_columns, data = (
        ((), value.arguments[0], False, value.arguments[1]) if is_scalar else value.fields[1:]
    )
    # frombuffer refuses dtypes that hold objects.
    flat = np.frombuffer(data, dtype.fields[1] + dtype.arguments[0])
    return convert(flat.reshape(shape, order="F" if by_columns else "C"), is_scalar)

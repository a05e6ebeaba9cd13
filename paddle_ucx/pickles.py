"""Pickles from the stock trainers, read without running anything that they name."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np


class Inert:
    """Stands in for a class or function that the pickle names, and only keeps what it is given."""

    arguments: tuple[Any, ...] = ()
    fields: Any

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, fields: Any) -> None:
        self.fields = fields


class _InertScalar(Inert):
    pass


NUMPY_NAMES = {
    ("numpy", "dtype"): Inert,
    ("numpy", "ndarray"): Inert,
    **{(f"numpy.{core}.multiarray", "_reconstruct"): Inert for core in ("core", "_core")},
    **{(f"numpy.{core}.multiarray", "scalar"): _InertScalar for core in ("core", "_core")},
}


def load(raw: bytes, admitted: Mapping[tuple[str, str], type[Inert]]) -> Any:
    """A damaged pickle can raise almost anything."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) not in admitted:
                raise pickle.UnpicklingError(f"it names {module}.{name}, which no such file contains")
            return admitted[module, name]

    return Unpickler(io.BytesIO(raw)).load()


def load_numbers(raw: bytes) -> Any:
    """Nested dicts of numbers, with NumPy's scalars and arrays as Python's numbers and flat lists."""
    return _as_numbers(load(raw, NUMPY_NAMES))


def _as_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_numbers(member) for key, member in value.items()}
    if not isinstance(value, Inert):
        return value
    dtype, data = value.arguments if isinstance(value, _InertScalar) else value.fields[2::2]
    # frombuffer refuses dtypes that hold objects.
    numbers = np.frombuffer(data, dtype.fields[1] + dtype.arguments[0]).tolist()
    return numbers[0] if isinstance(value, _InertScalar) else numbers

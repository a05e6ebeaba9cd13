"""The element types of safetensors, and their names in NumPy."""

from typing import NamedTuple


class ElementType(NamedTuple):
    """A dtype of safetensors."""

    bits: int
    name: str | None  # None where no tensor of Paddle's can hold the type


ELEMENT_TYPES = {
    "BOOL": ElementType(8, "bool"),
    "I8": ElementType(8, "int8"),
    "I16": ElementType(16, "int16"),
    "I32": ElementType(32, "int32"),
    "I64": ElementType(64, "int64"),
    "U8": ElementType(8, "uint8"),
    "U16": ElementType(16, "uint16"),  # or bfloat16, in a file of Paddle's
    "U32": ElementType(32, None),
    "U64": ElementType(64, None),
    "BF16": ElementType(16, "bfloat16"),
    "F16": ElementType(16, "float16"),
    "F32": ElementType(32, "float32"),
    "F64": ElementType(64, "float64"),
    "C64": ElementType(64, "complex64"),
    "F8_E4M3": ElementType(8, "float8_e4m3fn"),
    "F8_E5M2": ElementType(8, "float8_e5m2"),
    "F8_E4M3FNUZ": ElementType(8, None),
    "F8_E5M2FNUZ": ElementType(8, None),
    "F8_E8M0": ElementType(8, None),
    "F6_E2M3": ElementType(6, None),
    "F6_E3M2": ElementType(6, None),
    "F4": ElementType(4, None),
}

# PaddleNLP reads bfloat16 only as U16.
STORED_AS = {element.name: code for code, element in ELEMENT_TYPES.items()} | {"bfloat16": "U16"}

# Those that are cast. 8-bit floats mean nothing without their scales, which a cast would ignore.
FLOATS = ("bfloat16", "float16", "float32", "float64")

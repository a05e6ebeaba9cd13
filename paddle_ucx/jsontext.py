"""JSON from files that may be damaged: bounded depth, and no repeated keys."""

import json
from collections import Counter
from itertools import accumulate
from typing import Any, NoReturn

MAX_BYTES = 100_000_000
MAX_DEPTH = 64

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}


def as_utf8(text: bytes) -> bytes:
    """Undo a byte-order mark or UTF-16, as editors on Windows leave them."""
    try:
        return text.decode(json.detect_encoding(text)).encode()
    except UnicodeError:
        raise ValueError("is not text in UTF-8 or UTF-16") from None


def parse_object(utf8: bytes, infinite: bool = False) -> dict[str, Any]:
    """Parse one JSON object. The text of a ValueError completes the sentence "the header ...".

    `infinite` admits Infinity and NaN, which Python writes though JSON has neither.
    """
    if _nested_too_deeply(utf8):
        raise ValueError(f"is nested more than {MAX_DEPTH} levels deep")
    try:
        constant = float if infinite else _refuse
        parsed = json.loads(utf8.decode(), object_pairs_hook=_without_repeats, parse_constant=constant)
    except ValueError as error:
        raise ValueError(f"is not valid JSON ({error})") from None
    if not isinstance(parsed, dict):
        raise ValueError("is not a JSON object")
    return parsed


def _nested_too_deeply(utf8: bytes) -> bool:
    # Measured before parsing: under a raised recursion limit the parser overflows the C stack.
    structure = utf8.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    outside_strings = b"".join(structure.replace(b'""', b"").split(b'"')[::2])
    return MAX_DEPTH + 1 in accumulate(map(_DEPTH_CHANGE.__getitem__, outside_strings))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {repeated!r} appears twice")
    return members


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a number")

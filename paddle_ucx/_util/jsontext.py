"""JSON: parsing files that may be damaged, and turning values into JSON's types."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any, NoReturn, TypeAlias

from paddle_ucx.errors import CheckpointError

Json: TypeAlias = "bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None"

MAX_BYTES = 100_000_000
MAX_DEPTH = 64

_SCALARS = {type(None), bool, int, float, str}
_MAX_VALUE_DEPTH = MAX_DEPTH - 4  # a record puts its values four levels down


def parse_object(utf8: bytes, infinite: bool = False) -> dict[str, Any]:
    """Parse one JSON object. The text of a ValueError completes the sentence "the header ...".

    `infinite` admits Infinity and NaN, which Python writes though JSON has neither.
    """
    return _parse(utf8, "utf-8", infinite)


def parse_file(content: bytes, infinite: bool = False) -> dict[str, Any]:
    """As `parse_object`, with a byte-order mark or in UTF-16 too, as editors on Windows leave files."""
    return _parse(content, json.detect_encoding(content), infinite)


def checksum(values: object) -> str:
    """Of the values, not of the text, which an editor may reformat."""
    return sha256(json.dumps(values, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def to_json(value: object, subject: str) -> Any:
    """A copy in JSON's types. What would come back as something else is refused, except tuples and arrays."""

    def convert(value: object, path: str, depth: int) -> Any:
        if depth > _MAX_VALUE_DEPTH:
            raise CheckpointError(
                path[:80], f"it is nested more than {_MAX_VALUE_DEPTH} levels deep", "Flatten it"
            )
        if type(value) in _SCALARS:
            return value
        if isinstance(value, list | tuple):
            # A fast path for a generator's state, which is read for every batch.
            if set(map(type, value)) <= _SCALARS:
                return list(value)
            return [convert(member, f"{path}[{index}]", depth + 1) for index, member in enumerate(value)]
        if isinstance(value, Mapping):
            if others := [key for key in value if not isinstance(key, str)]:
                raise CheckpointError(path, f"JSON cannot keep the key {others[0]!r}", "Use strings as keys")
            return {key: convert(member, f"{path}[{key!r}]", depth + 1) for key, member in value.items()}
        if isinstance(value, int | float | str):  # a subclass, such as an enum or NumPy's float64
            return json.loads(json.dumps(value))
        if hasattr(value, "tolist"):
            return convert(value.tolist(), path, depth + 1)
        raise CheckpointError(
            path, f"JSON cannot keep a {type(value).__name__}", "Use dicts, lists, strings and numbers"
        )

    return convert(value, subject, 0)


def _parse(content: bytes, encoding: str, infinite: bool) -> dict[str, Any]:
    try:
        parsed = json.loads(
            content.decode(encoding),
            object_pairs_hook=_without_repeats,
            parse_constant=float if infinite else _refuse,
        )
    except RecursionError:
        raise ValueError(f"is nested more than {MAX_DEPTH} levels deep") from None
    except ValueError as error:
        raise ValueError(f"is not valid JSON ({error})") from None
    if not isinstance(parsed, dict):
        raise ValueError("is not a JSON object")
    return parsed


def _without_repeats(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {repeated!r} appears twice")
    return members


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a number")

"""What `save` keeps for each rank beside its tensors and RNG. docs/formats.md describes it."""

import json
from collections.abc import Mapping
from typing import Any

from paddle_ucx import jsontext
from paddle_ucx.backend import tensors
from paddle_ucx.checkpoint.files import COPY_AGAIN
from paddle_ucx.errors import CheckpointError
from paddle_ucx.records import RecordFormat

FORMAT = RecordFormat("paddle-ucx-state", 1, jsontext.MAX_BYTES, CheckpointError, COPY_AGAIN)

_MAX_DEPTH = jsontext.MAX_DEPTH - 4


def file_name(rank: int) -> str:
    return f"ucx_state_{rank}.json"


def as_json(value: Any, subject: str, depth: int = 0) -> Any:
    """A copy in JSON's types. What would come back as something else is refused, tuples and arrays apart."""
    if depth > _MAX_DEPTH:
        raise CheckpointError(subject[:80], f"it is nested more than {_MAX_DEPTH} levels deep", "Flatten it")
    if value is None or isinstance(value, bool | int | float | str):
        return json.loads(json.dumps(value))
    if isinstance(value, Mapping):
        if others := [key for key in value if not isinstance(key, str)]:
            raise CheckpointError(subject, f"JSON cannot keep the key {others[0]!r}", "Use strings as keys")
        return {key: as_json(member, f"{subject}[{key!r}]", depth + 1) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(member, f"{subject}[{index}]", depth + 1) for index, member in enumerate(value)]
    if tensors.is_tensor(value) and tensors.dtype_name(value.dtype).startswith(("bfloat", "float8")):
        value = value.astype("float32")  # or tolist would give its bits
    if hasattr(value, "tolist"):
        return as_json(value.tolist(), subject, depth + 1)
    raise CheckpointError(
        subject, f"JSON cannot keep a {type(value).__name__}", "Use dicts, lists, strings and numbers"
    )

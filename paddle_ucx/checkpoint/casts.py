"""The dtype in which a stored tensor is read, and the casts that are safe."""

import numpy as np

from paddle_ucx.checkpoint.dtypes import FLOATS
from paddle_ucx.checkpoint.metadata import StoredTensor
from paddle_ucx.checkpoint.planning.keys import is_second_moment, is_step_count
from paddle_ucx.errors import CheckpointError, some_of


def checked_cast(name: str | None) -> str | None:
    if name is not None and name not in FLOATS:
        raise CheckpointError("dtype", f"tensors are not cast to {name}", f"Use one of {some_of(FLOATS)}")
    return name


def loaded_dtype(tensor: StoredTensor, cast: str | None) -> str:
    stored = str(tensor.loaded_dtype)
    if tensor.may_be_bfloat16:
        raise ambiguous_u16(tensor)
    if stored == "uint16":
        return "int32"  # Paddle's uint16 is bfloat16
    if cast is None or stored not in FLOATS or is_step_count(tensor.key):
        return stored
    require_castable(tensor, cast)
    return cast


def ambiguous_u16(tensor: StoredTensor) -> CheckpointError:
    return CheckpointError(
        tensor.key,
        f"it is U16, and {tensor.path} names no format that tells if that means integers or bfloat16",
        "For bfloat16, pass dtype='bfloat16' to load, or load_into a tensor of that dtype. "
        "For integers, load_into an int32 tensor",
    )


def _can_cast(tensor: StoredTensor, target: str) -> bool:
    """Floats round to other floats; everything else may only widen, and integers never become floats."""
    source = str(tensor.loaded_dtype)
    if source == target:
        return True
    if source in FLOATS:
        # In 16 bits Adam's 0.999 becomes 1, and in float16 most second moments become 0.
        is_ruined = (is_step_count(tensor.key) and target.endswith("16")) or (
            is_second_moment(tensor.key) and target == "float16"
        )
        return target in FLOATS and not is_ruined
    if source == "bool" and target in FLOATS:
        return True
    return "int" in target and ("int" in source or source == "bool") and bool(np.can_cast(source, target))


def require_castable(tensor: StoredTensor, dtype: str) -> None:
    if not _can_cast(tensor, dtype):
        if tensor.may_be_bfloat16:
            raise ambiguous_u16(tensor)
        raise CheckpointError(
            tensor.key,
            f"it is stored as {tensor.loaded_dtype}, and a cast of it to {dtype} is not safe",
            "Load it in its stored dtype",
        )

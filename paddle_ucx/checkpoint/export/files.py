"""The safetensors files of an export's part, and their index."""

import re
from collections import Counter
from functools import partial
from typing import NamedTuple

from paddle_ucx.checkpoint import casts
from paddle_ucx.checkpoint.dtypes import ELEMENT_TYPES, FLOATS, STORED_AS
from paddle_ucx.checkpoint.export.plan import PartPlan
from paddle_ucx.checkpoint.export.streaming import Streamer
from paddle_ucx.checkpoint.formats import converted, unified
from paddle_ucx.checkpoint.formats.part_names import index_name
from paddle_ucx.checkpoint.io.stream_writer import METADATA, FileStream, TensorStream
from paddle_ucx.checkpoint.metadata import StoredTensor
from paddle_ucx.errors import CheckpointError


class PartFiles(NamedTuple):
    """By name, with the dtype that most of the part's weights have."""

    tensor_files: dict[str, FileStream]
    indexes: dict[str, bytes]
    dtype: str | None


def files_of(
    part: str, plan: PartPlan, cast: str | None, max_bytes: int, streamer: Streamer, has_masters: bool
) -> PartFiles:
    groups: list[dict[str, TensorStream]] = []
    room, bytes_by_dtype = 0, Counter[str]()
    for key in sorted(plan.tensors, key=_in_natural_order):
        tensor = plan.tensors[key].read_as(cast)
        dtype = _dtype_of(tensor, cast)
        # Only PaddleNLP needs bfloat16 as U16, and it reads no file in PyTorch's layout.
        code = "BF16" if dtype == "bfloat16" and plan.format != "np" else STORED_AS[dtype]
        stream = TensorStream(code, tensor.shape, partial(streamer.read, tensor, dtype))
        if stream.nbytes > room or not groups:
            groups.append({})
            room = max_bytes
        groups[-1][key], room = stream, room - stream.nbytes
        bytes_by_dtype[dtype] += stream.nbytes
    main_dtype = next((dtype for dtype, _ in bytes_by_dtype.most_common() if dtype in FLOATS), None)
    if part == "model" and len(groups) == 1:
        return PartFiles(
            {"model.safetensors": FileStream(groups[0], _metadata(plan, groups[0]))}, {}, main_dtype
        )
    files = {
        f"{part}-{number:05}-of-{len(groups):05}.safetensors": FileStream(group, _metadata(plan, group))
        for number, group in enumerate(groups, 1)
    }
    names = {key: name for name, file in files.items() for key in file.tensors}
    index = unified.index_text(part, names, bytes_by_dtype.total(), has_masters)
    return PartFiles(files, {index_name(part): index}, main_dtype)


def _in_natural_order(key: str) -> list[str]:
    return [text.zfill(12) if text.isdigit() else text for text in re.split(r"(\d+)", key)]


def _dtype_of(tensor: StoredTensor, cast: str | None) -> str:
    if tensor.key == METADATA:
        raise CheckpointError(tensor.key, "safetensors reserves this name", "Save it under another")
    if ELEMENT_TYPES[tensor.dtype].name is None:
        cause = f"Paddle has no tensors of {tensor.stored_dtype}"
        raise CheckpointError(tensor.key, cause, "Export the model from before it was quantized")
    return casts.loaded_dtype(tensor, cast)


def _metadata(plan: PartPlan, stored: dict[str, TensorStream]) -> dict[str, str]:
    if plan.model_weights is None:
        return {"format": plan.format} if plan.format else {}
    # The file with a weight's first rows describes it. The others may lie in any file.
    weights = {
        key: weight
        for key, weight in plan.model_weights.items()
        if weight.rows[0].key in stored and (weight.is_transposed or weight.rows[0].key != key)
    }
    return converted.metadata(
        {key: weight.shape for key, weight in weights.items()},
        {key: weight.blocks() for key, weight in weights.items()},
    )

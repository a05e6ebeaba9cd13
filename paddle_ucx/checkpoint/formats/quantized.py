"""Pairing the quantized moments of an O1 or O2 optimizer with their scales.

The tensors tell the stage, so a file loads without its index.
"""

from dataclasses import replace
from typing import Literal

from paddle_ucx.checkpoint.dtypes import FLOATS
from paddle_ucx.checkpoint.metadata import Encoding, Quantization, StoredChunk, StoredTensor
from paddle_ucx.errors import CheckpointError
from paddle_ucx.storage.failures import COPY_AGAIN

GROUP_ROWS = 32

_FIRST, _SECOND = "/moment1_0", "/moment2_0"
_SCALE_SUFFIXES = {1: (f"{_FIRST}@scales",), 2: (f"{_SECOND}@min_scales", f"{_SECOND}@max_scales")}
_ALL_SUFFIXES = (_FIRST, _SECOND, *_SCALE_SUFFIXES[1], *_SCALE_SUFFIXES[2])


def with_scales_attached(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """One file's tensors as they load: both moments present, and the scales no longer keys."""
    parameters = dict.fromkeys(
        key.rpartition("/")[0]
        for key, tensor in tensors.items()
        if key.endswith(_ALL_SUFFIXES) and (tensor.dtype in ("I8", "U8") or key.endswith("scales"))
    )
    if not parameters:
        return tensors
    loaded = dict(tensors)
    stage: Literal["O1", "O2"]
    for parameter in parameters:
        first, second = tensors.get(parameter + _FIRST), tensors.get(parameter + _SECOND)
        if first and second and (first.dtype, second.dtype) == ("I8", "U8"):
            stage = "O1"
        elif not first and second and second.dtype == "I8":
            stage, first = "O2", replace(second, key=parameter + _FIRST)
        else:
            path = next(iter(tensors.values())).path
            raise CheckpointError(path, f"the quantized moments of {parameter!r} are incomplete", COPY_AGAIN)
        for moment, tensor in (1, first), (2, second):
            scales = tuple(
                _take_scale(loaded, parameter + end, tensor, stage) for end in _SCALE_SUFFIXES[moment]
            )
            encoding = replace(Encoding.plain(tensor.shape), quantization=Quantization(stage, moment, scales))
            loaded[tensor.key] = replace(tensor, chunks=(replace(tensor.only_chunk, encoding=encoding),))
    return loaded


def _take_scale(tensors: dict[str, StoredTensor], key: str, moment: StoredTensor, stage: str) -> StoredChunk:
    scale = tensors.pop(key, None)
    if scale is None:
        raise CheckpointError(moment.path, f"{moment.key!r} is quantized, but {key!r} is absent", COPY_AGAIN)
    if stage == "O1":
        fits = scale.shape in ((), (1,), moment.shape[-1:]) and len(scale.shape) <= len(moment.shape)
    else:
        fits = len(scale.shape) == 2 and moment.shape == (scale.shape[0] * GROUP_ROWS, scale.shape[1])
    if not fits or scale.loaded_dtype not in FLOATS:
        raise CheckpointError(
            moment.path,
            f"{key!r} is {scale.dtype} {list(scale.shape)}, which cannot scale an {stage} moment of "
            f"shape {list(moment.shape)}",
            "Use a checkpoint that was saved with ckpt_quant_stage='O0'",
        )
    return scale.only_chunk

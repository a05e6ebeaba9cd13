"""A collator's batch as the inputs of a library's pipeline model, meaning what it does in the plain model.

Those models hand masks and positions on in a tuple, and tell them apart by its length and their dtypes. Some
batches are misread that way. PaddleFormers' also leave it to the collator to make the mask causal.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import paddle

from paddle_ucx._util import patching
from paddle_ucx.backend import amp, places, tensors
from paddle_ucx.backend.protocols import Layer, Tensor, internals

Batch = Mapping[str, Any]
# Gives [inputs, labels], for a batch or for a list of micro-batches.
PrepareInputs = Callable[..., Any]

_IDS, _MASK, _POSITIONS = "input_ids", "attention_mask", "position_ids"
_ROW_INDICES = {"attn_mask_startend_row_indices", "attn_mask_start_row_indices"}
_PREFERENCES = "chosen_labels", "rejected_labels", "response_labels", "response_indexs", "score_deltas"
_FORMERS = "paddleformers.nn.pp_model"
_GPT, _LLAMA, _QWEN2, _QWEN2_MOE = (
    f"paddlenlp.transformers.{name}.modeling_pp" for name in ("gpt", "llama", "qwen2", "qwen2_moe")
)


def prepared(model: Layer, first: object, prepare: PrepareInputs, data: Any, **named: Any) -> Any:
    """What `prepare` makes of the completed data. `first` is the description of the model's first layer."""
    family = getattr(getattr(getattr(first, "layer_func", None), "forward", None), "__module__", None)
    is_one = isinstance(data, Mapping)
    batches = [data] if is_one else data
    if family not in (_FORMERS, _GPT, _LLAMA, _QWEN2, _QWEN2_MOE) or not all(
        map(_lacks_row_indices, batches)
    ):
        return prepare(data, **named)
    with amp.no_casts():
        batches = [_completed(family, internals(model).config, batch) for batch in batches]
    has_both = {_MASK, _POSITIONS} <= batches[0].keys()
    if not is_one and getattr(prepare, "__name__", None) == "prepare_pipeline_dpo_inputs_func":
        # In a list it would not see the mask, and PaddleFormers evaluates with one.
        batches, is_one = [_by_field(batches)], True
    inputs, labels = prepare(batches[0] if is_one else batches, **named)
    if family in (_QWEN2, _QWEN2_MOE) and has_both and len(inputs) == 3:  # as the DPO trainer passes them
        inputs = (*inputs[:2], None, inputs[2])
    return [inputs, labels]


def as_sample(model: Layer, first: object, batch: Batch) -> Any:
    """[inputs, labels] before there is a trainer. For DPO, the reference model's results are zeros."""
    if "response_indexs" not in batch:
        return prepared(model, first, preparation_of(model), batch)
    names = [name for name in _PREFERENCES if name in batch]
    inputs, _ = as_sample(model, first, {key: value for key, value in batch.items() if key not in names})
    return [inputs, (*(batch[name] for name in names), paddle.zeros([1]), paddle.zeros([1]))]


def reporting_nothing(loss_fn: object) -> AbstractContextManager[None]:
    """A preference loss appends its figures to lists that only its trainer makes, and then logs."""
    return patching.replaced(loss_fn, use_infohub=False) if hasattr(loss_fn, "use_infohub") else nullcontext()


def preparation_of(model: Layer, label_names: Sequence[str] = ("labels",)) -> PrepareInputs:
    """The model's own function, or else one that does what PaddleNLP's trainer would."""
    return getattr(model, "_prepare_pipeline_inputs_func", None) or partial(_inputs_and_labels, label_names)


def _inputs_and_labels(label_names: Sequence[str], data: Batch | list[Batch]) -> list[object]:
    batch = data if isinstance(data, Mapping) else _by_field(data)
    groups = (_IDS, _MASK, _POSITIONS), label_names
    fields = (tuple(batch[name] for name in names if name in batch) for names in groups)
    return [values[0] if len(values) == 1 else values or None for values in fields]


def _by_field(batches: Sequence[Batch]) -> dict[str, list[Any]]:
    return {key: [batch[key] for batch in batches] for key in batches[0]}


def _lacks_row_indices(batch: object) -> bool:
    """FlashMask's row indices are read rightly."""
    return isinstance(batch, Mapping) and _IDS in batch and _ROW_INDICES.isdisjoint(batch)


def _completed(family: str, config: Any, batch: Batch) -> dict[str, Any]:
    def mask_for(ids: Tensor, mask: Tensor | None) -> Tensor | None:
        if family == _FORMERS:
            return _causal(config, ids, mask)
        if mask is None:
            return paddle.ones(ids.shape, "bool")  # type: ignore[no-any-return]
        # On a GPU, Llama takes an int64 mask for the positions.
        return mask.astype("bool") if mask.dtype == paddle.int64 else mask

    ids, mask = batch[_IDS], batch.get(_MASK)
    if mask is None and not _needs_mask(family, config, batch):
        return dict(batch)
    if tensors.is_tensor(ids):
        return {**batch, _MASK: mask_for(ids, mask)}
    if isinstance(ids, list):  # of micro-batches
        return {**batch, _MASK: list(map(mask_for, ids, mask or [None] * len(ids)))}
    return dict(batch)


def _needs_mask(family: str, config: Any, batch: Batch) -> bool:
    if family == _FORMERS:
        return not config.get("num_nextn_predict_layers", 0)
    is_on_gpu = places.kind_of(places.current_device()) == "gpu"
    takes_positions_for_mask = family == _GPT or (family == _LLAMA and not is_on_gpu)
    return takes_positions_for_mask and batch.get(_POSITIONS) is not None


def _causal(config: Any, ids: Tensor, mask: Tensor | None) -> Tensor | None:
    """None stands for a causal mask, except in eager attention."""
    if mask is not None and mask.ndim > 2:
        is_square = mask.ndim == 3 and mask.dtype != paddle.int32  # int32 marks row indices
        return internals(mask).unsqueeze(1) if is_square else mask
    is_eager = getattr(config, "_attn_implementation", "eager") == "eager"
    if not is_eager and (mask is None or internals(mask.astype("bool")).all()):
        return None
    visible = paddle.ones(ids.shape, "bool") if mask is None else mask.astype("bool")
    positions = paddle.arange(ids.shape[1])
    causal: Tensor = paddle.logical_and(visible[:, None, None, :], positions[:, None] >= positions[None, :])
    return causal

"""What a file in a checkpoint's folder is for, told by its path within the folder."""

import re
from typing import Literal

from paddle_ucx.checkpoint.formats.part_names import FLEX_FOLDERS, is_part_file, part_of

TRAINER_STATES = ("trainer_state.json", "trainer_state.bin")
TRAINING_ARGUMENTS = "training_args.bin"
SCHEDULER = "scheduler.pdparams"
# PaddleFormers' from_pretrained writes this into the folder that it reads.
LOADERS_CACHE = "flex-ckpt.auto_generated.metadata"

_EDITABLE = re.compile(
    r"[^/]*config\.json|(tokenizer|vocab|merges|chat_template|special_tokens_map|added_tokens)[^/]*"
    r"|[^/]*\.(model|spm|tiktoken|jinja|py|md|log)"
)
_PICKLED_MODEL = re.compile(
    r"(((lora|prefix|vera|lokr)_)?model_state|peft_model|pytorch_model)[.-][^/]+|model_state/.*"
)
# Exactly the names that a library's loader opens. Someone's `model_state.best.pdparams` is not among them.
_RANKS = r"((tp|pp|shard|moe)\d+_?)+"
_STANDARD_PICKLE = re.compile(
    rf"(?P<kind>(lora|prefix|vera|lokr)_)?model_state(\.{_RANKS})?(-\d+-of-\d+)?(\.{_RANKS})?\.pdparams"
    rf"(\.index(\.{_RANKS})?\.json)?"
)
_PICKLED_OPTIMIZER = re.compile(
    r"(optimizer|master_weights)[.-][^/]*\b(pdopt|pdparams)\b[^/]*|(optimizer_state|master_weights?)/.*"
)
_OTHER_TENSORS = re.compile(r"\d+_\d+\.distcp|\d+\.metadata|ema_state/.*")
_SMALL_STATE = re.compile(
    r"ucx_(manifest|rollback|metric|(state|rng|data)_\d+)\.json|ucx_batches_\d+\.safetensors|ucx_unfinished"
    r"|ucx_state/rank\d+\.safetensors"
    r"|rng_state(_\d+)?\.pth|(scheduler|scaler)\.pdparams|trainer_state\.(json|bin)|training_args\.bin"
    r"|(model|shard)_meta\.json|saved_signal_\d+|\.(checkpoint_done|model_done|saving_info|\w+\.done\.-?\d+)"
    rf"|{re.escape(LOADERS_CACHE)}"
)
_TENSOR_FILE = re.compile(
    r"[^/]*\.(safetensors|pdparams|pdopt|pdiparams|distcp|pth?|ckpt|gguf|onnx)(\.index\.[^/]+)?"
    r"|[^/]*(model|intkey)[^/]*\.bin"
)


def is_editable(name: str) -> bool:
    """Configurations, tokenizers and notes. People change them, and no resume reads them."""
    return bool(_EDITABLE.fullmatch(name)) and not has_tensors(name)


def is_model_config(name: str) -> bool:
    """Of a model or of an adapter."""
    return bool(re.fullmatch(r"((lora|prefix|vera|lokr)_)?config\.json", name))


def is_model_state(name: str) -> bool:
    return bool(_PICKLED_MODEL.fullmatch(name)) or _is_of_parts(name, "model", "peft_model")


def role_of(name: str) -> Literal["model", "adapter", "flex"] | None:
    """The kind of weights for which a library's loader would take the file, if any.

    A flex_checkpoint may hold a model or an adapter, and only a trainer reads it.
    """
    if pickle := _STANDARD_PICKLE.fullmatch(name):
        return "adapter" if pickle["kind"] else "model"
    if _is_of_parts(name, "peft_model") or re.fullmatch(r"intkey_[^/]*\.bin", name):
        return "adapter"
    if name.startswith("model_state/"):
        return "flex"
    return "model" if _is_of_parts(name, "model") else None


def part_in(name: str) -> str | None:
    """The part whose tensors or index the file holds, in any format."""
    if "/" in name:
        return next((part for part, folder in FLEX_FOLDERS.items() if name.startswith(f"{folder}/")), None)
    if pickle := _STANDARD_PICKLE.fullmatch(name):
        return "peft_model" if pickle["kind"] else "model"
    return part_of(name)


def is_optimizer_state(name: str) -> bool:
    """Master weights included."""
    return bool(_PICKLED_OPTIMIZER.fullmatch(name)) or _is_of_parts(name, "optimizer", "master_weights")


def is_tensor_state(name: str) -> bool:
    return is_model_state(name) or is_optimizer_state(name) or bool(_OTHER_TENSORS.fullmatch(name))


def is_state(name: str) -> bool:
    """Whether a loader, ours or a library's, takes a file of this name for a part of the checkpoint."""
    return bool(_SMALL_STATE.fullmatch(name)) or is_tensor_state(name)


def has_tensors(name: str) -> bool:
    """Whether it holds weights or an optimizer's state, under a standard name or any other."""
    return is_tensor_state(name) or bool(_TENSOR_FILE.fullmatch(name) and not _SMALL_STATE.fullmatch(name))


def _is_of_parts(name: str, *parts: str) -> bool:
    return name.startswith(parts) and is_part_file(name)

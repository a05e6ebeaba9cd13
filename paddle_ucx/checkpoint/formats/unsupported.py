"""Recognizing what stands where a unified checkpoint was expected."""

import re
from collections.abc import Collection
from pathlib import Path

from paddle_ucx.errors import CheckpointError, UnavailableError
from paddle_ucx.storage.failures import COPY_AGAIN

SNIFFED_BYTES = 64

_FLEX = (
    "it is in the flex_checkpoint format (pickled .distcp files), not a unified checkpoint",
    "Resume it once with the library's trainer and save with save_checkpoint_format='unified_checkpoint'",
)
_PADDLE_PICKLE = (
    "it holds pickled Paddle state (like .pdparams files), which can run code when it is opened",
    "If you trust it, read it with paddle.load and write it with "
    "save_pretrained(safe_serialization=True), or train with unified_checkpoint=True",
)
_TORCH_PICKLE = (
    "it holds a pickled PyTorch archive, not safetensors",
    "Use the model's .safetensors files, or convert it with save_pretrained in Transformers",
)
_FORMATS_BY_NAME = [
    (re.compile(r".*\.distcp|\d+\.metadata|model_state|optimizer_state"), _FLEX),
    # Unified checkpoints keep their LR schedule in scheduler.pdparams.
    (re.compile(r"(?!scheduler\.).*\.(pdparams|pdopt)(\.index\.json)?"), _PADDLE_PICKLE),
    (re.compile(r"pytorch_model.*\.bin(\.index\.json)?"), _TORCH_PICKLE),
]


def refuse_foreign_names(path: Path, names: Collection[str]) -> None:
    for pattern, explanation in _FORMATS_BY_NAME:
        if any(map(pattern.fullmatch, names)):
            raise UnavailableError(path, *explanation)


def refuse_foreign_content(path: Path, start: bytes) -> None:
    """Judge a file by its first bytes, which must already be known not to open a safetensors header."""
    if not start:
        raise CheckpointError(path, "the file is empty", COPY_AGAIN)
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        raise CheckpointError(
            path, "it is a Git LFS pointer, not the data", "Run `git lfs pull` in its repository"
        )
    if text.startswith((b"<!doctype", b"<html", b"<?xml")):
        raise CheckpointError(path, "it is a web page, left by a failed download", COPY_AGAIN)
    if not start.strip(b"\0"):
        raise CheckpointError(path, "it starts with zeros, as an unfinished copy does", COPY_AGAIN)
    if re.match(b"\x80[\x02-\x05][(}\\]\x95c]", start):
        raise UnavailableError(path, *_PADDLE_PICKLE)
    if start.startswith(b"PK\x03\x04"):
        raise UnavailableError(path, *_TORCH_PICKLE)

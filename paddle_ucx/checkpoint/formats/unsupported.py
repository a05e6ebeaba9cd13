"""Recognizing what stands where a checkpoint's file was expected."""

import re
from collections.abc import Collection
from pathlib import Path

from paddle_ucx.errors import CheckpointError, UnavailableError
from paddle_ucx.storage.failures import COPY_AGAIN

SNIFFED_BYTES = 64

_TORCH_PICKLE = (
    "it holds a pickled PyTorch archive, not safetensors",
    "Use the model's .safetensors files, or convert it with save_pretrained in Transformers",
)
_TORCH_NAME = re.compile(r"pytorch_model.*\.bin(\.index\.json)?")


def refuse_foreign_names(path: Path, names: Collection[str]) -> None:
    if any(map(_TORCH_NAME.fullmatch, names)):
        raise UnavailableError(path, *_TORCH_PICKLE)


def starts_a_pickle(start: bytes) -> bool:
    return bool(re.match(b"\x80[\x02-\x05][(}\\]\x95c]", start))


def refuse_foreign_content(path: Path, start: bytes) -> None:
    """Judge a file by its first bytes, which must already be known not to be what its name promises."""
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
    if starts_a_pickle(start):
        raise UnavailableError(
            path,
            "it holds a pickle, whatever its name says",
            "If Paddle saved it, give it the suffix .pdparams",
        )
    if start.startswith(b"PK\x03\x04"):
        raise UnavailableError(path, *_TORCH_PICKLE)

"""What the patches of `fast_loading` know of the block and of the `from_pretrained` that they run in."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from paddle_ucx.checkpoint.metadata import CheckpointMetadata
from paddle_ucx.integrations.stored_views import StoredView

_log = logging.getLogger("paddle_ucx")


class LoadLog:
    """The loads of one block."""

    def __init__(self) -> None:
        self.count = 0
        self._reasons: set[str] = set()

    def left_to_library(self, path: Path, reason: str) -> None:
        if reason not in self._reasons:
            self._reasons.add(reason)
            _log.warning("The library's own loader reads %s: %s.", path, reason)


class Resolved(NamedTuple):
    """What the libraries' `_resolve_model_file_path` returns."""

    file: str  # the index, or the only file
    files: list[str] | None
    sharded_metadata: Mapping[str, object] | None
    is_sharded: bool


class Unread(NamedTuple):
    """Weights that wait in their files until PaddleNLP has built the model."""

    source: CheckpointMetadata
    views: dict[str, StoredView]
    is_converted: bool  # from PyTorch's layout, in which the library's loader of files cannot read them


@dataclass
class PretrainedCall:
    """One `from_pretrained` of a model or an adapter."""

    options: Mapping[str, object]
    weights: Path | None = None  # the index or the file that the library has chosen
    unread: Unread | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


# A model's constructor may load another model.
_current = ContextVar[PretrainedCall | None]("from_pretrained", default=None)


def current_call() -> PretrainedCall | None:
    return _current.get()

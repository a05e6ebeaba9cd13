"""What the patches of `fast_loading` know of the block and of the `from_pretrained` that they run in."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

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


@dataclass
class PretrainedCall:
    """One `from_pretrained` of a model or an adapter."""

    uses_flex: bool = False  # whether PaddleFormers will call `paddle.distributed.load_state_dict`
    weights: Path | None = None  # the index or the file that the library has chosen
    converted: Mapping[str, object] | None = None  # PaddleNLP's state dict, until there is a model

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

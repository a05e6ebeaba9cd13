"""Calling a script's code on some ranks only, where a collective in it would hang the job."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from paddle.base import core

from paddle_ucx._util import patching
from paddle_ucx.backend import write_guard, write_routes


def collectives_refused() -> AbstractContextManager[None]:
    """Within the block, one on this thread raises RuntimeError before it sends anything."""

    def refuse(method: Callable[..., object], *arguments: Any, **named: Any) -> object:
        if threading.get_ident() == thread:
            raise RuntimeError("The other ranks would not join this collective.")
        return method(*arguments, **named)

    thread = threading.get_ident()
    names = vars(core.ProcessGroup).keys() & {*write_routes.collectives(), "barrier", "send"}
    return write_guard.patched(patching.wrapped(core.ProcessGroup, **dict.fromkeys(names, refuse)))

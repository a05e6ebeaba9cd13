"""The weights in `paddle.static.global_scope()`, where 2.6 kept them and old scripts read and set them.

Each Engine runs in a scope of its own. The global one shows the same memory, of the last one used.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import paddle
from paddle.base import core

from legacy_migration.runtime import state
from legacy_migration.runtime.program import Program


class _Shown(NamedTuple):
    """The weights of one program. The scopes own the tensors, and so are kept."""

    program_id: int
    scopes: tuple[paddle.static.Scope, paddle.static.Scope]
    pairs: list[tuple[core.DenseTensor, core.DenseTensor]]  # the Engine's tensor, and the global scope's


_shown: list[_Shown] = []


def show(program: Program) -> None:
    _take_over_writes()
    scopes = program.scope, paddle.static.global_scope()
    if not _shown or (_shown[0].program_id, _shown[0].scopes) != (id(program), scopes):
        weights = {name: state.find_tensor(program, name) for name in program.parameter_names}
        pairs = [(own, scopes[1].var(name).get_tensor()) for name, own in weights.items() if own is not None]
        _shown[:] = [_Shown(id(program), scopes, pairs)]
        _share()


@contextmanager
def showing(program: Program) -> Iterator[None]:
    """For a block that may give a weight other memory."""
    show(program)
    try:
        yield
    finally:
        _share()


def _share() -> None:
    for own, public in _shown[0].pairs:
        public._share_data_with(own)


def _take_over_writes() -> None:
    """`tensor.set(array, place)` writes into the shared memory, unless it names another place."""
    for own, public in _shown[0].pairs if _shown else ():
        has_moved = public._is_initialized() and public._ptr() != own._ptr()
        if has_moved and str(public._place()) != str(own._place()) and public.shape() == own.shape():
            own._copy_from(public, own._place())
            public._share_data_with(own)

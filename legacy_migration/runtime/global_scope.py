"""The weights in `paddle.static.global_scope()`, where 2.6 kept them and old scripts read and set them.

Each Engine runs in a scope of its own. The global one shows the same memory, of the last one used. A variable
that another program has there under the same name is left alone.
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
    pairs: dict[str, tuple[core.DenseTensor, core.DenseTensor]]  # the Engine's tensor, and the global one


_shown: list[_Shown] = []
_addresses: dict[
    tuple[int, str], int
] = {}  # of the memory that we last showed, by the scope's id and the name


def show(program: Program) -> None:
    _take_over_writes()
    scopes = program.scope, paddle.static.global_scope()
    if not _shown or (_shown[0].program_id, _shown[0].scopes) != (id(program), scopes):
        pairs = {}
        for name in program.parameter_names:
            if (own := state.find_tensor(program, name)) is not None:
                public = scopes[1].var(name).get_tensor()
                if not public._is_initialized() or public._ptr() == _addresses.get((id(scopes[1]), name)):
                    pairs[name] = own, public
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
    (_, (_, scope), pairs), *_ = _shown
    for name, (own, public) in pairs.items():
        public._share_data_with(own)
        _addresses[id(scope), name] = own._ptr()


def _take_over_writes() -> None:
    """`tensor.set(array, place)` writes into the shared memory, unless it names another place."""
    for _, _, pairs in _shown:
        for name, (own, public) in list(pairs.items()):
            if public._is_initialized() and public._ptr() == own._ptr():
                continue
            is_written = public._is_initialized() and str(public._place()) != str(own._place())
            if is_written and public.shape() == own.shape():
                own._copy_from(public, own._place())
                public._share_data_with(own)
            else:  # another program has taken the name
                del pairs[name]

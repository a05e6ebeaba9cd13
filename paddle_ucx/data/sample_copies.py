"""Loading a sample out of turn, from a dataset whose transform changes the stored sample in place."""

from collections import UserList
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

from paddle_ucx._util import patching

_DEPTH = 3  # of datasets within datasets


class _Copies(UserList[Any]):
    def __getitem__(self, index: Any) -> Any:
        return deepcopy(self.data[index])


@contextmanager
def giving_copies(dataset: object, depth: int = _DEPTH) -> Iterator[None]:
    """Within the block, its lists of samples give copies of them."""
    with ExitStack() as stack:
        for name, value in list(getattr(dataset, "__dict__", {}).items()):
            if name in ("dataset", "datasets") and not isinstance(value, dict) and not _has_samples(value):
                for inner in (value if isinstance(value, list | tuple) else [value]) if depth else ():
                    stack.enter_context(giving_copies(inner, depth - 1))
            elif _has_samples(value):
                (copies := _Copies()).data = value
                stack.enter_context(patching.replaced(dataset, **{name: copies}))
        yield


def _has_samples(value: object) -> bool:
    return type(value) is list and bool(value) and type(value[0]) in (dict, list, tuple)

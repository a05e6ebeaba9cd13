"""Changing the methods of one object, and never of its class."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any


@contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def around(method: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """The wrapper gets the method as its first argument."""
    return update_wrapper(partial(wrapper, method), method)


@contextmanager
def wrapped(owner: object, **wrappers: Callable[..., Any]) -> Iterator[None]:
    with replaced(owner, **{name: around(getattr(owner, name), one) for name, one in wrappers.items()}):
        yield

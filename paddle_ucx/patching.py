"""Changing the methods of one object, or for the length of a block those of a class."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper, wraps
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


@contextmanager
def wrapped_classmethod(owner: type, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """For a method that makes its object, which therefore cannot be changed first."""
    original = vars(owner)[name]

    @wraps(original.__func__)
    def method(called_on: type, /, *arguments: Any, **named: Any) -> Any:
        return wrapper(original.__get__(None, called_on), *arguments, **named)

    setattr(owner, name, classmethod(method))
    try:
        yield
    finally:
        setattr(owner, name, original)

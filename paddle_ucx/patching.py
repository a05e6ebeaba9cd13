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
def wrapped_on_class(owner: type, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Where no object can be changed first: for a class method, or one that is called through `super`."""
    original = vars(owner)[name]
    is_class_method = isinstance(original, classmethod)

    @wraps(original)
    def method(receiver: Any, /, *arguments: Any, **named: Any) -> Any:
        bound = original.__get__(None, receiver) if is_class_method else original.__get__(receiver)
        return wrapper(bound, *arguments, **named)

    if is_class_method:
        method.__wrapped__ = original.__func__
    setattr(owner, name, classmethod(method) if is_class_method else method)
    try:
        yield
    finally:
        setattr(owner, name, original)

"""Replacing and wrapping attributes of an object, a module or a class: for a block, or permanently."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper, wraps
from inspect import getattr_static
from typing import Any

Wrapper = Callable[..., Any]  # gets the original, bound as the caller found it, and then the arguments

_ABSENT = object()


def around(original: Callable[..., Any], wrapper: Wrapper) -> Callable[..., Any]:
    return update_wrapper(partial(wrapper, original), original)


def replace(owner: object, /, **attributes: object) -> None:
    """Set attributes permanently, bypassing the object's `__setattr__`, which Layers and configs override."""
    for name, value in attributes.items():
        if isinstance(owner, type):
            delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
        elif value is _ABSENT:
            del vars(owner)[name]
        else:
            vars(owner)[name] = value


def wrap(owner: object, /, **wrappers: Wrapper) -> None:
    replace(owner, **_wrapping(owner, wrappers))


@contextmanager
def replaced(owner: object, /, **attributes: object) -> Iterator[None]:
    before = {name: vars(owner).get(name, _ABSENT) for name in attributes}
    replace(owner, **attributes)
    try:
        yield
    finally:
        replace(owner, **before)


@contextmanager
def wrapped(owner: object, /, **wrappers: Wrapper) -> Iterator[None]:
    with replaced(owner, **_wrapping(owner, wrappers)):
        yield


def _wrapping(owner: object, wrappers: dict[str, Wrapper]) -> dict[str, object]:
    if isinstance(owner, type):
        return {name: _method(getattr_static(owner, name), wrapper) for name, wrapper in wrappers.items()}
    return {name: around(getattr(owner, name), wrapper) for name, wrapper in wrappers.items()}


def _method(original: Any, wrapper: Wrapper) -> object:
    if isinstance(original, staticmethod):
        return staticmethod(around(original.__func__, wrapper))
    is_class_method = isinstance(original, classmethod)

    @wraps(original.__func__ if is_class_method else original)
    def method(receiver: Any, /, *arguments: Any, **named: Any) -> Any:
        bound = original.__get__(None, receiver) if is_class_method else original.__get__(receiver)
        return wrapper(bound, *arguments, **named)

    return classmethod(method) if is_class_method else method

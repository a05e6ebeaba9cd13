"""A digest of a function and of the numbers that it uses, which tells whether a script has changed it."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from hashlib import sha256
from inspect import getattr_static
from itertools import islice
from numbers import Number
from types import CodeType, FunctionType, MethodType, ModuleType

_MAX_DEPTH = 5
_MAX_WORDS = 200_000


def fingerprint(value: object, readers: Iterable[object] = ()) -> str:
    """It calls nothing, since a schedule's function may count its calls or draw random numbers.

    Of a dict or an object, it covers what the functions among `readers` name.
    """
    names = tuple(name for code in filter(None, map(_code_of, readers)) for name in _names_in(code))
    words = islice(_describe(value, tuple(sorted(set(names))), 0), _MAX_WORDS)
    return sha256(" ".join(words).encode(errors="replace")).hexdigest()[:16]


def _describe(value: object, names: tuple[str, ...], depth: int) -> Iterator[str]:
    """`names` are those that the nearest function's code has, and so the attributes that it may read."""
    if value is None or isinstance(value, Number | str):
        yield repr(value)
    elif hasattr(type(value), "tobytes"):
        yield sha256(value.tobytes()).hexdigest()  # type: ignore[attr-defined]
    elif isinstance(value, CodeType):
        yield from (value.co_code.hex(), *value.co_names)
    else:
        yield ""
    if depth < _MAX_DEPTH:
        names = _names_in(code) if (code := _code_of(value)) else names
        members = _members(value, names)
        # It may hand its options on to a function that it calls.
        for code in filter(None, map(_code_of, members) if callable(value) else ()):
            names += _names_in(code)
        for member in members:
            yield from _describe(member, names, depth + 1)


def _members(value: object, names: tuple[str, ...]) -> list[object]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        # Of options by name, only those that the code asks for.
        return [item for item in value.items() if not isinstance(item[0], str) or item[0] in names]
    if isinstance(value, CodeType):
        return list(value.co_consts)
    if isinstance(value, partial):
        return [value.func, *value.args, *sorted(value.keywords.items())]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        used = [value.__globals__[name] for name in names if name in value.__globals__]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # it has no value yet
                used.append(cell.cell_contents)
        return [value.__code__, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values(), *used]
    fields = getattr_static(value, "__dict__", None) and getattr(value, "__dict__", {})
    held = [fields[name] for name in names if name in fields] if fields else []
    if isinstance(value, ModuleType):
        return [member for member in held if isinstance(member, Number)]
    # Options may also be a class's numbers, or its properties, which read further attributes.
    for member in (getattr_static(value, name, None) for name in names if name not in (fields or ())):
        if isinstance(member, property) and (code := _code_of(member.fget)) and fields:
            held += [code, *(fields[name] for name in code.co_names if name in fields)]
        elif type(member) in (int, float):
            held.append(member)
    return [*held, *filter(None, [_code_of(value)])]


def _code_of(value: object) -> CodeType | None:
    function = value.__func__ if isinstance(value, MethodType) else value
    if not isinstance(function, FunctionType):
        function = getattr_static(type(value), "__call__", None)
    return function.__code__ if isinstance(function, FunctionType) else None


def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for const in code.co_consts if isinstance(const, CodeType) for name in _names_in(const))
    return (*code.co_names, *(const for const in code.co_consts if isinstance(const, str)), *inner)

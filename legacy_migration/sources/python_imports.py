"""A Python file's imports, by a search: parsing each file of a project would take too long."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_IMPORT = re.compile(
    r"(?:^|[;:])[ \t\f]*(?:from[ \t]*(?P<module>[\w.]+)[ \t]*\b)?import\b[ \t]*"
    r"(?P<names>\((?:[^()#]|#.*)*|[^;#\n]*)",
    re.MULTILINE,
)
_BY_NAME = re.compile(
    r"""(?:import_module\(|__import__\(|modules\[|modules\.get\()\s*(?:name=)?["']([\w.]+)["']"""
)
_NAME = re.compile(r"#.*|\bas\s+\w+|([\w.]+|\*)")


class Import(NamedTuple):
    """`import module`, or `from module import name`. A relative one's module begins with dots."""

    module: str
    name: str | None = None


def searched(text: str) -> Iterator[Import]:
    """It may find more than there are, as in a docstring."""
    for found in _IMPORT.finditer(text.replace("\\\n", " ")):
        for name in filter(None, _NAME.findall(found["names"])):
            yield Import(found["module"], name) if found["module"] else Import(name)
    yield from map(Import, loaded_by_call(text))


def loaded_by_call(text: str) -> list[str]:
    return _BY_NAME.findall(text)

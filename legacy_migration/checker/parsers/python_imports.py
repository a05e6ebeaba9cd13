"""A Python file's imports, by a search: parsing each file of a project would take too long."""

import re
from collections.abc import Iterator
from typing import NamedTuple

IMPORT_FUNCTIONS = {"import_module", "__import__", "try_import", "importorskip"}  # they return the module

# A CR stands for a backslash at a line's end, which joins no lines if it is in a comment.
# A command in a string and a doctest count too, but not a message that begins with "import".
_IMPORT = re.compile(
    r"""(?:^|[;:\r]|>>>|(?:["']|\\n)(?=from ))[ \t\f]*"""
    r"(?:from\b(?P<module>[\w. \t\r]+?))?\bimport\b[ \t\r]*"
    r"(?P<names>\((?:[^()#]|#[^\r\n]*)*|[^;#\n]*)",
    re.MULTILINE,
)
_BY_NAME = re.compile(
    rf"""(?:(?:{"|".join(sorted(IMPORT_FUNCTIONS))})\(|modules\[|modules\.get\()\s*(?:name=)?["']([\w.]+)["']"""
)
_NAME = re.compile(r"#[^\r\n]*|\bas\s+\w+|([\w.]+|\*)")


class Import(NamedTuple):
    """An `import module` or `from module import name`. A relative module begins with dots."""

    module: str
    name: str | None = None


def search_imports(text: str) -> Iterator[Import]:
    """It may find more than there are, as in a docstring."""
    for statement in _IMPORT.finditer(text.replace("\\\n", "\r")):
        module = "".join((statement["module"] or "").split())
        for name in filter(None, _NAME.findall(statement["names"])):
            yield Import(module, name) if module else Import(name)
    yield from map(Import, modules_loaded_by_call(text))


def modules_loaded_by_call(text: str) -> list[str]:
    return _BY_NAME.findall(text)

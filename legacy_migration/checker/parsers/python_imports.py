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
_BINDING = re.compile(r"#[^\r\n]*|([\w.]+|\*)(?:\s+as\s+(\w+))?")
_ONLY_NAMES = re.compile(r"\(?(?:[\w\s.,*]|#[^\r\n]*(?![^\r\n]))*")


class Import(NamedTuple):
    """An `import module` or `from module import name`. A relative module begins with dots."""

    module: str
    name: str | None = None


def _statements(text: str) -> Iterator[re.Match[str]]:
    """The pattern is slow, so it sees only the lines that have the word."""
    done = 0
    while (word := text.find("import", done)) >= 0:
        start, end = max(done, text.rfind("\n", done, word) + 1), text.find("\n", word) % (len(text) + 1)
        while (head := _IMPORT.search(text, start, end)) and (statement := _IMPORT.match(text, head.start())):
            yield statement
            start = statement.end()
        done = max(start, end)


def search_imports(text: str) -> Iterator[Import]:
    """It may find more than there are, as in a docstring."""
    for statement in _statements(text.replace("\\\n", "\r")):
        module = "".join((statement["module"] or "").split())
        for name in filter(None, _NAME.findall(statement["names"])):
            yield Import(module, name) if module else Import(name)
    yield from map(Import, modules_loaded_by_call(text))


def bound_imports(text: str) -> tuple[list[tuple[str, str, str]], str]:
    """Each import from Paddle as its variable, that one's path and its own path; and the other text."""
    imports, rest, done = [], [], 0
    text = text.replace("\\\n", "\r")
    for statement in _statements(text):
        module = "".join((statement["module"] or "").split())
        for name, alias in _BINDING.findall(statement["names"]) if "paddle" in statement[0] else ():
            path = f"{module}.{name}" if module else name
            if name and path.partition(".")[0] == "paddle":
                root = name.partition(".")[0]
                imports.append((alias or root, path if module or alias else root, path))
        if "*" in statement["names"]:  # it may bring `paddle`
            imports.append(("paddle", "paddle", "paddle"))
        if _ONLY_NAMES.fullmatch(statement["names"]):  # or it is prose, with code after it
            rest.append(text[done : statement.start("module" if module else "names")])
            done = statement.end()
    return imports, "".join([*rest, text[done:]])


def modules_loaded_by_call(text: str) -> list[str]:
    return _BY_NAME.findall(text)

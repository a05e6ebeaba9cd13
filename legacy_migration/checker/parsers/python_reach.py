"""What a file's text can reach of the tables of API changes. It may find too much, but never too little."""

import re
import string
from collections import defaultdict
from functools import lru_cache

from legacy_migration import api_changes
from legacy_migration.api_changes import Function, Reach
from legacy_migration.checker.parsers.python_imports import bound_imports
from legacy_migration.checker.parsers.python_names import member
from legacy_migration.checker.parsers.python_search import before, occurrences, words_of

_ATTRIBUTES = re.compile(r"\b((?:[\s\\]*\.[\s\\]*\w+){0,100})")
# The places from which `Names` follows a value: an assignment, a conditional expression, `with` and getattr.
_BEFORE_VALUE = re.compile(r"(?:=|\belse)(?:[\s\\(]|#.*\n)*\Z")
_AFTER_VALUE = re.compile(r"""(?:[\s\\)]|#.*(?:\n|\Z))*(?:\.\s*\w|if\b|as\b|\Z)""")
_QUOTED_ARGUMENT = re.compile(r""",\s*\w?["'](\w+)["']""")  # as of getattr
_WORD_END = re.compile(r"\b")
_QUOTED_PADDLE = re.compile(r"""paddle(?<=["']paddle)[."']""")
_WORD_CHARACTERS = string.ascii_letters + string.digits + "_"
_LOOK_BACK, _LOOK_AHEAD = 200, 1000
_MAX_IMPORTS = 200  # the text is searched once for each


@lru_cache(1)  # for the prefilter, and then for the rules
def reach_by_words(text: str) -> Reach:
    """By any path of the text's words. It is quick, but most files have such words as `np` and `layers`."""
    return api_changes.within_reach(words := words_of(text), {"paddle"} & words)


def reach_by_paths(text: str) -> Reach:
    """By the paths that are written out. From an instance, or a module in a variable, by any words."""
    imports, rest = bound_imports(text)
    variables = {name for name, _, _ in imports}
    loads_by_name = "import_module" in text and _QUOTED_PADDLE.search(text)
    if len(imports) > _MAX_IMPORTS or "*" in variables or loads_by_name:
        return reach_by_words(text)
    removed, functions, starts = set[str](), set[tuple[str, Function]](), set[str]()
    for written, matches in _written_paths(imports, rest).items():
        dotted = "".join(written.replace("\\", "").split())
        for path in {dotted, member("", dotted)}:
            met, classes, modules = api_changes.along_path(path)
            removed |= met.removed
            functions |= met.functions
            starts |= classes | modules if modules and any(map(_is_value, matches)) else classes
    beyond = api_changes.within_reach(words_of(text), starts)
    removed.update(name for name in beyond.removed if _is_member(text, name))
    return Reach(removed, functions | beyond.functions, variables)


def _written_paths(imports: list[tuple[str, str, str]], text: str) -> dict[str, list[re.Match[str]]]:
    """The imported paths, and those that begin with their variables, each with where it ends."""
    paths: dict[str, list[re.Match[str]]] = defaultdict(list, {path: [] for _, _, path in imports})
    for name, path in {(name, path) for name, path, _ in imports}:
        for match in occurrences(text, name, _ATTRIBUTES):
            if not (head := before(match, name, 40)).endswith("."):
                paths[path + match[1]].append(match)
                if "getattr" in head and (quoted := _QUOTED_ARGUMENT.match(text, match.end())):
                    paths[f"{path}{match[1]}.{quoted[1]}"].append(quoted)
    return paths


def _is_value(match: re.Match[str]) -> bool:
    text, start, end = match.string, *match.span()
    if match.re is _QUOTED_ARGUMENT or _AFTER_VALUE.match(text, end, end + _LOOK_AHEAD):
        return True
    head = text[max(0, start - _LOOK_BACK) : start].rstrip(_WORD_CHARACTERS)
    return not text.startswith("(", end) and bool(_BEFORE_VALUE.search(head))


def _is_member(text: str, name: str) -> bool:
    heads = (
        before(match, name, _LOOK_BACK).rstrip(" \t\n\\") for match in occurrences(text, name, _WORD_END)
    )
    return any(head[-1:] in ".\"'" for head in heads)

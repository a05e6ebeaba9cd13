"""Searches of a file's text, for the prefilter. Most models name `Dropout`, and parsing all would be slow."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

MANY = 1000  # arguments, where they cannot be counted

_ONLY_WORDS = re.sub(rb"\W", b" ", bytes(range(256)))  # a table for bytes.translate
_OPTION = re.compile(r"-[-o]([\w.-]+)")
_LOOK_BACK, _LONGEST_CALL = 200, 4000
_TOKEN = re.compile(
    r"""[()\[\]{},]|#.*|'''|\"\"\"|'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|['"]|(?<![=!<>:])=(?!=)|\blambda\b"""
)
_EMPTY = re.compile(r"(?:\s|#.*)*\)")
_SUBCLASS = re.compile(r"\bclass\s+(\w+)\s*\(\s*[\w.]*\Z")
_ASSIGNMENT = re.compile(
    r"""\s*((?:[\w.]+\s*(?::[^=]+)?=\s*)+)(?:.*\belse\s+)?\(?(?:getattr\([\w.]+, *["'])?[\w.]*"""
)
_TARGET = re.compile(r"(\w+)\s*(?::[^=]+)?=")


class CallSite(NamedTuple):
    """What looks like a call. It may stand in a comment, or be a definition."""

    owner: str  # the end of the text before the name
    positional: int  # at least as many as there are


@lru_cache(1)  # for the prefilter, and then for the rules
def words_of(text: str) -> frozenset[str]:
    # In `--schedule-mode`, `-oGlobal.seed` and "a\nFLAGS_b" an identifier is no word by itself.
    words = " ".join([text.replace("\\n", " "), " ".join(_OPTION.findall(text)).replace("-", "_")])
    return frozenset(words.encode("ascii", "replace").translate(_ONLY_WORDS).decode().split())


@lru_cache(1000)
def _patterns(name: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    word = rf"{name}(?<!\w{name})"  # a literal first, which makes the search quick
    as_value = r"""\s+as\s+(\w+)|(?=[ \t]*(?:[\n#;,)]|\Z|if\b|["']\)|\.__init__))"""
    return re.compile(rf"{word}[\s\\)]*\("), re.compile(rf"{word}(?:{as_value})")


def spellings(text: str, name: str) -> set[str]:
    """The names under which a file may call it: its own, its aliases' and its subclasses'."""
    waiting = list(names := {name})
    for known in waiting:
        new = set(_other_names(text, known)) - names
        names |= new
        waiting += new
    return names


def _other_names(text: str, name: str) -> Iterable[str]:
    for match in _patterns(name)[1].finditer(text):
        before = text[max(0, match.start() - _LOOK_BACK) : match.start()]
        if match[1]:
            yield match[1]
        elif text.startswith(".__init__", match.end()):
            yield "__init__"
        elif "class" in before and (subclass := _SUBCLASS.search(before)):
            yield from (subclass[1], "__init__")
        elif text[match.end() : match.end() + 1] != "," and (
            assignment := _ASSIGNMENT.fullmatch(before.rpartition("\n")[2])
        ):
            yield from _TARGET.findall(assignment[1])


def call_sites(text: str, name: str) -> Iterator[CallSite]:
    for match in _patterns(name)[0].finditer(text):
        positional = _count_positional(text, match.end())
        yield CallSite(text[max(0, match.start() - 12) : match.start()], positional)


def _count_positional(text: str, start: int) -> int:
    depth, commas, last = 0, 0, start
    for token in _TOKEN.finditer(text, start, start + _LONGEST_CALL):
        if (mark := token[0]) in "([{":
            depth += 1
        elif mark in ")]}" and (depth := depth - 1) < 0:
            return commas + (not _EMPTY.match(text, last))
        elif mark in ("'", '"', "'''", '"""') or (mark == "lambda" and not depth):
            break
        elif mark == "," and not depth:
            commas, last = commas + 1, token.end()
        elif mark == "=" and not depth:
            # Only *arguments can follow a keyword, and those are not counted anywhere.
            return commas
    return MANY

"""Searches of a file's text, for the prefilter. Most models name `Dropout`, and parsing all would be slow."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple

MANY = 1000  # arguments, where they cannot be counted

_ONLY_WORDS = re.sub(rb"\W", b" ", bytes(range(256)))  # a table for bytes.translate
_OPTION = re.compile(r"-[-o]([\w.-]+)")
_AFTER_ESCAPE = re.compile(r"\\n(\w+)")
_BOUNDARY = re.compile(r"\b")
_LOOK_BACK, _LONGEST_CALL, _MAX_SPELLINGS = 200, 4000, 20
_TOKEN = re.compile(
    r"""[()\[\]{},]|#.*|'''|\"\"\"|'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|['"]|(?<![=!<>:])=(?!=)|\blambda\b"""
)
_COMMENT_LINE = re.compile(r"[ \t]*# (?!.*(?: ; |{|\"\"\"|'''))")
_NO_WORD = re.compile(r"(?!\w| (?!(?:as|if|else|for|async|import|from|in|is|not|and|or)\b)[A-Za-z])")
_CALL = re.compile(r"[\s\\)]*\(")
_AS_VALUE = re.compile(r"""\s+as\s+(\w+)|(?=[ \t]*(?:[\n#;)]|\Z|if\b|["']\)))""")
_AS_CLASS = re.compile(rf"{_AS_VALUE.pattern}|(?=,|\.__init__)")
_KEYWORD = re.compile(r"(?:\s|#.*\n)*(\w*)")
_EMPTY = re.compile(r"(?:\s|#.*\n)*\)")
_SUBCLASS = re.compile(r"\bclass\s+(\w+)\s*\(\s*[\w.]*\Z")
_ASSIGNMENT = re.compile(
    r"""\s*((?:[\w.]+\s*(?::[^=]+)?=\s*)+)(?:.*\belse\s+)?\(?(?:getattr\([\w.]+, *["'])?[\w.]*"""
)
_TARGET = re.compile(r"(\w+)\s*(?::[^=]+)?=")


class CallSite(NamedTuple):
    """What looks like a call. It may stand in a comment, or be a definition."""

    owner: str  # the end of the text before the name, without blanks
    positional: int  # at least as many as there are
    keywords: set[str] | None  # None if the call could not be read to its end


@lru_cache(1)  # for the prefilter, and then for the rules
def words_of(text: str) -> frozenset[str]:
    # In `--schedule-mode`, `-oGlobal.seed` and "a\nFLAGS_b" an identifier is no word by itself.
    words = " ".join([text, *_AFTER_ESCAPE.findall(text), " ".join(_OPTION.findall(text)).replace("-", "_")])
    return frozenset(words.encode("ascii", "replace").translate(_ONLY_WORDS).decode().split())


def is_outside_prose(text: str, word: str, is_python: bool) -> bool:
    """Whether it is anywhere but on comment lines, and in sentences."""
    # No word can follow a name in Python, or a config's section such as `Global`.
    is_name = is_python or (word.istitle() and word.isalpha())
    for spelling in {word, word.replace("_", "-")}:  # as an option
        for line in _lines_with(text, spelling):
            if not _COMMENT_LINE.match(line) and (not is_name or _is_name_in(line, word)):
                return True
    return False


def _is_name_in(line: str, word: str) -> bool:
    return any(_NO_WORD.match(rest) for rest in line.split(word)[1:])


def _lines_with(text: str, word: str) -> Iterator[str]:
    end = 0
    while (start := text.find(word, end)) >= 0:
        end = text.find("\n", start) % (len(text) + 1)
        yield text[text.rfind("\n", 0, start) + 1 : end].replace("\\n", " ; ")


def occurrences(text: str, name: str, following: re.Pattern[str]) -> Iterator[re.Match[str]]:
    """What follows each occurrence of a word. A whole pattern for each word would take long to compile."""
    return filter(None, map(partial(following.match, text), _ends_of(text, name)))


@lru_cache(64)  # a word is searched as a value and as a call, for the prefilter and then for the rules
def _ends_of(text: str, word: str) -> list[int]:
    ends, end = [], -1
    while (start := text.find(word, end + 1)) >= 0:
        end = start + len(word)
        if _BOUNDARY.match(text, end) and _BOUNDARY.match(text, start):
            ends.append(end)
    return ends


def before(match: re.Match[str], name: str, length: int) -> str:
    """The text before an occurrence."""
    start = match.start() - len(name)
    return match.string[max(0, start - length) : start]


def aliases(text: str, name: str) -> set[str]:
    """The names that a file may give to a function or class, by imports, assignments and subclasses."""
    waiting, names = [name], set[str]()
    for known in waiting:
        new = set(_other_names(text, known)) - names
        names |= new
        waiting += new if len(names) < _MAX_SPELLINGS else ()
    return names


def _other_names(text: str, name: str) -> Iterable[str]:
    for match in occurrences(text, name, _AS_CLASS if name[0].isupper() else _AS_VALUE):
        head = before(match, name, _LOOK_BACK)
        if match[1]:
            yield match[1]
        elif text.startswith(".", match.end()):
            yield "__init__"
        elif match.re is _AS_CLASS and "class" in head and (subclass := _SUBCLASS.search(head)):
            yield from (subclass[1], "__init__")
        elif "=" in (line := head.rpartition("\n")[2]) and (assignment := _ASSIGNMENT.fullmatch(line)):
            yield from _TARGET.findall(assignment[1])


def call_sites(text: str, name: str) -> Iterator[CallSite]:
    for match in occurrences(text, name, _CALL):
        yield CallSite(before(match, name, 40).rstrip(" \t\n\\"), *_arguments(text, match.end()))


def _arguments(text: str, start: int) -> tuple[int, set[str] | None]:
    depth, commas, last = 0, 0, start
    keywords: set[str] = set()
    for token in _TOKEN.finditer(text, start, start + _LONGEST_CALL):
        if (mark := token[0]) in "([{":
            depth += 1
        elif mark in ")]}" and (depth := depth - 1) < 0:
            return commas + (not _EMPTY.match(text, last)) - len(keywords), keywords
        elif mark in ("'", '"', "'''", '"""') or (mark == "lambda" and not depth):
            break
        elif mark == "," and not depth:
            commas, last = commas + 1, token.end()
        elif mark == "=" and not depth and (keyword := _KEYWORD.match(text, last)):
            keywords.add(keyword[1])
    return MANY, None

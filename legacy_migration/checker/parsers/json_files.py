"""JSON, with the comments and trailing commas that editors allow in their settings."""

import json
import re
from collections.abc import Collection

from legacy_migration.checker.parsers import settings
from legacy_migration.checker.parsers.documents import MAX_DEPTH, Document, Entry, Value, flattened
from legacy_migration.checker.parsers.edits import TreeChange
from legacy_migration.checker.parsers.parsed import ParsedFile
from legacy_migration.checker.parsers.text import Source, SourceError

# Unclosed strings and comments match too, so that no search starts again inside them.
_STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?'
_COMMENT = re.compile(rf"({_STRING})|//.*|/\*(?s:.*?)(?:\*/|\Z)")
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")
_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[\[\]{}]|[^\s,:\[\]{}]+')  # a string may span lines


def require_valid(source: Source) -> str:
    """The text as plain JSON of the same length. Data files have one value on each line."""
    text = source.text
    try:
        _decode(text)
    except SourceError:
        for pattern in _COMMENT, _TRAILING_COMMA:
            text = pattern.sub(lambda match: match[1] or " " * len(match[0]), text)
        _decode(text)
    return text


def parse(source: Source) -> ParsedFile:
    parsed = settings.read(source, [Document(source, root) for root in roots(source)], can_edit=True)
    parsed.prose += [match.span() for match in _COMMENT.finditer(source.text) if not match[1]]
    return parsed


def syntax(source: Source, changes: Collection[TreeChange]) -> list[object]:
    return flattened(roots(source), changes)


def roots(source: Source) -> list[Value]:
    """Python's parser gives no offsets, and tree-sitter's refuses 1e+5, NaN and trailing commas."""
    text = require_valid(source)
    top = Value(0, len(text), entries=[], is_list=True)
    opened, key = [top], None
    ends: list[tuple[list[Entry], int]] = []
    for token in _TOKEN.finditer(text):
        word, parent = token[0], opened[-1]
        assert parent.entries is not None
        if word in "]}":
            opened.pop().end = token.end()
            if parent.entries:  # a strict reader refuses a trailing comma
                parent.notation = "," in _COMMENT.sub("", source.text[parent.entries[-1].end : token.start()])
            entries, position = ends.pop()
            entries[position] = entries[position]._replace(end=token.end())
        elif key is None and not parent.is_list:
            key = token
        else:
            value = Value(*token.span())
            if word in "[{":
                value.entries, value.is_list, value.has_commas = [], word == "[", True
                opened.append(value)
                ends.append((parent.entries, len(parent.entries)))
                if len(ends) > MAX_DEPTH:
                    raise SourceError(f"it is nested more than {MAX_DEPTH} levels deep", token.start())
            else:
                value.text = json.loads(word, strict=False) if word[0] == '"' else word
                value.notation = word
            name = json.loads(key[0], strict=False) if key else str(len(parent.entries))
            parent.entries.append(Entry(name, (key or token).start(), token.end(), value))
            key = None
    return [entry.value for entry in top.entries or ()]


def _decode(text: str) -> None:
    decoder, blanks, done = json.JSONDecoder(strict=False, parse_int=str), re.compile(r"\s*"), 0
    try:
        while (match := blanks.match(text, done)) and match.end() < len(text):
            _, done = decoder.raw_decode(text, match.end())
    except json.JSONDecodeError as error:
        raise SourceError(f"its JSON is not valid ({error.msg})", error.pos) from None

"""A command's `--name value` and `-o a.b=c`, as a document that inherits from its `-c` config."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from legacy_migration.checker.parsers.documents import MAX_DEPTH, Document, Entry, Value
from legacy_migration.checker.parsers.edits import Span
from legacy_migration.checker.parsers.text import Source

_OVERRIDE = re.compile(r"(?:--override=|-o=?)?(\w+(?:\.\w+)+|\w*schedule_mode)=(.*)")
_OPTION = re.compile(r"(?:--(\w[\w.-]*)|-(c))(?:=(.*))?")
_BASES = {"c": "_base_", "config": "_base_"}


def documents(source: Source, words: Sequence[Span]) -> list[Document]:
    root = Value(words[0][0], words[-1][1], entries=[])
    branches = {"": root}
    for (start, end), name, text in _options(source, words):
        if name.count(".") >= MAX_DEPTH:
            continue
        value = Value(start, end, None if re.search("[$`]", text) else text)
        while True:
            above, _, key = name.rpartition(".")
            is_known = above in branches
            entries = branches.setdefault(above, Value(start, end, entries=[])).entries
            assert entries is not None
            entries.append(Entry(key, start, end, value))
            if is_known:
                break
            name, value = above, branches[above]
    return [Document(source, root, is_command=True)] if root.entries else []


def _options(source: Source, words: Sequence[Span]) -> Iterator[tuple[Span, str, str]]:
    texts = [re.sub("[\"']", "", source.text[start:end]) for start, end in words]
    for span, previous, (text, following) in zip(words, ["", *texts], pairwise([*texts, "-"]), strict=False):
        if (match := _OVERRIDE.fullmatch(text)) or (
            previous in ("-o", "--override") and (match := re.fullmatch(r"(\w+)=(.*)", text))
        ):
            yield span, match[1], match[2]
        elif match := _OPTION.fullmatch(text):
            name = (match[1] or match[2]).replace("-", "_")
            value = match[3] if match[3] is not None else "true" if following.startswith("-") else following
            yield span, _BASES.get(name, name), value

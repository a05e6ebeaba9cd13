"""A file's changes as a unified diff.

The edits tell which lines stay. difflib has to search for them, and among repeated lines, as in a list of
similar jobs, it either shows unchanged lines as changed or takes more than quadratic time.
"""

import io
import os
import re
from bisect import bisect_left
from collections.abc import Iterator
from difflib import SequenceMatcher
from functools import cached_property
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple

from legacy_migration.checker import parsers
from legacy_migration.checker.output.redaction import HIDDEN, Redaction
from legacy_migration.checker.parsers.edits import FileChange, Span
from legacy_migration.checker.parsers.notebook_source import Notebook, Piece
from legacy_migration.checker.parsers.text import Source

_CONTEXT = 3
_AROUND_CODE = re.compile(r'[\s,\[\]{}]*(?:"source":[\s\[\]]*)?')


class _Block(NamedTuple):
    """Adjacent lines that change, by their indexes."""

    old: range
    new: range


class _Hunk(NamedTuple):
    """Blocks that share their context, and the old lines that they span with it."""

    blocks: list[_Block]
    start: int
    end: int


class Diff:
    """A diff's lines, in the file's own encoding so that `patch` takes them. UTF-16 is shown as UTF-8."""

    def __init__(self, change: FileChange, redact: bool = False) -> None:
        self.path = change.after.path
        lines = _NotebookLines if isinstance(change.before, Notebook) else _Lines
        self._old, self._new = lines(change.before, redact), lines(change.after, redact)
        old, new = self._old.content, self._new.content
        origins = _matched(old, new) if lines is _NotebookLines else change.line_origins
        # Each line is compared, so the diff is right even where a lone CR shifts the count of lines.
        kept = [
            (origin, index)
            for index, (line, origin) in enumerate(zip(new, origins, strict=False))
            if origin is not None and origin < len(old) and old[origin] == line
        ]
        gaps = (
            _Block(range(before[0] + 1, after[0]), range(before[1] + 1, after[1]))
            for before, after in pairwise([(-1, -1), *kept, (len(old), len(new))])
        )
        self._blocks = [gap for gap in gaps if gap.old or gap.new]

    @property
    def hides_changes(self) -> bool:
        return not all(map(self._is_shown, self._blocks))

    @property
    def lacks_context(self) -> bool:
        """Git takes a hunk without a line after its last change to end the file."""
        return any(hunk.blocks[-1].old.stop == hunk.end < len(self._old.content) for hunk in self._hunks)

    def __iter__(self) -> Iterator[bytes]:
        name = os.fsencode(self.path)
        name += b"\t" * (b" " in name)  # or patch takes the name to end at the blank
        yield b"--- %b\n+++ %b\n" % (name, name)
        for blocks, start, end in self._hunks:
            new_start = start + blocks[0].new.start - blocks[0].old.start
            new_end = end + blocks[-1].new.stop - blocks[-1].old.stop
            yield b"@@ -%b +%b @@\n" % (_range(start, end), _range(new_start, new_end))
            for block in blocks:
                is_shown = self._is_shown(block)  # the new lines have no value that the old ones lack
                yield from self._old.marked(b" ", range(start, block.old.start))
                yield from self._old.marked(b"-", block.old, is_shown)
                yield from self._new.marked(b"+", block.new, is_shown)
                start = block.old.stop
            yield from self._old.marked(b" ", range(start, end))

    def _is_shown(self, block: _Block) -> bool:
        return all(self._old.is_harmless(index, with_prose=True) for index in block.old)

    @cached_property
    def _hunks(self) -> list[_Hunk]:
        """A hunk's context stops at a line that may hold a secret."""
        old, size = self._old, len(self._old.content)
        groups: list[list[_Block]] = []
        for block in self._blocks:
            gap = range(groups[-1][-1].old.stop, block.old.start) if groups else None
            if gap is not None and len(gap) <= 2 * _CONTEXT and old.count_after(gap) == len(gap):
                groups[-1].append(block)
            else:
                groups.append([block])
        hunks, done = [], 0
        for group in groups:
            start, end = group[0].old.start, group[-1].old.stop
            trailing = old.count_after(range(end, min(size, end + _CONTEXT)))
            # With less context after it than before it, patch too takes a hunk to end the file.
            room = _CONTEXT if end + trailing == size else trailing
            above = reversed(range(max(done, start - room), start))
            leading = len(list(takewhile(old.is_harmless, above)))
            hunks.append(_Hunk(group, start - leading, done := end + trailing))
        return hunks


class _Lines:
    """The lines of one side of a diff, and which of them may be shown."""

    def __init__(self, source: Source, redact: bool) -> None:
        self._source, self._redact = source, redact
        self._stored = stored = source.stored if isinstance(source, Notebook) else source
        content = stored.text_with_crs.encode() if b"\0" in stored.content else stored.content
        self.content = io.BytesIO(content).readlines()

    def is_harmless(self, index: int, with_prose: bool = False) -> bool:
        return not self._redact or self._redaction.is_harmless(self._spans[index], with_prose)

    def count_after(self, following: range) -> int:
        """How many of the lines after a change can be context. Git needs the first."""
        harmless = takewhile(lambda index: self.is_harmless(index, index == following.start), following)
        return len(list(harmless))

    def marked(self, mark: bytes, indexes: range, is_shown: bool = True) -> Iterator[bytes]:
        for index in indexes:
            line = self.content[index]
            if not is_shown:
                line = f"{self._redacted(index)}\n".encode()
            yield mark + line + (b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n")

    def _redacted(self, index: int) -> str:
        return self._redaction.redacted(self._spans[index])

    @cached_property
    def _redaction(self) -> Redaction:
        return Redaction(parsers.parse(self._source))

    @cached_property
    def _spans(self) -> list[Span]:
        starts = accumulate((len(line) + 1 for line in self._stored.text_with_crs.split("\n")), initial=0)
        return [(start, following - 1) for start, following in pairwise(starts)]


class _NotebookLines(_Lines):
    """The lines of a notebook's JSON. Only those that hold nothing but code are judged as code."""

    _source: Notebook

    def is_harmless(self, index: int, with_prose: bool = False) -> bool:
        if not self._redact:
            return True
        pieces, (start, end) = self._pieces(index), self._spans[index]
        edges = [start, *(edge for piece in pieces for edge in piece.stored), end]
        around = (self._stored.text[first:last] for first, last in zip(edges[::2], edges[1::2], strict=True))
        return all(map(_AROUND_CODE.fullmatch, around)) and all(
            self._redaction.is_harmless(piece.span, with_prose) for piece in pieces
        )

    def _redacted(self, index: int) -> str:
        pieces = self._pieces(index)
        return self._redaction.redacted(pieces[0].span).rstrip() if len(pieces) == 1 else HIDDEN

    def _pieces(self, index: int) -> list[Piece]:
        pieces = self._source.pieces
        first, last = (
            bisect_left(pieces, at, key=lambda piece: piece.stored[0]) for at in self._spans[index]
        )
        return pieces[first:last]


def _matched(old: list[bytes], new: list[bytes]) -> list[int | None]:
    """For each new line, the index of the old one. A notebook's edits are of its code, not of these lines."""
    origins: list[int | None] = [None] * len(new)
    for old_start, new_start, size in SequenceMatcher(None, old, new).get_matching_blocks():
        origins[new_start : new_start + size] = range(old_start, old_start + size)
    return origins


def _range(start: int, end: int) -> bytes:
    return b"%d,%d" % (start + (end > start), end - start)

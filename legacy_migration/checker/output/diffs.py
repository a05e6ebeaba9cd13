"""A file's changes as a unified diff.

The edits tell which lines stay. difflib has to search for them, and among repeated lines, as in a list of
similar jobs, it either shows unchanged lines as changed or takes more than quadratic time.
"""

import io
import os
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple

from legacy_migration.checker import parsers
from legacy_migration.checker.output.redaction import Redaction
from legacy_migration.checker.parsers.edits import FileChange, Span
from legacy_migration.checker.parsers.text import Source

_CONTEXT = 3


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
        self._old, self._new = _Lines(change.before, redact), _Lines(change.after, redact)
        old, new = self._old.content, self._new.content
        # Each line is compared, so the diff is right even where a lone CR shifts the count of lines.
        kept = [
            (origin, index)
            for index, (line, origin) in enumerate(zip(new, change.line_origins, strict=False))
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
        content = source.text_with_crs.encode() if b"\0" in source.content else source.content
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
                line = f"{self._redaction.redacted(self._spans[index])}\n".encode()
            yield mark + line + (b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n")

    @cached_property
    def _redaction(self) -> Redaction:
        return Redaction(parsers.parse(self._source))

    @cached_property
    def _spans(self) -> list[Span]:
        starts = accumulate((len(line) + 1 for line in self._source.text_with_crs.split("\n")), initial=0)
        return [(start, following - 1) for start, following in pairwise(starts)]


def _range(start: int, end: int) -> bytes:
    return b"%d,%d" % (start + (end > start), end - start)

"""A file's changes as a unified diff. The edits tell which lines stay, so nothing is searched for."""

import io
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

from legacy_migration import sources
from legacy_migration.redaction import Redaction
from legacy_migration.sources.removal import Span
from legacy_migration.sources.text import Edit, Source

_CONTEXT = 3


class Round(NamedTuple):
    before: Source
    edits: Sequence[Edit]  # in the order of the text


class _Block(NamedTuple):
    """Lines that change, by their indexes."""

    old: range
    new: range


def unified(rounds: Sequence[Round], after: Source, redact: bool = False) -> "Diff":
    old, new = _Lines(rounds[0].before, redact), _Lines(after, redact)
    return Diff(after.path, old, new, _changed_blocks(old.content, new.content, _origins(rounds)))


class Diff:
    """In the file's own bytes, so that `patch` takes it. UTF-16 is shown as UTF-8."""

    def __init__(self, path: Path, old: "_Lines", new: "_Lines", blocks: list[_Block]) -> None:
        self.path, self._old, self._new, self._blocks = path, old, new, blocks

    @property
    def hides_changes(self) -> bool:
        return not all(map(self._is_shown, self._blocks))

    @property
    def lacks_context(self) -> bool:
        """Git takes a hunk without a line after it to end the file."""
        return any(hunk[-1].old.stop == end < len(self._old.content) for hunk, _, end in self._hunks)

    def __iter__(self) -> Iterator[bytes]:
        name = os.fsencode(self.path)
        name += b"\t" * (b" " in name)  # or patch takes the name to end at the blank
        yield b"--- %b\n+++ %b\n" % (name, name)
        for hunk, start, end in self._hunks:
            first, last = hunk[0], hunk[-1]
            new_start, new_end = (
                start + first.new.start - first.old.start,
                end + last.new.stop - last.old.stop,
            )
            yield b"@@ -%b +%b @@\n" % (_range(start, end), _range(new_start, new_end))
            for block in hunk:
                # The new lines have nothing from the file that the old ones lack.
                is_shown = self._is_shown(block)
                yield from self._old.marked(b" ", range(start, block.old.start))
                yield from self._old.marked(b"-", block.old, is_shown)
                yield from self._new.marked(b"+", block.new, is_shown)
                start = block.old.stop
            yield from self._old.marked(b" ", range(start, end))

    def _is_shown(self, block: _Block) -> bool:
        return all(self._old.is_harmless(index, with_prose=True) for index in block.old)

    @cached_property
    def _hunks(self) -> list[tuple[list[_Block], int, int]]:
        """Each with the old lines that it spans. Its context stops at a line that may hold a secret."""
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
            hunks.append((group, start - leading, done := end + trailing))
        return hunks


class _Lines:
    def __init__(self, source: Source, redact: bool) -> None:
        self._source, self._redact = source, redact
        self.content = io.BytesIO(
            source.text_with_crs.encode() if b"\0" in source.content else source.content
        ).readlines()

    def is_harmless(self, index: int, with_prose: bool = False) -> bool:
        return not self._redact or self._redaction.is_harmless(self._spans[index], with_prose)

    def count_after(self, following: range) -> int:
        """How many of the lines after a change can be context. Git needs the first."""
        return len(
            list(takewhile(lambda index: self.is_harmless(index, index == following.start), following))
        )

    def marked(self, mark: bytes, indexes: range, is_shown: bool = True) -> Iterator[bytes]:
        for index in indexes:
            line = (
                self.content[index]
                if is_shown
                else f"{self._redaction.redacted(self._spans[index])}\n".encode()
            )
            yield mark + line + (b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n")

    @cached_property
    def _redaction(self) -> Redaction:
        return Redaction(sources.parse(self._source))

    @cached_property
    def _spans(self) -> list[Span]:
        starts = accumulate((len(line) + 1 for line in self._source.text_with_crs.split("\n")), initial=0)
        return [(start, following - 1) for start, following in pairwise(starts)]


def _origins(rounds: Sequence[Round]) -> Sequence[int | None]:
    """For each line of the result, the line that it was at first."""
    origins: Sequence[int | None] = range(rounds[0].before.text.count("\n") + 1)
    for source, edits in rounds:
        lines: list[int | None] = []
        done = 0
        for edit in edits:
            first, last = source.line_number(edit.start), source.line_number(edit.end)
            lines += origins[done:first]
            if last > first and edit.end == source.start_of_line(last):  # whole lines went
                lines[-1] = origins[last - 1]
            lines += [None] * edit.text.count("\n")
            done = last
        origins = [*lines, *origins[done:]]
    return origins


def _changed_blocks(old: list[bytes], new: list[bytes], origins: Sequence[int | None]) -> list[_Block]:
    """Each line is compared, so the diff is right even where a lone CR shifts the count of lines."""
    kept = [
        (origin, at)
        for at, (line, origin) in enumerate(zip(new, origins, strict=False))
        if origin is not None and origin < len(old) and old[origin] == line
    ]
    gaps = (
        _Block(range(old_before + 1, old_after), range(new_before + 1, new_after))
        for (old_before, new_before), (old_after, new_after) in pairwise(
            [(-1, -1), *kept, (len(old), len(new))]
        )
    )
    return [gap for gap in gaps if gap.old or gap.new]


def _range(start: int, end: int) -> bytes:
    return b"%d,%d" % (start + (end > start), end - start)

"""A file's changes as a unified diff. The edits tell which lines stay, so nothing is searched for."""

import io
import os
from collections.abc import Iterator, Sequence
from difflib import Match, SequenceMatcher
from typing import NamedTuple

from legacy_migration.sources.text import Edit, Source


class Round(NamedTuple):
    before: Source
    edits: Sequence[Edit]  # in the order of the text


def unified(rounds: Sequence[Round], after: Source) -> Iterator[bytes]:
    """In the file's own bytes, so that `patch` takes it. UTF-16 is shown as UTF-8."""
    before = rounds[0].before
    old, new = (
        io.BytesIO(one.text.encode() if b"\0" in one.content else one.content).readlines()
        for one in (before, after)
    )
    name = os.fsencode(before.path)
    name += b"\t" * (b" " in name)  # or patch takes the name to end at the blank
    yield b"--- %b\n+++ %b\n" % (name, name)
    for hunk in _Known(_runs(old, new, _origins(rounds))).get_grouped_opcodes():
        yield b"@@ -%b +%b @@\n" % (_range(hunk[0][1], hunk[-1][2]), _range(hunk[0][3], hunk[-1][4]))
        for kind, old_start, old_end, new_start, new_end in hunk:
            yield from _marked(b" " if kind == "equal" else b"-", old[old_start:old_end])
            if kind != "equal":
                yield from _marked(b"+", new[new_start:new_end])


class _Known(SequenceMatcher):  # type: ignore[type-arg]
    """Difflib only forms the hunks: its search is quadratic where lines repeat."""

    def __init__(self, runs: list[Match]) -> None:
        super().__init__()
        self._runs = runs

    def get_matching_blocks(self) -> list[Match]:
        return self._runs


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


def _runs(old: list[bytes], new: list[bytes], origins: Sequence[int | None]) -> list[Match]:
    """Each line is compared, so the diff is right even where a lone CR shifts the count of lines."""
    runs = [[0, 0, 0]]
    for at, (line, origin) in enumerate(zip(new, origins, strict=False)):
        if origin is not None and origin < len(old) and old[origin] == line:
            old_start, new_start, size = runs[-1]
            if (old_start + size, new_start + size) == (origin, at):
                runs[-1][2] += 1
            else:
                runs.append([origin, at, 1])
    return [*(Match(*one) for one in runs), Match(len(old), len(new), 0)]


def _range(start: int, end: int) -> bytes:
    return b"%d,%d" % (start + (end > start), end - start)


def _marked(mark: bytes, lines: list[bytes]) -> Iterator[bytes]:
    for line in lines:
        yield mark + line + (b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n")

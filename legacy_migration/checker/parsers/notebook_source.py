"""A Jupyter notebook as one text of its code cells, and the way back to its JSON."""

import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from legacy_migration.checker.parsers import json_files, magics
from legacy_migration.checker.parsers.documents import Value
from legacy_migration.checker.parsers.edits import Span
from legacy_migration.checker.parsers.magics import CellCode, Magic
from legacy_migration.checker.parsers.text import Edit, Location, Source, SourceError, with_edits, with_lf

_SURROGATE = re.compile("[\ud800-\udfff]")


class _Cell(NamedTuple):
    """A code cell, by its offsets in the notebook's text."""

    number: int  # from 1, among cells of all kinds
    heading: int  # lines that the file does not have
    start: int
    end: int  # after a line end that the file does not have
    original: str


class Piece(NamedTuple):
    """A string of a cell's source, mostly one line: where it is in the JSON, and where in the text."""

    stored: Span
    span: Span


class Notebook(Source):
    """A source whose `text` is the code cells in their order, and whose `content` is the whole file."""

    def __init__(self, stored: Source) -> None:
        self.stored, self.path, self.content = stored, stored.path, stored.content
        self._cells: list[_Cell] = []
        parts, end = [], 0
        for number, original in _code_cells(stored.text):
            body = _SURROGATE.sub("\ufffd", with_lf(original + "\n"))
            # With these lines first, no cell's comment is a coding line.
            heading = "\nif 1:\n" if magics.is_indented(body) else "\n\n"
            start = end + len(heading)
            self._cells.append(_Cell(number, end, start, end := start + len(body), original))
            parts += [heading, body]
        self.text = self._original = "".join(parts)

    @cached_property
    def python(self) -> str:
        return "".join(code.python for code in self._codes)

    @cached_property
    def magics(self) -> list[Magic]:
        return [
            magic._replace(
                span=_moved(magic.span, cell.heading), argument=_moved(magic.argument, cell.heading)
            )
            for cell, code in zip(self._cells, self._codes, strict=True)
            for magic in code.magics
        ]

    @cached_property
    def not_python(self) -> Sequence[Span]:
        return [magic.span for magic in self.magics]

    @cached_property
    def failure(self) -> SourceError | None:
        """That of the first cell which is not valid."""
        for cell, code in zip(self._cells, self._codes, strict=True):
            if code.failure:
                return SourceError(str(code.failure), max(cell.start, cell.heading + code.failure.offset))
        return None

    @cached_property
    def pieces(self) -> list[Piece]:
        pieces = []
        for cell in self._cells:
            start, source = cell.start, self._stored_sources[cell.number]
            for string in [entry.value for entry in source.entries or ()] if source.is_list else [source]:
                end = min(cell.end, start + len(with_lf(string.text or "")))
                pieces.append(Piece((string.start, string.end), (start, end)))
                start = end
        return pieces

    def location(self, offset: int) -> Location:
        if not self._cells:
            return Location(1, 1)
        cell = self._cells[self._position(offset)]
        offset = min(max(offset, cell.start), cell.end - 1)
        line, column, *_ = super().location(offset)
        stored_line = 1
        with suppress(SourceError):  # outputs may be nested past the limit
            piece = self.pieces[bisect_right(self.pieces, offset, key=lambda piece: piece.span[0]) - 1]
            stored_line = self.stored.line_number(piece.stored[0])
        return Location(line - self.line_number(cell.start) + 1, column, cell.number, stored_line)

    def edited(self, edits: Iterable[Edit]) -> "Notebook":
        """Only the strings of the lines that change are written anew."""
        if self.failure:
            raise SourceError("a cell of the notebook could not be checked")
        by_cell = defaultdict(list)
        for edit in edits:
            by_cell[self._position(edit.start)].append(edit)
        stored_edits = []
        for position, cell_edits in by_cell.items():
            cell = self._cells[position]
            if self._codes[position].is_separate:
                raise SourceError("its cell does not share the notebook's names")
            moved = [Edit(*_moved(edit[:2], -cell.start), edit.text) for edit in cell_edits]
            new = with_edits(cell.original + "\n", moved)
            if magics.has_empty_body(with_lf(new)):
                raise SourceError("it would leave the cell's magic without a body")
            stored = self._stored_sources[cell.number]
            written = self._as_stored(re.sub(r"\r?\n\Z", "", new), stored)
            stored_edits.append(Edit(stored.start, stored.end, written))
        return Notebook(self.stored.edited(stored_edits))

    def _as_stored(self, cell: str, old: Value) -> str:
        """A cell's source as JSON, laid out and escaped as the old one."""
        text = self.stored.text
        escapes = text[old.start : old.end].isascii() or bool(_SURROGATE.search(cell))
        if not old.entries:
            return json.dumps(cell, ensure_ascii=escapes)
        strings = [entry.value for entry in old.entries]
        written = {string.text: text[string.start : string.end] for string in strings}
        lines = re.findall(r".*\n|.+", cell)
        opening, closing = text[old.start : strings[0].start], text[strings[-1].end : old.end]
        comma = text[strings[0].end : strings[1].start] if strings[1:] else "," + opening[1:]
        items = [written.get(line) or json.dumps(line, ensure_ascii=escapes) for line in lines]
        return opening + comma.join(items) + closing if items else "[]"

    def _position(self, offset: int) -> int:
        return bisect_right(self._cells, offset, key=lambda cell: cell.heading) - 1

    @cached_property
    def _codes(self) -> list[CellCode]:
        return [
            magics.read_cell(self.text[cell.heading : cell.end], cell.start - cell.heading)
            for cell in self._cells
        ]

    @cached_property
    def _stored_sources(self) -> dict[int, Value]:
        cells = json_files.roots(self.stored)[0].fields["cells"].value.entries or []
        return {cell.number: cells[cell.number - 1].value.fields["source"].value for cell in self._cells}


def _moved(span: Span, distance: int) -> Span:
    return span[0] + distance, span[1] + distance


def _code_cells(text: str) -> list[tuple[int, str]]:
    """Jupyter itself leaves a new notebook's file empty for a moment, and a kernel may be for R."""
    try:
        notebook = json.loads(text, strict=False, parse_int=float) if text.strip() else {"cells": []}
    except json.JSONDecodeError as error:
        raise SourceError(f"its JSON is not valid ({error.msg})", error.pos) from None
    except RecursionError:
        raise SourceError("it is nested too deeply") from None
    if not isinstance(cells := _field(notebook, "cells"), list):
        raise SourceError("it has no list of cells, as a notebook of format 4 has")
    metadata = _field(notebook, "metadata")
    language = _field(metadata, "kernelspec", "language") or _field(metadata, "language_info", "name")
    code_cells = []
    for number, cell in enumerate(cells if "python" in str(language or "python").lower() else (), 1):
        if _field(cell, "cell_type") not in ("markdown", "raw"):
            source = _field(cell, "source")
            lines = source if isinstance(source, list) else [source]
            if not all(isinstance(line, str) for line in lines):
                raise SourceError(f"the source of its cell {number} is not text")
            code_cells.append((number, "".join(lines)))
    return code_cells


def _field(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value

"""A user's file as text, and the way back to its bytes."""

import math
import os
import re
import stat
import sys
import tokenize
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_bytes

MAX_BYTES = 5_000_000
MAX_NOTEBOOK_BYTES = 100_000_000  # most of it is outputs

# In order of preference: the library's own ranking takes half of all GBK code for cp1252.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "gb18030", "cp1252"]  # GB18030 includes GBK


class SourceError(Exception):
    """Why a file cannot be checked or fixed, and where in it."""

    def __init__(self, cause: str, offset: int = 0) -> None:
        super().__init__(cause)
        self.offset = offset


class Edit(NamedTuple):
    """A replacement for a span of a file's text."""

    start: int
    end: int
    text: str = ""


class Location(NamedTuple):
    """A line and a column, from 1. In a notebook they count within a cell."""

    line: int
    column: int
    cell: int | None = None
    stored_line: int | None = None  # of the notebook's JSON

    def in_file(self, path: object) -> str:
        return f"{path}:cell {self.cell}:{self.line}" if self.cell else f"{path}:{self.line}"


class Source:
    """A file's bytes and text. All offsets are into `text`, whose lines end in LF whatever the file's do."""

    def __init__(self, path: Path, content: bytes) -> None:
        self.path, self.content = path, content
        is_python = path.suffix.lower() in (".py", ".pyw", "")
        self._encoding = (is_python and _coding_line(content)) or _encoding_of(content)
        try:
            decoded = content.decode(self._encoding)
        except (UnicodeError, LookupError):
            raise SourceError(f"it is not in {self._encoding}, as its coding line says") from None
        self._bom = "\ufeff" if decoded.startswith("\ufeff") else ""
        self._original = decoded.removeprefix(self._bom)
        self.text = with_lf(self._original)

    @classmethod
    def read(cls, path: Path) -> "Source":
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise SourceError("it is not a regular file")
            if status.st_size > (limit := MAX_NOTEBOOK_BYTES if path.suffix == ".ipynb" else MAX_BYTES):
                raise SourceError(f"it is larger than {limit // 1_000_000} MB")
            return cls(path, path.read_bytes())
        except OSError as error:
            raise SourceError(f"it cannot be read ({error.strerror})") from None

    def line_number(self, offset: int) -> int:
        return bisect_right(self._line_starts, offset)

    def location(self, offset: int) -> Location:
        return Location(self.line_number(offset), offset - self.line_around(offset)[0] + 1)

    def describe(self, offset: int) -> str:
        """The file and the line, for a message about another file."""
        return self.location(offset).in_file(os.path.relpath(real_path(self.path)))

    def start_of_line(self, number: int) -> int:
        return self._line_starts[number - 1] if number <= len(self._line_starts) else len(self.text)

    def line_around(self, offset: int) -> tuple[int, int]:
        """The span of the offset's line, without its line end."""
        number = self.line_number(offset)
        is_last = number == len(self._line_starts)
        return self.start_of_line(number), len(self.text) if is_last else self._line_starts[number] - 1

    def outside_comments(self, words: re.Pattern[str]) -> Iterator[re.Match[str]]:
        """A search without a parser, to which a comment is the rest of a line after a blank and #."""
        pattern = rf"(?P<comment>(?<!\S)#(?!SBATCH|PBS|BSUB|\$ -).*)|{words.pattern}"
        return (match for match in re.finditer(pattern, self.text) if not match["comment"])

    def edited(self, edits: Iterable[Edit]) -> "Source":
        """The edits must not overlap. All other bytes stay, and new lines end as their neighbor does."""
        if (self._bom + self._original).encode(self._encoding) != self.content:
            raise SourceError(f"it would not be written back unchanged as {self._encoding}")
        return Source(self.path, (self._bom + with_edits(self._original, edits)).encode(self._encoding))

    @cached_property
    def python(self) -> str:
        """What Python's parser gets of the text, at the same offsets."""
        return self.text

    @cached_property
    def not_python(self) -> Sequence[tuple[int, int]]:
        """The spans that `python` leaves blank, in order."""
        return ()

    @cached_property
    def text_with_crs(self) -> str:
        """The text with its lone CRs, at the same offsets, for programs to which they end no line."""
        return self._original.replace("\r\n", "\n")

    @cached_property
    def names_paddle(self) -> bool:
        return "paddle" in self.text.lower()

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text))]


def with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def with_edits(original: str, edits: Iterable[Edit]) -> str:
    """The edits' offsets are into `with_lf(original)`."""
    pairs = [match.start() - n for n, match in enumerate(re.finditer("\r\n", original))]
    pieces: list[str] = []
    done = 0
    for edit in sorted(edits):
        start, end = (offset + bisect_left(pairs, offset) for offset in edit[:2])
        text = edit.text
        if "\n" in text:
            newline = re.compile("\r\n|[\r\n]")
            near = newline.search(original, end) or newline.search(original)
            text = text.replace("\n", near[0] if near else "\n")
        pieces += original[done:start], text
        done = end
    return "".join(pieces) + original[done:]


def syntax_error(error: SyntaxError | ValueError, text: str) -> SourceError:
    """What Python's parser has raised for the text, at its offset."""
    number, column = (getattr(error, name, None) or 1 for name in ("lineno", "offset"))
    *before, line = text.split("\n")[:number]
    version = ".".join(map(str, sys.version_info[:2]))
    cause = f"it is not valid Python {version} ({getattr(error, 'msg', error)})"
    return SourceError(cause, sum(map(len, before)) + len(before) + min(len(line), max(0, column - 1)))


def real_path(path: Path) -> Path:
    """Unlike `Path.resolve`, it does not raise for a link that loops."""
    return Path(os.path.realpath(path))


def _encoding_of(content: bytes) -> str:
    """A codec that keeps the byte-order mark as a character, so that `fix` writes it back."""
    # No limit on the library's score for odd text, which banners and emoji exceed. So a small sample will do.
    matches = from_bytes(
        content,
        steps=1,
        chunk_size=64,
        threshold=math.inf,
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,
    )
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if match is None or "\0" in str(match)[:100]:
        raise SourceError("it is not text in a known encoding; save it as UTF-8")
    byte_order = "_le" if content.startswith(b"\xff") else "_be"
    return match.encoding + (byte_order if match.encoding in ("utf_16", "utf_32") else "")


def _coding_line(content: bytes) -> str | None:
    """The encoding that Python's coding line declares, unless it is the default."""
    try:
        encoding = tokenize.detect_encoding(iter(content[:1000].splitlines(keepends=True)).__next__)[0]
    except SyntaxError:
        return None
    return None if encoding.startswith("utf-8") else encoding

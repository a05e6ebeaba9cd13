"""A user's file as text, and the way back to its bytes."""

import codecs
import json
import re
import stat
import tokenize
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

MAX_BYTES = 5_000_000

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


class Unparsed(Exception):
    """Why a file cannot be checked, and where in it."""

    def __init__(self, cause: str, offset: int = 0) -> None:
        super().__init__(cause)
        self.offset = offset


class Edit(NamedTuple):
    start: int
    end: int
    text: str = ""


class Source:
    """All offsets are into `text`, whose lines end in LF whatever the file's do."""

    def __init__(self, path: Path, content: bytes) -> None:
        self.path, self.content = path, content
        self._bom = next(filter(content.startswith, _BOMS), b"")
        declared = _declared_encoding(content) if path.suffix.lower() in (".py", ".pyw", "") else None
        self._encoding, self._original = _decoded(content, self._bom, declared)
        self.text = self._original.replace("\r\n", "\n").replace("\r", "\n")

    @classmethod
    def read(cls, path: Path) -> "Source":
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise Unparsed("it is not a regular file")
            if status.st_size > MAX_BYTES:
                raise Unparsed(f"it is larger than {MAX_BYTES // 1_000_000} MB")
            return cls(path, path.read_bytes())
        except OSError as error:
            raise Unparsed(f"it cannot be read ({error.strerror})") from None

    def line_number(self, offset: int) -> int:
        return bisect_right(self._line_starts, offset)

    def start_of_line(self, number: int) -> int:
        return self._line_starts[number - 1] if number <= len(self._line_starts) else len(self.text)

    def line_around(self, offset: int) -> tuple[int, int]:
        """Its span, without the line end."""
        number = self.line_number(offset)
        is_last = number == len(self._line_starts)
        return self.start_of_line(number), len(self.text) if is_last else self._line_starts[number] - 1

    def outside_comments(self, words: re.Pattern[str]) -> Iterator[re.Match[str]]:
        """A search without a parser, to which a comment is the rest of a line after a blank and #."""
        for found in re.finditer(
            rf"(?P<comment>(?<!\S)#(?!SBATCH|PBS|BSUB|\$ -).*)|{words.pattern}", self.text
        ):
            if not found["comment"]:
                yield found

    def edited(self, edits: Iterable[Edit]) -> "Source":
        """The edits must not overlap. All other bytes stay, and new lines end as their neighbour does."""
        if self._bom + self._original.encode(self._encoding) != self.content:
            raise Unparsed(f"it would not be written back unchanged as {self._encoding}")
        pairs = [found.start() - n for n, found in enumerate(re.finditer("\r\n", self._original))]
        pieces: list[str] = []
        done = 0
        for edit in sorted(edits):
            start, end = (offset + bisect_left(pairs, offset) for offset in edit[:2])
            text = edit.text
            if "\n" in text:
                newline = re.compile("\r\n|[\r\n]")
                near = newline.search(self._original, end) or newline.search(self._original)
                text = text.replace("\n", near[0] if near else "\n")
            pieces += self._original[done:start], text
            done = end
        return Source(self.path, self._bom + "".join([*pieces, self._original[done:]]).encode(self._encoding))

    @cached_property
    def text_with_crs(self) -> str:
        """With the same offsets, for the programs to which a lone CR ends no line."""
        return self._original.replace("\r\n", "\n")

    @cached_property
    def names_paddle(self) -> bool:
        return "paddle" in self.text.lower()

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(found.end() for found in re.finditer("\n", self.text))]


def _declared_encoding(content: bytes) -> str | None:
    """That of Python's coding line, unless it is the default."""
    try:
        encoding = tokenize.detect_encoding(iter(content[:1000].splitlines(keepends=True)).__next__)[0]
    except SyntaxError:
        return None
    return None if encoding == "utf-8" else encoding


def _decoded(content: bytes, bom: bytes, declared: str | None) -> tuple[str, str]:
    """GB18030 includes GBK. Latin-1 takes any bytes, and keeps the ASCII that the rules look for."""
    for encoding in _BOMS.get(bom) or declared or json.detect_encoding(content), "gb18030":
        try:
            return encoding, content[len(bom) :].decode(encoding)
        except (UnicodeError, LookupError):
            continue
    return "latin-1", content[len(bom) :].decode("latin-1")

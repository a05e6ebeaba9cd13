"""What the commands share: their output, their exit statuses and the reading of a count."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any, TextIO

from paddle_ucx.errors import ExplainedError, UcxError

FINE, FOUND, FAILED = 0, 1, 2


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def print_line(text: str, file: TextIO | None = None) -> None:
    """Names come from files, so their control characters must not reach the terminal."""
    if not text.isprintable():
        text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    print(text, file=file)


def print_table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    widths = [min(80, max(map(len, column))) for column in zip(*rows, strict=True)]
    for row in rows:
        print_line(indent + "  ".join(map(str.ljust, row, widths)).rstrip())


def print_json(value: dict[str, Any]) -> None:
    print(json.dumps(value, indent=2))


def error_fields(error: ExplainedError) -> dict[str, str]:
    return {"subject": error.subject, "cause": error.cause, "remedy": error.remedy}


def print_error(error: UcxError, as_json: bool) -> None:
    if as_json and isinstance(error, ExplainedError):
        print_json({"error": error_fields(error)})
    print_line(f"paddle-ucx: {error}", sys.stderr)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size_text(nbytes: float) -> str:
    for unit in "B", "kB", "MB", "GB":
        if nbytes < 1000:
            return f"{nbytes:.{0 if unit == 'B' else 1}f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"

"""What the commands share: their output, their exit statuses and the reading of a count."""

import argparse
import io
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TextIO

from paddle_ucx.errors import ExplainedError, UcxError

FINE, FOUND, FAILED = 0, 1, 2
STATUSES = "Exit status: 0 fine, 1 something found, 2 could not do the job."
_INTERRUPTED = 130


def guarded(program: str, command: Callable[[], int], as_json: bool) -> int:
    """Run a command and return its exit status. An error is printed as one line, without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = command()
        print(end="", flush=True)
    except UcxError as error:
        if as_json and isinstance(error, ExplainedError):
            print_json({"error": error_fields(error)})
        print_line(f"{program}: {error}", sys.stderr)
        return FAILED
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # which only means that a reader such as `head` has quit
            print_line(f"{program}: {error}", sys.stderr)
        # Python would complain again on its last flush.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status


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


def print_json(value: Mapping[str, object]) -> None:
    print(json.dumps(value, indent=2))


def error_fields(error: ExplainedError) -> dict[str, str]:
    return {"subject": error.subject, "cause": error.cause, "remedy": error.remedy}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size_text(nbytes: float) -> str:
    for unit in "B", "kB", "MB", "GB":
        if nbytes < 1000:
            return f"{nbytes:.{0 if unit == 'B' else 1}f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"

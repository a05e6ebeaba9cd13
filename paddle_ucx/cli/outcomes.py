"""What a check of `doctor` returns."""

from collections.abc import Callable
from typing import TypedDict

_MAX_DETAIL = 600


class _Verdict(TypedDict):
    """The fields that every `Outcome` has."""

    ok: bool
    detail: str


class Outcome(_Verdict, total=False):
    """The result of one check on one rank, as it appears in the JSON."""

    skipped: bool
    stack: list[str]  # of a check that crashed or hung
    operators: dict[str, "Outcome"]
    backend: str
    figures: dict[str, float]


# A check raises if it fails. A string is the detail of a success.
Check = Callable[..., Outcome | str]


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def attempt(check: Check, *arguments: str) -> Outcome:
    try:
        result = check(*arguments)
    except Exception as error:  # one fault must not hide the other checks' results
        return {"ok": False, "detail": in_one_line(error)[:_MAX_DETAIL]}
    return {"ok": True, "detail": result} if isinstance(result, str) else result


def in_one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def verdict(outcome: Outcome) -> str:
    word = "skipped" if outcome.get("skipped") else "ok" if outcome["ok"] else "FAILED"
    return f"{word}: {outcome['detail']}"

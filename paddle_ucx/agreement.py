"""Work that all ranks do at once, and that fails on all of them if it fails on one."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, TypeVar

from paddle_ucx import disk, errors, records
from paddle_ucx.backend import ranks, rendezvous
from paddle_ucx.errors import CheckpointError, ExplainedError, RankLostError, UnavailableError

Result = TypeVar("Result")

LAST_WORD_SECONDS = 10.0


def together(
    task: str,
    work: Callable[[], Any],
    combine: Callable[[list[Any]], Any] = lambda results: None,
    *,
    has_collectives: bool = False,
    last_word: bool = False,
) -> Any:
    """Run `work` here, then `combine` on rank 0 with every rank's result. Both must return JSON's types.

    The ranks wait only briefly for each other if this is a dying job's `last_word`, or if work that
    `has_collectives` fails: the others may be stuck in one, from which only this rank's exit frees them.
    """
    own_errors: list[BaseException] = []
    step = f"{work.__qualname__} {combine.__qualname__}"

    def attempt(action: Callable[[], Any]) -> dict[str, Any]:
        try:
            return {"task": task, "step": step, "result": action()}
        except OSError as error:
            own_errors.append(_explained(task, error))
            own_errors[-1].__cause__ = error
        except BaseException as error:
            own_errors.append(error)
        known = _explained(task, own_errors[-1])
        fields = [known.subject, f"{known.cause} (on rank {ranks.rank()})", known.remedy]
        kind = next(base for base in type(known).__mro__ if base.__module__ == errors.__name__)
        return {"task": task, "error": [kind.__name__, *fields]}

    def judge(messages: list[Any]) -> dict[str, Any]:
        if failed := [message for message in messages if "error" in message]:
            return dict(max(failed, key=lambda message: isinstance(_raised(message), UnavailableError)))
        return attempt(lambda: combine(_results(task, messages)))

    message = attempt(work)
    if own_errors and (has_collectives or not isinstance(own_errors[0], Exception)):
        with suppress(TimeoutError, ConnectionError):
            rendezvous.exchange(message, judge, LAST_WORD_SECONDS)
        raise own_errors[0]
    try:
        answer = rendezvous.exchange(
            message, judge, LAST_WORD_SECONDS if last_word else rendezvous.TIMEOUT_SECONDS
        )
    except (TimeoutError, ConnectionError) as error:
        if own_errors:
            raise own_errors[0] from None
        raise RankLostError(task, str(error), "See that rank's log. Every rank must make this call") from None
    if "error" not in answer:
        return answer["result"]
    # Damage lets a search go on and unavailable storage does not, so all ranks must see the same of the two.
    agreed, own = _raised(answer), next(iter(own_errors), None)
    is_overruled = isinstance(own, ExplainedError) and not isinstance(own, UnavailableError)
    raise agreed if own is None or (is_overruled and isinstance(agreed, UnavailableError)) else own


def on_each(task: str, work: Callable[[], Result]) -> Result:
    """For work whose result stays on its rank."""
    kept: list[Result] = []
    together(task, wraps(work)(lambda: kept.append(work())))
    return kept[0]


def on_first(task: str, work: Callable[[], Any]) -> Any:
    """For work that rank 0 does for all, once they have come. Its result must be of JSON's types."""
    return together(task, lambda: None, wraps(work)(lambda _: work()))


def among_distinct(task: str, value: Any, combine: Callable[[dict[int, Any]], Any]) -> tuple[Any, int]:
    """Combine large values, of which replicas send only one. Also returns the first rank with this one."""

    def first_holders(digests: list[str]) -> list[int]:
        first: dict[str, int] = {}
        return [first.setdefault(digest, rank) for rank, digest in enumerate(digests)]

    if ranks.world_size() == 1:
        return combine({0: value}), 0
    holders = together(task, lambda: records.checksum(value), first_holders)
    first = holders[ranks.rank()]
    answer = together(
        task,
        lambda: value if first == ranks.rank() else None,
        lambda values: combine({rank: values[rank] for rank in sorted(set(holders))}),
    )
    return answer, first


def first_given(reasons: list[str | None]) -> str | None:
    return next(filter(None, reasons), None)


def require_same(subject: str, values: list[Any]) -> Any:
    for rank, value in enumerate(values):
        if value != values[0]:
            raise CheckpointError(
                subject, f"rank 0 has {values[0]!r} and rank {rank} has {value!r}", "Give every rank the same"
            )
    return values[0]


def _raised(message: dict[str, Any]) -> ExplainedError:
    kind, *fields = message["error"]
    error: ExplainedError = getattr(errors, kind)(*fields)
    return error


def _results(task: str, messages: list[Any]) -> list[Any]:
    for rank, message in enumerate(messages):
        if (message["task"], message["step"]) != (task, messages[0]["step"]):
            other = "another step of it" if message["task"] == task else repr(message["task"])
            raise CheckpointError(
                task, f"rank {rank} is at {other} instead", "Make the same calls on every rank"
            )
    return [message["result"] for message in messages]


def _explained(task: str, error: BaseException) -> ExplainedError:
    if isinstance(error, ExplainedError):
        return error
    if isinstance(error, OSError):
        return (CheckpointError if disk.is_damage(error) else UnavailableError)(
            error.filename or task,
            f"the storage failed ({error.strerror or error})",
            "Check the folder, its permissions and its free space",
        )
    return CheckpointError(task, f"it failed with {error!r}", "See that rank's log")

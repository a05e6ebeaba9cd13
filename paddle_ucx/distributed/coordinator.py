"""Work that all ranks do at once, and that fails on all of them if it fails on one."""

import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar, overload

from paddle_ucx._util.jsontext import checksum
from paddle_ucx.distributed.messages import ByRank, Message, Rank0Only, Sendable, SentError, explained
from paddle_ucx.errors import CheckpointError, ExplainedError, RankLostError, UnavailableError

if TYPE_CHECKING:
    from paddle_ucx.distributed.rendezvous import Rendezvous
    from paddle_ucx.distributed.rounds import Namespace

__all__ = ["Coordinator", "Rank0Only", "current_coordinator", "first_reason", "require_same"]

Result = TypeVar("Result")
Sent = TypeVar("Sent", bound=Sendable)
Answer = TypeVar("Answer", bound=Sendable)

BEST_EFFORT_SECONDS = 10.0
SAVE_THREAD = "ucx-save"

_MISMATCH = "?"  # the answer if the ranks are at different steps


class Coordinator:
    """A channel on which the ranks agree. Each must make the same calls on it, in the same order.

    `task` names the operation in errors. Among several ranks a coordinator belongs to the thread that used
    it last, until that thread ends or leaves a `with coordinator:` block. Other threads are refused.
    """

    def __init__(self, rendezvous: "Rendezvous | None") -> None:
        self._rendezvous = rendezvous
        self._owner: threading.Thread | None = None
        self._owner_lock = threading.Lock()
        self._open_blocks = 0

    @classmethod
    def local(cls) -> "Coordinator":
        """A coordinator of this process alone. It needs no Paddle."""
        return cls(None)

    @property
    def rank(self) -> int:
        return self._rendezvous.rank if self._rendezvous else 0

    @property
    def world_size(self) -> int:
        return self._rendezvous.world_size if self._rendezvous else 1

    @property
    def cancelled(self) -> threading.Event:
        """While it is set, a call that would wait for another rank raises RankLostError."""
        return self._rendezvous.cancelled if self._rendezvous else threading.Event()

    def __enter__(self) -> "Coordinator":
        if self.world_size > 1:
            self._claim()
            self._open_blocks += 1
        return self

    def __exit__(self, *_: object) -> None:
        if self._open_blocks:
            self._open_blocks -= 1
            if not self._open_blocks:
                self._owner = None

    @overload
    def reduce(
        self, task: str, work: Callable[[], object], *, has_collectives: bool = ..., best_effort: bool = ...
    ) -> None: ...

    @overload
    def reduce(
        self,
        task: str,
        work: Callable[[], Sent],
        combine: Callable[[list[Sent]], Answer],
        *,
        has_collectives: bool = ...,
        best_effort: bool = ...,
    ) -> Answer: ...

    def reduce(
        self,
        task: str,
        work: Callable[[], Any],
        combine: Callable[[list[Any]], Any] = lambda results: None,
        *,
        has_collectives: bool = False,
        best_effort: bool = False,
    ) -> Any:
        """Run `work` here, then `combine` on rank 0 with every rank's result. All ranks get its answer.

        The ranks wait only briefly for each other if this is a dying job's `best_effort`, or if work that
        `has_collectives` fails: the others may be stuck in one, from which only this rank's exit frees them.
        """
        return self._round(
            task, f"{_name(work)} {_name(combine)}", work, combine, has_collectives, best_effort
        )

    def run(self, task: str, work: Callable[[], Result], *, has_collectives: bool = False) -> Result:
        """Run work whose result, of any type, stays on its rank."""
        kept: list[Result] = []
        self._round(task, _name(work), lambda: kept.append(work()), lambda _: None, has_collectives)
        return kept[0]

    def run_on_rank0(self, task: str, work: Callable[[], Answer]) -> Answer:
        """Run work on rank 0 for all, once they have come."""
        return self._round(task, _name(work), lambda: None, lambda _: work())

    def scatter(
        self, task: str, work: Callable[[], Sent], combine: Callable[[list[Sent]], Sequence[Answer]]
    ) -> Answer:
        """As `reduce`, but `combine` gives an answer for each rank, and a rank receives only its own."""
        answer: Answer = self._round(
            task, f"{_name(work)} {_name(combine)}", work, lambda results: ByRank(combine(results))
        )
        return answer

    def gather_unique(
        self, task: str, value: Sent, combine: Callable[[dict[int, Sent]], Answer]
    ) -> tuple[Answer, int]:
        """Combine large values, by rank. Of equal values only the first is sent; its rank is returned too."""
        return self._of_unique(task, _name(combine), value, lambda values, _: combine(values))

    def scatter_unique(
        self, task: str, value: Sent, combine: Callable[[dict[int, Sent], list[int]], Sequence[Answer]]
    ) -> Answer:
        """As `gather_unique`, with an answer for each rank.

        `combine` also gets, for each rank, the first rank that has its value. So one answer for each distinct
        value is `[answers[first] for first in firsts]`. An object that comes again is encoded only once.
        """
        answer: Answer = self._of_unique(
            task, _name(combine), value, lambda values, firsts: ByRank(combine(values, firsts))
        )[0]
        return answer

    def _of_unique(
        self, task: str, step: str, value: Sendable, combine: Callable[[dict[int, Any], list[int]], Any]
    ) -> tuple[Any, int]:
        firsts = [0]  # rank 0 alone gets them all

        def find_firsts(digests: list[str]) -> ByRank:
            by_digest: dict[str, int] = {}
            firsts[:] = [by_digest.setdefault(digest, rank) for rank, digest in enumerate(digests)]
            return ByRank(firsts)

        if self.world_size == 1:
            answer = combine({0: value}, firsts)
            return (answer.answers[0] if isinstance(answer, ByRank) else answer), 0
        first: int = self._round(task, f"digest {step}", lambda: checksum(value)[:32], find_firsts)
        answer = self._round(
            task,
            step,
            lambda: value if first == self.rank else None,
            lambda values: combine({rank: values[rank] for rank in dict.fromkeys(firsts)}, firsts),
        )
        return answer, first

    # These take a value. If computing it may fail on one rank alone, use `reduce`.

    def barrier(self, task: str) -> None:
        self._of_values(task, None, lambda _: None)

    def all(self, task: str, holds: bool) -> bool:
        # None is not sent, so the usual case costs no more than a barrier.
        return not self._of_values(task, None if holds else True, _any_or_none)

    def any(self, task: str, holds: bool) -> bool:
        return bool(self._of_values(task, True if holds else None, _any_or_none))

    def all_gather(self, task: str, value: Sent) -> list[Sent]:
        """Every rank gets every value, so rank 0's traffic is quadratic. Prefer `reduce` or `scatter`."""
        return self._of_values(task, value, list)

    def union(self, task: str, names: Iterable[str]) -> set[str]:
        return set(self._of_values(task, list(names), lambda by_rank: sorted(set().union(*by_rank))))

    def first_reason(self, task: str, reason: str | None, *, best_effort: bool = False) -> str | None:
        """The reason of the lowest rank that has one."""
        return self._of_values(task, reason, first_reason, best_effort)

    def require_same(self, task: str, subject: str, value: Sendable) -> None:
        self._of_values(task, value, lambda values: require_same(subject, values))

    def _of_values(
        self, task: str, value: Sendable, combine: Callable[[list[Any]], Result], best_effort: bool = False
    ) -> Result:
        method, caller = sys._getframe(1).f_code.co_name, sys._getframe(2).f_code.co_name  # noqa: SLF001
        return self._round(task, f"{caller} {method}", lambda: value, combine, best_effort=best_effort)

    def _round(
        self,
        task: str,
        step: str,
        work: Callable[[], object],
        combine: Callable[[list[Any]], Result | ByRank],
        has_collectives: bool = False,
        best_effort: bool = False,
    ) -> Result:
        if self._rendezvous is None or self.world_size == 1:
            alone = _explaining(task, lambda: combine([work()]))
            return alone.answers[0] if isinstance(alone, ByRank) else alone
        self._claim()
        outcome = self._attempt(task, work)
        combined: _Outcome | None = None

        def answer_all(texts: list[str], is_one_step: bool) -> str | list[str]:
            nonlocal combined
            messages = list(map(Message.decoded, texts))
            if failed := [message for message in messages if message.error]:
                return next(filter(_is_unavailable, failed), failed[0]).encoded()
            if not is_one_step:
                return _MISMATCH
            combined = self._attempt(task, lambda: combine([message.result for message in messages]))
            return combined.texts or combined.text

        exchange = partial(
            self._rendezvous.exchange, f"{task} {step}" if step else "", outcome.text, answer_all
        )
        if outcome.error is not None and (has_collectives or not isinstance(outcome.error, Exception)):
            with suppress(TimeoutError, ConnectionError):
                exchange(BEST_EFFORT_SECONDS)
            raise outcome.error
        try:
            text = exchange(BEST_EFFORT_SECONDS if best_effort else None)
        except (TimeoutError, ConnectionError) as error:
            lost = RankLostError(task, str(error), "See that rank's log. Every rank must make this call")
            raise outcome.error or lost from None
        if text == _MISMATCH:
            # Only a hash of its step was sent. A round with no step is the same on every rank.
            return self._round(task, "", lambda: (task, step), _raise_mismatch, best_effort=best_effort)
        answer = combined.message if combined else Message.decoded(text)
        if answer.error:
            raise _error_to_raise((combined or outcome).error, answer.error.rebuilt())
        result: Result = answer.result
        return result

    def _attempt(self, task: str, action: Callable[[], object]) -> "_Outcome":
        try:
            result = _explaining(task, action)
            if isinstance(result, ByRank):
                return _Outcome(Message(result.answers[0]), "", None, result.encoded(self.world_size))
            return _Outcome(message := Message(result), message.encoded(), None)
        except BaseException as error:
            message = Message(error=SentError.of(explained(task, error), self.rank))
            return _Outcome(message, message.encoded(), error)

    def _claim(self) -> None:
        """Two threads' rounds would interleave differently on each rank, and so be mismatched."""
        thread = threading.current_thread()
        with self._owner_lock:
            if (owner := self._owner) and owner is not thread and owner.is_alive():
                raise CheckpointError(
                    f"thread {thread.name!r}",
                    f"thread {owner.name!r} is already communicating with the other ranks",
                    "Beside the main thread, make these calls on one thread at a time",
                )
            self._owner = thread


class _Outcome(NamedTuple):
    """How an action ended on this rank."""

    message: Message
    text: str
    error: BaseException | None
    texts: list[str] | None = None  # if each rank gets its own


_coordinators: dict[str, Coordinator] = {}


def current_coordinator(thread: threading.Thread | None = None) -> Coordinator:
    """That of the main thread, that of a background save's, or the one that all other threads share."""
    from paddle_ucx.distributed.rendezvous import Rendezvous  # here, since it imports Paddle

    thread = thread or threading.current_thread()
    namespace: Namespace = "main" if thread is threading.main_thread() else "background"
    if thread.name == SAVE_THREAD:
        namespace = "save"
    return _coordinators.get(namespace) or _coordinators.setdefault(
        namespace, Coordinator(Rendezvous(namespace))
    )


def first_reason(reasons: list[str | None]) -> str | None:
    return next(filter(None, reasons), None)


def require_same(subject: str, values: list[Result]) -> Result:
    for rank, value in enumerate(values):
        if value != values[0]:
            raise CheckpointError(
                subject, f"rank 0 has {values[0]!r} and rank {rank} has {value!r}", "Give every rank the same"
            )
    return values[0]


def _any_or_none(votes: list[bool | None]) -> bool | None:
    return any(votes) or None


def _name(function: Callable[..., object]) -> str:
    return getattr(function, "__qualname__", type(function).__name__)


def _explaining(task: str, action: Callable[[], Result]) -> Result:
    try:
        return action()
    except OSError as error:
        raise explained(task, error) from error


def _raise_mismatch(calls: list[list[str]]) -> NoReturn:
    task = calls[0][0]
    cause = "a rank has made more calls than the others"
    for rank, call in enumerate(calls):
        if call != calls[0]:
            cause = f"rank {rank} is at {'another step of it' if call[0] == task else repr(call[0])} instead"
            break
    raise CheckpointError(task, cause, "Make the same calls on every rank")


def _is_unavailable(message: Message) -> bool:
    return message.error is not None and message.error.is_a(UnavailableError)


def _error_to_raise(local: BaseException | None, agreed: ExplainedError) -> BaseException:
    """This rank's own error, with its traceback, unless the ranks would then act differently.

    A search for a checkpoint continues after damage, and stops at unavailable storage.
    """
    is_damage = isinstance(local, ExplainedError) and not isinstance(local, UnavailableError)
    return agreed if local is None or (is_damage and isinstance(agreed, UnavailableError)) else local

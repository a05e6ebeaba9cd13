"""What ranks send each other in a round: a result or an error, as JSON."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from paddle_ucx.errors import CheckpointError, ExplainedError, UnavailableError
from paddle_ucx.storage.failures import StoreError, is_damage

Kept = TypeVar("Kept", covariant=True)

_KEPT_ON_RANK0 = "__kept_on_rank0__"


class Rank0Only(Generic[Kept]):
    """A value of any type that is not sent with the answer it is part of. Other ranks get an empty one."""

    def __init__(self, *value: Kept) -> None:
        self._held = value

    @property
    def value(self) -> Kept:
        """For code that runs on rank 0."""
        return self._held[0]

    def get(self) -> Kept | None:
        """The value on rank 0, and None on the others."""
        return self._held[0] if self._held else None


# JSON's types. A TypedDict is only a Mapping[str, object]. A tuple, named or not, arrives as a list.
Sendable: TypeAlias = (
    "bool | int | float | str | Sequence[Sendable] | Mapping[str, object] | Rank0Only[object] | None"
)


class SentError(NamedTuple):
    """An error as it travels to the other ranks."""

    classes: list[str]  # its class, then the bases
    subject: str
    cause: str
    remedy: str

    @classmethod
    def of(cls, error: ExplainedError, rank: int) -> "SentError":
        classes = list(map(_full_name, type(error).__mro__))
        return cls(classes, error.subject, f"{error.cause} (on rank {rank})", error.remedy)

    def is_a(self, kind: type[ExplainedError]) -> bool:
        return _full_name(kind) in self.classes

    def rebuilt(self) -> ExplainedError:
        """As its own class, or as the nearest base if this rank has not imported that."""
        imported = {_full_name(kind): kind for kind in _with_subclasses(ExplainedError)}
        kind = next(imported[name] for name in self.classes if name in imported)
        return kind(self.subject, self.cause, self.remedy)


class Message(NamedTuple):
    """One rank's outcome in a round, or rank 0's answer."""

    result: Any = None
    error: SentError | None = None

    def encoded(self) -> str:
        """Empty if there is nothing to say."""
        if self.error is None and self.result is None:
            return ""
        return json.dumps(self if self.error else [self.result], default=_left_behind, separators=(",", ":"))

    @classmethod
    def decoded(cls, text: str) -> "Message":
        if not text:
            return cls()
        result, *error = json.loads(text, object_hook=_emptied if _KEPT_ON_RANK0 in text else None)
        return cls(result, SentError(*error[0]) if error else None)


class ByRank(NamedTuple):
    """An answer for each rank."""

    answers: Sequence[Any]

    def encoded(self, world_size: int) -> list[str]:
        if len(answers := list(self.answers)) != world_size:
            raise ValueError(f"{len(answers)} answers for {world_size} ranks")
        distinct = {id(answer): answer for answer in answers}
        texts = {key: Message(answer).encoded() for key, answer in distinct.items()}
        return [texts[id(answer)] for answer in answers]


def explained(task: str, error: BaseException) -> ExplainedError:
    if isinstance(error, ExplainedError):
        return error
    if isinstance(error, StoreError):
        return UnavailableError(error.filename or task, error.cause, error.remedy)
    if isinstance(error, OSError):
        return (CheckpointError if is_damage(error) else UnavailableError)(
            error.filename or task,
            f"the storage failed ({error.strerror or error})",
            "Check the folder, its permissions and its free space",
        )
    return CheckpointError(task, f"it failed with {error!r}", "See that rank's log")


def _left_behind(value: object) -> dict[str, None]:
    if not isinstance(value, Rank0Only):
        raise TypeError(f"a {type(value).__name__} cannot be sent to other ranks: it is not of JSON's types")
    return {_KEPT_ON_RANK0: None}


def _emptied(members: dict[str, object]) -> object:
    return Rank0Only() if _KEPT_ON_RANK0 in members else members


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _with_subclasses(kind: type[ExplainedError]) -> Iterator[type[ExplainedError]]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)

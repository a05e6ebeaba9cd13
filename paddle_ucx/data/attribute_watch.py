"""Noticing that a callback has changed a dataset or a collator, so that batches read ahead are stale."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_WATCHED_OBJECTS, _WATCHED_ATTRIBUTES = 16, 64


class AttributeWatch:
    """The attributes of some objects and of those that they hold, less those that loading itself changes."""

    def __init__(self, roots: list[object]) -> None:
        self._roots = roots
        self._values: list[tuple[dict[str, object], str, object]] = []
        self._ignored: set[tuple[int, str]] = set()

    def has_changed(self) -> bool:
        return any(members.get(name) is not value for members, name, value in self._values)

    @contextmanager
    def ignoring_changes(self) -> Iterator[None]:
        self._values = [
            (members, name, value)
            for members in self._dicts()
            for name, value in members.items()
            if (id(members), name) not in self._ignored
        ]
        yield
        self._ignored.update(
            (id(members), name) for members, name, value in self._values if members.get(name) is not value
        )
        self._values = [row for row in self._values if (id(row[0]), row[1]) not in self._ignored]

    def _dicts(self) -> list[dict[str, object]]:
        dicts: list[dict[str, object]] = []
        pending = deque[Any](self._roots)
        while pending and len(dicts) < _WATCHED_OBJECTS:
            owner = pending.popleft()
            members = owner if type(owner) is dict else getattr(owner, "__dict__", None)
            if type(members) is dict and len(members) <= _WATCHED_ATTRIBUTES:
                dicts.append(members)
                pending.extend(members.values())
            elif type(owner) in (list, tuple) and len(owner) <= _WATCHED_OBJECTS:  # as of transforms
                pending.extend(member for member in owner if hasattr(member, "__dict__"))
        return dicts

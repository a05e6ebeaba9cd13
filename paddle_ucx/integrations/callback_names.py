"""The names under which callbacks' state is saved. Adding a callback does not shift the others."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import count
from types import FunctionType

from paddle_ucx._util.fingerprints import fingerprint
from paddle_ucx.state.objects import OURS


class CallbackNames:
    """Names by class and number. Among those of one class, a callback's first settings tell which it is."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[object, str]] = {}

    def settings_of(self, callback: object) -> str:
        """A digest of its own numbers and strings, and after a colon one of those in what it holds."""
        if id(callback) not in self._seen:
            inner = [
                value if isinstance(value, list | tuple | FunctionType) else _plain_in(value)
                for value in getattr(callback, "__dict__", {}).values()
            ]
            self._seen[id(callback)] = callback, f"{fingerprint(_plain_in(callback))}:{fingerprint(inner)}"
        return self._seen[id(callback)][1]

    def of(self, callbacks: list[object], saved: Mapping[str, str]) -> dict[str, object]:
        """`saved` has the settings for each name in a checkpoint, whose names the callbacks then get."""
        by_class = defaultdict(list)
        for callback in callbacks:
            by_class[f"{OURS}{type(callback).__name__}#"].append(callback)
        named: dict[str, object] = {}
        for prefix, members in by_class.items():
            free, others = [name for name in saved if name.startswith(prefix)], members
            for parts in 2, 1:  # the closest matches first
                unmatched, others = others, []
                for callback in unmatched:
                    own = self.settings_of(callback).split(":")[:parts]
                    if name := next((name for name in free if saved[name].split(":")[:parts] == own), None):
                        named[name] = callback
                        free.remove(name)
                    else:
                        others.append(callback)
            new = (name for number in count() if (name := f"{prefix}{number}") not in saved)
            named |= {free.pop(0) if free else next(new): callback for callback in others}
        return named


def _plain_in(holder: object) -> list[tuple[str, object]]:
    fields = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    plain = [(str(name), value) for name, value in fields.items() if isinstance(value, int | float | str)]
    return sorted(plain, key=lambda item: item[0])

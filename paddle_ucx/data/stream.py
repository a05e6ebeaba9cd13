"""One reading of an iterable dataset, and how to continue it from the dataset's own state."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from paddle_ucx.data.stateful import StatefulObjects, comparable, forget_loaded_start, is_stateful
from paddle_ucx.rng.private import DataGenerators, WaitForTurn, has_drawn_otherwise
from paddle_ucx.rng.streams import RngStates


class Stream:
    """A dataset may draw as it begins, to shuffle its files, and count on the same order when it continues.

    So one with state is watched for its first two samples. If the first draws otherwise than the second, it
    continues from before its last sample, which it gives again under the epoch's first random numbers.
    """

    def __init__(self, dataset: Any, generators: DataGenerators) -> None:
        self._dataset, self._generators = dataset, generators
        self._stateful = StatefulObjects({"dataset": dataset})
        self._samples = self._new_samples()
        self._label: str | None = None  # that seeded it, while its beginning may have to be repeated
        self._before_last: dict[str, Any] | None = None
        self._watched: list[RngStates] | None = None  # before and after each of the first samples

    def begin(self, label: str, is_seeded: bool) -> None:
        self._generators.seed(label)
        forget_loaded_start(self._dataset)
        if is_seeded and is_stateful(self._dataset):
            self._label, self._watched = label, [self._generators.comparable()]

    def snapshot(self) -> dict[str, Any]:
        snapshot: dict[str, Any] = {"generators": self._generators.get()}
        if self._label is not None and self._before_last is not None:
            snapshot["beginning"] = {"label": self._label, "before_last": self._before_last}
        return snapshot

    def continue_from(self, snapshot: Mapping[str, Any]) -> None:
        """The dataset has its state of that moment."""
        if beginning := snapshot.get("beginning"):
            saved = self._stateful.get()
            self._label, self._before_last = beginning["label"], beginning["before_last"]
            self._stateful.set(beginning["before_last"])
            self._generators.seed(beginning["label"])
            self._next(1, None)
            # Other random numbers may have chosen another sample.
            if comparable(self._stateful.get()) != comparable(saved):
                self._stateful.set(saved)
                self._samples, self._label = self._new_samples(), None
        self._generators.set(snapshot["generators"])

    def read(self, count: int, wait_for_turn: WaitForTurn | None) -> list[object]:
        samples: list[object] = []
        while self._watched and count:
            self._before_last = self._stateful.get()
            samples, count = samples + self._next(1, wait_for_turn), count - 1
            self._watched.append(self._generators.comparable())
            if len(self._watched) == 3:
                self._label = self._label if has_drawn_otherwise(*self._watched) else None
                self._watched = None
        if self._label is not None and count:
            samples += self._next(count - 1, wait_for_turn)
            self._before_last, count = self._stateful.get(), 1
        return samples + self._next(count, wait_for_turn)

    def _next(self, count: int, wait_for_turn: WaitForTurn | None) -> list[object]:
        if not count:
            return []
        self._stateful.note_reading()
        return self._generators.run(lambda: list(islice(self._samples, count)), wait_for_turn)

    def _new_samples(self) -> Iterator[object]:
        yield from self._dataset

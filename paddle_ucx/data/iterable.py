"""The reader of an iterable dataset. Each worker reads a stream of its own, and they take turns."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from paddle_ucx.backend import loaders
from paddle_ucx.backend.loaders import Batch
from paddle_ucx.data import digests
from paddle_ucx.data.fetcher import Fetcher, Source, StreamReport, Task
from paddle_ucx.data.loader import ResumableLoader
from paddle_ucx.data.order import Batching
from paddle_ucx.data.position import SEEDED, DataPosition, LoaderState, StreamPosition
from paddle_ucx.data.readers import Reader, ThreadReader, WorkerReader
from paddle_ucx.data.stateful import is_stateful
from paddle_ucx.data.unseeded import BranchGenerators
from paddle_ucx.rng.private import DataGenerators
from paddle_ucx.rng.streams import RngBranch

_OTHER_SAMPLES = "other samples, or too few, lead to the saved position"
_log = logging.getLogger("paddle_ucx")


class IterableLoader(ResumableLoader):
    """A reader that gives a dataset its saved state, or else reads it again from its first epoch.

    Every replica reads all samples, and takes its share of each global batch.

    Attributes:
        fills: Whether an epoch's last global batch is filled up with its first samples.
        saved_batching: That of a saved position which counts only batches.
    """

    def __init__(self, source: Source, batching: Batching, show_progress: bool, fills: bool = False) -> None:
        super().__init__(source, batching)
        self.fills, self.saved_batching = fills, batching
        self._show_progress = show_progress
        self._branch: RngBranch | None = None
        self._replayed_batches = 0

    @property
    def length(self) -> int | None:
        try:
            return len(self.source.dataset)
        except (TypeError, RuntimeError):  # Paddle's base class has a `__len__` that raises
            return None

    def needs_replay(self, state: LoaderState) -> bool:
        # A dataset may have gained its `state_dict` since the save.
        return not (is_stateful(self.source.dataset) and "dataset" in state.objects.get("main", ()))

    def restore_held(self, state: LoaderState) -> None:
        """The saved ones may be from ahead of the position. A replay or a snapshot has set them right."""
        if self.position.seeding != SEEDED or not self._reader:
            super().restore_held(state)

    def is_before(self, position: DataPosition) -> bool:
        if position.samples is None:  # after an empty epoch, no other one will get there
            return self._replayed_batches < position.batches and self.position.batches > 0
        return self.position.epoch < position.epoch

    def _start_epoch(self, skip_to: LoaderState | None) -> Iterator[Batch]:
        target = skip_to.position if skip_to else None
        replays = skip_to is not None and self.needs_replay(skip_to)
        epoch = target.epoch if target and not replays else self.position.epoch + 1
        if self.position.origin_rng is None:
            if target and target.workers:
                epoch = max(
                    epoch, target.workers[0][0]
                )  # the first that was read, which `set_epoch` may choose
            self._begin_run(target)
        self.source.set_epoch(self.source.dataset, epoch, {})
        workers, is_persistent = self._choose_workers(epoch, target)
        is_saved_epoch = target is not None and target.samples is not None and epoch == target.epoch
        if skip_to and target and is_saved_epoch:
            self._restore_objects(skip_to.objects)
            self.divergence = self.divergence or self._length_change(target)
        streams = (StreamPosition(),) * max(workers, 1)
        self.position = self.position.after(
            epoch=epoch,
            samples=0,
            batches=0,
            length=self.length,
            streams=streams,
            next_stream=0,
        )
        # Workers that end with their epoch leave the dataset as it was.
        leaves_no_trace = workers and not is_persistent
        if target and epoch < target.epoch and leaves_no_trace and target.seeding == SEEDED:
            self.close()
            self.is_exhausted = True
            return iter(())
        self._open_reader(epoch, workers, is_persistent)
        # A persistent worker that has yet to give a batch has its snapshot from the epoch before.
        begun = [stream.samples > 0 for stream in target.streams] if target and is_saved_epoch else []
        self._run_on_workers(
            lambda n: (
                "open_stream",
                None if begun and begun[n] and not replays else self.source.label(epoch, n),
                self._snapshots.get(str(n)) if begun and not replays else None,
            )
        )
        if target:
            self._go_to(target, replays)
        return self._batches(self.batching)

    def _begin_run(self, target: DataPosition | None) -> None:
        if target and target.origin_rng:
            self.rng.set(target.origin_rng)
        if self.position.seeding == SEEDED:
            self.position = self.position.after(origin_rng=self.rng.get_own())
        else:
            self.position, self._branch = self.position.after(origin_rng=self.rng.get()), self.rng.branch()

    def _choose_workers(self, epoch: int, target: DataPosition | None) -> tuple[int, bool]:
        """A saved epoch keeps its workers, since a stream depends on their number and its earlier epochs."""
        now = self._loader.num_workers, loaders.has_persistent_workers(self._loader)
        rows = [row for row in target.workers if row[0] <= epoch] if target else []
        chosen = (rows[-1][1], bool(rows[-1][2])) if rows else now
        if target and epoch == target.epoch and chosen[0] != now[0]:
            _log.warning("Epoch %d continues with its %d workers, and not %d.", epoch, chosen[0], now[0])
        if not self.position.workers or self.position.workers[-1][1:] != chosen:
            row = epoch, chosen[0], int(chosen[1])
            self.position = self.position.after(workers=(*self.position.workers, row))
        return chosen

    def _go_to(self, target: DataPosition, replays: bool) -> None:
        if target.samples is None:
            self._replay_batches(target)
        elif self.position.epoch < target.epoch:
            counts = next((row[1:] for row in target.short_epochs if row[0] == self.position.epoch), None)
            self._skip(counts or None)
            self.is_exhausted = counts is None
        elif target.streams:  # else it is the start of an epoch that has not begun
            if replays:
                # One more shows that a stream which had ended still ends there.
                self._skip([stream.samples + stream.is_done for stream in target.streams])
                if self.position.streams != target.streams:
                    self.divergence = self.divergence or _OTHER_SAMPLES
            streams = self.position.streams if replays else target.streams
            self.position = target.after(
                streams=streams, length=self.length, origin_rng=self.position.origin_rng
            )

    def _skip(self, counts: Sequence[int] | None) -> None:
        """That many samples of each stream, or all of them."""
        size = self.batching.global_size
        remaining = list(counts) if counts else None
        # Unseeded, the collator draws from the generators that order the stream.
        batching = None if self.position.seeding == SEEDED else self.batching

        def task_of(stream: int) -> Task | None:
            if remaining is None:
                return "take", "", size, batching, self.fills
            count = min(size, remaining[stream % len(remaining)])
            remaining[stream % len(remaining)] -= count
            return ("take", "", count, batching, self.fills) if count else None

        with self._progress_bar(sum(counts) if counts else None, "samples") as bar:
            for _, report in self._outcomes(task_of):
                bar.update(report.samples)

    def _replay_batches(self, target: DataPosition) -> None:
        with self._progress_bar(target.batches - self._replayed_batches, "batches") as bar:
            while self._replayed_batches < target.batches:
                if not (batch := list(self._batches(self.saved_batching, limit=1))):
                    break
                self._replayed_batches += 1
                bar.update()
                if self._replayed_batches == target.batches and target.last_digest:
                    self.divergence = (
                        None if digests.of_batch(batch[0]) == target.last_digest else _OTHER_SAMPLES
                    )
        if self._replayed_batches < target.batches and not self.position.batches:
            self.divergence = _OTHER_SAMPLES

    def _batches(self, batching: Batching, limit: int | None = None) -> Iterator[Batch]:
        """With a `limit` nothing is read ahead."""
        epoch, size = self.position.epoch, batching.global_size
        requested = [stream.samples for stream in self.position.streams]
        if self.position.seeding != SEEDED and epoch and self._is_persistent:
            batching = batching._replace(drop_last=True)  # as Paddle's persistent workers do

        def task_of(stream: int) -> Task:
            requested[stream] += size
            label = self.source.label(epoch, stream, requested[stream], batching.replica)
            return "take", label, size, batching, self.fills

        for batch, report in self._outcomes(task_of, reads_ahead=limit is None):
            if report.has_batch:
                self.position = self.position.after(batches=self.position.batches + 1)
                yield batch
                if limit:
                    return
        self.finish_epoch()

    def _outcomes(
        self, task_of: Callable[[int], Task | None], reads_ahead: bool = True
    ) -> Iterator[tuple[Batch, StreamReport]]:
        """Of the streams' tasks in turn, until each stream has ended or has no task."""
        reader, count = self._active, len(self.position.streams)
        turns = deque((self.position.next_stream + turn) % count for turn in range(count))
        depth, submitted = self._loader.prefetch_factor * count + 1 if reads_ahead else 1, deque[int]()
        while True:
            while turns and len(submitted) < depth:
                if not self.position.streams[number := turns.popleft()].is_done and (task := task_of(number)):
                    reader.submit(task, number)
                    submitted.append(number)
                    turns.append(number)
            if not submitted:
                return
            number, (batch, report) = submitted.popleft(), reader.result()
            self._advance(number, report)
            yield batch, report

    def _advance(self, number: int, report: StreamReport) -> None:
        streams, position = list(self.position.streams), self.position
        before = streams[number]
        streams[number] = StreamPosition(
            before.samples + report.samples, report.digest or before.digest, report.is_done
        )
        if report.snapshot:
            self._snapshots[str(number)] = report.snapshot
        self.position = position.after(
            samples=(position.samples or 0) + report.samples,
            streams=tuple(streams),
            next_stream=(number + 1) % len(streams),
        )
        self.is_exhausted = report.is_done and all(stream.is_done for stream in streams)

    def _leave_epoch(self) -> None:
        """Note how far an unfinished epoch was read, since a dataset may begin its next one there."""
        if self._reader and not self.is_exhausted and not is_stateful(self.source.dataset):
            counts = [stream.samples for stream in self.position.streams]
            if isinstance(self._reader, ThreadReader):
                counts[0] += sum(report.samples for report in self._reader.drop_tasks())
            short_epochs = (*self.position.short_epochs, (self.position.epoch, *counts))
            self.position = self.position.after(short_epochs=short_epochs)
        super()._leave_epoch()

    def _start_workers(self, fetcher: Fetcher, epoch: int) -> Reader:
        if self._branch:
            return self._branch.run(lambda: WorkerReader(fetcher, self._loader, self._workers))
        return super()._start_workers(fetcher, epoch)

    def _shared_generators(self, workers: int) -> DataGenerators:
        return BranchGenerators(self._branch) if self._branch and not workers else DataGenerators()

    def _progress_bar(self, total: int | None, unit: str) -> Any:
        from tqdm import tqdm  # slow to import

        return tqdm(
            desc=f"Reading epoch {self.position.epoch} again",
            total=total,
            unit=f" {unit}",
            leave=total is not None,
            disable=not self._show_progress or total == 0,
        )

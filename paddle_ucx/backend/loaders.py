"""The inside of Paddle's DataLoader."""

import sys
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle import _C_ops
from paddle.base import core, framework
from paddle.io import DataLoader
from paddle.io.dataloader import worker
from paddle.io.dataloader.collate import default_collate_fn, default_convert_fn
from paddle.io.dataloader.flat import _flatten_batch, _restore_batch

from paddle_ucx._util import patching
from paddle_ucx.backend import places
from paddle_ucx.backend.protocols import Array, Tensor

Loader: TypeAlias = DataLoader
Batch = object  # whatever the collator returns, with its arrays as tensors
Indices = Sequence[object]  # a batch of whatever the dataset is indexed by
Outcome = tuple[Batch, Any]  # of a task: a batch or None, and what the task reports beside it


def is_plain(loader: object) -> bool:
    """Whether it is a DataLoader that gives batches and keeps Paddle's `__iter__`."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return False
    return bool(loader.auto_collate_batch or is_iterable(loader))


def is_iterable(loader: Loader) -> bool:
    return bool(loader.dataset_kind == worker._DatasetKind.ITER)


def has_persistent_workers(loader: Loader) -> bool:
    return bool(loader.num_workers and loader._persistent_workers)


def collator_of(loader: Loader) -> Callable[[Sequence[object]], Batch]:
    """The function that makes a batch of a list of samples, also if the loader does not batch."""
    if loader.auto_collate_batch:
        return loader.collate_fn or default_collate_fn  # type: ignore[no-any-return]
    return partial(_of_only_sample, loader.collate_fn or default_convert_fn)


def _of_only_sample(convert: Callable[[object], Batch], samples: Sequence[object]) -> Batch:
    return convert(samples[0])


def samples_per_batch(sampler: Any) -> int:
    return int(sampler.batch_size * getattr(sampler, "_acc_steps", 1))


def draw_worker_seed() -> None:
    """Draw what a loader draws when it starts its workers."""
    np.random.randint(0, sys.maxsize)


def randperm(length: int, device: str) -> Array:
    return _C_ops.randperm(length, paddle.int64, places.place_of(device)).numpy()  # type: ignore[no-any-return]


def thread_setup() -> Callable[[], None]:
    """What another thread must call to make tensors as this one does."""
    place = framework._current_expected_place()
    return lambda: framework._set_dygraph_tracer_expected_place(place)


def as_tensors(batch: Batch, loader: Loader) -> Batch:
    """With its arrays and tensors on the loader's device."""
    fields, structure = _flatten_batch(batch)
    place = loader.places[0]
    tensors = [
        # `to_tensor` spends most of its time on checks.
        core.eager.Tensor(value=field, place=place, persistable=False, zero_copy=False, stop_gradient=True)
        if type(field) is np.ndarray
        else paddle.to_tensor(field, place=place)
        for field in fields
    ]
    return _restore_batch(tensors, structure)


def tensors_in(batch: Batch) -> list[Tensor]:
    return list(_flatten_batch(batch)[0])


class LoaderView(DataLoader):  # type: ignore[misc]
    """A DataLoader, for code that checks the type, with the length and the attributes of another one."""

    def __init__(self, loader: Loader) -> None:
        self.__dict__["_viewed"] = loader

    def __len__(self) -> int:
        return len(self._viewed)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_viewed"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._viewed, name, value)


class _Queue(deque[Any]):
    """An iterator that continues whenever something is appended."""

    def __iter__(self) -> "_Queue":
        return self

    def __next__(self) -> Any:
        if not self:
            raise StopIteration
        return self.popleft()


@dataclass
class _Envelope:
    """What a worker sends beside a batch's tensors. Paddle passes an object of another class untouched."""

    structure: object = None
    report: object = None
    has_tensors: bool = False
    error: Any = None


class _Tasks:
    """A dataset whose indices are tasks."""

    def __init__(self, run: Callable[[Any], Outcome]) -> None:
        self._run = run

    def __getitem__(self, task: object) -> list[object]:
        try:
            batch, report = self._run(task)
            fields, structure = _flatten_batch(batch)
            # Paddle's worker frees a tensor before it has sent it, and then hangs or sends other bytes.
            fields = [field if isinstance(field, np.ndarray) else field.numpy() for field in fields]
            envelope = _Envelope(structure, report, bool(fields))
        except Exception:
            # Paddle would raise it on its own thread, and tell the caller only that a queue was killed.
            fields, envelope = [], _Envelope(error=worker._WorkerException(worker.get_worker_info().id))
        return [fields or [np.zeros(1)], envelope]  # a batch without a tensor would end Paddle's reader


def _initialize(dataset: object, worker_init_fn: Callable[[int], None] | None, number: int) -> None:
    patching.replace(worker.get_worker_info(), dataset=dataset)
    if worker_init_fn:
        worker_init_fn(number)


class WorkerPool:
    """Paddle's worker processes, shared memory and prefetching to the device, for tasks of any kind.

    Starting it draws the workers' seed from NumPy's global generator. It must be closed.

    Args:
        run: Runs a task in a worker.
    """

    def __init__(self, loader: Loader, workers: int, run: Callable[[Any], Outcome]) -> None:
        self._tasks, self._targets = _Queue(), _Queue()
        plain = object.__new__(DataLoader)
        vars(plain).update(
            vars(loader),
            dataset=_Tasks(run),
            dataset_kind=worker._DatasetKind.MAP,
            auto_collate_batch=True,
            batch_sampler=self._tasks,
            collate_fn=itemgetter(0),
            num_workers=workers,
            places=loader.places[:1],
            worker_init_fn=partial(_initialize, loader.dataset, loader.worker_init_fn),
            prefetch_factor=loader.prefetch_factor + 1,  # room for the batch that is being asked for
            _persistent_workers=True,
            _iterator=None,
        )
        self._iterator = iter(plain)
        patching.replace(self._iterator, _workers_idx_cycle=self._targets)

    def submit(self, task: object, number: int) -> None:
        self._tasks.append([task])
        self._targets.append(number)
        self._iterator._try_put_indices()

    def result(self) -> Outcome:
        """Of the oldest task."""
        fields, envelope = next(self._iterator)
        if envelope.error:
            envelope.error.reraise()
        return _restore_batch(fields if envelope.has_tensors else [], envelope.structure), envelope.report

    def close(self) -> None:
        """If Python's exit had to end them, and a worker never got a task, the process could hang."""
        self._iterator._try_shutdown_all(timeout=1)

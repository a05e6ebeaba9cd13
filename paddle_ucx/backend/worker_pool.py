"""Paddle's DataLoader workers, running tasks of any kind."""

import mmap  # noqa: TID251 (anonymous memory, and no file)
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from multiprocessing.util import Finalize
from operator import itemgetter
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from paddle.base import core
from paddle.incubate.multiprocessing.reductions import _reduce_lodtensor
from paddle.io import DataLoader
from paddle.io.dataloader import worker
from paddle.io.dataloader.flat import _flatten_batch, _restore_batch
from paddle.io.multiprocess_utils import _cleanup_mmap

from paddle_ucx._util import patching
from paddle_ucx.backend.loaders import Loader, Outcome
from paddle_ucx.backend.protocols import Array

_SLOT_BYTES = 1 << 20  # more than this is not worth copying out again on one thread

_memories: WeakValueDictionary[int, mmap.mmap] = WeakValueDictionary()  # a forked worker inherits them


class WorkerPool:
    """Worker processes, with Paddle's prefetching to the device. It must be closed.

    Starting it draws the workers' seed from NumPy's global generator.

    Paddle makes a file of shared memory for each tensor, which is slow for small ones. Those travel in slots
    that are used again. Its worker may also free a tensor before it has sent it, so all are sent from here.

    Args:
        run: Runs a task in a worker.
    """

    def __init__(self, loader: Loader, workers: int, run: Callable[[Any], Outcome]) -> None:
        self._tasks, self._targets, self._numbers = _Queue(), _Queue(), count()
        self._slots = (loader.prefetch_factor + 1) * workers  # with room for the batch that is asked for
        self._memory = mmap.mmap(-1, self._slots * _SLOT_BYTES)
        _memories[id(self._memory)] = self._memory
        plain = object.__new__(DataLoader)
        vars(plain).update(
            vars(loader),
            dataset=_Tasks(run, id(self._memory), loader.use_shared_memory),
            dataset_kind=worker._DatasetKind.MAP,
            auto_collate_batch=True,
            batch_sampler=self._tasks,
            collate_fn=itemgetter(0),
            num_workers=workers,
            places=loader.places[:1],
            worker_init_fn=partial(_initialize, loader.dataset, loader.worker_init_fn),
            prefetch_factor=loader.prefetch_factor + 1,
            use_shared_memory=False,
            _persistent_workers=True,
            _iterator=None,
        )
        self._iterator = iter(plain)
        patching.replace(self._iterator, _workers_idx_cycle=self._targets)

    def submit(self, task: object, number: int) -> None:
        """To that worker. At most `prefetch_factor + 1` tasks for each worker may be waiting."""
        self._tasks.append([(task, next(self._numbers) % self._slots)])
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
    """A dataset whose indices are a task and the slot for its batch."""

    def __init__(self, run: Callable[[Any], Outcome], memory: int, may_make_files: bool) -> None:
        self._run, self._memory, self._may_make_files = run, memory, may_make_files

    def __getitem__(self, index: tuple[object, int]) -> list[object]:
        task, slot = index
        try:
            batch, report = self._run(task)
            fields, structure = _flatten_batch(batch)
            arrays = self._to_send(
                [field if isinstance(field, np.ndarray) else field.numpy() for field in fields],
                slot * _SLOT_BYTES,
            )
            envelope = _Envelope(structure, report, bool(fields))
        except Exception:
            # Paddle would raise it on its own thread, and tell the caller only that a queue was killed.
            arrays, envelope = [], _Envelope(error=worker._WorkerException(worker.get_worker_info().id))
        return [arrays or [np.zeros(1)], envelope]  # a batch without a tensor would end Paddle's reader

    def _to_send(self, arrays: list[Array], start: int) -> list[Array]:
        """Copies, since they are sent later."""
        copies, offset = list[Array](), start
        for array in arrays:
            if array.dtype.kind not in "biufc":
                raise TypeError(f"A batch cannot hold an array of {array.dtype}. Return a list instead")
            if self._memory in _memories and offset + array.nbytes <= start + _SLOT_BYTES:
                where = self._memory, offset, array.shape, array.dtype.str
                np.copyto(_view(*where), array)
                copies.append(_Deferred.of(_view, where))
                offset += -(-array.nbytes // 64) * 64
            elif self._may_make_files and array.size:
                # Without a copy of its own, since the next line copies it into a file.
                (tensor := core.DenseTensor()).set(np.ascontiguousarray(array), core.CPUPlace(), True)
                copies.append(_Deferred.of(*_reduce_lodtensor(tensor)))
            else:
                copies.append(array.copy())
        return copies


class _Deferred(np.ndarray):
    """An array, as Paddle wants a batch's fields, that is unpickled as the result of a call."""

    _call: tuple[object, ...]

    @classmethod
    def of(cls, function: Callable[..., object], arguments: tuple[object, ...]) -> "_Deferred":
        array = cls(0)
        array._call = function, arguments
        return array

    def __reduce_ex__(self, protocol: object) -> Any:
        return self._call


def _view(memory: int, offset: int, shape: tuple[int, ...], dtype: str) -> Array:
    return np.ndarray(shape, dtype, _memories[memory], offset)


def _initialize(dataset: object, worker_init_fn: Callable[[int], None] | None, number: int) -> None:
    Finalize(None, _cleanup_mmap, exitpriority=0)  # the files of batches that were never taken
    patching.replace(worker.get_worker_info(), dataset=dataset)
    if worker_init_fn:
        worker_init_fn(number)

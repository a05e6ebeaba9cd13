"""The inside of Paddle's DataLoader."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle import _C_ops
from paddle.base import core, framework
from paddle.io import DataLoader
from paddle.io.dataloader import worker
from paddle.io.dataloader.collate import default_collate_fn, default_convert_fn
from paddle.io.dataloader.flat import _flatten_batch, _restore_batch

from paddle_ucx.backend import places
from paddle_ucx.backend.protocols import Array, Place, Tensor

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


def as_tensors(batch: Batch, device: str) -> Batch:
    """With its arrays and tensors on that device."""
    fields, structure = _flatten_batch(batch)
    place = places.place_of(device)
    return _restore_batch([_as_tensor(field, place) for field in fields], structure)


def _as_tensor(field: Any, place: Place) -> Any:
    if not isinstance(field, np.ndarray):
        return field._copy_to(place, True).detach()
    # As Paddle's reader makes them. `to_tensor` takes ten times as long, for its checks.
    tensor, dense = core.DenseTensor(), core.DenseTensorArray()
    tensor.set(field, place)
    dense.append(tensor)
    return core.eager.read_next_tensor_list(dense)[0]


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

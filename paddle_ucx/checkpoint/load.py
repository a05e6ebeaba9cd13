"""`load` and `load_into`."""

import gc
import logging
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from paddle_ucx import storage
from paddle_ucx.backend import master_weights, places, tensors
from paddle_ucx.backend.protocols import Tensor
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint import casts, failed_loads, geometry, self_init, ties
from paddle_ucx.checkpoint.failed_loads import PARTLY_WRITTEN
from paddle_ucx.checkpoint.formats.detect import locate
from paddle_ucx.checkpoint.formats.dispatch import read_part
from paddle_ucx.checkpoint.io.progress import progress_bar
from paddle_ucx.checkpoint.io.reader import Reader
from paddle_ucx.checkpoint.io.threads import ThreadCount, thread_count
from paddle_ucx.checkpoint.io.transfer import Transfer, fill
from paddle_ucx.checkpoint.matching import (
    Match,
    match,
    plan_tensor,
    transposed_on_request,
)
from paddle_ucx.checkpoint.metadata import CheckpointMetadata
from paddle_ucx.checkpoint.planning.geometry import Geometry
from paddle_ucx.checkpoint.planning.keys import KeyFilter, Slice, slices_by_key, taken_keys
from paddle_ucx.checkpoint.planning.rename import Rename, renamed
from paddle_ucx.errors import CheckpointError
from paddle_ucx.storage import PathLike, pages

_log = logging.getLogger("paddle_ucx")


@dataclass(frozen=True)
class LoadReport:
    """What `load_into` did."""

    loaded_keys: list[str] = field(repr=False)
    missing_keys: list[str]  # in the target only; left as they were
    unexpected_keys: list[str]  # in the checkpoint only
    bytes_read: int  # of tensor data, as stored
    seconds: float
    threads: int

    def __str__(self) -> str:
        return (
            f"{len(self.loaded_keys)} tensors, {self.bytes_read / 1e6:,.1f} MB in {self.seconds:.3f} s "
            f"({self.bytes_read / self.seconds / 1e9:.1f} GB/s, {self.threads} threads); "
            f"{len(self.missing_keys)} missing, {len(self.unexpected_keys)} unexpected"
        )


@contextmanager
def gc_paused() -> Iterator[None]:
    """A plan is many small objects and no garbage, yet each full collection would walk all of Paddle's."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@gc_paused()
def load(
    path: PathLike,
    part: str = "model",
    keys: KeyFilter | None = None,
    device: Any = None,
    dtype: Any = None,
    threads: int | None = None,
    *,
    slices: Mapping[str, Slice] | None = None,
    transpose: KeyFilter | bool = False,
    progress: bool | None = None,
) -> dict[str, Any]:
    """Read one part of a checkpoint into new tensors, each with memory of its own.

    Args:
        path: A checkpoint folder, an index or one safetensors file.
        part: "model", "optimizer", "master_weights" or "peft_model".
        keys: Names or patterns (* and ?) of the tensors to read, or a predicate. All by default.
        device: Where to put the tensors. Paddle's current device by default.
        dtype: The dtype to which floating-point tensors are cast. Others keep theirs.
        threads: A fixed number of threads. By default it adapts to the host and the storage.
        slices: This rank's `Slice` by name or pattern. Other tensors are read whole.
        transpose: The matrices to transpose, given like `keys`. Slices apply afterwards.
        progress: Whether to draw a bar. By default, when standard error is a terminal.
    """
    count = thread_count(threads)
    device, cast = _device(device), _cast_dtype(dtype)
    source = _open(path, part)
    source = _with_fusion_declared(source, None, slices)
    stored = [*source.tensors, *source.per_rank]
    wanted = set(stored) if keys is None else taken_keys(keys, stored)
    source.require_global(wanted)
    key_slices = slices_by_key(slices, source.name, source.tensors)
    transposed = transposed_on_request(transpose, source)
    return load_part(source, wanted, device, key_slices, transposed, count, cast, progress)


def load_part(
    source: CheckpointMetadata,
    wanted: Collection[str],
    device: str,
    slices: Mapping[str, Geometry | Slice],
    transposed: Collection[str],
    count: ThreadCount,
    cast: str | None = None,
    progress: bool | None = None,
) -> dict[str, Tensor]:
    """`load`, from metadata and with its arguments resolved."""
    stored = [tensor.read_as(cast) for key, tensor in source.tensors.items() if key in wanted]
    plans = [plan_tensor(tensor, slices.get(tensor.key), tensor.key in transposed) for tensor in stored]
    dtypes = [casts.loaded_dtype(tensor, cast) for tensor in stored]
    transfers = [
        Transfer(tensor, items, allocate(shape, dtype, device))
        for tensor, (shape, items), dtype in zip(stored, plans, dtypes, strict=True)
    ]
    with Reader(count) as reader, _progress_bar(reader, source, transfers, progress):
        fill(transfers, reader)
    return {tensor.key: memory.tensor for tensor, _, memory in transfers}


@gc_paused()
def load_into(
    model: Any,
    path: PathLike,
    strict: bool = True,
    *,
    part: str = "model",
    keys: KeyFilter | None = None,
    rename: Rename | None = None,
    threads: int | None = None,
    slices: Mapping[str, Slice] | None = None,
    transpose: KeyFilter | bool | None = None,
    progress: bool | None = None,
) -> LoadReport:
    """Read one part of a checkpoint into the memory of a Layer or a dict of tensors.

    Each tensor keeps its device and dtype. Files, keys and shapes are checked before the first write.

    Args:
        strict: Whether a missing or unexpected key, among those that `keys` takes, is an error.
            A load that matches no tensor always is.
        rename: The target's prefix for each prefix of the stored keys, or a function of a stored key.
            The other arguments go by the new keys.
        transpose: By default the file's metadata and each layer's type decide. True lets the types
            decide whatever the metadata says, and False transposes nothing.

    The other arguments are those of `load`.
    """
    started = time.perf_counter()
    count = thread_count(threads)
    source = _open(path, part)
    source = source if rename is None else renamed(source, rename)
    with geometry.declared_experts(model, slices) as of_tensors:
        source = _with_fusion_declared(source, model, of_tensors)
        matched = match(model, source, strict, keys, of_tensors, transpose)
    reader = write_matched(matched, source, count, progress, model)
    self_init.keep_loaded(model, matched.targets, matched.skipped)
    seconds = time.perf_counter() - started
    return LoadReport(
        matched.loaded, matched.missing, matched.unexpected, reader.bytes_read, seconds, reader.threads
    )


def write_matched(
    matched: Match, source: CheckpointMetadata, count: ThreadCount, progress: bool | None, model: Any = None
) -> Reader:
    """Fill the targets, which are the `model`'s. The closed reader has the figures."""
    compare_tied(matched.tied, count)
    with (
        writing(matched, source, model) as transfers,
        Reader(count) as reader,
        _progress_bar(reader, source, transfers, progress),
    ):
        fill(transfers, reader)
    return reader


def compare_tied(pairs: Iterable[tuple[Transfer, Transfer]], count: ThreadCount) -> None:
    with Reader(count) as reader:
        for first, second in pairs:
            ties.require_equal(first, second, reader)


@contextmanager
def writing(matched: Match, source: CheckpointMetadata, model: Any = None) -> Iterator[list[Transfer]]:
    """The block fills these transfers. If it fails, the targets are marked as partly written."""
    transfers = [_with_memory(transfer) for transfer in matched.transfers]
    with _marking_on_failure(source, matched, model):
        for transfer in transfers:
            tensors.mark_modified(transfer.memory.tensor)
        yield transfers
    for target, filled in zip(matched.transfers, transfers, strict=True):
        failed_loads.clear(target.memory.tensor)
        if filled is not target:
            tensors.materialize(target.memory.tensor, filled.memory.tensor)
    master_weights.refresh_early_masters(matched.targets)


def _open(path: PathLike, part: str) -> CheckpointMetadata:
    with storage.cached_listings(storage.as_path(path)):
        opened = read_part(locate(path, part))
    for warning in opened.warnings:
        _log.warning("%s", warning)
    return opened


def _with_fusion_declared(
    source: CheckpointMetadata, model: Any, slices: Mapping[str, Slice] | None
) -> CheckpointMetadata:
    keys = [*source.tensors, *source.per_rank]
    by_key = slices_by_key(slices, source.name, keys) if source.undeclared else {}
    return geometry.with_fusion_declared(source, model, by_key)


def _device(device: Any) -> str:
    try:
        return places.resolve_device(device)
    except ValueError as error:
        raise CheckpointError(
            "device",
            str(error).strip().rstrip("."),
            "In dynamic mode, name a device that this build of Paddle has, such as 'cpu' or 'gpu:0'",
        ) from None


def _cast_dtype(dtype: Any) -> str | None:
    return casts.checked_cast(None if dtype is None else tensors.dtype_name(dtype))


def allocate(shape: tuple[int, ...], dtype: str, device: str) -> Memory:
    memory = tensors.allocate(shape, dtype, device)
    if device == places.HOST:
        pages.prefer_huge_pages(memory.address, memory.nbytes)
    return memory


def _with_memory(transfer: Transfer) -> Transfer:
    """A lazy parameter is read into new memory, which it gets only when the load has succeeded."""
    memory = transfer.memory
    if not tensors.is_lazy(memory.tensor) or not memory.nbytes:
        return transfer
    return transfer._replace(memory=allocate(memory.shape, memory.dtype, memory.device))


@contextmanager
def _marking_on_failure(source: CheckpointMetadata, matched: Match, model: Any) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        failed_loads.mark(source.path, matched.targets, model)
        if isinstance(error, CheckpointError):
            remedy = error.remedy.removesuffix(f". {PARTLY_WRITTEN}")  # one read may fill several parts
            raise type(error)(error.subject, error.cause, f"{remedy}. {PARTLY_WRITTEN}") from None
        if isinstance(error, Exception):
            raise CheckpointError(source.path, f"loading failed ({error!r})", PARTLY_WRITTEN) from error
        _log.warning("%s: loading was interrupted. %s.", source.path, PARTLY_WRITTEN)
        raise


def _progress_bar(
    reader: Reader, source: CheckpointMetadata, transfers: list[Transfer], shown: bool | None
) -> AbstractContextManager[None]:
    sizes = (transfer.stored_bytes for transfer in transfers)
    return progress_bar(reader, f"Loading {source.name}", sizes, shown)

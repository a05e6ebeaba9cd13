"""`save`."""

import json
import pickle
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

from paddle_ucx import disk, records
from paddle_ucx.agreement import among_distinct, on_each, require_same, together
from paddle_ucx.backend import adapters, layers, optimizers, places, ranks, tensors
from paddle_ucx.backend.optimizers import Optimizer
from paddle_ucx.backend.tensors import Memory, Tensor
from paddle_ucx.checkpoint import audit, checksums, failed_loads, writer
from paddle_ucx.checkpoint.checksums import Checksums
from paddle_ucx.checkpoint.commit import Transaction
from paddle_ucx.checkpoint.locate import PathLike, as_path, index_name, own_file_name
from paddle_ucx.checkpoint.threads import streaming_threads
from paddle_ucx.errors import CheckpointError
from paddle_ucx.rng import storage
from paddle_ucx.training import (
    describing,
    folders,
    names,
    placement,
    pretrained,
    schedule,
    statefile,
)
from paddle_ucx.training.adapter_files import AdapterFiles
from paddle_ucx.training.finetuning import FineTuning
from paddle_ucx.training.placement import Holding
from paddle_ucx.training.pretrained import Conversion

_TASK = "save"


class _Held(NamedTuple):
    memory: Memory
    role: str


_Parts = dict[str, dict[str, _Held]]


def save(
    path: PathLike,
    model: Any,
    optimizer: Optimizer | None = None,
    extra: Any = None,
    *,
    scaler: Any = None,
    threads: int | None = None,
    overwrite: bool = False,
) -> None:
    """Write a checkpoint, all or nothing. Under launch every rank must call this, with one shared folder.

    Args:
        path: The checkpoint's folder. A checkpoint that is there stays whole until the new one is.
        model: A Layer or a dict of tensors.
        optimizer: Its state, master weights and LR schedule are saved too.
        extra: JSON's types, such as the step and the position in the data. `resume` returns it.
        scaler: A GradScaler.
        threads: A fixed number of threads.
        overwrite: Whether to replace weights in that folder that this package did not save.
    """

    def collect() -> tuple[Path, FineTuning, dict[str, Tensor], _Parts, dict[str, Any]]:
        streaming_threads(threads)
        tuning = FineTuning(model)
        weights = tuning.completed(names.weights_of(model))
        parts, state = _tensors(weights, optimizer), _small_state(optimizer, extra, scaler)
        return folders.real(path), tuning, weights, parts, state

    folder, tuning, weights, parts, state = on_each(_TASK, collect)
    plans = _plan(parts)
    adapter_files = None if tuning.adapter is None else AdapterFiles(tuning.adapter)
    # A plain from_pretrained would drop an adapter in silence. Without config.json it raises.
    plain = None if adapters.needs_adapter_loader(model) else model
    conversion = pretrained.conversion_of(
        plain, {key: held.memory for key, held in parts["model"].items()}, plans["model"]["index"]
    )
    job = describing.describe_all_ranks(lambda: describing.describe_save(model, optimizer, tuning, weights))
    with ExitStack() as stack:
        transaction: Transaction  # on rank 0

        def begin(calls: list[Any]) -> tuple[str, bool]:
            nonlocal transaction
            require_same("path", [name for name, _, _ in calls])
            require_same("the parts to save", [held for _, held, _ in calls])
            transaction = stack.enter_context(closing(Transaction(as_path(path))))
            return transaction.stage(overwrite).name, len({digest for _, _, digest in calls}) == 1

        name, same_extra = together(
            _TASK, lambda: (folder.name, list(parts), records.checksum(state["extra"])), begin
        )
        staging = folder.parent / name

        def write() -> dict[str, Checksums]:
            if not folders.appears(staging):
                raise CheckpointError(
                    folder, "the ranks do not see the same folder", "Save to storage that all hosts share"
                )
            sums = _write_tensors(staging, parts, plans, conversion, threads)
            if adapter_files and ranks.is_first_replica():
                adapter_files.write_weights(staging)
            ranks_state = {
                "same_extra": same_extra,
                "world_size": ranks.world_size(),
                "topology": ranks.topology(),
            }
            record = statefile.file_name(ranks.rank())
            statefile.FORMAT.write(staging / record, state | ranks_state | _placed(plans))
            return sums | audit.measure(staging, [record, storage.add_to_checkpoint(staging).name])

        def commit(sums_by_rank: list[dict[str, Any]]) -> None:
            _write_descriptions(staging, plans, state, conversion)
            pretrained.write_config(staging, plain, conversion)
            if adapter_files:
                adapter_files.finish(staging)
            transaction.commit(checksums.merged(sums_by_rank), job and job._asdict())

        together(f"saving {folder.name}", write, commit)


def _tensors(weights: dict[str, Tensor], optimizer: Optimizer | None) -> _Parts:
    if not weights and ranks.world_size() == 1:
        raise CheckpointError("model", "it has no tensors", "Pass a Layer or a dict of tensors")
    parts: _Parts = {"model": {key: _held(key, tensor, tensor) for key, tensor in weights.items()}}
    if optimizer is not None:
        names.checked_optimizer(optimizer)
        state, split = optimizers.state_of(optimizer), optimizers.splits_parameters(optimizer)
        keys = names.keys_by_parameter(weights, [*state, *optimizers.parameters(optimizer)])
        parts |= {"optimizer": {}, "master_weights": {}}
        for name, slots in state.items():
            key = keys[name][0]
            for tied in keys[name]:
                parts["model"][tied] = _held(tied, weights[tied], weights[tied], updated=True)
            for slot, tensor in slots.accumulators.items():
                parts["optimizer"][f"{key}/{slot}"] = _held(
                    f"{key}/{slot}", tensor, weights[key], split, True
                )
            if slots.master is not None:
                parts["master_weights"][key] = _held(key, slots.master, weights[key], split, True)
    failed_loads.require_loaded(held.memory.tensor for part in parts.values() for held in part.values())
    for device in {held.memory.device for part in parts.values() for held in part.values()} - {places.HOST}:
        places.synchronize(device)
    return parts


def _held(key: str, tensor: Tensor, parameter: Tensor, split: bool = False, updated: bool = False) -> _Held:
    if not isinstance(key, str) or not tensors.is_tensor(tensor):
        raise CheckpointError(
            key, f"it is a {type(tensor).__name__}", "Pass only Paddle tensors, under string keys; see extra="
        )
    try:
        if tensors.is_lazy(tensor):
            raise ValueError("it has not been initialised")
        memory = tensors.memory_of(tensors.resident(tensor))
    except ValueError as error:
        raise CheckpointError(
            key, f"it cannot be saved: {error}", "Save a dense tensor with values"
        ) from None
    writer.require_storable(key, memory)
    if split or layers.is_share(parameter):
        return _Held(memory, placement.SHARE)
    if updated or tensors.has_gradient(parameter):
        return _Held(memory, placement.TRAINED)
    return _Held(memory, placement.OTHER if parameter.stop_gradient else placement.IDLE)


def _small_state(optimizer: Optimizer | None, extra: Any, scaler: Any) -> dict[str, Any]:
    state = {"extra": statefile.as_json(extra, "extra"), "optimizer": None, "schedule": None, "scaler": None}
    if optimizer is not None:
        state["optimizer"] = optimizers.kind_of(optimizer)
        state["schedule"] = statefile.as_json(schedule.capture(optimizer), "LR schedule")
    if scaler is not None:
        state["scaler"] = statefile.as_json(scaler.state_dict(), "scaler")
    return state


def _plan(parts: _Parts) -> dict[str, Any]:
    """For each part, its index and this rank's own keys: see `placement.place`."""
    keys = {part: list(held) for part, held in parts.items()}
    several, first = among_distinct(_TASK, keys, placement.held_by_several)
    has_twins = together(
        _TASK, lambda: first, lambda firsts: sorted({f for r, f in enumerate(firsts) if f != r})
    )

    def describe() -> dict[str, dict[str, Holding]]:
        stage, described = ranks.pipeline_stage(), {}
        for part, held in parts.items():
            compared = held if first in has_twins else set(several.get(part, ()))
            described[part] = {
                key: Holding(
                    writer.content_digest(memory) if key in compared else "", role, stage, memory.nbytes
                )
                for key, (memory, role) in held.items()
            }
        return described

    def place(by_rank: dict[int, Any]) -> dict[str, Any]:
        return {
            part: placement.place(
                {
                    rank: {key: Holding(*fields) for key, fields in held.get(part, {}).items()}
                    for rank, held in by_rank.items()
                }
            )
            for part in parts
            if part != "master_weights" or any(held.get(part) for held in by_rank.values())
        }

    plans, twin = among_distinct(_TASK, on_each(_TASK, describe), place)
    return {
        part: plan | {"own": plan["own"][str(twin)], "differing": sorted(set().union(*plan["own"].values()))}
        for part, plan in plans.items()
    }


def _placed(plans: dict[str, Any]) -> dict[str, Any]:
    shared_out = [part for part, plan in plans.items() if plan["index"] is None]
    return {
        "shared_out": shared_out,
        "own": {part: plan["own"] for part, plan in plans.items()},
        "differing": [
            key for part, plan in plans.items() if part not in shared_out for key in plan["differing"]
        ],
    }


def _shard_names(part: str, index: dict[str, int], conversion: Conversion | None) -> dict[int, str]:
    # One file a rank: a stock trainer in one process reads only the first.
    writers = sorted(set(index.values()))
    # PaddleFormers' from_pretrained reads all safetensors in a folder, and these have the weights' keys.
    inner = f"{part}/" if conversion and part == "master_weights" else ""
    return {
        rank: f"{inner}{part}-{n:05}-of-{len(writers):05}.safetensors" for n, rank in enumerate(writers, 1)
    }


def _write_tensors(
    staging: Path, parts: _Parts, plans: dict[str, Any], conversion: Conversion | None, threads: int | None
) -> dict[str, Checksums]:
    rank, metadata = ranks.rank(), {}
    files: dict[str, Any] = defaultdict(dict)
    for part, plan in plans.items():
        index = plan["index"] or {}
        shard = _shard_names(part, index, conversion).get(rank, "")
        for key, held in parts[part].items():
            if index.get(key) == rank:
                files[shard][key] = held.memory
            elif plan["own"].get(key) == rank:
                files[own_file_name(part, rank)][key] = held.memory
        if shard:
            (staging / shard).parent.mkdir(exist_ok=True)
        if shard and conversion and part == "model":
            files[shard], metadata[shard] = conversion.of_file(files[shard])
    sums = writer.write_files(staging, files, threads, metadata)
    for inner in {(staging / name).parent for name in files} - {staging}:
        disk.sync_folder(inner)
    return sums


def _write_descriptions(
    staging: Path, plans: dict[str, Any], state: dict[str, Any], conversion: Conversion | None
) -> None:
    """What the stock libraries look for beside the shards."""
    for part, plan in plans.items():
        if plan["index"] is not None:
            shards = _shard_names(part, plan["index"], conversion)
            writers = (
                conversion.by_stored_key(plan["index"]) if conversion and part == "model" else plan["index"]
            )
            index: dict[str, Any] = {
                "metadata": {"total_size": plan["total_size"]},
                "weight_map": {key: shards[rank] for key, rank in writers.items()},
            }
            if part == "optimizer":
                index["master_weights"] = "master_weights" in plans
            (staging / index_name(part)).write_text(json.dumps(index, indent=2))
    if "state" in (state["schedule"] or ()):
        (staging / schedule.SCHEDULER_FILE).write_bytes(pickle.dumps(state["schedule"]["state"], protocol=4))

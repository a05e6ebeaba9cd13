"""The files in which a library saves each rank's tensors as they are, and the table that joins them.

Those are pickles, and the safetensors of an optimizer that it does not merge.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from paddle_ucx import storage
from paddle_ucx._util import patching
from paddle_ucx._util.jsontext import Json
from paddle_ucx.backend import layers, optimizers, tensors
from paddle_ucx.backend.protocols import Tensor
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint import filenames
from paddle_ucx.checkpoint.formats import native
from paddle_ucx.checkpoint.formats.pickled import MASTER_WEIGHTS
from paddle_ucx.checkpoint.io.digests import Digests
from paddle_ucx.checkpoint.io.snapshot import Snapshot
from paddle_ucx.checkpoint.metadata import Shape
from paddle_ucx.checkpoint.planning.keys import Slice
from paddle_ucx.checkpoint.planning.save import REPLICAS_DIFFER, WriteRequest, plan_save
from paddle_ucx.distributed.coordinator import Rank0Only, current_coordinator
from paddle_ucx.integrations.adapter import Trainer, TrainerAdapter
from paddle_ucx.integrations.hook_points import bind_arguments
from paddle_ucx.state import replicas, shards, state_dict
from paddle_ucx.state.part_writer import warn_of_per_rank
from paddle_ucx.state.shards import LocalShard

_TASK = "saving"
_OTHER_NAMES = "the ranks gave them different names"

Contents = dict[str, tuple[Shape, str]]  # the shape and dtype of each tensor, by its stored key


class _Live(NamedTuple):
    """The tensor that a stored key stands for."""

    part: str
    key: str
    shard: LocalShard
    weight: LocalShard

    def request_for(self, shape: Shape, dtype: str) -> WriteRequest | None:
        """None if the file has something else. PaddleNLP gathers the flat ranges of a weight's state."""
        shard = self.weight if self.shard.is_flat and shape == self.weight.memory.shape else self.shard
        if (shard.memory.shape, self.shard.memory.dtype) != (shape, dtype):
            return None
        return replace(
            self.shard.request, specs=shard.request.specs, nbytes=prod(shape) * self.shard.memory.itemsize
        )


class _Described(NamedTuple):
    """A rank's files, by `<part>/<file>`."""

    requests: replicas.Requests
    stored_keys: dict[str, dict[str, str]]
    failed: list[str]  # the parts that can have no table
    copies: dict[tuple[str, str], Memory]  # of the tensors whose requests still lack a digest


class WrittenFiles:
    """What one rank writes in one save."""

    def __init__(
        self, trainer: Trainer, adapter: TrainerAdapter, slices: Callable[[], Mapping[str, Slice]]
    ) -> None:
        self._trainer, self._adapter, self._slices = trainer, adapter, slices
        self._files: dict[str, Contents] = {}

    @contextmanager
    def noted(self, folder: Path) -> Iterator[None]:
        trainer, note = self._trainer, partial(self._note, storage.real_path(folder))
        with ExitStack() as stack:
            stack.enter_context(patching.wrapped(self._adapter.module("trainer.trainer").paddle, save=note))
            if handler := getattr(trainer, "unified_checkpoint_handler", None):
                stack.enter_context(patching.wrapped(handler.async_handler, _file_save_async_or_sync=note))
            if saver := getattr(trainer, "_async_optimizer_saver", None):
                stack.enter_context(patching.wrapped(saver, run=note))
            yield

    def describe(self, snapshot: Snapshot | None = None) -> _Described:
        """A collective call, before training continues. It reads what the snapshot has no copy of."""
        return current_coordinator().run(_TASK, lambda: self._describe(snapshot))

    def tables(self, described: _Described) -> Rank0Only[dict[str, Json]]:
        """A collective call. A part has none if a file holds anything but its rank's live tensors."""
        coordinator, requests = current_coordinator(), described.requests

        def complete() -> Any:
            digests = Digests()
            for (place, key), copy in described.copies.items():
                requests[place][key] = replace(requests[place][key], digest=digests.of_all(copy))
            return replicas.encoded(requests), described.stored_keys, described.failed

        sent = coordinator.run(_TASK, complete)
        return coordinator.gather_unique(_TASK, sent, lambda by_rank: Rank0Only(_tables(by_rank)))[0]

    def _note(self, folder: Path, write: Callable[..., object], *arguments: Any, **named: Any) -> object:
        state, target, *_ = bind_arguments(write, arguments, named).values()
        if isinstance(state, Mapping) and isinstance(target, str | os.PathLike):
            path = Path(storage.real_path(os.fspath(target)))
            if path.parent == folder and self._is_of_one_rank(path.name):
                nested = {
                    MASTER_WEIGHTS + name: held for name, held in (state.get("master_weights") or {}).items()
                }
                self._files[path.name] = {
                    key: (tuple(value.shape), tensors.dtype_name(value.dtype))
                    for key, value in {**state, **nested}.items()
                    if hasattr(value, "dtype")
                }
        return write(*arguments, **named)

    def _is_of_one_rank(self, name: str) -> bool:
        args, part = self._trainer.args, filenames.part_in(name)
        if part is None or args.should_save_sharding_stage1_model:
            return False
        if part in ("model", "peft_model"):
            return name.endswith(f".{args.weight_name_suffix}.pdparams")
        if ".safetensors" not in name:
            return name.endswith(".pdopt")
        return args.ckpt_quant_stage == "O0" and ("-of-" not in name or self._adapter.splits_parameters(args))

    def _describe(self, snapshot: Snapshot | None) -> _Described:
        requests: replicas.Requests = defaultdict(dict)
        stored_keys: dict[str, dict[str, str]] = defaultdict(dict)
        try:
            live = self._live_tensors(self._slices()) if self._files else {}
        except Exception:  # the library's writer takes more than ours, and its save must not be lost
            live = {}
        failed, digests, copies = set(), Digests(), {}
        for name, contents in self._files.items():
            part = str(filenames.part_in(name))
            for stored_key, (shape, dtype) in contents.items():
                found = live.get((part.removeprefix("peft_"), stored_key))
                if found is None or (request := found.request_for(shape, dtype)) is None:
                    failed |= {part} if part.endswith("model") else {"optimizer", "master_weights"}
                    continue
                place = f"{part if found.part == 'model' else found.part}/{name}"
                if found.part == "model" and request.is_whole:  # the files of other ranks may hold it too
                    if snapshot and snapshot.has(found.shard.memory):
                        copies[place, found.key] = snapshot.of(found.shard.memory)
                    else:
                        request = replace(request, digest=digests.of_all(found.shard.memory))
                requests[place][found.key], stored_keys[place][found.key] = request, stored_key
        return _Described(requests, stored_keys, sorted(failed), copies)

    def _live_tensors(self, slices: Mapping[str, Slice]) -> dict[tuple[str, str], _Live]:
        """By the part whose file would hold each, and by every key that it may have there."""
        model, optimizer = self._trainer.model, self._trainer.optimizer
        weights = state_dict.all_weights(model)
        of_weights = shards.of_weights(weights, slices)
        # The library's keys are the model's own, and ours number experts and pipeline layers globally.
        own_keys: dict[int, list[str]] = defaultdict(list)
        for key, weight in layers.state_of(layers.unwrapped(model)).items():
            own_keys[id(weight)].append(key)
        unpaired = {identity: iter(keys) for identity, keys in own_keys.items()}
        live = {
            ("model", next(unpaired[id(weight)])): _Live("model", key, of_weights[key], of_weights[key])
            for key, weight in weights.items()
        }
        if not any(filenames.is_optimizer_state(name) for name in self._files):
            return live
        state_dict.checked_optimizer(optimizer)
        keys, ranges = state_dict.keys_by_parameter(weights, ()), optimizers.flat_ranges(optimizer) or {}

        def state_of(part: str, key: str, tensor: Tensor, name: str) -> _Live:
            weight = of_weights[keys[name][0]]
            return _Live(part, key, shards.of_state(key, tensor, weight, ranges.get(name)), weight)

        for name, slots in optimizers.state_of(optimizer).items():
            if name not in keys:
                continue
            key = keys[name][0]
            aliases = keys[name]  # the unified writer has been given our keys
            for slot, tensor in slots.accumulators.items():
                found = state_of("optimizer", f"{key}/{slot}", tensor, name)
                live["optimizer", tensor.name] = found
                live |= {("optimizer", f"{alias}/{slot}"): found for alias in aliases}
            if slots.master is not None:
                found = state_of("master_weights", key, slots.master, name)
                live["optimizer", MASTER_WEIGHTS + name] = found
                live |= {("master_weights", alias): found for alias in aliases}
        return live


def _tables(by_rank: Mapping[int, Any]) -> dict[str, Json]:
    failed = {part for _, _, parts in by_rank.values() for part in parts}
    stored_keys = {place: keys for _, by_place, _ in by_rank.values() for place, keys in by_place.items()}
    by_part: dict[str, dict[str, dict[str, WriteRequest]]] = defaultdict(dict)
    for held in replicas.decoded({rank: sent[0] for rank, sent in by_rank.items()}).values():
        for place, requests in held.items():
            part, _, name = place.partition("/")
            by_part[part][name] = requests
    tables: dict[str, Json] = {}
    for part in sorted(by_part.keys() - failed):
        names = sorted(by_part[part])
        plan = plan_save({number: by_part[part][name] for number, name in enumerate(names)}, may_index=False)
        per_rank = plan.per_rank | dict.fromkeys(plan.differing, REPLICAS_DIFFER)
        in_files = [stored_keys[f"{part}/{name}"] for name in names]
        spellings = {
            key: {in_files[number][key] for number, _ in tensor.shards}
            for key, tensor in plan.tensors.items()
        }
        per_rank |= {key: _OTHER_NAMES for key, spelled in spellings.items() if len(spelled) > 1}
        joined = {key: tensor for key, tensor in plan.tensors.items() if key not in per_rank}
        warn_of_per_rank(per_rank)
        tables[part] = native.table_of(joined, per_rank, names.__getitem__) | {
            "stored_keys": {key: min(spellings[key]) for key in joined if key not in spellings[key]}
        }
    return tables

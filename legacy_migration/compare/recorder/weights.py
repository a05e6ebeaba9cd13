"""The initial weights. The old run stores them, and the new run takes them.

Paddle's names for parameters restart with each Engine, so they are matched by the order in which each kind of
layer creates them. That happens just before their first use, when the job has initialized them its own way.
"""

from __future__ import annotations

import json
import os
import re
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np
import paddle

from . import hooks, randomness
from .hooks import Function
from .recording import BUFFER, COPY, NAME_REUSED, PARAMETER, Recording
from .settings import OLD
from .summaries import Array, as_array, decode_bfloat16, digest_of

_SAMPLE = 10_000


class Weight(NamedTuple):
    """A tensor, or a variable of a static program, that has not been shared yet."""

    key: str
    kind: str
    value: Any
    name: str  # a variable cannot tell it once its program is gone


class InitialWeights:
    """Watches the creation of parameters and buffers, and shares their values when asked to."""

    def __init__(self, recording: Recording) -> None:
        self._recording, self._settings = recording, recording.settings
        self._counts: Counter[str] = Counter()
        self._pending: list[Weight] = []
        self._names: set[str] = set()  # of the parameters that are shared already
        self._new_layers: list[Any] = []
        self._stored = {} if self._settings.side == OLD else self._read_old_records()
        hooks.wrap(paddle.base.layer_helper_base.LayerHelperBase, "create_parameter", self._create)
        hooks.wrap(paddle.base.framework.EagerParamBase, "__deepcopy__", self._copy)
        hooks.wrap(paddle.nn.Layer, "__init__", self._init_layer)
        # Before a load, so that what is loaded is compared and not copied.
        for name in "set_state_dict", "set_dict", "load_dict":
            hooks.before(paddle.nn.Layer, name, self.share_tensors)
        for optimizer in hooks.classes_defining(paddle.optimizer.Optimizer, "__init__"):
            hooks.before(optimizer, "__init__", self._note_optimizer)

    def share_tensors(self, initialize: bool = False) -> None:
        """Those of dynamic mode. `initialize` includes the ones that were made under `LazyGuard`."""
        if not self._recording.is_active or not paddle.in_dynamic_mode():
            return
        layers, self._new_layers = self._new_layers, []
        for layer in layers:
            for name, buffer in layer._buffers.items():
                if isinstance(buffer, paddle.Tensor):
                    self._add(f"{type(layer).__name__}.{name}", BUFFER, buffer)
        waiting, self._pending = self._pending, []
        for weight in waiting:
            tensor = weight.value
            is_tensor = isinstance(tensor, paddle.Tensor)
            if is_tensor and initialize and weight.kind != BUFFER and not tensor._is_initialized():
                tensor.initialize()
            if not (is_tensor and tensor._is_initialized()):
                self._pending.append(weight)
            elif (values := self._share(weight, as_array(tensor))) is not None:
                with paddle.no_grad():
                    tensor.set_value(paddle.to_tensor(values).astype(tensor.dtype))
        if len(self._pending) < len(waiting):
            randomness.seed_paddle()

    def share_variables(self, scope: Any, place: Any, placements: dict[str, Any] | None = None) -> None:
        """Those that a startup program has initialized. `placements` are the Engine's, by name."""
        if not self._recording.is_active:
            return
        waiting, self._pending, earlier = self._pending, [], set(self._names)
        for weight in waiting:
            if placements is not None and weight.name in earlier:
                # The variable holds another model's trained values, which are no initial weights.
                self._recording.fact(NAME_REUSED, weight.name)
                continue
            variable = scope.find_var(weight.name)
            if variable is None or not (tensor := variable.get_tensor())._is_initialized():
                self._pending.append(weight)
                continue
            raw = np.array(tensor)
            offset = _offset((placements or {}).get(weight.name), raw.shape, self._recording.rank)
            if (values := self._share(weight, decode_bfloat16(raw), offset)) is not None:
                tensor.set(_encode_like(raw, values), place)
        if len(self._pending) < len(waiting):
            randomness.seed_paddle()

    def share_traced(self, scope: Any, place: Any) -> None:
        """Those that `forward` has created. Each later trace creates them again, under the same names."""
        by_name = {weight.name: weight for weight in reversed(self._pending)}
        self._pending = [
            weight
            for weight in self._pending
            if weight is by_name[weight.name] and weight.name not in self._names
        ]
        self.share_variables(scope, place)

    def _create(self, create: Function, /, helper: Any, *arguments: Any, **named: Any) -> Any:
        parameter = create(helper, *arguments, **named)
        if parameter is not None:
            self._add(re.sub(r"_\d+$", "", helper.layer_type), PARAMETER, parameter)
        return parameter

    def _copy(self, copy: Function, /, *arguments: Any) -> Any:
        parameter = copy(*arguments)
        self._add(f"copy of {list(parameter.shape)}", COPY, parameter)
        return parameter

    def _init_layer(self, init: Function, /, layer: Any, *arguments: Any, **named: Any) -> None:
        init(layer, *arguments, **named)
        if self._recording.is_active:
            self._new_layers.append(layer)

    def _note_optimizer(self) -> None:
        self._recording.has_optimizer = True
        self.share_tensors()

    def _add(self, origin: str, kind: str, value: Any) -> None:
        if self._recording.is_active:
            self._counts[origin] += 1
            weight = Weight(f"{origin} {self._counts[origin]}", kind, value, value.name)
            self._pending.append(weight)
            self._write("created", weight)

    def _write(self, state: str, weight: Weight, **fields: Any) -> None:
        name = weight.key.rpartition(" ")[0] if weight.kind == BUFFER else weight.name
        self._recording.write("weight", state=state, key=weight.key, kind=weight.kind, name=name, **fields)

    def _share(self, weight: Weight, own: Array, offset: list[int] | None = None) -> Array | None:
        """Returns the values that the weight must be given, if it has others."""
        self._names.add(weight.name)
        if self._settings.side == OLD:
            self._store(weight, own, offset)
            return None
        old = self._load(weight.key, own.shape)
        if old is None:
            self._write("unmatched", weight)
            return None
        is_equal = np.array_equal(old, own)
        is_alike = is_equal or have_one_distribution(old, own)
        # A buffer that was computed is part of the model's code, which is what is being compared.
        is_taken = is_equal or weight.kind != BUFFER or (is_alike and look_drawn(old, own))
        self._write("taken" if is_taken else "kept", weight, was_equal=is_equal, is_alike=is_alike)
        return old if is_taken and not is_equal else None

    def _store(self, weight: Weight, values: Array, offset: list[int] | None) -> None:
        # Named by content, since replicas hold the same.
        file = f"{digest_of(values)}-{values.dtype}.npy"
        if not os.path.exists(path := os.path.join(self._settings.weights_folder, file)):
            np.save(draft := f"{path}.{self._recording.rank}.npy", values.reshape(-1), allow_pickle=False)
            os.replace(draft, path)
        self._write("stored", weight, file=file, shape=list(values.shape), offset=offset)

    def _load(self, key: str, shape: tuple[int, ...]) -> Array | None:
        """From this rank's shard and then the others', until the weight is covered."""
        values, is_covered = None, np.zeros(shape, bool)
        for shard in self._stored.get(key, ()):
            path = os.path.join(self._settings.weights_folder, shard["file"])
            part = np.load(path, allow_pickle=False).reshape(shard["shape"])
            if shard["offset"] is None:
                return part if part.shape == shape else None
            box = tuple(slice(start, start + size) for start, size in zip(shard["offset"], part.shape))
            if part.ndim != len(shape) or is_covered[box].shape != part.shape:
                return None
            values = np.empty(shape, part.dtype) if values is None else values
            values[box], is_covered[box] = part, True
            if is_covered.all():
                return values
        return None

    def _read_old_records(self) -> dict[str, list[dict[str, Any]]]:
        stored = defaultdict(list)
        for rank in sorted(range(self._settings.ranks), key=lambda rank: rank != self._recording.rank):
            with open(self._settings.record_path(rank, OLD)) as record:
                for line in record:
                    if line.endswith("\n") and (event := json.loads(line)).get("state") == "stored":
                        stored[event["key"]].append(event)
        return stored


def have_one_distribution(first: Array, second: Array) -> bool:
    """The Kolmogorov-Smirnov test, at a level where one weight in a billion fails it by chance."""
    first, second = (np.sort(_sample(array)) for array in (first, second))
    if first.size > 1 and first[0] == first[-1] and second[0] == second[-1]:
        return bool(np.isclose(first[0], second[0], rtol=1e-2, atol=0))  # one may be in half precision
    points = np.concatenate([first, second])
    distance = np.abs(
        np.searchsorted(first, points, "right") - np.searchsorted(second, points, "right")
    ).max()
    return bool(distance / first.size < 3.3 * np.sqrt(2 / first.size))


def look_drawn(first: Array, second: Array) -> bool:
    """Whether they have few repeated values and no correlation, unlike masks and tables of positions."""
    first, second = _sample(first), _sample(second)
    if min(np.unique(first).size, np.unique(second).size) < max(4, 0.9 * first.size):
        return False
    return bool(abs(np.corrcoef(first, second)[0, 1]) < min(0.95, 6 / np.sqrt(first.size)))


def _sample(array: Array) -> Array:
    return array.reshape(-1)[:: max(1, array.size // _SAMPLE) | 1].real.astype(np.float64)


def _offset(placement: dict[str, Any] | None, shape: tuple[int, ...], rank: int) -> list[int] | None:
    """Where this rank's shard begins. None if it holds the whole weight."""
    if (
        not placement
        or rank not in placement["process_group"]
        or max(placement["dims_mapping"], default=-1) < 0
    ):
        return None
    position = np.unravel_index(placement["process_group"].index(rank), placement["process_shape"])
    return [
        0 if axis < 0 else int(position[axis]) * size for axis, size in zip(placement["dims_mapping"], shape)
    ]


def _encode_like(raw: Array, values: Array) -> Array:
    if raw.dtype == np.uint16:
        return (values.astype(np.float32).view(np.uint32) >> np.uint32(16)).astype(np.uint16)
    return values.astype(raw.dtype)

"""The objects with state that a trainer and its callbacks hold, under names that say what they are."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from paddle_ucx.backend import layers, optimizers, schedulers, tensors
from paddle_ucx.backend.protocols import Tensor
from paddle_ucx.data.stateful import has_state_dict, setter_of
from paddle_ucx.integrations.adapter import Trainer
from paddle_ucx.integrations.callback_states import elements_in
from paddle_ucx.state import objects, state_dict
from paddle_ucx.state.merging import Record
from paddle_ucx.state.objects import OPTIMIZER

TRAINER, PARAMETERS = "@trainer", "@parameters"
PATIENCE = ".patience"  # after a callback's name

_COUNTER = "early_stopping_patience_counter"
_STEP_COUNT = "train_step_count"  # by which the DPO trainers renew their reference model
_DATA = "train_dataset", "eval_dataset", "data_collator"
_MAX_MEMBERS = 64  # of a list or a dict that may hold models


@dataclass(frozen=True)
class _Attribute:
    """State whose holder offers none, such as a library's counter."""

    holder: object
    attribute: str

    def state_dict(self) -> Any:
        return getattr(self.holder, self.attribute)

    def set_state_dict(self, state: object) -> None:
        setattr(self.holder, self.attribute, state)


class _Copies(_Attribute):
    """Copies of the weights, as in a moving average."""


class _OwnState:
    """A trainer's own state dict. The trainer itself would be searched for layers once more."""

    def __init__(self, trainer: Trainer) -> None:
        self.state_dict, self.set_state_dict = trainer.state_dict, setter_of(trainer)


def find(
    trainer: Trainer,
    callbacks: Mapping[str, object],
    given: Mapping[str, object],
    saved: Mapping[str, Record],
) -> dict[str, Any]:
    """Without those that the user has `given`, and those that the library or the data hooks restore."""
    found: dict[str, Any] = {}
    seen = {*map(_identity, _restored_elsewhere(trainer)), *map(_identity, given.values())}
    held = _tensor_ids(trainer.model).union(*map(_tensor_ids, given.values()))

    def add(name: str, value: object) -> None:
        is_covered = layers.is_layer(value) and _tensor_ids(value) <= held
        if _identity(value) not in seen and (not is_covered or _has_other_state(value, trainer.model)):
            found[name] = value
            seen.add(_identity(value))
            held.update(_tensor_ids(value))

    if type(getattr(trainer, _STEP_COUNT, None)) is int:
        found[f"{TRAINER}.{_STEP_COUNT}"] = _Attribute(trainer, _STEP_COUNT)
    if _is_stateful(trainer):
        found[TRAINER] = _OwnState(trainer)
    for name, callback in callbacks.items():
        if hasattr(callback, _COUNTER):
            found[name + PATIENCE] = _Attribute(callback, _COUNTER)
        if _is_stateful(callback):
            add(name, callback)
    # The trainer comes first, so that a model keeps its name when a callback that shares it is removed.
    holders = {TRAINER: trainer, **callbacks}
    seen.update(map(id, holders.values()))
    for owner, holder in holders.items():
        if owner != TRAINER and _is_stateful(holder):
            for name, layer in _layers_left_out(owner, holder, seen):
                add(name, layer)
            continue
        for name, value in _members(owner, holder):
            if _is_stateful(value) and not _feeds(trainer, name, value):
                add(name, value)
            elif _identity(value) not in seen and not isinstance(value, type):
                # What the trainer's own helpers hold is the library's, such as a loader's sampler.
                is_users = owner != TRAINER or not _is_librarys(value)
                for inner, member in _members(name, value):
                    is_helper = is_users and _is_stateful(member) and not _feeds(trainer, inner, member)
                    if layers.is_layer(member) or is_helper:
                        add(inner, member)
    for owner, holder in holders.items():
        found |= _weight_copies(owner, holder, trainer.model, seen, held, saved)
    if optimizers.is_optimizer(trainer.optimizer):
        found[OPTIMIZER] = trainer.optimizer
    if parameters := _other_parameters([*given.values(), *found.values()], trainer.model):
        found[PARAMETERS] = parameters
    return found


def unsaved_counters(named: Mapping[str, object]) -> Iterator[str]:
    """The integers beside copies of the weights, such as an average's count of updates."""
    for name, value in named.items():
        if isinstance(value, _Copies):
            holder = name.rpartition(".")[0]
            fields = {} if holder == TRAINER else vars(value.holder)
            yield from (f"{holder}.{field}" for field, held in fields.items() if type(held) is int)


def _weight_copies(
    owner: str, holder: object, model: Any, seen: set[int], held: set[int], saved: Mapping[str, Record]
) -> dict[str, _Copies]:
    """Where it or a helper keeps tensors like the weights, and no state dict covers them."""
    found: dict[str, _Copies] = {}
    weights = cache(lambda: list(state_dict.all_weights(model).values()))

    def are_copies(members: Collection[Any]) -> bool:
        """Of most of the trained weights, and not some other tensors that happen to have such a shape."""
        if len(members) < 2 or not all(
            tensors.is_tensor(member) and not tensors.is_parameter(member) and id(member) not in held
            for member in members
        ):
            return False
        shapes = Counter(tuple(member.shape) for member in members)
        is_most = 2 * len(members) >= sum(not weight.stop_gradient for weight in weights())
        return is_most and shapes <= Counter(tuple(weight.shape) for weight in weights())

    def search(name: str, holder: object, depth: int) -> None:
        for path, record in saved.items():  # which may be empty or absent until the first step
            if record.get("class") == _Copies.__name__ and path.rpartition(".")[0] == name:
                found[path] = _Copies(holder, path.rpartition(".")[2])
        for attribute, value in list(getattr(holder, "__dict__", {}).items()):
            if isinstance(value, list | tuple | dict):
                if are_copies(value.values() if isinstance(value, dict) else value):
                    found[f"{name}.{attribute}"] = _Copies(holder, attribute)
            elif depth and not (id(value) in seen or _is_stateful(value) or isinstance(value, type)):
                seen.add(id(value))
                search(f"{name}.{attribute}", value, depth - 1)

    if not _is_stateful(holder):
        search(owner, holder, 1)
    return found


def _layers_left_out(owner: str, callback: Any, seen: set[int]) -> Iterator[tuple[str, object]]:
    """A callback's models and optimizers, if its state dict has no tensor that could be theirs."""
    members = [
        (name, value)
        for name, value in _members(owner, callback)
        if (layers.is_layer(value) or optimizers.is_plain_optimizer(value)) and _identity(value) not in seen
    ]
    with suppress(Exception):  # it may have no state yet
        if members and not elements_in(callback.state_dict()):
            yield from members


def _is_librarys(value: object) -> bool:
    return type(value).__module__.partition(".")[0] in ("paddle", "paddlenlp", "paddleformers")


def owner_of(name: str) -> str:
    """The name of the callback that holds an object, or else `TRAINER`."""
    return name.partition(".")[0] if "#" in name.partition(".")[0] else TRAINER


def _restored_elsewhere(trainer: Trainer) -> list[object]:
    scheduler = optimizers.scheduler_of(trainer.optimizer)
    names = "model", "model_wrapped", "optimizer", "scaler", "tokenizer", *_DATA
    known = [getattr(trainer, name, None) for name in names]
    # Before the optimizer exists, the trainer's scheduler is the one that it will get.
    known += (
        schedulers.nested(scheduler) if scheduler else [trainer.lr_scheduler] * (trainer.optimizer is None)
    )
    return [
        *known,
        *(
            value
            for name in _DATA
            for _, value in _members("", getattr(trainer, name, None))
            if not layers.is_layer(value)
        ),
    ]


def _feeds(trainer: Trainer, name: str, value: object) -> bool:
    """Whether it is the trainer's sampler or loader, whose state has run ahead of the training."""
    sources = (getattr(value, "__dict__", {}).get(field) for field in ("dataset", "data_source"))
    is_sampler = "sampler" in name.rpartition(".")[2] and hasattr(type(value), "__iter__")
    return is_sampler or any(source is trainer.train_dataset is not None for source in sources)


def _members(prefix: str, holder: object) -> Iterator[tuple[str, object]]:
    for attribute, value in list(getattr(holder, "__dict__", {}).items()):
        name = f"{prefix}.{attribute}"
        if isinstance(value, list | tuple | dict) and len(value) <= _MAX_MEMBERS:
            members = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}.{key}".replace("/", "."), member) for key, member in members)
        else:
            yield name, value


def _is_stateful(value: object) -> bool:
    """By its class, since some loggers answer to any attribute."""
    return hasattr(type(value), "state_dict") and has_state_dict(value)


def _has_other_state(layer: Any, model: Any) -> bool:
    """Whether the user's own `state_dict` has more than the layer's weights, such as their averages."""
    if str(getattr(type(layer).state_dict, "__module__", "")).startswith("paddle"):
        return False
    if any(layer is part for part in getattr(model, "sublayers", list)()):
        return False
    with suppress(Exception):  # it may have no state yet
        return objects.weights_in(layer) is None
    return False


def _identity(value: object) -> int:
    is_optimizer = optimizers.is_plain_optimizer(value)
    return id(optimizers.unwrapped(value) if is_optimizer else layers.without_parallelism(value))


def _tensor_ids(value: object) -> set[int]:
    return set(map(id, (*value.parameters(), *value.buffers()))) if layers.is_layer(value) else set()


def _other_parameters(named: list[object], model: object) -> dict[str, Tensor]:
    """Those that an optimizer holds and no model does, by their order."""
    in_model = [*state_dict.all_weights(model).values(), *getattr(model, "parameters", list)()]
    in_others = [tensor for value in named for tensor in (objects.weights_in(value) or {}).values()]
    known = {tensors.local_storage(tensor).name for tensor in (*in_model, *in_others)}
    held = {
        name: parameter
        for optimizer in filter(optimizers.is_optimizer, named)
        for name, parameter in optimizers.all_parameters(optimizer).items()
        if name not in known and tensors.is_parameter(parameter)
    }
    return {str(number): parameter for number, parameter in enumerate(held.values())}

"""The objects with state that a trainer and its callbacks hold, under names that say what they are."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

from paddle_ucx._util.fingerprints import fingerprint
from paddle_ucx.backend import layers, optimizers, schedulers, tensors
from paddle_ucx.backend.protocols import Tensor
from paddle_ucx.integrations.adapter import Trainer
from paddle_ucx.state import objects, state_dict
from paddle_ucx.state.objects import OPTIMIZER, OURS

TRAINER, PARAMETERS = "@trainer", "@parameters"
PATIENCE = ".patience"  # after a callback's name

_COUNTER = "early_stopping_patience_counter"
_DATA = "train_dataset", "eval_dataset", "data_collator"
_MAX_MEMBERS = 64  # of a list or a dict that may hold models


@dataclass(frozen=True)
class _Patience:
    """The state of an early stopping callback, which offers none."""

    callback: object

    def state_dict(self) -> int:
        return int(getattr(self.callback, _COUNTER))

    def set_state_dict(self, state: int) -> None:
        setattr(self.callback, _COUNTER, state)


class CallbackNames:
    """Names by class and number. Among those of one class, a callback's first settings tell which it is."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[object, str]] = {}

    def settings_of(self, callback: object) -> str:
        if id(callback) not in self._seen:
            fields = getattr(callback, "__dict__", {}).items()
            plain = sorted(item for item in fields if isinstance(item[1], int | float | str))
            self._seen[id(callback)] = callback, fingerprint(plain)
        return self._seen[id(callback)][1]

    def of(self, callbacks: list[object], saved: Mapping[str, str]) -> dict[str, object]:
        """`saved` has the settings for each name in a checkpoint, whose names the callbacks then get."""
        by_class = defaultdict(list)
        for callback in callbacks:
            by_class[f"{OURS}{type(callback).__name__}#"].append(callback)
        named: dict[str, object] = {}
        for prefix, members in by_class.items():
            free, others = [name for name in saved if name.startswith(prefix)], []
            for callback in members:
                if name := next((name for name in free if saved[name] == self.settings_of(callback)), None):
                    named[name] = callback
                    free.remove(name)
                else:
                    others.append(callback)
            new = (name for number in count() if (name := f"{prefix}{number}") not in saved)
            named |= {free.pop(0) if free else next(new): callback for callback in others}
        return named


def find(trainer: Trainer, callbacks: Mapping[str, object], given: Mapping[str, object]) -> dict[str, Any]:
    """Without those that the user has `given`, and those that the library or the data hooks restore."""
    found: dict[str, Any] = {}
    seen = {*map(_identity, _restored_elsewhere(trainer)), *map(_identity, given.values())}
    held = _tensor_ids(trainer.model).union(*map(_tensor_ids, given.values()))

    def add(name: str, value: object) -> None:
        if _identity(value) not in seen and not (layers.is_layer(value) and _tensor_ids(value) <= held):
            found[name] = value
            seen.add(_identity(value))
            held.update(_tensor_ids(value))

    for name, callback in callbacks.items():
        if hasattr(callback, _COUNTER):
            found[name + PATIENCE] = _Patience(callback)
        if _is_stateful(callback):
            add(name, callback)
    plain = {name: callback for name, callback in callbacks.items() if not _is_stateful(callback)}
    # The trainer comes first, so that a model keeps its name when a callback that shares it is removed.
    holders = {TRAINER: trainer, **plain}
    seen.update(map(id, holders.values()))
    for owner, holder in holders.items():
        for name, value in _members(owner, holder):
            if _is_stateful(value) and not _feeds(trainer, name, value):
                add(name, value)
            elif _identity(value) not in seen and not isinstance(value, type):
                for inner, layer in _members(name, value):
                    if layers.is_layer(layer):
                        add(inner, layer)
    if optimizers.is_optimizer(trainer.optimizer):
        found[OPTIMIZER] = trainer.optimizer
    if parameters := _other_parameters([*given.values(), *found.values()], trainer.model):
        found[PARAMETERS] = parameters
    return found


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
    return hasattr(type(value), "state_dict") and objects.is_stateful(value)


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

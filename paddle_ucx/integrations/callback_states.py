"""Callbacks' states from before the events that a resume will repeat."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from typing import Any

import numpy as np

from paddle_ucx._util import patching
from paddle_ucx.backend import tensors
from paddle_ucx.data.stateful import has_state_dict
from paddle_ucx.integrations.adapter import Trainer

MICRO_BATCH_EVENTS = "on_load_data_end", "on_step_begin", "on_substep_end"

_COPIED_ELEMENTS = 1024  # a larger tensor is hardly a counter, and a copy for each step would cost


class EarlierStates:
    """Of the callbacks that have one of some events, and of a trainer with a `state_dict` of its own."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._states: dict[int, tuple[object, object]] = {}
        self._large: set[int] = set()

    def note(self, events: Collection[str], is_frequent: bool = False) -> None:
        """A state that is noted already stays. A large one is not asked for at every step."""
        callbacks = self._trainer.callback_handler.callbacks
        for holder in self._trainer, *(callback for callback in callbacks if listens(callback, events)):
            is_skipped = id(holder) in self._states or (is_frequent and id(holder) in self._large)
            if not is_skipped and has_state_dict(holder):
                with suppress(Exception):  # it has no state yet, or the save will say why
                    state = holder.state_dict()
                    if is_frequent and elements_in(state) > _COPIED_ELEMENTS:
                        self._large.add(id(holder))
                    else:
                        self._states[id(holder)] = holder, light_copy(state)

    def clear(self) -> None:
        self._states.clear()

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Within the block, each `state_dict` gives the noted state."""
        with ExitStack() as stack:
            for holder, state in self._states.values():
                stack.enter_context(patching.replaced(holder, state_dict=lambda state=state: state))
            yield


def listens(callback: object, events: Collection[str]) -> bool:
    """Whether it has a method of its own for one of them."""
    methods = filter(None, (getattr(callback, event, None) for event in events))
    return not all(getattr(method, "__qualname__", "").startswith("TrainerCallback.") for method in methods)


def elements_in(state: object) -> int:
    """Of its tensors and arrays, less those that are single numbers."""
    if isinstance(state, Mapping | list | tuple):
        return sum(map(elements_in, state.values() if isinstance(state, Mapping) else state))
    return (
        int(state.size) if (tensors.is_tensor(state) or isinstance(state, np.ndarray)) and state.ndim else 0
    )


def light_copy(value: Any) -> Any:
    """It shares weights and large tensors."""
    if tensors.is_tensor(value):
        is_shared = value.size > _COPIED_ELEMENTS or tensors.is_parameter(value)
        return value if is_shared else value.detach().clone()
    if isinstance(value, np.ndarray):
        return value if value.size > _COPIED_ELEMENTS else value.copy()
    if isinstance(value, dict):
        (twin := copy(value)).clear()
        for key, member in value.items():
            twin[key] = light_copy(member)
        return twin
    if type(value) in (list, tuple) and len(value) <= _COPIED_ELEMENTS:
        return type(value)(map(light_copy, value))
    return copy(value) if isinstance(value, list | set | deque) else value

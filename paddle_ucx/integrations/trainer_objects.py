"""A trainer's objects beside its model: those that `attach` was given, and those that it finds."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from paddle_ucx._util import patching
from paddle_ucx._util.jsontext import checksum
from paddle_ucx.backend import layers, optimizers
from paddle_ucx.checkpoint.planning.keys import Slice
from paddle_ucx.integrations import found_state
from paddle_ucx.integrations.adapter import Trainer, TrainerAdapter
from paddle_ucx.integrations.callback_names import CallbackNames
from paddle_ucx.integrations.callback_states import listens
from paddle_ucx.integrations.changed_models import ChangedModels, digest_of
from paddle_ucx.state import objects, state_dict, values
from paddle_ucx.state.merging import Record
from paddle_ucx.state.objects import Objects

DATA, CALLBACKS = "@data", "@callbacks"


class Survey(NamedTuple):
    """The objects at one moment."""

    live: Objects
    callbacks: dict[str, object]  # by name, also those without state


class TrainerObjects:
    """It lasts as long as the attachment."""

    def __init__(
        self,
        trainer: Trainer,
        adapter: TrainerAdapter,
        given: Mapping[str, Any],
        slices: Mapping[str, Slice] | None,
    ) -> None:
        self.given, self.changes, self.names = given, ChangedModels(), CallbackNames()
        self.reported: set[str] = set()  # the state that a save has warned of
        self._trainer, self._adapter, self._slices = trainer, adapter, slices

    def survey(self, saved: Mapping[str, Record], more: Mapping[str, object] | None = None) -> Survey:
        """`saved` has the records of the checkpoint that is to be resumed."""
        trainer = self._trainer
        settings = values.decode(saved[CALLBACKS]["state"], dict) if CALLBACKS in saved else {}
        callbacks = self.names.of(trainer.callback_handler.callbacks, settings)
        named = {**self.given, **found_state.find(trainer, callbacks, self.given, saved), **(more or {})}
        live = Objects(trainer.model, state_dict.all_weights(trainer.model), named, self._slices)
        return Survey(live, callbacks)

    def start(self) -> None:
        """Note how the callbacks and the other models are before training."""
        live, callbacks = self.survey({})
        for callback in callbacks.values():
            self.names.settings_of(callback)
        for name in self.other_models(live):
            self.changes.start(live.named[name], live.weights[name])

    def other_models(self, live: Objects) -> list[str]:
        """Those that were found, and that no optimizer holds."""
        trained = {
            id(parameter)
            for name in live.of_kind("optimizer")
            for parameter in optimizers.all_parameters(live.named[name]).values()
        }
        return [
            name
            for name, weights in live.weights.items()
            if name not in self.given and layers.is_layer(live.named[name])
            if trained.isdisjoint(map(id, weights.values()))
        ]

    def digests_of_listeners(self, event: str) -> dict[str, object]:
        """Of the state that belongs to the callbacks with that event."""
        if not any(listens(callback, [event]) for callback in self._trainer.callback_handler.callbacks):
            return {}
        (live, callbacks), digests = self.survey({}), dict[str, object]()
        for name in live.of_kind("weights", "object"):
            if listens(callbacks.get(found_state.owner_of(name)), [event]):
                with suppress(Exception):  # the save has reported it
                    node, leaves = (None, {}) if name in live.weights else live.state_of(name)
                    held = [*live.weights.get(name, {}).values(), *(leaf.value for leaf in leaves.values())]
                    digests[name] = checksum(node), digest_of(held)
        return digests

    def keeps_whole_optimizer(self) -> bool:
        """Whether the library's writer would fail at the optimizer's state, or lose some of it."""
        optimizer, kind = self._trainer.optimizer, self._adapter.save_format(self._trainer.args)
        if not optimizers.is_optimizer(optimizer) or not objects.is_by_parameter(optimizer):
            return False
        if kind == "flex_checkpoint" and not hasattr(optimizers.unwrapped(optimizer), "sharded_state_dict"):
            return True
        is_unnamed = kind == "unified_checkpoint" and not optimizers.has_only_adams_state(optimizer)
        return is_unnamed or optimizers.is_wrapped_with_state(optimizer)

    @contextmanager
    def hiding(self, kept: Collection[str], is_whole: bool) -> Iterator[None]:
        """Within the block, the library sees the optimizer without these parameters."""
        optimizer = self._trainer.optimizer
        with ExitStack() as stack:
            if kept:
                stack.enter_context(optimizers.hiding(optimizer, kept))
            if kept and is_whole:
                stack.enter_context(patching.replaced(optimizer, sharded_state_dict=lambda weights: {}))
            yield

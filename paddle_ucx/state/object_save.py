"""Describing a job's objects for a save: a record of each, and the shards of the part that they share."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from paddle_ucx.backend import optimizers
from paddle_ucx.checkpoint.planning.save import Role
from paddle_ucx.state import gradients, learning_rates, shards, state_dict
from paddle_ucx.state.merging import Record
from paddle_ucx.state.objects import EXTRA, Encoded, Objects
from paddle_ucx.state.shards import LocalShard

ACCUMULATORS, MASTERS = "accumulators/", "master_weights/"  # in the keys of an optimizer's tensors


class ObjectSnapshot:
    """The objects that have been added. Their shards are views, and their records are copies.

    Args:
        with_pending_gradients: False if a resume runs the micro-batches of an unfinished step again.
    """

    def __init__(self, objects: Objects, with_pending_gradients: bool) -> None:
        self.records: dict[str, Record] = {}
        self.shards: dict[str, LocalShard] = {}
        self._objects, self._with_pending = objects, with_pending_gradients

    def add(self, name: str) -> None:
        """Add optimizers last, since other objects name their parameters. A failure adds nothing."""
        objects, kind = self._objects, self._objects.kinds[name]
        if kind == "weights":
            aliases = objects.encode(name, dict.fromkeys(objects.aliases[name]))
            self._add(name, aliases, {key: objects.catalog.shard_of(key) for key in objects.weights[name]})
        elif kind == "object":
            self._add(name, objects.state_of(name), {})
        else:
            self.add_with_rates(name, None)

    def add_extra(self, extra: object) -> None:
        self._add(EXTRA, self._objects.encode(EXTRA, extra), {})

    def add_with_rates(
        self, name: str, parameters: Collection[str] | None, with_scheduler: bool = True
    ) -> None:
        """An optimizer or a scheduler.

        Args:
            parameters: The generated names of those whose state goes here. None for all.
            with_scheduler: False if another file has the scheduler's state dict.
        """
        objects, owner = self._objects, self._objects.named[name]
        state: dict[str, Any] = {
            "rates": learning_rates.capture(owner, objects.keys_by_name(), with_scheduler)
        }
        described: dict[str, LocalShard] = {}
        if objects.kinds[name] == "optimizer":
            state["shared"] = optimizers.shared_state(owner)
            state[gradients.GRADIENTS], described = gradients.describe(objects, name, self._with_pending)
            if parameters is None or parameters:
                by_parameter, idle = self._by_parameter(name, parameters)
                described |= by_parameter
                state["without_state"] = dict.fromkeys(idle)
        self._add(name, objects.encode(name, state), described)

    def _by_parameter(
        self, name: str, wanted: Collection[str] | None
    ) -> tuple[dict[str, LocalShard], list[str]]:
        """The shards of an optimizer's state, and the keys that have none yet."""
        optimizer, catalog = self._objects.named[name], self._objects.catalog
        state = {
            held: slots
            for held, slots in optimizers.state_of(optimizer).items()
            if wanted is None or held in wanted
        }
        trained = [held for held in optimizers.parameters(optimizer) if wanted is None or held in wanted]
        keys = state_dict.keys_by_parameter(catalog.tensors, [*state, *trained])
        described, ranges = {}, optimizers.flat_ranges(optimizer) or {}
        for held, (accumulators, master, _) in state.items():
            key, weight = keys[held][0], catalog.shard_of(keys[held][0])
            own = {f"{name}/{ACCUMULATORS}{key}/{slot}": tensor for slot, tensor in accumulators.items()}
            for stored, tensor in (
                own | ({} if master is None else {f"{name}/{MASTERS}{key}": master})
            ).items():
                described[stored] = shards.of_state(stored, tensor, weight, ranges.get(held))
        idle = optimizers.parameters(optimizer, frozen_too=True).keys() & keys.keys() - state.keys()
        return described, sorted(keys[held][0] for held in idle if wanted is None or held in wanted)

    def _add(self, name: str, encoded: Encoded, described: Mapping[str, LocalShard]) -> None:
        objects = self._objects
        given, described = objects.given_slices(name, encoded.leaves), dict(described)
        for key, (value, like) in encoded.leaves.items():
            if like and key not in given:
                described[key] = shards.of_state(key, value, objects.catalog.shard_of(like))
            else:
                described[key] = shards.of_weight(key, value, given.get(key))
        owner = objects.named.get(name)
        self.records[name] = {
            "kind": objects.kinds.get(name, "object"),
            "class": optimizers.kind_of(owner) if optimizers.is_optimizer(owner) else type(owner).__name__,
            "state": encoded.node,
        }
        # As a buffer's, these values may differ by rank, and one rank's can stand for all.
        for key, shard in described.items():
            if not shard.is_absent:
                self.shards[key] = replace(shard, request=replace(shard.request, role=Role.FROZEN, stage=0))

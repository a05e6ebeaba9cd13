"""An optimizer's gradients in a checkpoint: which parameters have one, and values that no step has used."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

from paddle_ucx.backend import gradients, places, ranks
from paddle_ucx.backend.gradients import Gradient, Parameters
from paddle_ucx.backend.protocols import Optimizer
from paddle_ucx.backend.ranks import Topology
from paddle_ucx.checkpoint.formats import native
from paddle_ucx.checkpoint.formats.part_names import STATE_PART
from paddle_ucx.checkpoint.io.threads import ThreadCount
from paddle_ucx.checkpoint.load import load_part
from paddle_ucx.checkpoint.metadata import CheckpointMetadata
from paddle_ucx.state import shards
from paddle_ucx.state.checkpoint_reader import CheckpointReader
from paddle_ucx.state.exactness import Exactness
from paddle_ucx.state.objects import Objects
from paddle_ucx.state.shards import LocalShard

GRADIENTS = "gradients"  # in an optimizer's state, and in the keys of its tensors

_VALUES, _ROWS = f"{GRADIENTS}/values/", f"{GRADIENTS}/rows/"
_OMITTED = "omitted"
_log = logging.getLogger("paddle_ucx")


def describe(objects: Objects, name: str, with_pending: bool) -> tuple[dict[str, Any], dict[str, LocalShard]]:
    """The record of that optimizer's gradients, and their shards if they are pending."""
    optimizer, parameters = objects.named[name], _parameters(objects, name)
    held = {key: gradient for key in parameters if (gradient := gradients.of(parameters[key]))}
    record: dict[str, Any] = {"dense": {key: None for key in held if held[key].rows is None}}
    if not (with_pending and gradients.are_pending(optimizer, parameters)):
        return record, {}
    if any(parameter.is_dist() for parameter in parameters.values()):
        return record | {"pending": _OMITTED}, {}  # they may be partial sums, which no shard describes
    described = {}
    for key, (values, rows) in held.items():
        values_key, rows_key = f"{name}/{_VALUES}{key}", f"{name}/{_ROWS}{key}"
        if rows is None:
            described[values_key] = shards.of_state(values_key, values, objects.catalog.shard_of(key))
        else:
            described[values_key] = shards.of_weight(values_key, values, None)
            described[rows_key] = shards.of_weight(rows_key, rows, None)
    is_sharded = gradients.are_sharded(optimizer, parameters)
    return record | {"pending": "sharded" if is_sharded else "local"}, described


class GradientPlan:
    """Making one checks that it fits. `read` changes nothing either, and `apply` follows it."""

    def __init__(
        self,
        checkpoint: CheckpointReader,
        objects: Objects,
        name: str,
        saved: Mapping[str, Any],
        exactness: Exactness,
    ) -> None:
        self._checkpoint, self._name, self._saved = checkpoint, name, saved
        self._optimizer: Optimizer = objects.named[name]
        self._parameters = _parameters(objects, name)
        self._pending: dict[str, Gradient] = {}
        self._sources = self._weighted_ranks(exactness) if "pending" in saved else {}

    def read(self, count: ThreadCount) -> None:
        # Replicas that were equal name the same files, which are read once.
        weights = Counter[tuple[tuple[str, int], ...]]()
        for rank, weight in self._sources.items():
            writers = self._checkpoint.state_of_rank(rank).rank_files.get(STATE_PART, {}).items()
            weights[tuple(row for row in writers if row[0].startswith(f"{self._name}/{GRADIENTS}/"))] += (
                weight
            )
        for rows, weight in weights.items():
            for key, gradient in self._load(dict(rows), count).items():
                share = weight / weights.total()
                self._pending[key] = gradients.added(self._pending.get(key), gradient, share)

    def apply(self, clears: bool) -> None:
        if self._pending:
            gradients.build_buffers(self._optimizer)
            _log.warning(
                "%s was saved within a step, and the next backward pass adds to its gradients. A loop that "
                "repeats that step must call clear_grad first.",
                self._checkpoint.folder,
            )
        if clears:
            gradients.clear(self._optimizer, self._parameters, self._saved["dense"])
        gradients.add_zeros(
            self._optimizer, self._parameters, self._saved["dense"].keys() - self._pending.keys()
        )
        for key, parameter in self._parameters.items():
            if gradient := self._pending.pop(key, None):
                gradients.set_pending(parameter, gradient)

    def _weighted_ranks(self, exactness: Exactness) -> dict[int, int]:
        """The saved ranks whose mean this one gets. The mean of all, which a step takes, stays the same."""
        checkpoint, state = self._checkpoint, self._checkpoint.rank_state
        assert state
        if self._saved["pending"] == _OMITTED:
            cause = (
                "it was saved between two micro-batches, without the gradients of its auto-parallel tensors"
            )
            exactness.differs("pending_gradients", checkpoint.folder, cause)
            return {}
        is_sharded = gradients.are_sharded(self._optimizer, self._parameters)
        if checkpoint.has_same_layout and is_sharded == (self._saved["pending"] == "sharded"):
            return {ranks.rank(): 1}
        is_local = self._saved["pending"] == "local" and not is_sharded
        if not (is_local and _has_only_replicas(state.topology) and _has_only_replicas(ranks.topology())):
            cause = "it was saved between two micro-batches, and its gradients are cut for another layout"
            exactness.differs("pending_gradients", checkpoint.folder, cause)
            return {}
        # Each of the two jobs divides the same interval evenly among its ranks.
        before, now = state.world_size, ranks.world_size()
        start, end = ranks.rank() * before, (ranks.rank() + 1) * before
        return {
            rank: min(end, (rank + 1) * now) - max(start, rank * now)
            for rank in range(start // now, -(-end // now))
        }

    def _load(self, writers: Mapping[str, int], count: ThreadCount) -> dict[str, Gradient]:
        empty = CheckpointMetadata(STATE_PART, self._checkpoint.folder, [], {}, is_local=True)
        part = native.with_rank_files(empty, writers, self._checkpoint.manifest)
        loaded = load_part(part, writers, places.current_device(), {}, (), count, progress=False)
        prefix = f"{self._name}/{_VALUES}"
        keys = [stored.removeprefix(prefix) for stored in loaded if stored.startswith(prefix)]
        return {key: Gradient(loaded[prefix + key], loaded.get(f"{self._name}/{_ROWS}{key}")) for key in keys}


def _parameters(objects: Objects, name: str) -> Parameters:
    weights = objects.catalog.tensors
    return gradients.parameters_of(
        objects.named[name], {key: weights[key] for key in objects.keys_by_name().values()}
    )


def _has_only_replicas(topology: Topology) -> bool:
    return dict(topology).keys() <= {"data", "sharding"}

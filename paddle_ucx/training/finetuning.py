"""A job that trains part of a model: what its checkpoints leave out, and whether a resume has the same."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from paddle_ucx.agreement import among_distinct, on_each
from paddle_ucx.backend import adapters, layers, tensors
from paddle_ucx.backend.tensors import Tensor
from paddle_ucx.errors import some_of
from paddle_ucx.training import frozen
from paddle_ucx.training.exactness import Exactness
from paddle_ucx.training.frozen import FrozenWeights, ShardDigest
from paddle_ucx.training.names import all_weights
from paddle_ucx.training.source import Source

_TASK = "comparing the frozen weights"


class FineTuning:
    """`model` is a Layer, or a dict with an adapter's tensors. For any other dict this does nothing.

    Args:
        is_source: Whether this rank's frozen weights count. A trainer overwrites those of further replicas.
    """

    def __init__(self, model: Any, is_source: bool = True) -> None:
        self.adapter = adapters.adapter_of(model)
        inner = layers.without_parallelism(model)
        self._model = inner if layers.is_layer(inner) else self.adapter
        self._is_source = is_source

    def settings(self) -> dict[str, Any] | None:
        if self._model is None:
            return None
        nested = self.adapter is None
        settings = adapters.settings_within(self._model) if nested else adapters.settings_of(self.adapter)
        return json.loads(json.dumps(settings, default=str)) or None

    def frozen_weights(self) -> dict[str, Tensor]:
        """Those that a checkpoint may leave out: an adapter's base, and what a `state_dict` omits."""
        if self._model is None:
            return {}
        weights = layers.omitted_parameters(layers.unwrapped(self._model))
        if self.adapter is not None:
            weights |= all_weights(self._model)
        return {key: tensor for key, tensor in weights.items() if tensor.stop_gradient}

    def completed(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """With the frozen tensors that belong to the adapter, and that the base model cannot give back."""
        if self.adapter is None:
            return dict(weights)
        held = set(map(id, weights.values()))
        own = adapters.random_projections(self.adapter) | adapters.rewritten_weights(self.adapter)
        return dict(weights) | {key: tensor for key, tensor in own.items() if id(tensor) not in held}

    def start(self) -> None:
        """Read the frozen weights through, once for the job."""
        if self._model is not None:
            FrozenWeights.of(self._model).take(self._model, self._counted(self.frozen_weights()))

    def watching(self) -> AbstractContextManager[None]:
        """Within the block, `set_value` cannot change a frozen weight unnoticed."""
        if not self.frozen_weights():
            return nullcontext()
        return tensors.noting_set_value(FrozenWeights.of(self._model).note_write)

    def changed_keys(self) -> set[str]:
        """Of this rank's frozen weights, since `start`."""
        if self._model is None:
            return set()
        known = FrozenWeights.of(self._model)
        known.update(self._counted(self.frozen_weights()))
        return known.changed

    def digests(self, stored: Mapping[str, Tensor]) -> dict[str, ShardDigest]:
        """Of the frozen weights on this rank that are not among the stored ones."""
        held = set(map(id, stored.values()))
        weights = {key: tensor for key, tensor in self.frozen_weights().items() if id(tensor) not in held}
        if not (weights := self._counted(weights)):
            return {}
        known = FrozenWeights.of(self._model)
        known.update(weights)
        return known.digests(weights)

    def check_settings(self, source: Source, exactness: Exactness, continues: bool = True) -> None:
        """Unless the job `continues` the saved one, how it trains is its own affair."""
        saved, present = source.job and source.job.adapter, self.settings()
        if not saved or not present:
            return
        changes = [
            f"{name}={saved[name]!r}, not {present[name]!r}"
            for name in saved
            if name in present and saved[name] != present[name]
            if continues or not name.endswith(("dropout", "lora_plus_scale"))
        ]
        if changes:
            cause = f"its adapter was saved with {'; '.join(changes)}"
            exactness.differs("adapter_settings", source.folder, cause)

    def check_frozen(self, source: Source, exactness: Exactness) -> None:
        """A collective call, after `start`."""
        if not (job := source.job) or not job.frozen:
            return

        def compare(by_rank: Mapping[int, Any]) -> None:
            present = frozen.merged(by_rank.values())
            known = {key for keys in job.dtypes.values() for key in keys}
            if keys := frozen.differing(job.frozen, present, known):
                cause = f"it was trained on other frozen weights: {some_of(keys, 3)} differ"
                if keys[0] in job.frozen and keys[0] in present:
                    saved, dtype = job.frozen[keys[0]][0], present[keys[0]].dtype
                    cause += f", and were {saved}, not {dtype}" if saved != dtype else ""
                exactness.differs("frozen_weights", source.folder, cause)

        among_distinct(_TASK, on_each(_TASK, lambda: self.digests({})), compare)

    def _counted(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        # Each replica has experts of its own.
        return {
            key: tensor
            for key, tensor in weights.items()
            if self._is_source or getattr(tensor, "no_sync", False)
        }

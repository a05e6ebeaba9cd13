"""A job that trains part of a model: what its checkpoints leave out, and whether a resume has the same."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

from paddle_ucx._util.jsontext import Json
from paddle_ucx.backend import adapters, layers, tensors
from paddle_ucx.backend.protocols import Layer, Tensor
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.distributed.gathering import gather_distinct, text_of
from paddle_ucx.errors import some_of
from paddle_ucx.state import frozen
from paddle_ucx.state.checkpoint_reader import CheckpointReader
from paddle_ucx.state.exactness import Exactness
from paddle_ucx.state.frozen import FrozenWeights, ShardDigest, TensorDigest
from paddle_ucx.state.state_dict import all_weights

_TASK = "comparing the frozen weights"


class FineTuning:
    """A model's adapter and frozen weights at one moment. Make a new one for each save and each load.

    It builds the state dict and samples each frozen weight at most once.

    Args:
        model: A Layer, or a dict with an adapter's tensors. Any other dict has no frozen weights.
        is_source: Whether this rank's frozen weights count. A trainer overwrites those of further replicas.
    """

    def __init__(self, model: Any, is_source: bool = True) -> None:
        self.adapter: adapters.AdapterModel | None = adapters.adapter_of(model)
        self._model = layers.without_parallelism(model)
        self._layer: Layer | None = self._model if layers.is_layer(self._model) else self.adapter
        self._is_source = is_source
        self._sampled: set[str] = set()

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """The model's state dict, under a checkpoint's keys."""
        return all_weights(self._model)

    def settings(self) -> dict[str, Json] | None:
        """The settings of the adapter, or of the adapters among the sublayers."""
        if self._layer is None:
            return None
        adapter = self.adapter
        settings = adapters.settings_within(self._layer) if adapter is None else adapters.settings_of(adapter)
        return json.loads(json.dumps(settings, default=str)) or None

    def frozen_weights(self) -> dict[str, Tensor]:
        """Those that a checkpoint may leave out: an adapter's base, and what a `state_dict` omits."""
        return self._frozen_weights

    def completed(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`weights`, and the adapter's frozen tensors that the base model cannot give back."""
        if self.adapter is None:
            return dict(weights)
        needed = adapters.random_projections(self.adapter) | adapters.rewritten_weights(self.adapter)
        return dict(weights) | _without(needed, weights)

    def start(self) -> None:
        """Hash the frozen weights, once for the job."""
        if self._layer is not None:
            weights = self._counted(self._frozen_weights)
            FrozenWeights.of(self._layer).take(self._layer, weights)
            self._sampled = set(weights)

    def watching(self) -> AbstractContextManager[None]:
        """Within the block, `set_value` cannot change a frozen weight unnoticed."""
        if self._layer is None or not self._frozen_weights:
            return nullcontext()
        return tensors.noting_set_value(FrozenWeights.of(self._layer).note_write)

    def changed_keys(self) -> set[str]:
        """This rank's frozen weights that have changed since the job's `start`."""
        return self._updated(self._counted(self._frozen_weights)).changed

    def digests(self, stored: Mapping[str, Tensor]) -> dict[str, ShardDigest]:
        """The digests of this rank's frozen weights that are not `stored`."""
        weights = self._counted(_without(self._frozen_weights, stored))
        return self._updated(weights).digests(weights) if weights else {}

    def check_settings(
        self, checkpoint: CheckpointReader, exactness: Exactness, continues: bool = True
    ) -> None:
        """A job that only starts from the weights may change the settings that affect training alone."""
        saved, present = checkpoint.job and checkpoint.job.adapter, self.settings()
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
            exactness.differs("adapter_settings", checkpoint.folder, cause)

    def check_frozen(self, checkpoint: CheckpointReader, exactness: Exactness) -> None:
        """A collective call, after the job's `start`."""
        if not (job := checkpoint.job) or not job.frozen:
            return
        is_cut_alike = checkpoint.cuts_tensors_alike

        def compare(by_rank: list[list[Any]]) -> list[None]:
            present = frozen.merged((keys, text) for keys, text in by_rank)
            saved_keys = {key for keys in job.dtypes.values() for key in keys}
            if keys := frozen.differing(job.frozen, present, saved_keys, is_cut_alike):
                cause = f"it was trained on other frozen weights: {some_of(keys, 3)} differ"
                if keys[0] in job.frozen and keys[0] in present:
                    saved, dtype = TensorDigest(*job.frozen[keys[0]]).dtype, present[keys[0]].dtype
                    cause += f", and were {saved}, not {dtype}" if saved != dtype else ""
                exactness.differs("frozen_weights", checkpoint.folder, cause)
            return [None] * len(by_rank)

        def digests() -> list[str]:
            return list(map(text_of, frozen.packed(self.digests({}))))

        gather_distinct(current_coordinator(), _TASK, digests, compare)

    @cached_property
    def _frozen_weights(self) -> dict[str, Tensor]:
        if self._layer is None:
            return {}
        parameters = {name: tensor for name, tensor in self._layer.named_parameters() if tensor.stop_gradient}
        if self.adapter is None and not parameters:
            return {}
        state = self.weights if self._layer is self._model else all_weights(self._layer)
        omitted = {}
        if _without(parameters, state):
            inner = layers.unwrapped(self._layer)
            omitted = layers.with_stable_names(inner, layers.omitted_parameters(inner))
        weights = omitted if self.adapter is None else omitted | state
        return {key: tensor for key, tensor in weights.items() if tensor.stop_gradient}

    def _updated(self, weights: Mapping[str, Tensor]) -> FrozenWeights:
        tracked = FrozenWeights() if self._layer is None else FrozenWeights.of(self._layer)
        tracked.update({key: tensor for key, tensor in weights.items() if key not in self._sampled})
        self._sampled.update(weights)
        return tracked

    def _counted(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        # Experts (`no_sync`) differ between replicas, so they count on every rank.
        return {
            key: tensor
            for key, tensor in weights.items()
            if self._is_source or getattr(tensor, "no_sync", False)
        }


def _without(weights: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By identity, since a tied tensor has several keys."""
    excluded = set(map(id, others.values()))
    return {key: tensor for key, tensor in weights.items() if id(tensor) not in excluded}

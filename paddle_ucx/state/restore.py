"""Filling weights and optimizer state from a checkpoint, for `resume` and for the trainers alike.

Everything is matched first, so that a checkpoint that does not fit changes nothing.
"""

import logging
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from paddle_ucx.backend import adapters, layers, optimizers, tensors
from paddle_ucx.backend.protocols import Optimizer, Tensor
from paddle_ucx.checkpoint import self_init
from paddle_ucx.checkpoint.matching import Match, match, transposed_by_type
from paddle_ucx.checkpoint.metadata import CheckpointMetadata
from paddle_ucx.checkpoint.planning.keys import Slice, slices_by_key
from paddle_ucx.errors import CheckpointError, some_of
from paddle_ucx.state import sharding, state_dict
from paddle_ucx.state.checkpoint_reader import CheckpointReader
from paddle_ucx.state.exactness import Exactness
from paddle_ucx.state.finetuning import FineTuning
from paddle_ucx.state.frozen import RESIDUAL
from paddle_ucx.state.optimizer_restore import OptimizerRestorer, StoredOptimizer
from paddle_ucx.state.restore_plan import RestorePlan

_log = logging.getLogger("paddle_ucx")


class Restorer:
    """The planner of a resume: it matches a model and its optimizer to a checkpoint's parts."""

    def __init__(
        self,
        checkpoint: CheckpointReader,
        model: Any,
        exactness: Exactness,
        slices: Mapping[str, Slice] | None = None,
    ) -> None:
        self._checkpoint, self._model, self._exactness = checkpoint, model, exactness
        stored = [part for part in ("model", "peft_model", "master_weights") if part in checkpoint.parts]
        if "peft_model" in stored and adapters.kind_of(layers.without_parallelism(model)):
            stored.insert(0, "peft_model")
        self._stored = checkpoint.part(stored[0] if stored else "model")
        self._left_out = (
            {key.removesuffix(RESIDUAL) for key in checkpoint.job.frozen} if checkpoint.job else set()
        )
        self._weights = state_dict.weights_of(
            adapters.holder_of(model) if self._stored.name == "peft_model" else model
        )
        if self._left_out and isinstance(model, Mapping):
            # A checkpoint of an adapter alone may hold frozen tensors that such a dict lacks.
            frozen = FineTuning(model).frozen_weights()
            self._weights = {
                key: frozen[key] for key in frozen if key in self._stored.tensors
            } | self._weights
        for warning in self._stored.warnings:
            _log.warning("%s", warning)
        self._given_slices = slices_by_key(
            None if self._stored.is_local else slices, "model", self._stored.tensors
        )

    def weights(self) -> RestorePlan:
        part, inner, job = self._stored, layers.unwrapped(self._model), self._checkpoint.job
        targets = {
            key: tensor
            for key, tensor in self._weights.items()
            if key in part.tensors
            or not (key in self._left_out or (part.name == "peft_model" and tensor.stop_gradient))
        }
        if self._exactness.allows("missing_weights"):
            targets = self._without_missing(targets)
        if gathered := [key for key, tensor in targets.items() if tensors.is_gathered(tensor)]:
            raise CheckpointError(
                gathered[0], "sharding stage 3 holds a gathered copy of it", "Resume before running the model"
            )
        present = [key for key in targets if key in part.tensors]
        transposed = set(transposed_by_type(inner, targets, part, present))
        local = {key: tensors.local_storage(tensor) for key, tensor in targets.items()}
        matched = self._match(local, {key: key for key in present}, part, transposed)
        return RestorePlan(
            [matched],
            [key for key in part.tensors if key not in targets],
            [
                partial(
                    self_init.keep_loaded,
                    self._model,
                    targets.values(),
                    saved_flags=job.flags if job else None,
                )
            ],
        )

    def _without_missing(self, targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        stored = {id(tensor) for key, tensor in targets.items() if key in self._stored.tensors}
        if not stored:
            return dict(targets)  # to load nothing is never meant
        missing = [key for key, tensor in targets.items() if id(tensor) not in stored]
        self._exactness.check_missing_weights(self._checkpoint.folder, missing)
        return {key: tensor for key, tensor in targets.items() if id(tensor) in stored}

    def optimizer_state(
        self, optimizer: Optimizer, weights_as_masters: bool = False, outside: Collection[str] = ()
    ) -> AbstractContextManager[RestorePlan]:
        """See `OptimizerRestorer.planned`."""
        checkpoint = self._checkpoint
        state_dict.checked_optimizer(optimizer)
        part = checkpoint.part("optimizer")
        masters = checkpoint.part("master_weights") if "master_weights" in checkpoint.parts else None
        kind = (
            checkpoint.job.optimizer
            if checkpoint.job
            else checkpoint.rank_state and checkpoint.rank_state.optimizer
        )
        check_fresh = partial(self._check_fresh, optimizer=optimizer, part=part)
        stored = StoredOptimizer(checkpoint.folder, kind or None, part, masters, self._stored, check_fresh)
        restorer = OptimizerRestorer(stored, self._weights, self._match_state, self._exactness)
        return restorer.planned(optimizer, outside, weights_as_masters)

    def _check_fresh(
        self, parameters: list[list[str]], optimizer: Optimizer, part: CheckpointMetadata
    ) -> None:
        """Of trained parameters with no saved state, each given by its keys."""
        checkpoint = self._checkpoint
        # One that has had no gradient has no state, in the saved job as well.
        idle = set(checkpoint.job.without_state if checkpoint.job else ())
        fresh = [keys[0] for keys in parameters if idle.isdisjoint(keys)]
        if not fresh or (not part.tensors and optimizers.kind_of(optimizer) == "SGD"):
            return
        is_unmerged = not checkpoint.manifest and any("-of-" not in file.path.name for file in part.files)
        if is_unmerged and not self._exactness.allows("missing_optimizer_state"):
            # Nothing else tells that the last ranks' files are absent.
            raise CheckpointError(
                checkpoint.folder,
                f"its unmerged optimizer has no state for {some_of(fresh)}",
                "Gather the files of all ranks in this folder. If they are here, "
                "allow=['missing_optimizer_state'] starts that state anew",
            )
        if checkpoint.manifest and not checkpoint.job:
            # Its manifest shows that nothing is lost, and does not say which parameters were idle.
            if part.tensors:
                _log.warning(
                    "%s has no optimizer state for %s, which start anew.", checkpoint.folder, some_of(fresh)
                )
            return
        self._exactness.check_missing_state(checkpoint.folder, fresh)

    def _match_state(
        self, targets: Mapping[str, Tensor], owners: Mapping[str, str], part: CheckpointMetadata
    ) -> tuple[Match, CheckpointMetadata]:
        if part is not self._stored:
            return self._match(targets, owners, part)
        transposed = transposed_by_type(layers.unwrapped(self._model), self._weights, part, list(targets))
        return self._match(targets, owners, part, set(transposed))

    def _match(
        self,
        targets: Mapping[str, Tensor],
        owners: Mapping[str, str],
        part: CheckpointMetadata,
        transposed: Collection[str] = (),
    ) -> tuple[Match, CheckpointMetadata]:
        """`owners` names, for each stored tensor that is shaped like a weight, that weight."""
        needed = replace(part, tensors={key: part.tensors[key] for key in targets if key in part.tensors})
        slices = {} if part.is_local else self._slices(targets, owners, part, transposed)
        return match(targets, needed, True, None, slices, transposed.__contains__), needed

    def _slices(
        self,
        targets: Mapping[str, Tensor],
        owners: Mapping[str, str],
        part: CheckpointMetadata,
        transposed: Collection[str],
    ) -> dict[str, Slice]:
        larger = {}
        for key, owner in owners.items():
            shape = part.tensors[key].shape[:: -1 if key in transposed else 1]
            if not tensors.is_tensor(targets[key]):
                continue
            if shape != tuple(targets[key].shape):
                larger[key] = owner
            elif layers.is_tensor_parallel(self._weights[owner]):
                raise CheckpointError(
                    key,
                    f"{part.path} holds only one tensor-parallel rank's shard of it",
                    "Use a checkpoint of this model, saved with the tensor in its tensor-parallel mappings",
                )
        slices = self._given_slices
        weights = {key: self._weights[key] for key in larger.values() if key not in slices}
        if any(map(layers.is_sharded, weights.values())):
            is_from_trainer = self._checkpoint.is_from_trainer
            declared = sharding.declared_slices(self._model, weights, as_upstream=is_from_trainer)
            # The layers alone may take a weight for a plain one that `slices=` declared fused at the save.
            plain = {key for key, shard in declared.items() if shard.fused in (1, (1,))}
            if fused := [key for key in larger if key in plain and part.tensors[key].is_fused]:
                raise CheckpointError(
                    part.path, f"{some_of(fused)} were saved as fused weights", "Declare them with slices="
                )
            slices = slices | declared
        return {key: slices[owner] for key, owner in larger.items() if owner in slices}

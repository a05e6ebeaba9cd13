"""Filling weights and optimizer state from a checkpoint, for `resume` and for the trainers alike.

Everything is matched first, so that a checkpoint that does not fit changes nothing.
"""

import logging
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any

from paddle_ucx.backend import adapters, layers, optimizers, ranks, tensors
from paddle_ucx.backend.protocols import Optimizer, Tensor
from paddle_ucx.checkpoint import geometry, self_init
from paddle_ucx.checkpoint.matching import transposed_by_type
from paddle_ucx.checkpoint.metadata import CheckpointMetadata
from paddle_ucx.checkpoint.planning.keys import Slice, matching_any, slices_by_key
from paddle_ucx.checkpoint.tied_keys import Groups
from paddle_ucx.errors import CheckpointError, some_of
from paddle_ucx.state import sharding, state_dict, tied_weights
from paddle_ucx.state.checkpoint_reader import CheckpointReader
from paddle_ucx.state.exactness import Exactness
from paddle_ucx.state.finetuning import FineTuning
from paddle_ucx.state.frozen import RESIDUAL
from paddle_ucx.state.optimizer_restore import OptimizerRestorer, StoredOptimizer
from paddle_ucx.state.restore_plan import RestorePlan
from paddle_ucx.state.shard_matching import ShardMatcher

_log = logging.getLogger("paddle_ucx")


class Restorer:
    """The planner of a resume: it matches a model and its optimizer to a checkpoint's parts."""

    def __init__(
        self,
        checkpoint: CheckpointReader,
        model: Any,
        exactness: Exactness,
        ties: Groups,
        slices: Mapping[str, Slice] | None = None,
    ) -> None:
        self._checkpoint, self._model, self._exactness, self._ties = checkpoint, model, exactness, ties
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
        keys = {*self._stored.tensors, *self._weights}
        if isinstance(slices, Mapping) and checkpoint.has_same_layout:  # it may lack other ranks' keys
            slices = matching_any(slices, keys)
        self._given_slices = slices_by_key(slices, "model", keys)
        self._stored = self._with_fusion_declared(self._stored)

    def weights(self) -> RestorePlan:
        part, job = self._stored, self._checkpoint.job
        # The saved job has kept its stages' copies equal, so at its layout none needs comparing.
        weights, matcher = self._with_aliases(() if self._checkpoint.has_same_layout else part.tensors)
        targets = {
            key: tensor
            for key, tensor in weights.items()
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
        matched = matcher.match(
            targets, {key: key for key in present}, part, self._transposed(present, targets)
        )
        return RestorePlan(
            [matched],
            [key for key in (*part.tensors, *part.per_rank) if key not in targets],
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
        part, masters = self._with_fusion_declared(checkpoint.part("optimizer")), None
        if "master_weights" in checkpoint.parts:
            masters = self._with_fusion_declared(checkpoint.part("master_weights"))
        kind = (
            checkpoint.job.optimizer
            if checkpoint.job
            else checkpoint.rank_state and checkpoint.rank_state.optimizer
        )
        check_fresh = partial(self._check_fresh, optimizer=optimizer, part=part)
        with_state = {key.rpartition("/")[0] for key in part.tensors} | set(
            masters.tensors if masters else ()
        )
        weights, matcher = self._with_aliases(with_state)
        transposed = partial(self._transposed, weights=weights)
        stored = StoredOptimizer(
            checkpoint.folder, kind or None, part, masters, self._stored, check_fresh, transposed
        )
        restorer = OptimizerRestorer(stored, matcher, self._exactness)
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
        names = [file.path.name for file in part.files]
        kind = checkpoint.formats.get("optimizer")
        # Flex metadata names every file, and the library reads as many pickles as the job has shards.
        is_whole = kind == "flex" or (
            kind == "pickle" and len(names) == dict(ranks.topology()).get("sharding", 1)
        )
        is_unmerged = not (checkpoint.manifest or is_whole) and any("-of-" not in name for name in names)
        if is_unmerged and not self._exactness.allows("missing_optimizer_state"):
            # Nothing else tells that the last ranks' files are absent.
            raise CheckpointError(
                checkpoint.folder,
                f"its unmerged optimizer has no state for {some_of(fresh)}",
                "Gather the files of all ranks in this folder. If they are here, "
                "allow=['missing_optimizer_state'] starts that state anew",
            )
        if (checkpoint.manifest or is_whole) and not checkpoint.job:
            # Nothing is lost, and nothing says which parameters were idle.
            if part.tensors:
                _log.warning(
                    "%s has no optimizer state for %s, which start anew.", checkpoint.folder, some_of(fresh)
                )
            return
        self._exactness.check_missing_state(checkpoint.folder, fresh)

    def _with_fusion_declared(self, part: CheckpointMetadata) -> CheckpointMetadata:
        return geometry.with_fusion_declared(part, self._model, self._given_slices)

    def _with_aliases(self, stored: Collection[str]) -> tuple[dict[str, Tensor], ShardMatcher]:
        """The weights, also under the keys that tied ones have among the `stored`."""
        aliases = tied_weights.aliases(self._ties, self._weights, stored)
        weights = self._weights | {alias: self._weights[key] for alias, key in aliases.items()}
        given = self._given_slices

        def slice_of(key: str) -> Slice | None:
            return given.get(key) or given.get(own := aliases.get(key, key)) or self._known_slices.get(own)

        return weights, ShardMatcher(weights, slice_of, given)

    @cached_property
    def _known_slices(self) -> dict[str, Slice]:
        return sharding.known_slices(self._model, self._weights, self._checkpoint.is_joined_by_library)

    def _transposed(self, keys: Collection[str], weights: Mapping[str, Tensor]) -> set[str]:
        return set(transposed_by_type(layers.unwrapped(self._model), weights, self._stored, list(keys)))

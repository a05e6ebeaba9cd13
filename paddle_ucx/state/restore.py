"""Filling weights and optimizer state from a checkpoint, for `resume` and for the trainers alike.

Everything is matched first, so that a checkpoint that does not fit changes nothing.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from paddle_ucx.backend import adapters, layers, optimizers, tensors
from paddle_ucx.backend.optimizers import ParameterState
from paddle_ucx.backend.protocols import Optimizer, Tensor
from paddle_ucx.checkpoint import self_init
from paddle_ucx.checkpoint.io.threads import ThreadCount
from paddle_ucx.checkpoint.load import allocate, write_matched
from paddle_ucx.checkpoint.matching import Match, match, transposed_by_type
from paddle_ucx.checkpoint.metadata import CheckpointMetadata
from paddle_ucx.checkpoint.planning.keys import Slice, is_step_count, slices_by_key
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import CheckpointError, UnavailableError, some_of
from paddle_ucx.state import sharding, state_dict
from paddle_ucx.state.checkpoint_reader import CheckpointReader
from paddle_ucx.state.exactness import Exactness, is_rounded
from paddle_ucx.state.finetuning import FineTuning
from paddle_ucx.state.frozen import RESIDUAL

_log = logging.getLogger("paddle_ucx")


class RestorePlan(NamedTuple):
    """The checked copies of a resume, none of which has been made yet."""

    matches: list[tuple[Match, CheckpointMetadata]]
    unused: list[str]  # stored keys for which this rank has no tensor
    afterwards: list[Callable[[], None]]

    @property
    def targets(self) -> list[Tensor]:
        return [tensor for matched, _ in self.matches for tensor in matched.targets]

    @property
    def parts_read(self) -> set[str]:
        return {part.name for matched, part in self.matches if matched.transfers}

    def casts(self, optimizer: Optimizer | None = None) -> list[tuple[str, str, str]]:
        """Each key whose dtype changes, with both. A weight whose master is kept loses nothing."""
        has_masters = optimizer is not None and optimizers.keeps_master_weights(optimizer)
        return [
            (tensor.key, saved, memory.dtype)
            for matched, _ in self.matches
            for tensor, _, memory in matched.transfers
            if (saved := str(tensor.loaded_dtype)) != memory.dtype
            and not (has_masters and saved == "float32" and not memory.tensor.stop_gradient)
        ]

    def run(self, count: ThreadCount) -> None:
        for matched, part in self.matches:
            write_matched(matched, part, count, None)
        for action in self.afterwards:
            action()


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

    @contextmanager
    def optimizer_state(
        self, optimizer: Optimizer, weights_as_masters: bool = False
    ) -> Iterator[RestorePlan]:
        """A plan to run within the block, after the weights'. If that fails, the optimizer gains no state."""
        state_dict.checked_optimizer(optimizer)
        part = self._checkpoint.part("optimizer")
        masters = (
            self._checkpoint.part("master_weights") if "master_weights" in self._checkpoint.parts else None
        )
        stored: dict[str, dict[str, str]] = defaultdict(dict)
        for key in part.tensors:
            stored[key.rpartition("/")[0]][key.rpartition("/")[2]] = key
        existing, trained = optimizers.state_of(optimizer), optimizers.parameters(optimizer)
        keys = state_dict.keys_by_parameter(self._weights, trained)
        # A job may unfreeze a parameter only once it knows the step.
        parameters = {
            name: weight for name, weight in optimizers.parameters(optimizer, True).items() if name in keys
        }
        saved = {*stored, *(masters.tensors if masters else ())}
        key_of = {name: key for name in parameters for key in reversed(keys[name]) if key in saved}
        shapes = {
            name: tuple(weight.shape)
            for name, weight in parameters.items()
            if name in key_of or name in existing
        }
        if optimizers.splits_parameters(optimizer):
            shapes = self._flat_shapes(key_of, stored, part, masters)
        else:
            self._check_fresh([keys[name] for name in trained if name not in key_of], optimizer, part)
        with optimizers.allocated_state(optimizer, shapes, allocate) as slots:
            afterwards: list[Callable[[], None]] = [
                partial(_reset, parameters[name], state)
                for name, state in slots.items()
                if name not in key_of
            ]
            restored = {key_of[name]: state for name, state in slots.items() if name in key_of}
            matches = [self._match_accumulators(restored, stored, part, optimizer)]
            matches += self._match_masters(restored, masters, weights_as_masters, afterwards)
            claimed = {key for name in key_of for key in keys[name]}
            unused = [key for key in stored if key not in claimed]
            plan = RestorePlan(matches, unused, afterwards)
            # After the accumulators: where they do not fit, allowing another optimizer would not help.
            self._check_kind(optimizer, bool(stored))
            self._exactness.check_casts(
                self._checkpoint.folder, [cast for cast in plan.casts() if is_rounded(*cast[1:])]
            )
            yield plan

    def _flat_shapes(
        self,
        key_of: Mapping[str, str],
        stored: Mapping[str, Mapping[str, str]],
        part: CheckpointMetadata,
        masters: CheckpointMetadata | None,
    ) -> dict[str, tuple[int, ...]]:
        if key_of and not (part if stored or masters is None else masters).is_local:
            raise UnavailableError(
                self._checkpoint.folder,
                "its optimizer state cannot be converted for sharding with split_param",
                "Resume at the saved parallel layout",
            )
        shapes: dict[str, tuple[int, ...]] = {}
        for name, key in key_of.items():
            held = [part.tensors[slot] for slot in stored.get(key, {}).values()]
            held += [masters.tensors[key]] if masters and key in masters.tensors else []
            shapes[name] = max(tensor.shape for tensor in held if len(tensor.shape) == 1)
        return shapes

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

    def _check_kind(self, optimizer: Optimizer, any_stored: bool) -> None:
        checkpoint, kind = self._checkpoint, optimizers.kind_of(optimizer)
        saved = (
            checkpoint.job.optimizer
            if checkpoint.job
            else checkpoint.rank_state and checkpoint.rank_state.optimizer
        )
        if saved and saved != kind and not any_stored:
            raise _other_optimizer(checkpoint, f"it was saved with {saved}, not {kind}")
        self._exactness.check_kinds("other_optimizer", checkpoint.folder, saved or None, kind)

    def _match_accumulators(
        self,
        slots: Mapping[str, ParameterState],
        stored: Mapping[str, Mapping[str, str]],
        part: CheckpointMetadata,
        optimizer: Optimizer,
    ) -> tuple[Match, CheckpointMetadata]:
        targets, owners = {}, {}
        for key, (accumulators, _, _) in slots.items():
            if accumulators.keys() != stored.get(key, {}).keys():
                raise _other_optimizer(
                    self._checkpoint,
                    f"it holds {sorted(stored.get(key, ()))} for {key!r}, and "
                    f"{optimizers.kind_of(optimizer)} keeps {sorted(accumulators)}",
                )
            for slot, tensor in accumulators.items():
                targets[stored[key][slot]] = tensor
                if tensor.shape == self._weights[key].shape and not is_step_count(stored[key][slot]):
                    owners[stored[key][slot]] = key
        return self._match(targets, owners, part)

    def _match_masters(
        self,
        slots: Mapping[str, ParameterState],
        masters: CheckpointMetadata | None,
        weights_as_masters: bool,
        afterwards: list[Callable[[], None]],
    ) -> list[tuple[Match, CheckpointMetadata]]:
        apart = masters.tensors if masters else {}
        # Float32 weights are their own masters, and skip_save_model_weight stores the masters as weights.
        exact = {
            key
            for key, tensor in self._stored.tensors.items()
            if tensor.loaded_dtype in ("float32", "float64")
        }
        wanted = {key: state.master for key, state in slots.items() if state.master is not None}
        if unused := [key for key in slots if key in apart and key not in wanted and key not in exact]:
            cause = f"it has master weights for {some_of(unused)}, and the optimizer keeps none"
            self._exactness.differs("rounding", self._checkpoint.folder, cause)
        if lacking := [key for key in wanted if key not in apart and key not in exact]:
            if not weights_as_masters:
                cause = f"it has no master weights for {some_of(lacking)}"
                self._exactness.differs("missing_master_weights", self._checkpoint.folder, cause)
            afterwards += [
                partial(optimizers.refresh_master, tensors.local_storage(self._weights[key]), wanted[key])
                for key in lacking
            ]
        from_weights = {key: master for key, master in wanted.items() if key not in apart and key in exact}
        inner, keys = layers.unwrapped(self._model), list(from_weights)
        transposed = set(transposed_by_type(inner, self._weights, self._stored, keys))
        matches = [self._match(from_weights, {key: key for key in keys}, self._stored, transposed)]
        if masters:
            stored_apart = {key: master for key, master in wanted.items() if key in apart}
            matches.append(self._match(stored_apart, {key: key for key in stored_apart}, masters))
        return matches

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
            is_from_trainer = self._checkpoint.rank_state is None
            declared = sharding.declared_slices(self._model, weights, as_upstream=is_from_trainer)
            # The layers alone may take a weight for a plain one that `slices=` declared fused at the save.
            plain = {key for key, shard in declared.items() if shard.fused in (1, (1,))}
            if fused := [key for key in larger if key in plain and part.tensors[key].is_fused]:
                raise CheckpointError(
                    part.path, f"{some_of(fused)} were saved as fused weights", "Declare them with slices="
                )
            slices = slices | declared
        return {key: slices[owner] for key, owner in larger.items() if owner in slices}


def _reset(parameter: Tensor, slots: ParameterState) -> None:
    """For state that a running optimizer has gained since the checkpoint."""
    optimizers.reset(slots)
    if slots.master is not None:
        optimizers.refresh_master(parameter, slots.master)


def _other_optimizer(checkpoint: CheckpointReader, cause: str) -> CheckpointError:
    return CheckpointError(
        checkpoint.folder,
        cause,
        "Resume with the saved kind of optimizer, or take the weights alone: resume without an optimizer, "
        "or in a trainer set ignore_load_lr_and_optim=True",
    )


def unused_keys(plan: RestorePlan) -> list[str]:
    """A collective call: the stored keys that no rank takes."""
    # Then each rank sees only the keys that it saved itself.
    is_local = plan.matches[0][1].is_local

    def combine(by_rank: Mapping[int, list[str]]) -> list[str]:
        first, *others = by_rank.values()
        return sorted(set(first).union(*others) if is_local else set(first).intersection(*others))

    return list(current_coordinator().gather_unique("matching keys", plan.unused, combine)[0])

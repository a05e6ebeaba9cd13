"""Filling weights and optimizer state from a checkpoint, for `resume` and for the trainers alike.

Everything is matched first, so that a checkpoint that does not fit changes nothing.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from paddle_ucx.agreement import among_distinct
from paddle_ucx.backend import adapters, layers, optimizers, tensors
from paddle_ucx.backend.optimizers import Optimizer, Slots
from paddle_ucx.backend.tensors import Tensor
from paddle_ucx.checkpoint import self_init
from paddle_ucx.checkpoint.index import Part
from paddle_ucx.checkpoint.load import allocate, write_matched
from paddle_ucx.checkpoint.matching import Match, match, transposed_by_type
from paddle_ucx.checkpoint.quantised import is_step_count
from paddle_ucx.checkpoint.selection import Slice, slices_by_key
from paddle_ucx.checkpoint.threads import ThreadCount
from paddle_ucx.errors import CheckpointError, UnavailableError, some_of
from paddle_ucx.training import names, splits
from paddle_ucx.training.exactness import Exactness, is_rounded
from paddle_ucx.training.finetuning import FineTuning
from paddle_ucx.training.frozen import RESIDUAL
from paddle_ucx.training.source import Source

_log = logging.getLogger("paddle_ucx")


class Filling(NamedTuple):
    """Checked, and not yet written."""

    matches: list[tuple[Match, Part]]
    unclaimed: list[str]  # stored keys for which this rank has no tensor
    of_shares: bool  # whether it sees only the keys that it saved itself
    afterwards: list[Callable[[], None]]

    @property
    def targets(self) -> list[Tensor]:
        return [tensor for matched, _ in self.matches for tensor in matched.targets]

    def casts(self, optimizer: Optimizer | None = None) -> list[tuple[str, str, str]]:
        """Each key whose dtype changes, with both. A weight whose master is kept loses nothing."""
        has_masters = optimizer is not None and optimizers.keeps_master_weights(optimizer)
        return [
            (selection.tensor.key, saved, memory.dtype)
            for matched, _ in self.matches
            for selection, memory in matched.transfers
            if (saved := str(selection.tensor.loaded_dtype)) != memory.dtype
            and not (has_masters and saved == "float32" and not memory.tensor.stop_gradient)
        ]

    def run(self, count: ThreadCount) -> None:
        for matched, part in self.matches:
            write_matched(matched, part, count, None)
        for action in self.afterwards:
            action()


class Restorer:
    def __init__(
        self, source: Source, model: Any, exactness: Exactness, slices: Mapping[str, Slice] | None = None
    ) -> None:
        self._source, self._model, self._exactness = source, model, exactness
        stored = [part for part in ("model", "peft_model", "master_weights") if part in source.parts]
        if "peft_model" in stored and adapters.kind_of(layers.without_parallelism(model)):
            stored.insert(0, "peft_model")
        self._stored = source.part(stored[0] if stored else "model")
        self._left_out = {key.removesuffix(RESIDUAL) for key in source.job.frozen} if source.job else set()
        self._weights = names.weights_of(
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
        self._given_slices = None if slices is None else slices_by_key(slices, self._stored)

    def weights(self) -> Filling:
        part, inner, job = self._stored, layers.unwrapped(self._model), self._source.job
        targets = {
            key: tensor
            for key, tensor in self._weights.items()
            if key in part.tensors
            or not (key in self._left_out or (part.name == "peft_model" and tensor.stop_gradient))
        }
        if self._exactness.allows("missing_weights"):
            targets = self._without_missing(targets)
        if gathered := [key for key, one in targets.items() if tensors.is_gathered(one)]:
            raise CheckpointError(
                gathered[0], "sharding stage 3 holds a gathered copy of it", "Resume before running the model"
            )
        present = [key for key in targets if key in part.tensors]
        transposed = set(transposed_by_type(inner, targets, part, present))
        resident = {key: tensors.resident(one) for key, one in targets.items()}
        matched = self._match(resident, {key: key for key in present}, part, transposed)
        return Filling(
            [matched],
            [key for key in part.tensors if key not in targets],
            self._source.has_shares(part.name),
            [lambda: self_init.keep_loaded(self._model, targets.values(), saved_flags=job and job.flags)],
        )

    def _without_missing(self, targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        stored = {id(tensor) for key, tensor in targets.items() if key in self._stored.tensors}
        if not stored:
            return dict(targets)  # to load nothing is never meant
        missing = [key for key, tensor in targets.items() if id(tensor) not in stored]
        self._exactness.check_missing_weights(self._source.folder, missing)
        return {key: tensor for key, tensor in targets.items() if id(tensor) in stored}

    @contextmanager
    def optimizer_state(self, optimizer: Optimizer, weights_as_masters: bool = False) -> Iterator[Filling]:
        """To be run in the block, after the weights. If the block fails, the optimizer gains no state."""
        names.checked_optimizer(optimizer)
        part = self._source.part("optimizer")
        masters = self._source.part("master_weights") if "master_weights" in self._source.parts else None
        stored: dict[str, dict[str, str]] = defaultdict(dict)
        for key in part.tensors:
            stored[key.rpartition("/")[0]][key.rpartition("/")[2]] = key
        existing, trained = optimizers.state_of(optimizer), optimizers.parameters(optimizer)
        keys = names.keys_by_parameter(self._weights, trained)
        # A job may unfreeze a parameter only once it knows the step.
        parameters = {
            name: one for name, one in optimizers.parameters(optimizer, True).items() if name in keys
        }
        saved = {*stored, *(masters.tensors if masters else ())}
        key_of = {name: key for name in parameters for key in reversed(keys[name]) if key in saved}
        shapes = {
            name: tuple(one.shape) for name, one in parameters.items() if name in key_of or name in existing
        }
        if optimizers.splits_parameters(optimizer):
            shapes = self._flat_shapes(key_of, stored, part, masters)
        else:
            self._check_fresh([keys[name] for name in trained if name not in key_of], optimizer, part)
        with optimizers.slots_for(optimizer, shapes, allocate) as slots:
            afterwards = [
                _resetter(parameters[name], one) for name, one in slots.items() if name not in key_of
            ]
            found = {key_of[name]: one for name, one in slots.items() if name in key_of}
            matches = [self._match_accumulators(found, stored, part, optimizer)]
            matches += self._match_masters(found, masters, weights_as_masters, afterwards)
            claimed = {key for name in key_of for key in keys[name]}
            unclaimed = [key for key in stored if key not in claimed]
            filling = Filling(matches, unclaimed, self._source.has_shares(part.name), afterwards)
            # After the accumulators: where they do not fit, allowing another optimizer would not help.
            self._check_kind(optimizer, bool(stored))
            self._exactness.check_casts(
                self._source.folder, [cast for cast in filling.casts() if is_rounded(*cast[1:])]
            )
            yield filling

    def _flat_shapes(
        self,
        key_of: Mapping[str, str],
        stored: Mapping[str, Mapping[str, str]],
        part: Part,
        masters: Part | None,
    ) -> dict[str, tuple[int, ...]]:
        if key_of and not self._source.has_shares("optimizer" if stored else "master_weights"):
            raise UnavailableError(
                self._source.folder,
                "its optimizer state cannot be converted for sharding with split_param",
                "Resume at the saved parallel layout",
            )
        shapes: dict[str, tuple[int, ...]] = {}
        for name, key in key_of.items():
            held = [part.tensors[one] for one in stored.get(key, {}).values()]
            held += [masters.tensors[key]] if masters and key in masters.tensors else []
            shapes[name] = max(one.shape for one in held if len(one.shape) == 1)
        return shapes

    def _check_fresh(self, parameters: list[list[str]], optimizer: Optimizer, part: Part) -> None:
        """Of trained parameters with no saved state, each given by its keys."""
        source = self._source
        # One that has had no gradient has no state, in the saved job as well.
        idle = set(source.job.without_state if source.job else ())
        fresh = [keys[0] for keys in parameters if idle.isdisjoint(keys)]
        if not fresh or (not part.tensors and optimizers.kind_of(optimizer) == "SGD"):
            return
        is_unmerged = not source.listing and any("-of-" not in shard.path.name for shard in part.shards)
        if is_unmerged and not self._exactness.allows("missing_optimizer_state"):
            # Nothing else tells that the last ranks' files are absent.
            raise CheckpointError(
                source.folder,
                f"its unmerged optimizer has no state for {some_of(fresh)}",
                "Gather the files of all ranks in this folder. If they are here, "
                "allow=['missing_optimizer_state'] starts that state anew",
            )
        if source.listing and not source.job:
            # Its manifest shows that nothing is lost, and does not say which parameters were idle.
            if part.tensors:
                _log.warning(
                    "%s has no optimizer state for %s, which start anew.", source.folder, some_of(fresh)
                )
            return
        self._exactness.check_missing_state(source.folder, fresh)

    def _check_kind(self, optimizer: Optimizer, any_stored: bool) -> None:
        source, kind = self._source, optimizers.kind_of(optimizer)
        saved = source.job.optimizer if source.job else source.state and source.state["optimizer"]
        if saved and saved != kind and not any_stored:
            raise _other_optimizer(source, f"it was saved with {saved}, not {kind}")
        self._exactness.check_kinds("other_optimizer", source.folder, saved or None, kind)

    def _match_accumulators(
        self,
        slots: Mapping[str, Slots],
        stored: Mapping[str, Mapping[str, str]],
        part: Part,
        optimizer: Optimizer,
    ) -> tuple[Match, Part]:
        targets, owners = {}, {}
        for key, (accumulators, _, _) in slots.items():
            if accumulators.keys() != stored.get(key, {}).keys():
                raise _other_optimizer(
                    self._source,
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
        slots: Mapping[str, Slots],
        masters: Part | None,
        weights_as_masters: bool,
        afterwards: list[Callable[[], None]],
    ) -> list[tuple[Match, Part]]:
        apart = masters.tensors if masters else {}
        # Float32 weights are their own masters, and skip_save_model_weight stores the masters as weights.
        exact = {
            key for key, one in self._stored.tensors.items() if one.loaded_dtype in ("float32", "float64")
        }
        wanted = {key: one.master for key, one in slots.items() if one.master is not None}
        if unused := [key for key in slots if key in apart and key not in wanted and key not in exact]:
            cause = f"it has master weights for {some_of(unused)}, and the optimizer keeps none"
            self._exactness.differs("rounding", self._source.folder, cause)
        if lacking := [key for key in wanted if key not in apart and key not in exact]:
            if not weights_as_masters:
                cause = f"it has no master weights for {some_of(lacking)}"
                self._exactness.differs("missing_master_weights", self._source.folder, cause)
            afterwards += [_refresher(self._weights[key], wanted[key]) for key in lacking]
        from_weights = {key: one for key, one in wanted.items() if key not in apart and key in exact}
        inner, keys = layers.unwrapped(self._model), list(from_weights)
        transposed = set(transposed_by_type(inner, self._weights, self._stored, keys))
        matches = [self._match(from_weights, {key: key for key in keys}, self._stored, transposed)]
        if masters:
            own = {key: one for key, one in wanted.items() if key in apart}
            matches.append(self._match(own, {key: key for key in own}, masters))
        return matches

    def _match(
        self,
        targets: Mapping[str, Tensor],
        owners: Mapping[str, str],
        part: Part,
        transposed: Collection[str] = (),
    ) -> tuple[Match, Part]:
        """`owners` names, for each stored tensor that is shaped like a weight, that weight."""
        needed = part._replace(tensors={key: part.tensors[key] for key in targets if key in part.tensors})
        slices = {} if self._source.has_shares(part.name) else self._slices(targets, owners, part, transposed)
        return match(targets, needed, True, None, slices, transposed.__contains__), needed

    def _slices(
        self,
        targets: Mapping[str, Tensor],
        owners: Mapping[str, str],
        part: Part,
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
                    f"{self._source.folder} holds only one tensor-parallel rank's share of it",
                    "Use a checkpoint of this model, saved with the tensor in its tensor-parallel mappings",
                )
        slices = self._given_slices
        if slices is None and any(layers.is_share(self._weights[owner]) for owner in larger.values()):
            slices = splits.declared_slices(self._model, set(larger.values()))
        return {key: slices[owner] for key, owner in larger.items() if slices and owner in slices}


def _refresher(parameter: Tensor, master: Tensor) -> Callable[[], None]:
    return lambda: optimizers.refresh_master(tensors.resident(parameter), master)


def _resetter(parameter: Tensor, slots: Slots) -> Callable[[], None]:
    """For state that a running optimizer has gained since the checkpoint."""

    def reset() -> None:
        optimizers.reset(slots)
        if slots.master is not None:
            optimizers.refresh_master(parameter, slots.master)

    return reset


def _other_optimizer(source: Source, cause: str) -> CheckpointError:
    return CheckpointError(
        source.folder,
        cause,
        "Resume with the saved kind of optimizer, or take the weights alone: resume without an optimizer, "
        "or in a trainer set ignore_load_lr_and_optim=True",
    )


def unclaimed_anywhere(filling: Filling) -> list[str]:
    """A collective call: the stored keys that no rank takes."""

    def combine(by_rank: Mapping[int, list[str]]) -> list[str]:
        first, *others = by_rank.values()
        return sorted(set(first).union(*others) if filling.of_shares else set(first).intersection(*others))

    return list(among_distinct("matching keys", filling.unclaimed, combine)[0])

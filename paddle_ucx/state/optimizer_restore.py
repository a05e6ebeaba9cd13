"""Matching an optimizer's state, by parameter, to the tensors that a checkpoint has for it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from paddle_ucx.backend import master_weights, optimizer_allocation, optimizers, tensors
from paddle_ucx.backend.flat_shards import FlatRange
from paddle_ucx.backend.optimizers import ParameterState
from paddle_ucx.backend.protocols import Optimizer, Tensor
from paddle_ucx.checkpoint.load import allocate
from paddle_ucx.checkpoint.metadata import CheckpointMetadata
from paddle_ucx.errors import CheckpointError, some_of
from paddle_ucx.state import state_dict
from paddle_ucx.state.exactness import Exactness, is_rounded
from paddle_ucx.state.restore_plan import RestorePlan
from paddle_ucx.state.shard_matching import Matched, ShardMatcher

SlotKeys = Mapping[str, Mapping[str, str]]  # by weight and accumulator


class StoredOptimizer(NamedTuple):
    """What a checkpoint has of one optimizer."""

    folder: Path
    kind: str | None
    accumulators: CheckpointMetadata
    masters: CheckpointMetadata | None
    weights: CheckpointMetadata | None  # of which those in float32 can serve as master weights
    check_fresh: Callable[[list[list[str]]], None]  # gets the keys of each trained parameter without state
    transposed: Callable[[Collection[str]], Collection[str]] = lambda keys: ()  # of some keys of `weights`


@dataclass(frozen=True)
class OptimizerRestorer:
    """The planner for one optimizer, whose parameters are among the matcher's weights."""

    stored: StoredOptimizer
    matcher: ShardMatcher
    exactness: Exactness

    @contextmanager
    def planned(
        self, optimizer: Optimizer, outside: Collection[str], weights_as_masters: bool = False
    ) -> Iterator[RestorePlan]:
        """A plan to run within the block, after the weights'. If that fails, the optimizer gains no state.

        `outside` has the generated names of the parameters whose state is stored elsewhere.
        """
        masters, outside = self.stored.masters, set(outside)
        stored: dict[str, dict[str, str]] = defaultdict(dict)
        for key in self.stored.accumulators.tensors:
            stored[key.rpartition("/")[0]][key.rpartition("/")[2]] = key
        existing = optimizers.state_of(optimizer)
        trained = [name for name in optimizers.parameters(optimizer) if name not in outside]
        keys = state_dict.keys_by_parameter(self.matcher.weights, trained)
        # A job may unfreeze a parameter only once it knows the step.
        parameters = {
            name: weight
            for name, weight in optimizers.parameters(optimizer, True).items()
            if name in keys and name not in outside
        }
        saved = {*stored, *(masters.tensors if masters else ())}
        key_of = {name: key for name in parameters for key in reversed(keys[name]) if key in saved}
        shapes = {
            name: tuple(weight.shape)
            for name, weight in parameters.items()
            if name in key_of or name in existing
        }
        ranges = optimizers.flat_ranges(optimizer)
        if ranges is not None:
            trained = [name for name in trained if name in ranges]
            shapes = {name: (ranges[name].size,) for name in shapes if name in ranges}
        ranges = {name: ranges[name] for name in shapes} if ranges else {}
        matcher = replace(
            self.matcher, flat_ranges={key: ranges[name] for name in ranges for key in keys[name]}
        )
        self.stored.check_fresh([keys[name] for name in trained if name not in key_of])
        with optimizer_allocation.allocated_state(optimizer, shapes, allocate) as slots:
            afterwards: list[Callable[[], None]] = [
                partial(_reset, matcher.weights[keys[name][0]], state, ranges.get(name))
                for name, state in slots.items()
                if name not in key_of
            ]
            if saved or optimizers.kind_of(optimizer) == "SGD":  # whose steps leave no state
                afterwards.append(partial(optimizers.note_earlier_steps, optimizer))
            restored = {key_of[name]: state for name, state in slots.items() if name in key_of}
            matches = [self._match_accumulators(matcher, restored, stored, optimizer)]
            matches += self._match_masters(matcher, restored, weights_as_masters, afterwards)
            claimed = {key for name in key_of for key in keys[name]}
            elsewhere = {key.rpartition("/")[0] for key in self.stored.accumulators.per_rank}
            plan = RestorePlan(
                matches, [key for key in {*stored, *elsewhere} if key not in claimed], afterwards
            )
            # After the accumulators: where they do not fit, allowing another optimizer would not help.
            self._check_kind(optimizers.kind_of(optimizer), bool(stored))
            rounded = [cast for cast in plan.casts() if is_rounded(*cast[1:])]
            self.exactness.check_casts(self.stored.folder, rounded)
            yield plan

    def _check_kind(self, kind: str, any_stored: bool) -> None:
        saved = self.stored.kind
        if saved and saved != kind and not any_stored:
            raise self._other_optimizer(f"it was saved with {saved}, not {kind}")
        self.exactness.check_kinds("other_optimizer", self.stored.folder, saved, kind)

    def _match_accumulators(
        self,
        matcher: ShardMatcher,
        slots: Mapping[str, ParameterState],
        stored: SlotKeys,
        optimizer: Optimizer,
    ) -> Matched:
        targets, owners = {}, {}
        for key, (accumulators, _, _) in slots.items():
            if accumulators.keys() != stored.get(key, {}).keys():
                raise self._other_optimizer(
                    f"it holds {sorted(stored.get(key, ()))} for {key!r}, and "
                    f"{optimizers.kind_of(optimizer)} keeps {sorted(accumulators)}",
                )
            for slot, tensor in accumulators.items():
                targets[stored[key][slot]], owners[stored[key][slot]] = tensor, key
        return matcher.match(targets, owners, self.stored.accumulators)

    def _match_masters(
        self,
        matcher: ShardMatcher,
        slots: Mapping[str, ParameterState],
        weights_as_masters: bool,
        afterwards: list[Callable[[], None]],
    ) -> list[Matched]:
        folder, masters, weights = self.stored.folder, self.stored.masters, self.stored.weights
        apart = masters.tensors if masters else {}
        # Float32 weights are their own masters, and skip_save_model_weight stores the masters as weights.
        exact = {
            key
            for key, tensor in (weights.tensors if weights else {}).items()
            if tensor.loaded_dtype in ("float32", "float64")
        }
        wanted = {key: state.master for key, state in slots.items() if state.master is not None}
        if unused := [key for key in slots if key in apart and key not in wanted and key not in exact]:
            cause = f"it has master weights for {some_of(unused)}, and the optimizer keeps none"
            self.exactness.differs("rounding", folder, cause)
        if lacking := [key for key in wanted if key not in apart and key not in exact]:
            if not weights_as_masters:
                cause = f"it has no master weights for {some_of(lacking)}"
                self.exactness.differs("missing_master_weights", folder, cause)
            afterwards += [
                partial(_refresh, matcher.weights[key], wanted[key], matcher.flat_ranges.get(key))
                for key in lacking
            ]
        sources = [(weights, wanted.keys() & exact - apart.keys()), (masters, wanted.keys() & apart.keys())]
        return [
            matcher.match(
                {key: wanted[key] for key in wanted if key in keys},
                {key: key for key in keys},
                part,
                self.stored.transposed(keys) if part is weights else (),
            )
            for part, keys in sources
            if part
        ]

    def _other_optimizer(self, cause: str) -> CheckpointError:
        return CheckpointError(
            self.stored.folder,
            cause,
            "Resume with the saved kind of optimizer, or take the weights alone: resume without an "
            "optimizer, or in a trainer set ignore_load_lr_and_optim=True",
        )


def _refresh(weight: Tensor, master: Tensor, flat_range: FlatRange | None) -> None:
    master_weights.refresh_master(tensors.local_storage(weight), master, flat_range)


def _reset(weight: Tensor, slots: ParameterState, flat_range: FlatRange | None) -> None:
    """For state that a running optimizer has gained since the checkpoint."""
    optimizer_allocation.reset(slots)
    if slots.master is not None:
        _refresh(weight, slots.master, flat_range)

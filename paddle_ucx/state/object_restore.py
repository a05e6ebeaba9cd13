"""Restoring a job's objects and its rates, for `resume` and for the trainers alike."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from paddle_ucx.backend import optimizers, schedulers, tensors
from paddle_ucx.backend.protocols import Tensor
from paddle_ucx.checkpoint import self_init
from paddle_ucx.checkpoint.io import staging
from paddle_ucx.checkpoint.io.digests import Digests
from paddle_ucx.checkpoint.io.threads import ThreadCount
from paddle_ucx.data.stateful import setter_of
from paddle_ucx.errors import CheckpointError, UcxError, some_of
from paddle_ucx.state import learning_rates, merging, values
from paddle_ucx.state.checkpoint_reader import CheckpointReader
from paddle_ucx.state.exactness import Exactness
from paddle_ucx.state.gradients import GRADIENTS, GradientPlan
from paddle_ucx.state.learning_rates import RatesPlan
from paddle_ucx.state.object_save import ACCUMULATORS, MASTERS
from paddle_ucx.state.object_tensors import ObjectTensors
from paddle_ucx.state.objects import EXTRA, OPTIMIZER, OURS, Encoded, Objects
from paddle_ucx.state.optimizer_restore import OptimizerRestorer, StoredOptimizer
from paddle_ucx.state.restore_plan import RestorePlan
from paddle_ucx.state.values import Node

SchedulerState = Callable[[], dict[str, Any] | None]  # gives the state dict that a library has saved


@dataclass
class ObjectPlans:
    """The checked steps for a job's objects: `offer`, then the `fills`, then `apply`."""

    fills: list[RestorePlan] = field(default_factory=list)
    offers: list[Callable[[ExitStack], None]] = field(default_factory=list)
    waiting: list[Callable[[], None]] = field(default_factory=list)  # the objects that need the fills first
    setters: list[Callable[[], None]] = field(default_factory=list)  # of rates and optimizers

    def offer(self, undo: ExitStack) -> None:
        """Let the objects refuse their state while no tensor has changed. `undo` gains what takes it back."""
        for offer in self.offers:
            offer(undo)

    def apply(self) -> None:
        for setter in *self.waiting, *self.setters:
            setter()


class ObjectRestorer:
    """Matches a job's objects to a checkpoint's records. None of it is collective."""

    def __init__(
        self, checkpoint: CheckpointReader, objects: Objects, exactness: Exactness, count: ThreadCount
    ) -> None:
        self._checkpoint, self._exactness, self._count = checkpoint, exactness, count
        self._folder, self._saved = checkpoint.folder, checkpoint.objects
        self._names = [name for name in objects.named if "state" in self._saved.get(name, ())]
        aliases = {
            name: values.decode(self._saved[name]["state"], dict) or ()
            for name in self._names
            if self._saved[name]["kind"] == "weights"
        }
        self._objects = objects.separated(aliases)
        self._tensors = ObjectTensors(checkpoint, self._objects, count)
        self._rate_planners: dict[str, Callable[[], RatesPlan]] = {}

    def check(self, required: Collection[str]) -> list[str]:
        """Compare the objects with the saved ones. Returns the saved weights that this rank's lack."""
        if missing := [name for name in required if name not in self._names]:
            self._exactness.differs("missing_state", self._folder, f"it has no state for {some_of(missing)}")
        for name in self._names:
            if (saved := self._saved[name])["kind"] != self._objects.kinds[name]:
                raise CheckpointError(
                    self._folder,
                    f"its {name!r} is a {saved['class']}, which does not fit a {self._class_of(name)}",
                    "Pass each object under the name with which it was saved",
                )
        self.check_agreement(self._names)
        held = [name for name in self._names if name in self._objects.weights]
        return [key for name in held for key in self._weights_plan(name).unused]

    def check_agreement(self, names: Collection[str]) -> None:
        state = self._checkpoint.rank_state
        for name in names if state and not self._checkpoint.has_same_layout else ():
            paths = state.disagreements.get(name, []) if state else []
            if self._objects.kinds.get(name) == "optimizer":
                # Replicas' gradients are averaged, and the first rank's rates stand for all.
                settled = f"/{GRADIENTS}/", f'["{GRADIENTS}"]', *['["rates"]'] * (name == OPTIMIZER)
                paths = [path for path in paths if not path.startswith(settled)]
            if paths:
                subject = name.removeprefix(OURS)
                listed = some_of([subject + path for path in paths], 3)
                cause = (
                    f"its ranks saved different values of {subject} ({listed}), and this job has other ranks"
                )
                self._exactness.differs(
                    "per_rank_extra" if name == EXTRA else "per_rank_state", self._folder, cause
                )

    def kept_parameters(self) -> set[str]:
        """See `Objects.kept_parameters`."""
        _ = self._live
        is_whole = self._saved.get(OPTIMIZER, {}).get("is_whole", False)
        return self._objects.kept_parameters(is_whole)

    def read(self, name: str) -> Any:
        """A saved state, in new tensors."""
        node = self._fitted(name, None)
        return values.decode(node, self._tensors.plan(name, node, {}).read())

    def plan_rates(self, name: str, upstream: SchedulerState, steps: int | None = None) -> RatesPlan:
        """`steps` is the optimizer's count, if the caller knows it better than the checkpoint."""
        owner, job = self._objects.named[name], self._checkpoint.job
        saved: Any = self._states.get(name, {}).get("rates") or {
            "schedule": {"kind": job and job.lr_scheduler}
        }
        schedule = dict(saved["schedule"]) | ({} if steps is None else {"steps": steps})
        if "state" not in schedule and "rate" not in schedule and (state := upstream()) is not None:
            schedule["state"] = state
        keys = self._objects.keys_by_name()
        self._rate_planners[name] = planner = partial(
            learning_rates.plan, owner, keys, saved | {"schedule": schedule}, self._folder, self._exactness
        )
        return planner()

    @contextmanager
    def planned(
        self, rates: Mapping[str, RatesPlan], outside: Collection[str], clears_gradients: bool = True
    ) -> Iterator[ObjectPlans]:
        """Carry them out within the block. If it fails, the optimizers lose the state made for it.

        Args:
            rates: For the objects whose rates the caller has planned.
            outside: The parameters of the job's optimizer whose state is among the objects' tensors.
            clears_gradients: False if the job has run micro-batches again, whose gradients count.
        """
        objects, names, plans = self._objects, self._names, ObjectPlans()
        for name in names:
            if objects.kinds[name] == "weights":
                plans.fills.append(self._weights_plan(name))
            elif objects.kinds[name] == "object":
                self._plan_object(name, plans)
        owners = [
            name for name in objects.of_kind("optimizer", "scheduler") if name in names or name in rates
        ]
        owners = list(filter(self._is_independent, owners))
        rates = {name: rates.get(name) or self.plan_rates(name, lambda: None) for name in owners}
        plans.setters.append(partial(self._apply_rates, rates))  # which say what is frozen
        with ExitStack() as stack:
            for name in (name for name in owners if objects.kinds[name] == "optimizer"):
                if name != OPTIMIZER or outside or self._tensors.part(f"{name}/{ACCUMULATORS}").tensors:
                    plan = self._optimizer_plan(name, outside if name == OPTIMIZER else None)
                    plans.fills.append(stack.enter_context(plan))
                if shared := self._states.get(name, {}).get("shared"):
                    plans.setters.append(partial(optimizers.set_shared_state, objects.named[name], shared))
                self._plan_gradients(name, plans, clears_gradients)
            yield plans

    def _apply_rates(self, rates: Mapping[str, RatesPlan]) -> None:
        """A changed schedule is computed again: it may read an object that has only now got its state."""
        has_objects = bool(self._objects.of_kind("object"))
        learning_rates.apply(
            [
                self._rate_planners[name]() if has_objects and plan.schedule.note else plan
                for name, plan in rates.items()
            ]
        )

    @cached_property
    def _live(self) -> dict[str, Encoded]:
        """The plain objects' present state, into whose tensors the saved ones can be read."""
        live = {}
        for name in self._objects.of_kind("object"):
            with suppress(Exception):  # it may have no state before it is given one
                live[name] = self._objects.state_of(name)
        return live

    @cached_property
    def _states(self) -> dict[str, Any]:
        """Of the optimizers and the schedulers."""
        _ = self._live
        return {
            name: self.read(name)
            for name in self._objects.of_kind("optimizer", "scheduler")
            if name in self._names
        }

    def _is_independent(self, name: str) -> bool:
        """False for the job's optimizer under a second name, and for a scheduler that an optimizer holds."""
        named, value = self._objects.named, self._objects.named[name]
        if self._objects.kinds[name] == "optimizer":
            return name == OPTIMIZER or optimizers.unwrapped(value) is not optimizers.unwrapped(
                named.get(OPTIMIZER)
            )
        outer = (optimizers.scheduler_of(named[other]) for other in self._objects.of_kind("optimizer"))
        return not any(
            inner is value for held in outer if held is not None for inner in schedulers.nested(held)
        )

    def _fitted(self, name: str, live: Node) -> Node:
        held = self._objects.catalog.tensors
        is_stage = self._objects.lacks_others_weights and not self._checkpoint.has_same_layout
        return merging.fitted(self._saved[name]["state"], live, lambda key: key in held or not is_stage)

    def _weights_plan(self, name: str) -> RestorePlan:
        weights, stored = self._objects.weights[name], self._tensors.part(f"{name}/", keep_prefix=True)
        stored.require_global(weights)
        targets = {key: weight for key, weight in weights.items() if self._tensors.has_shape_of(key, weight)}
        found = set(map(id, targets.values()))
        missing = [key for key, weight in weights.items() if id(weight) not in found]
        self._exactness.check_missing_weights(self._folder, missing)
        plan = RestorePlan(
            [self._tensors.matcher.match(targets, {key: key for key in targets}, stored)],
            [key for key in self._tensors.own_keys(stored) if key not in weights],
            [partial(self_init.keep_loaded, self._objects.named[name], targets.values())],
        )
        self._exactness.check_casts(self._folder, plan.casts())
        return plan

    @contextmanager
    def _optimizer_plan(self, name: str, only: Collection[str] | None) -> Iterator[RestorePlan]:
        optimizer, weights = self._objects.named[name], self._objects.catalog.tensors
        idle = self._states.get(name, {}).get("without_state", ())

        def check_fresh(parameters: list[list[str]]) -> None:
            self._exactness.check_missing_state(
                self._folder, [keys[0] for keys in parameters if keys[0] not in idle]
            )

        accumulators, masters = (self._tensors.part(f"{name}/{prefix}") for prefix in (ACCUMULATORS, MASTERS))
        for part in accumulators, masters:
            part.require_global(part.per_rank)
        kind = (
            None if name == OPTIMIZER else self._saved[name]["class"]
        )  # the job's is checked with its parts
        stored = StoredOptimizer(self._folder, kind, accumulators, masters, None, check_fresh)
        held = optimizers.all_parameters(optimizer)
        others = () if only is None else [other for other in held if other not in only]
        restorer = OptimizerRestorer(stored, self._tensors.matcher, self._exactness)
        with restorer.planned(optimizer, others) as plan:
            # Other ranks take what belongs to other stages, and what sharding has given to them.
            unused = [
                key
                for key in plan.unused
                if (
                    tensors.local_storage(weights[key]).name not in held
                    if key in weights
                    else not self._objects.lacks_others_weights
                )
            ]
            self._exactness.check_unused_state(self._folder, unused)
            yield plan

    def _plan_gradients(self, name: str, plans: ObjectPlans, clears: bool) -> None:
        if saved := self._states.get(name, {}).get(GRADIENTS):
            plan = GradientPlan(self._checkpoint, self._objects, name, saved, self._exactness)
            plans.offers.append(lambda undo: plan.read(self._count))
            plans.setters.append(partial(plan.apply, clears))

    def _plan_object(self, name: str, plans: ObjectPlans) -> None:
        value, live = self._objects.named[name], self._live.get(name, Encoded(None, {}))
        node = self._fitted(name, live.node)
        targets: dict[str, Tensor] = {
            key: leaf.value for key, leaf in live.leaves.items() if tensors.is_tensor(leaf.value)
        }
        if not self._checkpoint.has_same_layout:
            saved = {reference["key"] for reference in values.references_in(node)}
            if saved and (
                lacking := [key for key, leaf in live.leaves.items() if leaf.like and key not in saved]
            ):
                self._exactness.differs(
                    "missing_state", self._folder, f"it has no state for {some_of(lacking)}"
                )
        reading = self._tensors.plan(name, node, targets)
        plans.fills.append(reading.in_place)

        def give_live(give: Callable[[], None]) -> None:
            before = _head_digests(reading.in_place.targets)
            give()
            if _head_digests(reading.in_place.targets) != before:
                # It has cleared its tensors before it copied the state, which was those very tensors.
                state = values.decode(node, self._tensors.plan(name, node, {}).read())
                self._call(name, setter_of(value), state)

        def offer(undo: ExitStack) -> None:
            state = values.decode(node, reading.read())
            if hasattr(value, "is_enable") and not state:
                return  # a loss scaler that had turned itself off, and that refuses this state of its own
            give = partial(self._call, name, setter_of(value), state)
            if check := getattr(value, "check_state_dict", None):
                self._call(name, check, state)
            if check or reading.has_live_tensors:
                plans.waiting.append(partial(give_live, give))
                return
            with suppress(Exception):
                undo.callback(_quietly, setter_of(value), deepcopy(value.state_dict()))
            give()

        plans.offers.append(offer)

    def _class_of(self, name: str) -> str:
        return type(self._objects.named[name]).__name__

    def _call(self, name: str, method: Callable[[Any], object], state: object) -> None:
        try:
            method(state)
        except UcxError:
            raise
        except Exception as error:
            cause = f"the {self._class_of(name)} {name!r} has refused its saved state ({error!r})"
            self._exactness.differs("missing_state", self._folder, cause)


def _head_digests(held: list[Tensor]) -> list[str]:
    memories = list(filter(None, map(tensors.memory_with_values, held)))
    staging.wait_for(memories)
    return list(map(Digests().of_head, memories))


def _quietly(setter: Callable[[Any], object], state: object) -> None:
    with suppress(Exception):  # the error that led here says more
        setter(state)

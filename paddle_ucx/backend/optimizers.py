"""An optimizer's state, by parameter. Paddle makes it at the first step, under generated names."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeGuard

import paddle
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer import (
    DygraphShardingOptimizerV2,
)
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_optimizer_stage2 import (
    GroupShardedOptimizerStage2,
)

from paddle_ucx._util import patching
from paddle_ucx.backend import auto_parallel, flat_shards, tensors
from paddle_ucx.backend.empty_optimizers import PLACEHOLDER
from paddle_ucx.backend.flat_shards import FlatRange
from paddle_ucx.backend.protocols import LRScheduler, Optimizer, Tensor, internals


class ParameterState(NamedTuple):
    """One parameter's state. Accumulators are named as in a unified checkpoint: "moment1_0"."""

    accumulators: dict[str, Tensor]
    master: Tensor | None
    initial_values: Mapping[str, float] = {}


def _chain(optimizer: object) -> list[Any]:
    """The optimizer, then each one that it wraps."""
    # Not getattr: fleet's wrappers pass unknown attributes on.
    fields = getattr(optimizer, "__dict__", {})
    inner = fields.get("_inner_opt") or fields.get("_optim")
    if isinstance(optimizer, paddle.optimizer.Optimizer):
        inner = inner or fields.get("inner_optimizer")
    return [optimizer, *(_chain(inner) if inner and inner is not optimizer else ())]


def _wrappers_with_state(optimizer: object) -> list[Any]:
    """`LookAhead` and its like, which have accumulators of their own."""
    return [link for link in _chain(optimizer)[:-1] if "inner_optimizer" in vars(link)]


def state_holders(optimizer: object) -> dict[str, Any]:
    """The optimizers that keep accumulators, by the prefix of those in a checkpoint."""
    wrappers = enumerate(reversed(_wrappers_with_state(optimizer)), 1)
    return {"": unwrapped(optimizer)} | {f"wrapper{number}_": link for number, link in wrappers}


def unwrapped(optimizer: object) -> Optimizer:
    inner: Optimizer = _chain(optimizer)[-1]
    return inner


def is_lbfgs(optimizer: object) -> bool:
    # By name, since the one in `paddle.incubate` is behind a function.
    kinds = type(unwrapped(optimizer)).__mro__
    return any(kind.__name__ == "LBFGS" and kind.__module__.startswith("paddle.") for kind in kinds)


def has_only_adams_state(optimizer: Optimizer) -> bool:
    """False for those of Paddle's whose accumulators the libraries' unified writer cannot name."""
    others = "Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSProp", "Rprop"
    return not isinstance(unwrapped(optimizer), tuple(getattr(paddle.optimizer, name) for name in others))


def is_optimizer(value: object) -> TypeGuard[Optimizer]:
    return isinstance(_chain(value)[-1], paddle.optimizer.Optimizer)


def is_plain_optimizer(value: object) -> bool:
    """False for a user's wrapper around one, which may have more state."""
    is_paddles = isinstance(value, paddle.optimizer.Optimizer) or type(value).__module__.startswith("paddle.")
    return is_paddles and is_optimizer(value)


def kind_of(optimizer: Optimizer) -> str:
    return " of ".join(type(holder).__name__ for holder in reversed(state_holders(optimizer).values()))


def is_wrapped_with_state(optimizer: Optimizer) -> bool:
    """Whether its `state_dict` leaves out the state of the optimizer inside it."""
    return bool(_wrappers_with_state(optimizer))


def keeps_master_weights(optimizer: Optimizer) -> bool:
    return bool(getattr(_chain(optimizer)[-1], "_multi_precision", False))


def tensors_of(optimizer: Optimizer | None) -> list[Tensor]:
    """Its accumulators and master weights, as far as it has made them."""
    return [
        tensor
        for fields in (getattr(holder, "__dict__", {}) for holder in state_holders(optimizer).values())
        for table in (*fields.get("_accumulators", {}).values(), fields.get("_master_weights", {}))
        for tensor in table.values()
    ]


def innermost(optimizer: Optimizer) -> Optimizer:
    """Raises ValueError, saying why, for an optimizer with state that is not by parameter."""
    inner: Optimizer = _checked_innermost(optimizer)
    return inner


def _checked_innermost(optimizer: Optimizer) -> Any:
    inner = _chain(optimizer)[-1]
    if not isinstance(inner, paddle.optimizer.Optimizer):
        raise ValueError(f"a {type(inner).__name__} is not a Paddle optimizer")
    for holder in state_holders(optimizer).values():
        if type(holder).state_dict is not paddle.optimizer.Optimizer.state_dict and not is_lbfgs(holder):
            raise ValueError(f"{type(holder).__name__} has a state_dict of its own")
    if any(vars(link).get("offload") for link in _chain(optimizer)):
        raise ValueError("its state is offloaded by sharding")
    if auto_parallel.is_fused(inner):
        raise ValueError("its state is fused by auto-parallel's tensor fusion")
    if any(key.endswith(".SCALE_VALUE") for key in inner.state_dict()):
        raise ValueError("its float16 moments have scales that only the XPU holds")
    return inner


def flat_ranges(optimizer: Optimizer) -> dict[str, FlatRange] | None:
    """Under sharding's split_param, what this rank updates of each parameter, by generated name."""
    sharding = _split_param_of(optimizer)
    return None if sharding is None else flat_shards.of_split_param(sharding)


def finish_step(optimizer: object) -> None:
    """A collective call, after which the weights have the values of the last step on every rank."""
    if (sharding := _split_param_of(optimizer)) is not None:
        flat_shards.finish_gathering(sharding)


def note_earlier_steps(optimizer: object) -> None:
    """For one that has been given the state of steps, so that its next does not act as a first."""
    if (sharding := _split_param_of(optimizer)) is not None:
        flat_shards.attach_gradients(sharding)


def gathers_in_forward(optimizer: object) -> bool:
    """Whether the weights get a step's values only from `finish_step`, or in the next forward pass."""
    return bool(getattr(_split_param_of(optimizer), "_all_gather_overlap_forward", False))


def _split_param_of(optimizer: object) -> Any:
    return next((link for link in _chain(optimizer) if isinstance(link, DygraphShardingOptimizerV2)), None)


def stage_2_of(optimizer: Optimizer) -> Any:
    """Its wrapper for sharding stage 2, or None."""
    return next((link for link in _chain(optimizer) if isinstance(link, GroupShardedOptimizerStage2)), None)


def parameters(optimizer: Optimizer, frozen_too: bool = False) -> dict[str, Tensor]:
    """The parameters, or shards of them, that this rank updates, by their generated names."""
    held = (
        parameter
        for parameter, _ in parameters_with_groups(optimizer)
        if (frozen_too or not parameter.stop_gradient) and parameter.name != PLACEHOLDER
    )
    return {local.name: local for local in map(tensors.local_storage, held)}


def all_parameters(optimizer: Optimizer) -> dict[str, Tensor]:
    """Also the frozen ones, and those that sharding has given to other ranks. The order is the script's."""
    names = "_origin_parameter_list", "_local_params", "_parameter_list"
    lists = (vars(link).get(name) for link in _chain(optimizer) for name in names)
    entries = list(next(filter(None, lists), ()))
    if entries and isinstance(entries[0], dict):
        # Paddle has made lists of the groups' iterators in its copies, and sharding has thinned those out.
        groups = [*entries, *vars(unwrapped(optimizer)).get("_param_groups", ())]
        entries = [held for group in groups if isinstance(group["params"], list) for held in group["params"]]
    by_name = {tensors.local_storage(tensor).name: tensor for tensor in entries if tensors.is_tensor(tensor)}
    return {name: tensor for name, tensor in by_name.items() if name != PLACEHOLDER}


@contextmanager
def hiding(optimizer: Optimizer, names: Collection[str]) -> Iterator[None]:
    """Within the block it holds neither these parameters nor state for them. A load may replace the rest."""

    def visible(entries: Any) -> Any:
        if isinstance(entries, dict):  # a group, or sharding's lists by rank
            return {
                key: visible(value) if isinstance(value, list) else value for key, value in entries.items()
            }
        return [
            visible(entry) if isinstance(entry, dict) else entry
            for entry in entries
            if getattr(entry, "name", None) not in names
        ]

    def put_back(holder: Any, accumulators: Mapping[tuple[str, str], Tensor], masters: Any) -> None:
        holder._master_weights.update(masters)
        for (kind, target), tensor in accumulators.items():
            holder._accumulators[kind][target] = tensor

    with ExitStack() as stack:
        for link in _chain(optimizer) if names else ():
            lists = [
                name for name in ("_parameter_list", "_param_groups", "_rank2params") if vars(link).get(name)
            ]
            stack.enter_context(
                patching.replaced(link, **{name: visible(vars(link)[name]) for name in lists})
            )
        for holder in state_holders(optimizer).values() if names else ():
            masters = {
                name: holder._master_weights.pop(name) for name in names if name in holder._master_weights
            }
            targets = {*names, *(master.name for master in masters.values())}
            accumulators = {
                (kind, target): table.pop(target)
                for kind, table in holder._accumulators.items()
                for target in targets & table.keys()
            }
            stack.callback(put_back, holder, accumulators, masters)
        yield


def listing_parameters(optimizer: Optimizer) -> AbstractContextManager[None]:
    """Within the block its `_parameter_list` has no groups, at which PaddleFormers' flex loader fails."""
    inner = internals(unwrapped(optimizer))
    groups = [group for group in getattr(inner, "_param_groups", None) or () if isinstance(group, dict)]
    listed = [parameter for group in groups for parameter in group["params"]]
    return patching.replaced(inner, _parameter_list=listed) if groups else nullcontext()


def shared_state(optimizer: Optimizer) -> dict[str, Any]:
    """The state that belongs to no parameter: L-BFGS's history, and the steps that wrappers have counted."""
    counters = [getattr(link, "_global_step_var", None) for link in _wrappers_with_state(optimizer)]
    state: dict[str, Any] = (
        {"lbfgs": dict(internals(unwrapped(optimizer)).state)} if is_lbfgs(optimizer) else {}
    )
    steps = [0 if counter is None else counter.item() for counter in counters]
    return state | ({"wrapper_steps": steps} if steps else {})


def set_shared_state(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    if is_lbfgs(optimizer):
        internals(unwrapped(optimizer)).state = defaultdict(dict, state.get("lbfgs", {}))
    for link, steps in zip(_wrappers_with_state(optimizer), state.get("wrapper_steps", ()), strict=False):
        link._global_step_var = paddle.full([1], steps, "int32") if steps else None


def parameters_with_groups(optimizer: Optimizer) -> Iterator[tuple[Tensor, dict[str, Any] | None]]:
    inner, stage2 = _chain(optimizer)[-1], stage_2_of(optimizer)
    for entry in inner._param_groups or inner._parameter_list or ():
        group = entry if isinstance(entry, dict) else None
        for parameter in group["params"] if group else [entry]:
            is_here = stage2 is None or stage2.param2rank.get(parameter.name) == stage2._rank
            if is_here and not auto_parallel.is_absent(parameter):
                yield parameter, group


def state_of(optimizer: Optimizer) -> dict[str, ParameterState]:
    """The state of each parameter that has any, by the parameter's generated name."""
    inner = _checked_innermost(optimizer)
    _adopt_pending(optimizer)
    masters = inner._master_weights
    owners = {master.name: name for name, master in masters.items()}
    accumulators: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for prefix, holder in state_holders(optimizer).items():
        for kind, by_target in holder._accumulators.items():
            for target, tensor in by_target.items():
                accumulators[owners.get(target, target)][prefix + _slot_name(holder, kind)] = tensor
    absent = {name for name, held in all_parameters(optimizer).items() if auto_parallel.is_absent(held)}
    return {
        name: ParameterState(accumulators[name], masters.get(name))
        for name in dict.fromkeys([*accumulators, *masters])
        if name not in absent
    }


def _adopt_pending(optimizer: Optimizer) -> None:
    """Create the accumulators that set_state_dict has values for. Paddle waits for the first step."""
    inner = _checked_innermost(optimizer)
    prefixes = {
        key[:end] for key in inner._accumulators_holder for end, char in enumerate(key) if char == "_"
    }
    for full, group in parameters_with_groups(optimizer) if prefixes else ():
        parameter = tensors.local_storage(full)
        master = inner._master_weights.get(parameter.name, parameter)
        if master.name in prefixes:
            create_accumulators(inner, parameter, group)


def allow_missing_state(optimizer: Optimizer) -> None:
    """Let parameters for which set_state_dict had no state start from nothing. Paddle would fail at them."""
    _adopt_pending(optimizer)
    _checked_innermost(optimizer)._accumulators_holder = {}


def _slot_name(inner: Any, kind: str) -> str:
    return kind.removeprefix(f"{inner._name}_") + "_0"


def create_accumulators(inner: Any, parameter: Tensor, group: dict[str, Any] | None) -> None:
    block = paddle.static.default_main_program().global_block()
    with paddle.no_grad():
        inner._create_accumulators(block, group | {"params": [parameter]} if group else [parameter])


def scheduler_of(optimizer: Optimizer) -> LRScheduler | None:
    """The LR scheduler, or None if the rate is a number."""
    rate = getattr(_chain(optimizer)[-1], "_learning_rate", None)
    return rate if isinstance(rate, paddle.optimizer.lr.LRScheduler) else None


def scheduler_kind_of(optimizer: Optimizer) -> str | None:
    scheduler = scheduler_of(optimizer)
    return None if scheduler is None else type(scheduler).__name__

"""An optimizer's state, by parameter. Paddle makes it at the first step, under generated names."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import paddle
from paddle.base import unique_name
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer import (
    DygraphShardingOptimizerV2,
)
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_optimizer_stage2 import (
    GroupShardedOptimizerStage2,
)

from paddle_ucx import patching
from paddle_ucx.backend import places, tensors
from paddle_ucx.backend.tensors import Memory, Tensor

Optimizer = Any
Shape = tuple[int, ...]
Allocate = Callable[[Shape, str, str], Memory]


class Slots(NamedTuple):
    """One parameter's state. Accumulators are named as in a unified checkpoint: "moment1_0"."""

    accumulators: dict[str, Tensor]
    master: Tensor | None
    initial_values: Mapping[str, float] = {}


def _chain(optimizer: Optimizer) -> list[Optimizer]:
    # Not getattr: fleet's wrappers pass unknown attributes on.
    fields = getattr(optimizer, "__dict__", {})
    inner = fields.get("_inner_opt") or fields.get("_optim")
    return [optimizer, *(_chain(inner) if inner and inner is not optimizer else ())]


def is_optimizer(value: object) -> bool:
    return isinstance(_chain(value)[-1], paddle.optimizer.Optimizer)


def kind_of(optimizer: Optimizer) -> str:
    return type(_chain(optimizer)[-1]).__name__


def keeps_master_weights(optimizer: Optimizer) -> bool:
    return bool(getattr(_chain(optimizer)[-1], "_multi_precision", False))


def tensors_of(optimizer: Optimizer) -> list[Tensor]:
    """Its accumulators and master weights, as far as it has made them."""
    fields = getattr(_chain(optimizer)[-1], "__dict__", {})
    tables = [*fields.get("_accumulators", {}).values(), fields.get("_master_weights", {})]
    return [tensor for table in tables for tensor in table.values()]


def innermost(optimizer: Optimizer) -> Optimizer:
    """Raises ValueError, saying why, for an optimizer with state that is not by parameter."""
    inner = _chain(optimizer)[-1]
    if not isinstance(inner, paddle.optimizer.Optimizer):
        raise ValueError(f"a {type(inner).__name__} is not a Paddle optimizer")
    if type(inner).state_dict is not paddle.optimizer.Optimizer.state_dict or "inner_optimizer" in vars(
        inner
    ):
        raise ValueError(f"{type(inner).__name__} keeps state beside its parameters' accumulators")
    if any(vars(one).get("offload") for one in _chain(optimizer)):
        raise ValueError("its state is offloaded by sharding")
    if any(key.endswith(".SCALE_VALUE") for key in inner.state_dict()):
        raise ValueError("its float16 moments have scales that only the XPU holds")
    return inner


def splits_parameters(optimizer: Optimizer) -> bool:
    """Under sharding's split_param a rank has a flat stretch of a parameter, sized by the first step."""
    return any(isinstance(one, DygraphShardingOptimizerV2) for one in _chain(optimizer))


def parameters(optimizer: Optimizer, frozen_too: bool = False) -> dict[str, Tensor]:
    """Those that this rank updates, by their generated names."""
    held = (one for one, _ in _with_groups(optimizer) if frozen_too or not one.stop_gradient)
    return {share.name: share for share in map(tensors.resident, held)}


def _with_groups(optimizer: Optimizer) -> Iterator[tuple[Tensor, dict[str, Any] | None]]:
    inner = _chain(optimizer)[-1]
    stage2 = next((one for one in _chain(optimizer) if isinstance(one, GroupShardedOptimizerStage2)), None)
    for entry in inner._param_groups or inner._parameter_list or ():
        group = entry if isinstance(entry, dict) else None
        for parameter in group["params"] if group else [entry]:
            if stage2 is None or stage2.param2rank.get(parameter.name) == stage2._rank:
                yield parameter, group


def state_of(optimizer: Optimizer) -> dict[str, Slots]:
    """By the parameter's generated name."""
    inner = innermost(optimizer)
    _adopt_pending(optimizer)
    masters = inner._master_weights
    owners = {master.name: name for name, master in masters.items()}
    found: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for kind, by_target in inner._accumulators.items():
        for target, tensor in by_target.items():
            found[owners.get(target, target)][_slot_name(inner, kind)] = tensor
    return {name: Slots(found[name], masters.get(name)) for name in dict.fromkeys([*found, *masters])}


def _adopt_pending(optimizer: Optimizer) -> None:
    """Before the first step, set_state_dict only puts the values aside."""
    inner = innermost(optimizer)
    prefixes = {
        key[:end] for key in inner._accumulators_holder for end, char in enumerate(key) if char == "_"
    }
    for whole, group in _with_groups(optimizer) if prefixes else ():
        parameter = tensors.resident(whole)
        master = inner._master_weights.get(parameter.name, parameter)
        if master.name in prefixes:
            _create(inner, parameter, group)


def start_rest_anew(optimizer: Optimizer) -> None:
    """After set_state_dict, Paddle fails at a parameter for which it was given no state."""
    _adopt_pending(optimizer)
    innermost(optimizer)._accumulators_holder = {}


def _slot_name(inner: Optimizer, kind: str) -> str:
    return kind.removeprefix(f"{inner._name}_") + "_0"


def _create(inner: Optimizer, parameter: Tensor, group: dict[str, Any] | None) -> None:
    block = paddle.static.default_main_program().global_block()
    with paddle.no_grad():
        inner._create_accumulators(block, group | {"params": [parameter]} if group else [parameter])


@contextmanager
def slots_for(
    optimizer: Optimizer, shapes: Mapping[str, Shape], allocate: Allocate
) -> Iterator[dict[str, Slots]]:
    """The state of the named parameters, made where it is absent, for the block to fill.

    New tensors are not initialised, so the optimizer loses them again if the block fails.
    """
    inner = innermost(optimizer)
    created: set[str] = getattr(inner, "_already_create_accumulator", set())
    before = dict(inner._master_weights), set(created), inner._accumulators_holder
    accumulators = {kind: dict(by_target) for kind, by_target in inner._accumulators.items()}
    name_counts = dict(unique_name.generator.ids)
    inner._accumulators_holder = {}
    try:
        slots = {}
        for whole, group in _with_groups(optimizer):
            parameter = tensors.resident(whole)
            if parameter.name in shapes:
                created.discard(parameter.name)
                slots[parameter.name] = _record(inner, parameter, group, shapes[parameter.name], allocate)
        yield slots
    except BaseException:
        inner._master_weights, inner._already_create_accumulator, inner._accumulators_holder = before
        inner._accumulators = defaultdict(dict, accumulators)
        # The libraries' writers take every accumulator's name to end in _0, at the next attempt too.
        unique_name.generator.ids = defaultdict(int, name_counts)
        raise


def _record(
    inner: Optimizer, parameter: Tensor, group: dict[str, Any] | None, whole: Shape, allocate: Allocate
) -> Slots:
    """Let the optimizer say what it keeps, without letting it fill gigabytes on one thread."""
    accumulators, initial_values, add = {}, {}, inner._add_accumulator

    def add_accumulator(
        name: str, param: Tensor, dtype: Any = None, fill_value: float = 0.0, shape: Any = None, **rest: Any
    ) -> Tensor:
        count = sum(map(len, inner._accumulators.values()))
        tensor = add(name, param, dtype, fill_value, [1] if shape is None else shape, **rest)
        if shape is None and count < sum(map(len, inner._accumulators.values())):
            memory = allocate(whole, tensors.dtype_name(tensor.dtype), places.device_of(tensor.place))
            tensor.get_tensor()._share_data_with(memory.tensor.get_tensor())
        accumulators[name + "_0"], initial_values[name + "_0"] = tensor, fill_value
        return tensor

    def create_master_weight(param: Tensor) -> Tensor:
        if param.name not in inner._master_weights:
            device = places.device_of(param.place) if param._is_initialized() else places.current_device()
            master = allocate(whole, "float32", device).tensor
            master.name = inner._gen_master_weight_var_name(param)
            inner._master_weights[param.name] = master
        return inner._master_weights[param.name]

    with patching.replaced(
        inner, _add_accumulator=add_accumulator, _create_master_weight=create_master_weight
    ):
        _create(inner, parameter, group)
    return Slots(accumulators, inner._master_weights.get(parameter.name), initial_values)


def reset(slots: Slots) -> None:
    for name, tensor in slots.accumulators.items():
        tensor.fill_(float(slots.initial_values[name]))


def refresh_master(parameter: Tensor, master: Tensor) -> None:
    with paddle.no_grad():
        master.copy_(parameter.astype("float32"), True)


def schedule_of(optimizer: Optimizer) -> Any:
    """The LR scheduler, or None if the rate is a number."""
    rate = getattr(_chain(optimizer)[-1], "_learning_rate", None)
    return rate if isinstance(rate, paddle.optimizer.lr.LRScheduler) else None


def schedule_kind_of(optimizer: Optimizer) -> str | None:
    scheduler = schedule_of(optimizer)
    return None if scheduler is None else type(scheduler).__name__

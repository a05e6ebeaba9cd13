"""Memory for the state that a load gives an optimizer before its first step."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from paddle.base import unique_name

from paddle_ucx._util import patching
from paddle_ucx.backend import auto_parallel, places, tensors
from paddle_ucx.backend.optimizers import (
    ParameterState,
    create_accumulators,
    innermost,
    parameters_with_groups,
    state_holders,
)
from paddle_ucx.backend.protocols import Optimizer, Tensor, internals
from paddle_ucx.backend.tensors import Memory

Shape = tuple[int, ...]
Allocate = Callable[[Shape, str, str], Memory]


@contextmanager
def allocated_state(
    optimizer: Optimizer, shapes: Mapping[str, Shape], allocate: Allocate
) -> Iterator[dict[str, ParameterState]]:
    """The state of the named parameters, made where it is absent, for the block to fill.

    New tensors are not initialized, so the optimizer loses them again if the block fails.
    """
    innermost(optimizer)
    slots: dict[str, ParameterState] = {}
    with ExitStack() as stack:
        for prefix, holder in state_holders(optimizer).items():
            for name, made in stack.enter_context(_allocated_in(holder, optimizer, shapes, allocate)).items():
                before = slots.get(name, ParameterState({}, made.master))
                slots[name] = ParameterState(
                    before.accumulators | {prefix + slot: value for slot, value in made.accumulators.items()},
                    before.master,
                    {
                        **before.initial_values,
                        **{prefix + slot: value for slot, value in made.initial_values.items()},
                    },
                )
        yield slots


@contextmanager
def _allocated_in(
    inner: Any, optimizer: Optimizer, shapes: Mapping[str, Shape], allocate: Allocate
) -> Iterator[dict[str, ParameterState]]:
    created: set[str] = getattr(inner, "_already_create_accumulator", set())
    before = dict(inner._master_weights), set(created), inner._accumulators_holder
    accumulators = {kind: dict(by_target) for kind, by_target in inner._accumulators.items()}
    name_counts = dict(unique_name.generator.ids)
    inner._accumulators_holder = {}
    try:
        slots = {}
        for full, group in parameters_with_groups(optimizer):
            parameter = tensors.local_storage(full)
            if parameter.name in shapes:
                created.discard(parameter.name)
                slots[parameter.name] = _allocate_slots(
                    inner, parameter, group, shapes[parameter.name], allocate
                )
        yield slots
    except BaseException:
        inner._master_weights, inner._already_create_accumulator, inner._accumulators_holder = before
        inner._accumulators = defaultdict(dict, accumulators)
        # The trainers expect accumulators' names to end in _0, which a second attempt would count past.
        unique_name.generator.ids = defaultdict(int, name_counts)
        raise


def _allocate_slots(
    inner: Any, parameter: Tensor, group: dict[str, Any] | None, full_shape: Shape, allocate: Allocate
) -> ParameterState:
    """Let the optimizer say what it keeps, without letting it fill gigabytes on one thread."""
    accumulators, initial_values, add = {}, {}, inner._add_accumulator
    masters: dict[str, Tensor] = inner._master_weights

    def new_state(dtype: str, device: str) -> Tensor:
        if not parameter.is_dist():
            return allocate(full_shape, dtype, device).tensor
        placements = auto_parallel.state_placements(parameter, inner)
        return auto_parallel.allocate_like(
            parameter, placements, lambda shape: allocate(shape, dtype, device).tensor
        )

    def add_accumulator(
        name: str, param: Tensor, dtype: Any = None, fill_value: float = 0.0, shape: Any = None, **rest: Any
    ) -> Tensor:
        count = sum(map(len, inner._accumulators.values()))
        tensor: Tensor = add(name, param, dtype, fill_value, [1] if shape is None else shape, **rest)
        if shape is None and count < sum(map(len, inner._accumulators.values())):
            full = new_state(tensors.dtype_name(tensor.dtype), places.device_of(tensor.place))
            if full.is_dist():
                full.name = tensor.name
                table = next(
                    table for table in inner._accumulators.values() if table.get(param.name) is tensor
                )
                table[param.name] = tensor = full
            else:
                internals(tensor).get_tensor()._share_data_with(internals(full).get_tensor())
        accumulators[name + "_0"], initial_values[name + "_0"] = tensor, fill_value
        return tensor

    def create_master_weight(param: Tensor) -> Tensor:
        if param.name not in masters:
            device = places.device_of(param.place) if tensors.has_memory(param) else places.current_device()
            master = new_state("float32", device)
            master.name = inner._gen_master_weight_var_name(param)
            masters[param.name] = master
        return masters[param.name]

    with patching.replaced(
        inner, _add_accumulator=add_accumulator, _create_master_weight=create_master_weight
    ):
        create_accumulators(inner, parameter, group)
    return ParameterState(accumulators, masters.get(parameter.name), initial_values)


def reset(slots: ParameterState) -> None:
    for name, tensor in slots.accumulators.items():
        auto_parallel.local_value(tensor).fill_(float(slots.initial_values[name]))

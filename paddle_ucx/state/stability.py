"""Which tensors a forward and a backward pass leave alone, so that a snapshot can copy them meanwhile."""

from collections.abc import Callable, Iterable
from typing import Any

from paddle_ucx.backend import layers, optimizers, tensors
from paddle_ucx.backend.protocols import Optimizer, Tensor
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint.formats.part_names import STATE_PART
from paddle_ucx.state.gradients import GRADIENTS
from paddle_ucx.state.shards import Parts

IsStable = Callable[[Memory], bool]


def of_parts(model: Any, parts: Parts) -> IsStable:
    """All but the model's buffers and the gradients."""
    inner = layers.without_parallelism(model)
    changing = {_place(tensor) for tensor in (inner.buffers() if layers.is_layer(inner) else ())}
    for key, shard in parts.get(STATE_PART, {}).items():
        if f"/{GRADIENTS}/" in key:
            changing.add((shard.memory.device, shard.memory.address))
    return lambda memory: (memory.device, memory.address) not in changing


def of_job(parameters: Iterable[Tensor], optimizer: Optimizer | None) -> IsStable:
    """Only these parameters and their optimizer's state. A library also saves temporary tensors."""
    stable = set(map(_place, [*parameters, *optimizers.tensors_of(optimizer)]))
    return lambda memory: (memory.device, memory.address) in stable


def _place(tensor: Tensor) -> tuple[str, int] | None:
    memory = tensors.memory_with_values(tensor)
    return memory and (memory.device, memory.address)

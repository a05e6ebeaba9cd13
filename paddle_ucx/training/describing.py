"""A running job as a `JobDescription`, and whether it is still finite."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from paddle_ucx.agreement import among_distinct, on_each
from paddle_ucx.backend import optimizers, tensors
from paddle_ucx.backend.optimizers import Optimizer, Slots
from paddle_ucx.backend.tensors import Tensor
from paddle_ucx.checkpoint import self_init
from paddle_ucx.training.finetuning import FineTuning
from paddle_ucx.training.job import JobDescription
from paddle_ucx.training.names import all_weights, trained_weights

_TASK = "describing the job"


def describe_all_ranks(describe_own: Callable[[], JobDescription]) -> JobDescription | None:
    """A collective call. The result is on rank 0 alone, which writes the manifest."""
    merged = []
    own = on_each(_TASK, describe_own)
    among_distinct(_TASK, own, lambda by_rank: merged.append(JobDescription.merged(by_rank)))
    return merged[0] if merged else None


def describe_save(
    model: Any, optimizer: Optimizer | None, tuning: FineTuning, stored: Mapping[str, Tensor]
) -> JobDescription:
    """For a checkpoint that holds the `stored` weights."""
    return describe(stored if isinstance(model, Mapping) else model, optimizer)._replace(
        adapter=tuning.settings(), frozen=tuning.digests(stored), flags=self_init.flags_of(model)
    )


def describe(model: Any, optimizer: Optimizer | None) -> JobDescription:
    weights, dtypes = all_weights(model), defaultdict(list)
    for key, tensor in weights.items():
        dtypes[tensors.dtype_name(tensor.dtype)].append(key)
    if optimizer is None:
        return JobDescription(None, None, dict(dtypes), [], [])
    state = _state_of(optimizer)
    held = optimizers.parameters(optimizer, frozen_too=True) if optimizers.is_optimizer(optimizer) else {}
    names = {key: tensors.resident(tensor).name for key, tensor in weights.items()}
    return JobDescription(
        optimizers.kind_of(optimizer),
        optimizers.schedule_kind_of(optimizer),
        dict(dtypes),
        [key for key, name in names.items() if name in state],
        [key for key, name in names.items() if name in held and name not in state],
    )


def is_finite(model: Any, optimizer: Optimizer | None) -> bool:
    """Of what this rank trains. A frozen tensor, such as a mask, may hold infinities by design."""
    trained = {id(tensor): tensor for tensor in trained_weights(model).values()}
    return tensors.are_finite([*map(tensors.resident, trained.values()), *optimizers.tensors_of(optimizer)])


def _state_of(optimizer: Optimizer) -> dict[str, Slots]:
    with suppress(ValueError):  # its state is not by parameter
        return optimizers.state_of(optimizer)
    return {}

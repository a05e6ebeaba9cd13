"""A running job as a `JobDescription`, and whether it is still finite."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from paddle_ucx.backend import optimizers, tensors
from paddle_ucx.backend.optimizers import ParameterState
from paddle_ucx.backend.protocols import Optimizer, Tensor
from paddle_ucx.checkpoint import self_init
from paddle_ucx.distributed.coordinator import Coordinator, Rank0Only
from paddle_ucx.distributed.gathering import digest_of, gather_distinct, text_of
from paddle_ucx.state import tied_weights
from paddle_ucx.state.finetuning import FineTuning
from paddle_ucx.state.job import JobDescription

_TASK = "describing the job"

_last: dict[str, JobDescription] = {}  # on rank 0, by the digest of what the ranks had


def gather(coordinator: Coordinator, job: JobDescription) -> JobDescription | None:
    """A collective call: the description of all ranks, on rank 0, which writes the manifest."""
    texts: list[str] = []
    digest = ""

    def digest_own() -> str:
        texts.extend(map(text_of, job.to_send()))
        return digest_of("\n".join(texts))

    def recall(digests: list[str]) -> Rank0Only[JobDescription] | None:
        nonlocal digest
        digest = digest_of("".join(digests))
        return Rank0Only(_last[digest]) if digest in _last else None

    def merge(by_rank: list[list[Any]]) -> list[Rank0Only[JobDescription]]:
        _last.clear()
        _last[digest] = merged = JobDescription.merged(by_rank)
        return [Rank0Only(merged)] * len(by_rank)

    known = coordinator.reduce(_TASK, digest_own, recall)
    return (known or gather_distinct(coordinator, _TASK, lambda: texts, merge)).get()


def describe_save(
    model: Any, optimizer: Optimizer | None, tuning: FineTuning, stored: Mapping[str, Tensor]
) -> JobDescription:
    """This rank's description, for a checkpoint that holds the `stored` weights."""
    return _describe(stored if isinstance(model, Mapping) else tuning.weights, optimizer)._replace(
        adapter=tuning.settings(),
        frozen=tuning.digests(stored),
        flags=self_init.flags_of(model),
        ties=tied_weights.on_this_rank(model),
    )


def _describe(weights: Mapping[str, Tensor], optimizer: Optimizer | None) -> JobDescription:
    dtypes = defaultdict(list)
    for key, tensor in weights.items():
        dtypes[tensors.dtype_name(tensor.dtype)].append(key)
    if optimizer is None:
        return JobDescription(None, None, dict(dtypes), [], [])
    state = _state_of(optimizer)
    held = optimizers.parameters(optimizer, frozen_too=True) if optimizers.is_optimizer(optimizer) else {}
    names = {key: tensors.local_storage(tensor).name for key, tensor in weights.items()}
    return JobDescription(
        optimizers.kind_of(optimizer),
        optimizers.scheduler_kind_of(optimizer),
        dict(dtypes),
        [key for key, name in names.items() if name in state],
        [key for key, name in names.items() if name in held and name not in state],
    )


def is_finite(weights: Mapping[str, Tensor], optimizer: Optimizer | None) -> bool:
    """Whether what this rank trains is finite. A frozen tensor, such as a mask, may hold infinities."""
    trained = {id(tensor): tensor for tensor in weights.values() if not tensor.stop_gradient}
    return tensors.are_finite(
        [*map(tensors.local_storage, trained.values()), *optimizers.tensors_of(optimizer)]
    )


def _state_of(optimizer: Optimizer) -> dict[str, ParameterState]:
    with suppress(ValueError):  # its state is not by parameter
        return optimizers.state_of(optimizer)
    return {}

"""Comparing a trainer with the job that saved, where the library's own loader would ignore a difference.

Each `check_` function is a collective call.
"""

from collections.abc import Mapping
from typing import TypedDict

from paddle_ucx.backend import optimizers, ranks, tensors
from paddle_ucx.checkpoint import failed_loads
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import CheckpointError
from paddle_ucx.integrations.adapter import Trainer
from paddle_ucx.state import lr_scheduler, state_dict
from paddle_ucx.state.checkpoint_reader import CheckpointReader
from paddle_ucx.state.exactness import Cast, Exactness

_TASK = "comparing the job with its checkpoint"


class _OptimizerKeys(TypedDict):
    """The keys of one rank's weights, by what its optimizer does with them."""

    trained: list[list[str]]  # for each parameter; a tied one has several
    held: list[str]  # frozen ones too
    in_model: list[str]


def require_loaded(trainer: Trainer) -> None:
    """Refuse a model that a failed load has left partly written."""
    failed_loads.require_loaded([*trainer.model.parameters(), *trainer.model.buffers()])


def check_loss_scale(trainer: Trainer, checkpoint: CheckpointReader, exactness: Exactness) -> None:
    folder = checkpoint.folder

    def check() -> None:
        if checkpoint.read_numbers(lr_scheduler.SCALER_FILE) and not trainer.do_grad_scaling:
            exactness.differs("loss_scale", folder, "it has a loss scale, and this job has no fp16")
        elif trainer.do_grad_scaling and lr_scheduler.SCALER_FILE not in checkpoint.names:
            exactness.differs("loss_scale", folder, "it has no loss scale for this job's fp16")

    current_coordinator().run(_TASK, check)


def check_weights(trainer: Trainer, checkpoint: CheckpointReader, exactness: Exactness) -> None:
    if checkpoint.job is None or _renames_keys(trainer):
        return
    saved = {key: dtype for dtype, keys in checkpoint.job.dtypes.items() for key in keys}

    def dtypes() -> dict[str, str]:
        weights = state_dict.all_weights(trainer.model)
        return {key: tensors.dtype_name(tensor.dtype) for key, tensor in weights.items()}

    def compare(by_rank: Mapping[int, dict[str, str]]) -> None:
        present = {key: dtype for on_rank in by_rank.values() for key, dtype in on_rank.items()}
        casts = [
            Cast(key, saved[key], dtype) for key, dtype in present.items() if saved.get(key, dtype) != dtype
        ]
        exactness.check_casts(checkpoint.folder, sorted(casts))
        # Pipeline stages give a tied weight other keys than a plain model does.
        if not ranks.is_pipeline() and not any(key.startswith("shared_layers.") for key in saved):
            exactness.check_missing_weights(checkpoint.folder, sorted(present.keys() - saved.keys()))
            exactness.check_unused_weights(checkpoint.folder, sorted(saved.keys() - present.keys()))

    coordinator = current_coordinator()
    coordinator.gather_unique(_TASK, coordinator.run(_TASK, dtypes), compare)


def check_optimizer(trainer: Trainer, checkpoint: CheckpointReader, exactness: Exactness) -> None:
    if (saved := checkpoint.job) is None:
        return

    def describe() -> _OptimizerKeys:
        kind = optimizers.kind_of(trainer.optimizer)
        exactness.check_kinds("other_optimizer", checkpoint.folder, saved.optimizer, kind)
        return _optimizer_keys(trainer)

    def compare(by_rank: Mapping[int, _OptimizerKeys]) -> None:
        if _renames_keys(trainer) or not (known := {*saved.with_state, *saved.without_state}):
            return
        described = by_rank.values()
        missing = {keys[0] for rank in described for keys in rank["trained"] if known.isdisjoint(keys)}
        exactness.check_missing_state(checkpoint.folder, sorted(missing))
        in_model = {key for rank in described for key in rank["in_model"]}
        held = {key for rank in described for key in rank["held"]}
        exactness.check_unused_state(
            checkpoint.folder, sorted(in_model.intersection(saved.with_state) - held)
        )

    coordinator = current_coordinator()
    coordinator.gather_unique(_TASK, coordinator.run(_TASK, describe), compare)


def _optimizer_keys(trainer: Trainer) -> _OptimizerKeys:
    weights = state_dict.all_weights(trainer.model)
    try:
        state_dict.checked_optimizer(trainer.optimizer)
        trained = optimizers.parameters(trainer.optimizer)
        held = optimizers.parameters(trainer.optimizer, frozen_too=True)
        keys = state_dict.keys_by_parameter(weights, trained)
    except CheckpointError:  # its state is not by parameter, so there is nothing to compare
        return {"trained": [], "held": list(weights), "in_model": []}
    return {
        "trained": [keys[name] for name in trained],
        "held": [key for name in held for key in keys.get(name, ())],
        "in_model": list(weights),
    }


def _renames_keys(trainer: Trainer) -> bool:
    return bool(getattr(trainer.args, "aoa_config", None))

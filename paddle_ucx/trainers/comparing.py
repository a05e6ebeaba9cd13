"""Holding a trainer against the job that saved, where the library's own loader would let differences pass."""

from collections.abc import Mapping
from typing import Any

from paddle_ucx.agreement import among_distinct, on_each
from paddle_ucx.backend import optimizers, ranks
from paddle_ucx.errors import CheckpointError
from paddle_ucx.training import describing, names, schedule
from paddle_ucx.training.exactness import Exactness
from paddle_ucx.training.job import JobDescription
from paddle_ucx.training.names import all_weights
from paddle_ucx.training.source import Source

_TASK = "comparing the job with its checkpoint"


def check_small_state(trainer: Any, source: Source, exactness: Exactness) -> None:
    """A collective call, for every format: the kind of LR scheduler, and the loss scale."""

    def check() -> None:
        if source.job and optimizers.is_optimizer(trainer.optimizer):
            kind = optimizers.schedule_kind_of(trainer.optimizer)
            exactness.check_kinds("other_lr_scheduler", source.folder, source.job.lr_scheduler, kind)
        is_saved = bool(source.numbers_in(schedule.SCALER_FILE))
        if is_saved and not trainer.do_grad_scaling:
            exactness.differs("loss_scale", source.folder, "it has a loss scale, and this job has no fp16")
        elif trainer.do_grad_scaling and schedule.SCALER_FILE not in source.names:
            exactness.differs("loss_scale", source.folder, "it has no loss scale for this job's fp16")

    on_each(_TASK, check)


def check_weights(trainer: Any, source: Source, exactness: Exactness) -> None:
    """A collective call."""
    if (saved := source.job) is None or _renames_keys(trainer):
        return
    dtypes = {key: dtype for dtype, keys in saved.dtypes.items() for key in keys}

    def compare(by_rank: Mapping[int, Any]) -> None:
        present = {
            key: dtype for dtype, keys in JobDescription.merged(by_rank).dtypes.items() for key in keys
        }
        casts = [
            (key, dtypes[key], dtype) for key, dtype in present.items() if dtypes.get(key, dtype) != dtype
        ]
        exactness.check_casts(source.folder, casts)
        # Pipeline stages name a tied weight in ways of their own.
        if not ranks.is_pipeline() and not any(key.startswith("shared_layers.") for key in dtypes):
            exactness.check_missing_weights(source.folder, sorted(present.keys() - dtypes.keys()))
            exactness.check_unused_weights(source.folder, sorted(dtypes.keys() - present.keys()))

    among_distinct(_TASK, on_each(_TASK, lambda: describing.describe(trainer.model, None)), compare)


def check_optimizer(trainer: Any, source: Source, exactness: Exactness) -> None:
    """A collective call."""
    if (saved := source.job) is None:
        return

    def held() -> list[Any]:
        kind = optimizers.kind_of(trainer.optimizer)
        exactness.check_kinds("other_optimizer", source.folder, saved.optimizer, kind)
        weights = all_weights(trainer.model)
        try:
            names.checked_optimizer(trainer.optimizer)
            trained, every = (optimizers.parameters(trainer.optimizer, frozen) for frozen in (False, True))
            keys = names.keys_by_parameter(weights, trained)
        except CheckpointError:
            return [[], list(weights), []]  # its state is not by parameter
        return [
            [keys[name] for name in trained],
            [key for name in every for key in keys.get(name, ())],
            list(weights),
        ]

    def compare(by_rank: Mapping[int, Any]) -> None:
        if _renames_keys(trainer) or not (known := {*saved.with_state, *saved.without_state}):
            return
        trained, every, weights = (
            [item for own in lists for item in own] for lists in zip(*by_rank.values(), strict=True)
        )
        exactness.check_missing_state(
            source.folder, sorted({keys[0] for keys in trained if known.isdisjoint(keys)})
        )
        exactness.check_unused_state(
            source.folder, sorted(set(saved.with_state).intersection(weights).difference(every))
        )

    among_distinct(_TASK, on_each(_TASK, held), compare)


def _renames_keys(trainer: Any) -> bool:
    return bool(getattr(trainer.args, "aoa_config", None))

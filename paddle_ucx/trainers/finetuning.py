"""A trainer's saves of a model with frozen weights: what they hold beyond the trained ones, and what not."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from paddle_ucx import patching
from paddle_ucx.agreement import together
from paddle_ucx.backend import adapters, layers
from paddle_ucx.backend.optimizers import Optimizer
from paddle_ucx.checkpoint.files import is_folder
from paddle_ucx.training import describing
from paddle_ucx.training.finetuning import FineTuning
from paddle_ucx.training.job import JobDescription
from paddle_ucx.training.names import all_weights

_TASK = "finding the frozen weights"
_ONLY_MASTERS = "skip_save_model_weight"


def fine_tuning(trainer: Any) -> FineTuning:
    # Sharding stage 2 alone does not overwrite the other replicas' frozen weights with the first one's.
    is_stage_2 = any(option.value == "stage2" for option in trainer.args.sharding)
    return FineTuning(trainer.model, is_source=is_stage_2 or trainer.args.dataset_rank == 0)


def changed_on_any_rank(tuning: FineTuning) -> list[str]:
    """A collective call. The library's writer needs the same keys on all ranks."""
    if tuning.adapter is None:
        return []
    return list(
        together(_TASK, lambda: sorted(tuning.changed_keys()), lambda keys: sorted(set().union(*keys)))
    )


@contextmanager
def with_frozen(trainer: Any, tuning: FineTuning, keys: Collection[str]) -> Iterator[None]:
    """Within the block, an adapter's files also hold these frozen weights, and VeRA's projections."""
    adapter = layers.without_parallelism(trainer.model)
    with ExitStack() as stack:
        if adapters.kind_of(adapter) and hasattr(type(adapter), "get_trainable_state_dict"):
            # Merged weights hold the adapter already, and a loader would add it again.
            frozen = {} if adapters.is_merged(adapter) else tuning.frozen_weights()
            extra = {key: frozen[key] for key in keys if key in frozen} | adapters.random_projections(adapter)
            stack.enter_context(adapters.saving_also(adapter, extra))
        if adapters.kind_of(adapter) == "prefix" and not hasattr(adapter, "can_generate"):
            # The unified format's writer asks every model, and this one would fail its first save.
            stack.enter_context(patching.replaced(adapter, can_generate=lambda: False))
        yield


def describe(trainer: Any, tuning: FineTuning, folder: Path, optimizer: Optimizer | None) -> JobDescription:
    """Within `with_frozen`, once this rank has written."""
    model = layers.without_parallelism(trainer.model)
    is_whole = not adapters.kind_of(model) or is_folder(folder / "model_state")
    stored = all_weights(model) if is_whole else adapters.trained_state(model)
    return describing.describe_save(trainer.model, optimizer, tuning, stored)


@contextmanager
def keeping_frozen_weights(trainer: Any) -> Iterator[None]:
    """A collective call. Frozen weights have no masters, so a save of the masters alone would lose them."""
    options = trainer.args.unified_checkpoint_config or []
    with ExitStack() as stack:
        if _ONLY_MASTERS in options and together(
            _TASK, lambda: any(parameter.stop_gradient for parameter in trainer.model.parameters()), any
        ):
            rest = [option for option in options if option != _ONLY_MASTERS]
            stack.enter_context(patching.replaced(trainer.args, unified_checkpoint_config=rest))
        yield

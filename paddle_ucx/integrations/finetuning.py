"""A trainer's saves of a model with frozen weights: which of those they hold."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from paddle_ucx import storage
from paddle_ucx._util import patching
from paddle_ucx.backend import adapters, layers
from paddle_ucx.backend.protocols import Optimizer
from paddle_ucx.distributed.coordinator import Coordinator, current_coordinator
from paddle_ucx.integrations.adapter import Trainer
from paddle_ucx.state import describe_job
from paddle_ucx.state.finetuning import FineTuning
from paddle_ucx.state.job import JobDescription
from paddle_ucx.state.resume_steps import union_of

_TASK = "finding the frozen weights"
_ONLY_MASTERS = "skip_save_model_weight"


def fine_tuning(trainer: Trainer) -> FineTuning:
    # Sharding stage 2 alone does not overwrite the other replicas' frozen weights with the first one's.
    is_stage_2 = any(option.value == "stage2" for option in trainer.args.sharding)
    return FineTuning(trainer.model, is_source=is_stage_2 or trainer.args.dataset_rank == 0)


def watching_frozen_weights(trainer: Trainer) -> AbstractContextManager[None]:
    """A collective call. It hashes them, and within the block notices when they are set."""
    tuning = fine_tuning(trainer)
    current_coordinator().run(_TASK, tuning.start)
    return tuning.watching()


def changed_on_any_rank(tuning: FineTuning, coordinator: Coordinator) -> set[str]:
    """A collective call. The library's writer needs the same keys on all ranks."""
    if tuning.adapter is None:
        return set()
    return set(coordinator.reduce(_TASK, lambda: list(tuning.changed_keys()), union_of))


@contextmanager
def with_frozen(trainer: Trainer, tuning: FineTuning, keys: Collection[str]) -> Iterator[None]:
    """Within the block, an adapter's files also hold these frozen weights, and VeRA's projections."""
    adapter = layers.without_parallelism(trainer.model)
    with ExitStack() as stack:
        if adapters.kind_of(adapter) and hasattr(type(adapter), "get_trainable_state_dict"):
            # Merged weights hold the adapter already, and a loader would add it again.
            frozen = {} if not keys or adapters.is_merged(adapter) else tuning.frozen_weights()
            extra = {key: frozen[key] for key in sorted(keys) if key in frozen} | adapters.random_projections(
                adapter
            )
            stack.enter_context(adapters.saving_also(adapter, extra))
        if adapters.kind_of(adapter) == "prefix" and not hasattr(adapter, "can_generate"):
            # The unified format's writer calls this on every model, and a prefix model lacks it.
            stack.enter_context(patching.replaced(adapter, can_generate=lambda: False))
        yield


def describe(
    trainer: Trainer, tuning: FineTuning, folder: Path, optimizer: Optimizer | None
) -> JobDescription:
    """Call it within `with_frozen`, once this rank has written."""
    model = layers.without_parallelism(trainer.model)
    holds_base = not adapters.kind_of(model) or storage.is_folder(folder / "model_state")
    stored = tuning.weights if holds_base else adapters.trained_state(model)
    return describe_job.describe_save(trainer.model, optimizer, tuning, stored)


@contextmanager
def keeping_frozen_weights(trainer: Trainer) -> Iterator[None]:
    """A collective call. Frozen weights have no masters, so a save of the masters alone would lose them."""
    options = trainer.args.unified_checkpoint_config or []
    with ExitStack() as stack:
        if _ONLY_MASTERS in options and current_coordinator().any(
            _TASK, any(parameter.stop_gradient for parameter in trainer.model.parameters())
        ):
            rest = [option for option in options if option != _ONLY_MASTERS]
            stack.enter_context(patching.replaced(trainer.args, unified_checkpoint_config=rest))
        yield

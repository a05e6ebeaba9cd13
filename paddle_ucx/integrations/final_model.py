"""`save_model`: the library's own files, written in a hidden folder and committed with checksums."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from paddle_ucx import storage
from paddle_ucx._util import patching
from paddle_ucx.backend import layers, ranks
from paddle_ucx.checkpoint import audit, manifest
from paddle_ucx.checkpoint.formats import stage_pickles
from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.io.checksums import Checksums
from paddle_ucx.checkpoint.model_files import PendingModel
from paddle_ucx.distributed.coordinator import Coordinator, Rank0Only, current_coordinator
from paddle_ucx.integrations import finetuning, job_checks
from paddle_ucx.integrations.adapter import Trainer, TrainerAdapter
from paddle_ucx.integrations.hook_points import bind_arguments
from paddle_ucx.integrations.trainer_geometry import TrainerGeometry
from paddle_ucx.integrations.written_files import WrittenFiles
from paddle_ucx.state import describe_job, standalone
from paddle_ucx.state.adapter_files import AdapterFiles
from paddle_ucx.state.finetuning import FineTuning
from paddle_ucx.state.job import JobDescription
from paddle_ucx.storage.names import STEP_FOLDER

_TASK = "save_model"


class FinalModel:
    """The hooks that commit what a trainer's `save_model` writes, unless that is part of a checkpoint."""

    def __init__(self, trainer: Trainer, adapter: TrainerAdapter, geometry: TrainerGeometry) -> None:
        self._trainer, self._adapter, self._geometry = trainer, adapter, geometry
        self._is_saving_checkpoint = False

    def save_checkpoint(self, upstream: Callable[..., object], *arguments: Any, **named: Any) -> object:
        with patching.replaced(self, _is_saving_checkpoint=True):
            return upstream(*arguments, **named)

    def save_model(self, upstream: Callable[..., object], *arguments: Any, **named: Any) -> object:
        if self._is_saving_checkpoint:
            return upstream(*arguments, **named)
        if getattr(upstream, "__func__", None) is self._adapter.base.save_model:
            return self._save(upstream, *arguments, **named)
        # A subclass must see the real folder, with the model in it once `super().save_model` returns.
        with patching.wrapped(self._adapter.base, save_model=self._save):
            return upstream(*arguments, **named)

    def _save(self, upstream: Any, *arguments: Any, **named: Any) -> object:
        trainer, args, call = self._trainer, self._trainer.args, bind_arguments(upstream, arguments, named)
        folder = storage.as_path(call["output_dir"] or args.output_dir)
        is_step = bool(STEP_FOLDER.fullmatch(folder.name))
        is_flex = self._adapter.save_format(args) == "flex_checkpoint"
        is_alone = not self._has_several_writers(is_flex)
        # In a checkpoint-N the optimizer's files may follow, and a manifest must not come before them.
        in_place = self._adapter.why_own_saves(args) or (is_step and not manifest.has_training_state(folder))
        if (
            upstream.__self__ is not trainer
            or (is_step and trainer.is_in_train)  # a callback's files in a checkpoint are committed with it
            or (not args.should_save_model_state if is_alone else in_place)
        ):
            return upstream(**call)
        coordinator = Coordinator.local() if is_alone else current_coordinator()
        tuning, holds_base = finetuning.fine_tuning(trainer), is_flex and not call.get("last_fc_to_hf")
        changed = finetuning.changed_on_any_rank(tuning, coordinator)
        writer = _ModelWriter(trainer, partial(upstream, **call), tuning, changed, holds_base, is_alone)
        if in_place:
            if adapter_files := writer.write(folder).adapter_files:
                adapter_files.finish(folder, alone=True)
            return None
        with self._geometry.declared():
            # For Hugging Face's files, the model's own statements join the shards.
            if not is_alone and (holds_base or not is_flex):
                kind = self._adapter.save_format(args)
                joined = coordinator.run(_TASK, lambda: self._geometry.joined(kind))
                writer = replace(writer, correcting=self._geometry.correcting(kind), joined=joined)
            by_ranks = None if is_alone else WrittenFiles(trainer, self._adapter, self._geometry.slices)
            is_committed = _commit(folder, replace(writer, by_ranks=by_ranks), coordinator)
        return None if is_committed else upstream(**call)

    def _has_several_writers(self, is_flex: bool) -> bool:
        """If not, scripts may call `save_model` on rank 0 alone, and no rank may wait for another."""
        args = self._trainer.args
        return ranks.world_size() > 1 and bool(
            {"model", "pipe", "expert"} & dict(ranks.topology()).keys()
            or args.use_expert_parallel
            or args.should_save_sharding_stage1_model
            or is_flex
        )


class _WrittenModel(NamedTuple):
    """The outcome of one rank's `save_model`."""

    job: JobDescription
    adapter_files: AdapterFiles | None  # if they replace the library's, and must be finished


@dataclass(frozen=True)
class _ModelWriter:
    """One call of the library's `save_model`, which can be pointed at any folder."""

    trainer: Trainer
    save: Callable[..., object]  # takes `output_dir`
    tuning: FineTuning
    changed: Collection[str]  # the frozen weights that have changed, on any rank that writes
    holds_base: bool  # whether the library's files hold an adapter's base model too
    is_alone: bool  # whether no other rank writes
    correcting: AbstractContextManager[None] = field(default_factory=nullcontext)  # see `TrainerGeometry`
    joined: dict[str, Any] | None = None
    by_ranks: WrittenFiles | None = None

    def write(self, folder: Path) -> _WrittenModel:
        trainer, tuning, changed, files = self.trainer, self.tuning, self.changed, None
        job_checks.require_loaded(trainer)
        model = layers.without_parallelism(trainer.model)
        if not self.holds_base and standalone.is_needed(model, changed):
            files = AdapterFiles(model, changed)
            files = files if files.are_possible else None
        with (
            # During training it would write in the background, or leave the weights to the masters' files.
            patching.replaced(trainer, is_in_train=False),
            finetuning.with_frozen(trainer, tuning, ()),
        ):
            with (
                standalone.with_config(model) if files else nullcontext(),
                storage.local_folder(folder) as local,
                self.correcting,
                self.by_ranks.noted(local) if self.by_ranks and not files else nullcontext(),
            ):
                self.save(output_dir=str(local))
            if not files:
                job = finetuning.describe(trainer, tuning, folder, None)
                return _WrittenModel(job._replace(joined=self.joined), None)
        if self.is_alone or ranks.is_first_replica():
            files.write_weights(folder)
        return _WrittenModel(describe_job.describe_save(trainer.model, None, tuning, files.state), files)


def _commit(folder: Path, writer: _ModelWriter, coordinator: Coordinator) -> bool:
    """A collective call. False, with nothing written, if the ranks do not see the same folder."""
    real = storage.real_path(folder)

    def begin() -> tuple[str, Rank0Only[PendingModel]]:
        transaction = cleanup.enter_context(closing(PendingModel(folder)))
        return transaction.staging.relative_to(real).as_posix(), Rank0Only(transaction)

    def assign() -> list[list[str]]:
        if written.adapter_files:
            written.adapter_files.finish(staging)
        stage_pickles.write_indexes(staging)
        sizes = {name: file.size for name, file in audit.files_in(staging).items()}
        return audit.assign_files_to_ranks(sizes, coordinator.world_size)

    with ExitStack() as cleanup:
        name, transaction = coordinator.run_on_rank0(_TASK, begin)
        staging = real / name
        if not coordinator.reduce(_TASK, lambda: storage.wait_until_visible(staging), all):
            return False
        written = coordinator.run(_TASK, lambda: writer.write(staging), has_collectives=True)
        job = describe_job.gather(coordinator, written.job)
        parts = writer.by_ranks.tables(writer.by_ranks.describe()).get() if writer.by_ranks else None
        names = coordinator.run_on_rank0(_TASK, assign)[coordinator.rank]

        def commit(by_rank: list[dict[str, Checksums]]) -> None:
            transaction.value.commit(checksums.merged(by_rank), job and job._asdict(), parts)

        coordinator.reduce(_TASK, lambda: audit.sync_and_checksum(staging, names), commit)
    return True

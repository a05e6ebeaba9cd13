"""`save_model`: the library's own files, written aside and committed with checksums."""

from collections.abc import Callable, Collection
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from typing import Any

from paddle_ucx import patching
from paddle_ucx.agreement import on_first, together
from paddle_ucx.backend import layers, ranks
from paddle_ucx.checkpoint import audit, checksums, failed_loads, manifest
from paddle_ucx.checkpoint.locate import STEP_FOLDER, as_path
from paddle_ucx.checkpoint.model_files import ModelTransaction
from paddle_ucx.trainers import finetuning
from paddle_ucx.trainers.seams import Library, bound
from paddle_ucx.training import describing, folders, standalone
from paddle_ucx.training.adapter_files import AdapterFiles
from paddle_ucx.training.job import JobDescription
from paddle_ucx.training.names import all_weights

_TASK = "save_model"


class FinalModel:
    """Stands in for a trainer's `save_model`, unless that is called for a checkpoint."""

    def __init__(self, trainer: Any, library: Library) -> None:
        self._trainer, self._library = trainer, library
        self._is_saving_checkpoint = False

    def save_checkpoint(self, save: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        with patching.replaced(self, _is_saving_checkpoint=True):
            return save(*arguments, **named)

    def save_model(self, save: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if self._is_saving_checkpoint:
            return save(*arguments, **named)
        if getattr(save, "__func__", None) is self._library.base.save_model:
            return self._save(save, *arguments, **named)
        # A subclass must see the real folder, with the model in it once `super().save_model` returns.
        with patching.wrapped_on_class(self._library.base, "save_model", self._save):
            return save(*arguments, **named)

    def _save(self, save: Any, *arguments: Any, **named: Any) -> None:
        trainer, args, call = self._trainer, self._trainer.args, bound(save, arguments, named)
        folder = as_path(call["output_dir"] or args.output_dir)
        is_step = bool(STEP_FOLDER.fullmatch(folder.name))
        if save.__self__ is not trainer or (is_step and trainer.is_in_train):
            save(**call)  # a callback's files in a checkpoint are committed with it
            return
        is_flex = self._library.particulars.save_format(args) == "flex_checkpoint"
        model = _Writing(trainer, save, call, holds_base=is_flex and not call.get("last_fc_to_hf"))
        # In a checkpoint-N the optimizer's files may follow, and a manifest must not come before them.
        in_place = self._library.why_own_saves(args) or (is_step and not manifest.has_training_state(folder))
        if self._has_several_writers(is_flex):
            if in_place or not _commit_together(folder, model):
                save(**call)
        elif not args.should_save_model_state:
            save(**call)
        elif in_place:
            model.write(folder)
            model.finish(folder, alone=True)
        else:
            with closing(ModelTransaction(folder)) as transaction:
                job = model.write(transaction.staging)
                model.finish(transaction.staging)
                transaction.commit({}, JobDescription.merged({0: job})._asdict())

    def _has_several_writers(self, is_flex: bool) -> bool:
        """If not, scripts may call `save_model` on rank 0 alone, and no rank may wait for another."""
        args = self._trainer.args
        return ranks.world_size() > 1 and bool(
            {"model", "pipe", "expert"} & dict(ranks.topology()).keys()
            or args.use_expert_parallel
            or args.should_save_sharding_stage1_model
            or is_flex
        )


class _Writing:
    """One call of the library's `save_model`, into any folder."""

    def __init__(
        self, trainer: Any, save: Callable[..., Any], call: dict[str, Any], holds_base: bool
    ) -> None:
        self.tuning = finetuning.fine_tuning(trainer)
        self._trainer, self._save, self._call, self._holds_base = trainer, save, call, holds_base
        self._files: AdapterFiles | None = None  # if they must replace the library's

    def write(self, folder: Path, changed_anywhere: Collection[str] | None = None) -> JobDescription:
        """Without `changed_anywhere`, this rank is the only one that writes."""
        trainer, tuning = self._trainer, self.tuning
        failed_loads.require_loaded(all_weights(trainer.model).values())
        changed = tuning.changed_keys() if changed_anywhere is None else changed_anywhere
        adapter = layers.without_parallelism(trainer.model)
        if not self._holds_base and standalone.is_needed(adapter, changed):
            files = AdapterFiles(adapter, changed)
            self._files = files if files.are_possible else None
        with (
            # During training it would write in the background, or leave the weights to the masters' files.
            patching.replaced(trainer, is_in_train=False),
            finetuning.with_frozen(trainer, tuning, ()),
        ):
            with standalone.with_config(adapter) if self._files else nullcontext():
                self._save(**self._call | {"output_dir": str(folder)})
            if not self._files:
                return finetuning.describe(trainer, tuning, folder, None)
        if changed_anywhere is None or ranks.is_first_replica():
            self._files.write_weights(folder)
        return describing.describe_save(trainer.model, None, tuning, self._files.state)

    def finish(self, folder: Path, alone: bool = False) -> None:
        if self._files:
            self._files.finish(folder, alone)


def _commit_together(folder: Path, model: _Writing) -> bool:
    """A collective call. False if the ranks do not see the same folder, and nothing is written."""
    changed = finetuning.changed_on_any_rank(model.tuning)
    jobs: list[JobDescription] = []
    with ExitStack() as stack:
        transaction: ModelTransaction  # on rank 0

        def begin() -> str:
            nonlocal transaction
            transaction = stack.enter_context(closing(ModelTransaction(folder)))
            return transaction.staging.name

        def share_out(_: object) -> list[list[str]]:
            model.finish(staging)
            sizes = {name: file.size for name, file in audit.files_in(staging).items()}
            return audit.share_out(sizes, ranks.world_size())

        staging = folders.real(folder) / on_first(_TASK, begin)
        if not together(_TASK, lambda: folders.appears(staging), all):
            return False
        shares = together(
            _TASK, lambda: jobs.append(model.write(staging, changed)), share_out, has_collectives=True
        )
        job = describing.describe_all_ranks(lambda: jobs[0])
        together(
            _TASK,
            lambda: audit.sync_and_measure(staging, shares[ranks.rank()]),
            lambda sums: transaction.commit(checksums.merged(sums), job and job._asdict()),
        )
    return True

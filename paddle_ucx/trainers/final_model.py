"""`save_model`: the library's own files, written aside and committed with checksums."""

import inspect
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from paddle_ucx import patching
from paddle_ucx.agreement import on_first, together
from paddle_ucx.backend import adapters, layers, ranks
from paddle_ucx.checkpoint import audit, checksums, failed_loads, manifest
from paddle_ucx.checkpoint.locate import STEP_FOLDER, as_path
from paddle_ucx.checkpoint.model_files import ModelTransaction
from paddle_ucx.trainers import finetuning
from paddle_ucx.trainers.seams import Library, position_of
from paddle_ucx.training import describing, folders
from paddle_ucx.training.job import JobDescription
from paddle_ucx.training.names import all_weights

_TASK = "save_model"
_OUTPUT = "output_dir"


class FinalModel:
    def __init__(self, trainer: Any, library: Library) -> None:
        self._trainer, self._library = trainer, library
        self.is_saving_checkpoint = False

    def save(self, save_model: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        position, args = position_of(_OUTPUT, save_model, arguments), self._trainer.args
        folder = as_path((arguments[position - 1] if position else named.get(_OUTPUT)) or args.output_dir)
        takes_folder = (
            _OUTPUT in inspect.signature(save_model).parameters or inspect.getfullargspec(save_model).varkw
        )
        if (
            not (position or takes_folder)
            or self._is_part_of_checkpoint(folder)
            or self._library.why_own_saves(args)
        ):
            return save_model(*arguments, **named)

        def save_to(target: Path) -> Any:
            if position:
                return save_model(*arguments[: position - 1], str(target), *arguments[position:], **named)
            return save_model(*arguments, **named | {_OUTPUT: str(target)})

        if self._has_several_writers():
            return self._save_together(folder, save_to)
        return self._save_alone(folder, save_to) if ranks.rank() == 0 else save_to(folder)

    def _is_part_of_checkpoint(self, folder: Path) -> bool:
        """Then the optimizer's files follow, and a manifest must not come before them."""
        if self.is_saving_checkpoint:
            return True
        is_step = bool(STEP_FOLDER.fullmatch(folder.name))
        return is_step and (self._trainer.is_in_train or not manifest.has_training_state(folder))

    def _has_several_writers(self) -> bool:
        """If not, scripts may call `save_model` on rank 0 alone, and no rank may wait for another."""
        args = self._trainer.args
        return ranks.world_size() > 1 and bool(
            {"model", "pipe", "expert"} & dict(ranks.topology()).keys()
            or args.use_expert_parallel
            or args.should_save_sharding_stage1_model
            or self._library.particulars.save_format(args) == "flex_checkpoint"
        )

    def _save_alone(self, folder: Path, save_to: Callable[[Path], Any]) -> Any:
        changed = finetuning.fine_tuning(self._trainer).changed_keys()
        with closing(ModelTransaction(folder)) as transaction:
            returned, job = self._write(transaction.staging, save_to, changed)
            transaction.commit({}, JobDescription.merged({0: job})._asdict())
        return returned

    def _save_together(self, folder: Path, save_to: Callable[[Path], Any]) -> Any:
        changed = finetuning.changed_on_any_rank(finetuning.fine_tuning(self._trainer))
        written: list[Any] = []
        with ExitStack() as stack:
            transaction: ModelTransaction  # on rank 0

            def begin() -> str:
                nonlocal transaction
                transaction = stack.enter_context(closing(ModelTransaction(folder)))
                return transaction.staging.name

            def share_out(_: object) -> list[list[str]]:
                sizes = {name: file.size for name, file in audit.files_in(staging).items()}
                return audit.share_out(sizes, ranks.world_size())

            staging = folders.real(folder) / on_first(_TASK, begin)
            if not together(_TASK, lambda: folders.appears(staging), all):
                return save_to(folder)  # each rank has a folder or a disk of its own
            shares = together(
                _TASK,
                lambda: written.extend(self._write(staging, save_to, changed)),
                share_out,
                has_collectives=True,
            )
            job = describing.describe_all_ranks(lambda: written[1])
            together(
                _TASK,
                lambda: audit.sync_and_measure(staging, shares[ranks.rank()]),
                lambda sums: transaction.commit(checksums.merged(sums), job and job._asdict()),
            )
        return written[0]

    def _write(
        self, staging: Path, save_to: Callable[[Path], Any], changed: Collection[str]
    ) -> tuple[Any, Any]:
        """What the trainer returns, and this rank's `JobDescription`."""
        trainer, tuning = self._trainer, finetuning.fine_tuning(self._trainer)
        adapter, settings = layers.without_parallelism(trainer.model), tuning.settings()
        failed_loads.require_loaded(all_weights(trainer.model).values())
        with ExitStack() as stack:
            # During training it would write in the background, or leave the weights to the masters' files.
            stack.enter_context(patching.replaced(trainer, is_in_train=False))
            stack.enter_context(finetuning.with_frozen(trainer, tuning, changed))
            if adapters.kind_of(adapter) and adapters.needs_plain_form(adapter):
                # From other formats, the library loads only the weights that are trained.
                stack.enter_context(patching.replaced(trainer.args, **self._library.particulars.PICKLES))
                stack.enter_context(adapters.as_plain_lora(adapter))
            returned = save_to(staging)
            return returned, finetuning.describe(trainer, tuning, staging, None)._replace(adapter=settings)

"""Loading a checkpoint into a trainer: by the steps of a resume, or else by the library's own loader."""

import logging
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any

from paddle_ucx.backend import adapters, flex, layers, optimizers, ranks
from paddle_ucx.backend.protocols import Layer, Optimizer, Tensor
from paddle_ucx.checkpoint import failed_loads, self_init
from paddle_ucx.checkpoint.filenames import part_in
from paddle_ucx.checkpoint.formats.part_names import index_name
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import CheckpointError, UnknownSplitError, UnmergeableError
from paddle_ucx.integrations import finetuning, job_checks, loader_choice, pretrained_flex, unified_files
from paddle_ucx.integrations.adapter import CheckpointFormat
from paddle_ucx.integrations.attachment import Attachment
from paddle_ucx.integrations.library_files import LibraryFiles
from paddle_ucx.integrations.pickled import PickledLoads
from paddle_ucx.integrations.pretrained_call import LoadLog
from paddle_ucx.integrations.unified_files import OPTIMIZER_PARTS, WEIGHT_PARTS
from paddle_ucx.state import discovery, resume_steps
from paddle_ucx.state.checkpoint_reader import CheckpointReader
from paddle_ucx.state.restore_plan import RestorePlan
from paddle_ucx.state.resume_steps import TASK, Planner
from paddle_ucx.state.state_dict import all_weights, trained_weights

Call = dict[str, Any]  # the arguments of a call to the library's loader, by name

_LOADERS = "_load_from_checkpoint", "_load_from_peft_checkpoint", "_load_optimizer_and_scheduler"
_log = logging.getLogger("paddle_ucx")


class CheckpointLoad:
    """One load of one checkpoint into a trainer. The methods are collective, and run when the library asks.

    Our loader checks a file's checksums as it reads. Any other file is verified before it is used.

    Args:
        files: Where the library's own code finds the checkpoint.
        unverified: The files that the trainer may read, and whose checksums are still unchecked.
        continues: Whether the job continues the saved one, or only takes its weights.
    """

    def __init__(
        self,
        attachment: Attachment,
        checkpoint: CheckpointReader,
        files: LibraryFiles,
        unverified: Collection[str],
        continues: bool,
        share_reads: bool | None,
    ) -> None:
        self.checkpoint, self._continues, self._attachment = checkpoint, continues, attachment
        self._trainer, self._adapter, self._exactness, self._geometry = attachment
        self.files, self._unverified, self._share_reads = files, set(unverified), share_reads
        self._written: list[Tensor] = []  # what a failure from now on leaves partly written
        self._has_checked_weights = self._has_read_weights = False
        self._has_taken_optimizer = self._has_read_optimizer = False
        # A trainer that is set to the unified format reads pickles if there is no index.
        has_index = any(index_name(part) in checkpoint.names for part in checkpoint.parts)
        self.is_unified = has_index and self._adapter.load_format(self._trainer.args) == "unified_checkpoint"

    def begin(self) -> None:
        """The checks before the library loads anything."""
        checkpoint, tuning = self.checkpoint, finetuning.fine_tuning(self._trainer)
        self._provide(lambda name: not part_in(name))
        if any(self._adapter.overrides(self._trainer, name) for name in _LOADERS):
            self.files.fetch(lambda name: True)
        elif self._trainer.args.should_load_sharding_stage1_model:  # it reads in an order of its own
            self._provide(lambda name: True)
        current_coordinator().run(
            TASK, lambda: tuning.check_settings(checkpoint, self._exactness, self._continues)
        )
        if not adapters.is_lora_ga(tuning.adapter):
            tuning.check_frozen(checkpoint, self._exactness)

    def takes_weights(self) -> bool:
        """Whether our loader reads them. If not, they are ready for the library's."""
        if reason := self._why_upstream:
            self._leave_to_library("the weights", reason, (*WEIGHT_PARTS, *OPTIMIZER_PARTS[1:]))
            self._check_weights()
        return not reason

    def takes_optimizer(self) -> bool:
        """The same for the optimizer, which must exist by now."""
        if reason := self._why_upstream_optimizer:
            self._leave_to_library("the optimizer state", reason, OPTIMIZER_PARTS)
            job_checks.check_optimizer(self._trainer, self.checkpoint, self._exactness)
        self._has_taken_optimizer = not reason
        return not reason

    def load_weights(self, upstream: Callable[..., object], call: Call) -> None:
        """Load the weights, with `upstream` where our loader cannot read a unified checkpoint's."""
        if not (reason := self._why_upstream):
            try:
                plan = self._planner(call["model"]).weights(
                    self._trainer.optimizer, may_round=not self._continues
                )
            except (UnknownSplitError, UnmergeableError) as error:
                reason = self._reason_from(error)
            else:
                self._written = plan.targets
                self._read(plan)
                self._has_checked_weights = self._has_read_weights = True
        if reason:
            _log.warning("The library's own loader reads the weights: %s.", reason)
            self._load_weights_upstream(upstream, call)
        if not self._continues:
            self._written = []

    def load_optimizer(self, call: Call) -> bool:
        """Load the optimizer's state. False if the library's loader has to read a unified checkpoint's."""
        if not (reason := self._why_upstream_optimizer):
            options = self._trainer.args.unified_checkpoint_config or ()
            weights_as_masters = "remove_master_weight" in options or "master_weight_compatible" in options
            planner = self._planner(self._trainer.model)
            try:
                with planner.optimizer_state(call["optimizer"], weights_as_masters) as plan:
                    self._read(plan)
            except (UnknownSplitError, UnmergeableError) as error:
                reason = self._reason_from(error)
        if reason:
            _log.warning("The library's own loader reads the optimizer state: %s.", reason)
            return False
        self._has_read_optimizer = True
        self._adapter.offload_optimizer(self._trainer)
        index = current_coordinator().run(TASK, lambda: unified_files.optimizer_index(self.checkpoint))
        if is_quantized := index.get("ckpt_quant_stage", "O0") != "O0":
            _log.warning("%s has a quantized optimizer, so the resume is not exact.", self.checkpoint.folder)
        self._adapter.note_quantized_resumes(index.get("quant_ckpt_resume_times", 0) + is_quantized)
        return True

    def load_optimizer_upstream(self, upstream: Callable[..., object], call: Call) -> object:
        self._prepare_upstream(OPTIMIZER_PARTS, call)
        job_checks.check_optimizer(self._trainer, self.checkpoint, self._exactness)
        with self._as_saved("unified_checkpoint"):
            return upstream(**call)

    def load_flex(self, folder: str) -> bool:
        """Do all that PaddleFormers' `_load_flex_checkpoint` does. False if that has to."""
        trainer = self._trainer
        self.check_loss_scale()
        if not self.takes_weights() or (self._continues and not self.takes_optimizer()):
            return False
        self.load_weights(unified_files.refuse, {"model": trainer.model})
        if self._continues:
            self.load_optimizer({"optimizer": trainer.optimizer})
            trainer._load_scheduler(folder)
        return True

    @contextmanager
    def loading_flex_upstream(self) -> Iterator[None]:
        """Around the library's load, in which our reader does the work of `dist.load_state_dict`."""
        trainer, args = self._trainer, self._trainer.args
        self._provide(lambda name: self._continues or part_in(name) != "optimizer")
        self._check_weights()
        if self._continues and self._why_upstream:  # or else `takes_optimizer` has compared it
            job_checks.check_optimizer(trainer, self.checkpoint, self._exactness)
        is_converted = args.aoa_config or args.load_from_hf
        is_partial = is_converted or args.sharded_model_from_ema or self._exactness.allows("missing_weights")
        expected = {} if is_partial else trained_weights(trainer.model)
        self._written = list(trained_weights(trainer.model).values())
        with (
            self._as_saved("flex_checkpoint"),
            flex.loading_with(partial(pretrained_flex.load_state_dict, LoadLog())),
            # Paddle's loader silently writes into a copy where a device has no kernels for views.
            failed_loads.filling_all(self.checkpoint.folder, expected),
        ):
            yield

    def check_loss_scale(self) -> None:
        if self._continues:
            job_checks.check_loss_scale(self._trainer, self.checkpoint, self._exactness)

    def complete_optimizer(self, optimizer: Optimizer) -> None:
        """After a pickled state is set, Paddle's first step fails for each parameter that it lacks."""
        job = self.checkpoint.job
        may_lack_state = (job and job.without_state) or self._exactness.allows("missing_optimizer_state")
        if self._continues and not (self.is_unified or self._has_read_optimizer) and may_lack_state:
            with suppress(ValueError):  # its state is not by parameter
                optimizers.allow_missing_state(optimizer)

    def finish(self, pickled: PickledLoads) -> None:
        """The checks after the library has loaded everything."""
        checkpoint, model = self.checkpoint, self._trainer.model
        saved_weights = _saved_weights(model)
        if not (self.is_unified or self._has_read_weights):
            self._written = saved_weights
            self._check_weights()
        if (
            self._has_taken_optimizer and not self._has_read_optimizer
        ):  # a subclass has loaded it without the library
            job_checks.check_optimizer(self._trainer, checkpoint, self._exactness)
        self._verify(lambda name: self._continues or part_in(name) in WEIGHT_PARTS)
        pickled.check(checkpoint.folder)
        self.files.drop_tensors()
        tuning = finetuning.fine_tuning(self._trainer)
        if adapters.is_lora_ga(tuning.adapter):  # its loader has rewritten the base weights
            current_coordinator().run(TASK, tuning.start)
            tuning.check_frozen(checkpoint, self._exactness)
        self_init.keep_loaded(model, saved_weights, saved_flags=checkpoint.job and checkpoint.job.flags)

    def mark_failed(self) -> None:
        """Keep a partly written model and its optimizer from being used. It is not collective."""
        if self._written:
            trainer = self._trainer
            failed_loads.mark(self.checkpoint.folder, self._written, trainer.model, trainer.optimizer)

    @cached_property
    def _why_upstream(self) -> str | None:
        return self._first_reason(partial(loader_choice.why_upstream, self._attachment, self.checkpoint))

    @cached_property
    def _why_upstream_optimizer(self) -> str | None:
        choice = partial(loader_choice.why_upstream_optimizer, self._attachment, self.checkpoint)
        return self._why_upstream or self._first_reason(choice)

    def _first_reason(self, find: Callable[[], str | None]) -> str | None:
        coordinator = current_coordinator()
        return coordinator.first_reason(TASK, coordinator.run(TASK, find))

    def _reason_from(self, error: UnknownSplitError | UnmergeableError) -> str:
        """All ranks get the error. Only the library's unified loader can do better, and among several."""
        if ranks.world_size() == 1 or not self.is_unified:
            raise error
        return f"{error.subject}: {error.cause}"

    def _planner(self, model: Layer) -> Planner:
        return Planner(self.checkpoint, model, self._exactness, self._geometry.of_model)

    def _leave_to_library(self, what: str, reason: str, parts: tuple[str, ...]) -> None:
        if not loader_choice.library_can_read(self._attachment, self.checkpoint):
            raise CheckpointError(
                self.checkpoint.folder,
                f"it is not in the format that the trainer is set to load, and {reason}",
                "Set the trainer to the format and the parallel layout that saved it",
            )
        _log.warning("The library's own loader reads %s: %s.", what, reason)
        self._release(parts)

    def _release(self, parts: tuple[str, ...]) -> None:
        """The checks before the library reads these parts."""
        if not getattr(self._trainer.args, "aoa_config", None):
            current_coordinator().run(TASK, lambda: self._geometry.require_same_cut(self.checkpoint))
        self._provide(lambda name: part_in(name) in parts)

    def _check_weights(self) -> None:
        if self._continues and not self._has_checked_weights:
            job_checks.check_weights(self._trainer, self.checkpoint, self._exactness)
        self._has_checked_weights = True

    def _as_saved(self, kind: CheckpointFormat) -> AbstractContextManager[None]:
        """The library's loader must see the model as its writer did."""
        job = self.checkpoint.job
        return self._geometry.correcting(kind) if job and job.joined is not None else nullcontext()

    def _load_weights_upstream(self, upstream: Callable[..., object], call: Call) -> None:
        trainer, checkpoint = self._trainer, self.checkpoint
        has_weights = any(part in checkpoint.parts for part in WEIGHT_PARTS)
        self._prepare_upstream(WEIGHT_PARTS if has_weights else ("master_weights",), call)
        self._check_weights()
        self._written = _saved_weights(trainer.model)
        stored = checkpoint.part("peft_model").tensors if "peft_model" in checkpoint.parts else ()
        with (
            self._as_saved("unified_checkpoint"),
            finetuning.with_frozen(trainer, finetuning.fine_tuning(trainer), stored),
        ):
            upstream(**call)

    def _prepare_upstream(self, parts: tuple[str, ...], call: Call) -> None:
        self._release(parts)
        call["resume_from_checkpoint"] = os.fspath(self.files.folder)
        current_coordinator().run(TASK, lambda: unified_files.prepare_upstream(self.checkpoint, parts, call))

    def _read(self, plan: RestorePlan) -> None:
        parts = resume_steps.read([plan], share_reads=self._share_reads)
        self._unverified = {name for name in self._unverified if part_in(name) not in parts}

    def _provide(self, is_due: Callable[[str], object]) -> None:
        """Before the library reads these files. A download checks them as it goes."""
        if self.files.is_copy:
            args, adapter = self._trainer.args, self._adapter
            reads_own = self.checkpoint.has_same_layout and not adapter.why_own_loads(self._trainer)
            suffixes = args.weight_name_suffix, args.optimizer_name_suffix
            self.files.fetch(is_due, suffixes if reads_own else None)
            self._unverified = {
                name for name in self._unverified if name.startswith("ucx_") or not is_due(name)
            }
        self._verify(is_due)

    def _verify(self, is_due: Callable[[str], object]) -> None:
        if due := set(filter(is_due, self._unverified)):
            discovery.verify_files(self.checkpoint.manifest, due, current_coordinator())
            self._unverified -= due


def _saved_weights(model: Layer) -> list[Tensor]:
    """An adapter's checkpoint has only what is trained."""
    is_adapter = adapters.kind_of(layers.without_parallelism(model))
    return list((trained_weights(model) if is_adapter else all_weights(model)).values())

"""Loading a checkpoint into a trainer: by the steps of a resume, or else by the library's own loader."""

import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from paddle_ucx.backend import adapters, layers, optimizers, ranks
from paddle_ucx.backend.protocols import Layer, Optimizer, Tensor
from paddle_ucx.checkpoint import failed_loads, self_init
from paddle_ucx.checkpoint.formats.detect import index_name, part_of
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import UnknownSplitError, UnmergeableError
from paddle_ucx.integrations import finetuning, job_checks, unified_files
from paddle_ucx.integrations.attachment import Attachment
from paddle_ucx.integrations.pickled import PickledLoads
from paddle_ucx.integrations.unified_files import OPTIMIZER_PARTS, WEIGHT_PARTS
from paddle_ucx.state import discovery, resume_steps
from paddle_ucx.state.checkpoint_reader import CheckpointReader
from paddle_ucx.state.restore_plan import RestorePlan
from paddle_ucx.state.resume_steps import TASK, Planner
from paddle_ucx.state.state_dict import all_weights, trained_weights

Call = dict[str, Any]  # the arguments of a call to the library's loader, by name

_log = logging.getLogger("paddle_ucx")


class CheckpointLoad:
    """One load of one checkpoint into a trainer. The methods are collective, and run when the library asks.

    Our loader checks a file's checksums as it reads. Any other file is verified before it is used.

    Args:
        unverified: The files that the trainer may read, and whose checksums are still unchecked.
        continues: Whether the job continues the saved one, or only takes its weights.
    """

    def __init__(
        self,
        attachment: Attachment,
        checkpoint: CheckpointReader,
        unverified: Collection[str],
        continues: bool,
    ) -> None:
        self.checkpoint, self._continues = checkpoint, continues
        self._trainer, self._adapter, self._exactness = attachment
        self._unverified = set(unverified)
        self._written: list[Tensor] = []  # what a failure from now on leaves partly written
        # A trainer that is set to the unified format reads pickles if there is no index.
        has_index = any(index_name(part) in checkpoint.names for part in checkpoint.parts)
        self._is_unified = has_index and self._adapter.load_format(self._trainer.args) == "unified_checkpoint"

    def begin(self) -> None:
        """The checks before the library loads anything."""
        checkpoint, tuning = self.checkpoint, finetuning.fine_tuning(self._trainer)
        self._verify(lambda name: not (self._is_unified and name.endswith(".safetensors") and part_of(name)))
        current_coordinator().run(
            TASK, lambda: tuning.check_settings(checkpoint, self._exactness, self._continues)
        )
        if not adapters.is_lora_ga(tuning.adapter):
            tuning.check_frozen(checkpoint, self._exactness)
        if self._continues and not self._is_unified:
            job_checks.check_weights(self._trainer, checkpoint, self._exactness)

    def load_weights(self, upstream: Callable[..., object], call: Call) -> None:
        """Load a unified checkpoint's weights, with `upstream` where our loader cannot."""
        trainer, model = self._trainer, call["model"]
        reason = current_coordinator().first_reason(TASK, unified_files.why_upstream(model, trainer.args))
        if not reason:
            planner = Planner(self.checkpoint, model, self._exactness)
            try:
                plan = planner.weights(trainer.optimizer, may_round=not self._continues)
            except (UnknownSplitError, UnmergeableError) as error:
                reason = _reason_from(error)
            else:
                self._written = plan.targets
                self._read(plan)
        if reason:
            _log.warning("The library's own loader reads the weights: %s.", reason)
            self._load_weights_upstream(upstream, call)
        if not self._continues:
            self._written = []

    def load_optimizer(self, call: Call) -> bool:
        """Load a unified checkpoint's optimizer state. False if the library's loader has to."""
        coordinator, args = current_coordinator(), self._trainer.args
        index = coordinator.run(TASK, lambda: unified_files.optimizer_index(self.checkpoint))
        reason = coordinator.first_reason(
            TASK, unified_files.why_upstream_optimizer(call, index, args, self._adapter)
        )
        if not reason:
            options = args.unified_checkpoint_config
            weights_as_masters = "remove_master_weight" in options or "master_weight_compatible" in options
            planner = Planner(self.checkpoint, call["model"], self._exactness)
            try:
                with planner.optimizer_state(call["optimizer"], weights_as_masters) as plan:
                    self._read(plan)
            except (UnknownSplitError, UnmergeableError) as error:
                reason = _reason_from(error)
        if reason:
            _log.warning("The library's own loader reads the optimizer state: %s.", reason)
            return False
        if is_quantized := index.get("ckpt_quant_stage", "O0") != "O0":
            _log.warning("%s has a quantized optimizer, so the resume is not exact.", self.checkpoint.folder)
        self._adapter.note_quantized_resumes(index.get("quant_ckpt_resume_times", 0) + is_quantized)
        return True

    def load_optimizer_upstream(self, upstream: Callable[..., object], call: Call) -> object:
        self._prepare_upstream(OPTIMIZER_PARTS, call)
        job_checks.check_optimizer(self._trainer, self.checkpoint, self._exactness)
        return upstream(**call)

    def load_flex(self, upstream: Callable[[str], None], folder: str) -> None:
        trainer, args = self._trainer, self._trainer.args
        self.check_optimizer(is_flex=True)
        is_partial = (
            args.aoa_config or args.sharded_model_from_ema or self._exactness.allows("missing_weights")
        )
        expected = trained_weights(trainer.model) if self._continues and not is_partial else {}
        self._written = list(expected.values())
        # Paddle's loader writes through views, and silently into a copy where a device lacks those kernels.
        with failed_loads.filling_all(folder, expected):
            self._adapter.load_flex(trainer, upstream, folder)

    def check_optimizer(self, is_flex: bool = False) -> None:
        """Compare the optimizer, which exists by now, with the saved one. A plan does most of that itself."""
        if self._continues:
            job_checks.check_loss_scale(self._trainer, self.checkpoint, self._exactness)
            if is_flex or not self._is_unified:
                job_checks.check_optimizer(self._trainer, self.checkpoint, self._exactness)

    def complete_optimizer(self, optimizer: Optimizer) -> None:
        """After a pickled state is set, Paddle's first step fails for each parameter that it lacks."""
        job = self.checkpoint.job
        may_lack_state = (job and job.without_state) or self._exactness.allows("missing_optimizer_state")
        if self._continues and not self._is_unified and may_lack_state:
            with suppress(ValueError):  # its state is not by parameter
                optimizers.allow_missing_state(optimizer)

    def finish(self, pickled: PickledLoads) -> None:
        """The checks after the library has loaded everything."""
        checkpoint, model = self.checkpoint, self._trainer.model
        saved_weights = _saved_weights(model)
        if not self._is_unified:
            _log.warning(
                "The library's own loader reads %s, and not as a unified checkpoint.", checkpoint.folder
            )
            self._written = saved_weights
        self._verify(lambda name: self._continues or part_of(name) in WEIGHT_PARTS)
        pickled.check(checkpoint.folder)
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

    def _load_weights_upstream(self, upstream: Callable[..., object], call: Call) -> None:
        trainer, checkpoint = self._trainer, self.checkpoint
        has_weights = any(part in checkpoint.parts for part in WEIGHT_PARTS)
        self._prepare_upstream(WEIGHT_PARTS if has_weights else ("master_weights",), call)
        if self._continues:
            job_checks.check_weights(trainer, checkpoint, self._exactness)
        self._written = _saved_weights(trainer.model)
        stored = checkpoint.part("peft_model").tensors if "peft_model" in checkpoint.parts else ()
        with finetuning.with_frozen(trainer, finetuning.fine_tuning(trainer), stored):
            upstream(**call)

    def _prepare_upstream(self, parts: tuple[str, ...], call: Call) -> None:
        self._verify(lambda name: part_of(name) in parts)
        current_coordinator().run(TASK, lambda: unified_files.prepare_upstream(self.checkpoint, parts, call))

    def _read(self, plan: RestorePlan) -> None:
        parts = resume_steps.read([plan])
        self._unverified = {name for name in self._unverified if part_of(name) not in parts}

    def _verify(self, is_due: Callable[[str], object]) -> None:
        if due := set(filter(is_due, self._unverified)):
            discovery.verify_files(self.checkpoint.manifest, due, current_coordinator())
            self._unverified -= due


def _reason_from(error: UnknownSplitError | UnmergeableError) -> str:
    """All ranks get the error. The library's loader can do better only among several."""
    if ranks.world_size() == 1:
        raise error
    return f"{error.subject}: {error.cause}"


def _saved_weights(model: Layer) -> list[Tensor]:
    """An adapter's checkpoint has only what is trained."""
    is_adapter = adapters.kind_of(layers.without_parallelism(model))
    return list((trained_weights(model) if is_adapter else all_weights(model)).values())

"""What is particular to PaddleFormers."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import SimpleNamespace

from paddle_ucx import storage
from paddle_ucx._util import patching
from paddle_ucx.backend import flex, optimizers
from paddle_ucx.backend.protocols import Layer
from paddle_ucx.integrations.adapter import (
    CheckpointFormat,
    Trainer,
    TrainerAdapter,
    TrainerState,
    TrainingArguments,
)


class PaddleFormers(TrainerAdapter):
    """The adapter for PaddleFormers."""

    package, tested_version = "paddleformers", "1.2.0"
    adapter_kinds = ("lora",)
    load_state_dict_users = ("transformers.model_utils", "peft.lora.lora_model", "peft.lora.auto_lora_model")
    bfloat16_as = "BF16"
    own_save_options = (
        "enable_auto_parallel",
        "enable_zero_cost_checkpoint",
        "pdc_download_ckpt",
    )

    def splits_parameters(self, args: TrainingArguments) -> bool:
        return bool(args.sharding_parallel_size > 1 and args.split_param)

    def load_format(self, args: TrainingArguments) -> CheckpointFormat:
        return _format(args.load_checkpoint_format)

    def save_format(self, args: TrainingArguments) -> CheckpointFormat:
        return _format(args.save_checkpoint_format)

    def load_flex(self, trainer: Trainer, load: Callable[[str], None], folder: str) -> None:
        """The trainer's `load` needs fleet, and the optimizer's files even when it does not use them."""
        args, weights = trainer.args, Path(folder, "model_state")
        has_optimizer = all(_has_files(Path(folder, part)) for part in ("optimizer_state", "master_weight"))
        if args.ignore_load_lr_and_optim and not has_optimizer and storage.exists(weights):
            flex.load(trainer.model, weights, args.aoa_config, args.load_via_cpu)
            return
        with optimizers.listing_parameters(trainer.optimizer), flex.without_fleet(trainer.optimizer):
            load(folder)

    def as_unified(self, args: TrainingArguments) -> AbstractContextManager[None]:
        # It chooses the optimizer's loader by the format for saving.
        formats = dict.fromkeys(["load_checkpoint_format", "save_checkpoint_format"], "unified_checkpoint")
        return patching.replaced(args, **formats)

    def saving_together(self, trainer: Trainer) -> AbstractContextManager[None]:
        """Beside other parallelism, the first replica would save the optimizer alone, and hang."""
        if self.save_format(trainer.args) != "flex_checkpoint" or not trainer.args.use_hybrid_parallel:
            return nullcontext()
        return patching.replaced(trainer, dp_group=SimpleNamespace(rank=0))

    def offload_optimizer(self, trainer: Trainer) -> None:
        if trainer.args.tensorwise_offload_optimizer:
            for tensor in optimizers.tensors_of(trainer.optimizer):
                self.module("trainer.trainer").offload(tensor)

    def load_state(self, folder: Path) -> TrainerState:
        state_class, path = self.module("trainer").TrainerState, str(folder / self.state_file)
        state: TrainerState = (state_class.load_from_json if path.endswith(".json") else state_class.load)(
            path
        )
        return state

    def prepare_evaluation(self, trainer: Trainer, pipeline: Layer) -> None:
        """The trainer does this itself."""


def _has_files(part: Path) -> bool:
    return storage.is_folder(part) and any(name.endswith(".distcp") for name in storage.names_in(part))


def _format(option: CheckpointFormat) -> CheckpointFormat:
    return option if option in ("unified_checkpoint", "flex_checkpoint") else "pickles"

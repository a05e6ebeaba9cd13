"""What is particular to PaddleNLP."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from paddle_ucx._util import patching
from paddle_ucx.backend import library_inputs
from paddle_ucx.backend.protocols import Layer
from paddle_ucx.integrations.adapter import (
    CheckpointFormat,
    Trainer,
    TrainerAdapter,
    TrainerState,
    TrainingArguments,
)


class PaddleNLP(TrainerAdapter):
    """The adapter for PaddleNLP."""

    package, tested_version = "paddlenlp", "3.0.0b4"
    adapter_kinds = ("lora", "vera", "lokr", "prefix")
    load_state_dict_users = ("transformers.model_utils", "peft.lora.lora_model", "peft.prefix.prefix_model")
    bfloat16_as = "U16"
    own_save_options = ("enable_auto_parallel", "pdc_download_ckpt")

    def splits_parameters(self, args: TrainingArguments) -> bool:
        return args.sharding_parallel_degree > 1 and "split_param" in args.sharding_parallel_config

    def load_format(self, args: TrainingArguments) -> CheckpointFormat:
        return "unified_checkpoint" if args.unified_checkpoint else "pickles"

    save_format = load_format

    def load_flex(self, trainer: Trainer, load: Callable[[str], None], folder: str) -> None:
        load(folder)

    def as_unified(self, args: TrainingArguments) -> AbstractContextManager[None]:
        return patching.replaced(args, unified_checkpoint=True)

    def offload_optimizer(self, trainer: Trainer) -> None:
        """The trainer does this itself."""

    def load_state(self, folder: Path) -> TrainerState:
        state: TrainerState = self.module("trainer").TrainerState.load_from_json(folder / self.state_file)
        return state

    def prepare_evaluation(self, trainer: Trainer, pipeline: Layer) -> None:
        """Only `train` does this. Without it, an evaluation drops every input but input_ids."""
        prepare = library_inputs.preparation_of(trainer.model, trainer.label_names)
        patching.replace(pipeline, _prepare_pipeline_inputs_func=prepare)

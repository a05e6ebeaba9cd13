"""What the hooks need to know of a trainer's library."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, Protocol

import numpy as np

from paddle_ucx.backend.protocols import Layer
from paddle_ucx.checkpoint.dtypes import STORED_AS
from paddle_ucx.errors import TrainerError

# The libraries' classes. Neither library is a dependency, and each has other fields, so these go unchecked.
Trainer = Any
TrainingArguments = Any
CallbackHandler = Any

CheckpointFormat = Literal["unified_checkpoint", "flex_checkpoint", "pickles"]


class TrainerState(Protocol):
    """The fields of a library's `TrainerState` that a resume uses."""

    epoch: float
    global_step: int
    consumed_samples: int
    max_steps: int
    num_train_epochs: int


class TrainerControl(Protocol):
    """The flags with which callbacks steer a trainer's loop."""

    should_training_stop: bool
    should_epoch_stop: bool
    should_log: bool
    should_evaluate: bool
    should_save: bool


Event = Callable[[TrainingArguments, TrainerState, TrainerControl], TrainerControl]  # of a CallbackHandler


class TrainerAdapter(Protocol):
    """A library with a `Trainer`. The methods with a body are the same in both libraries."""

    package: str
    tested_version: str
    adapter_kinds: tuple[str, ...]  # LoRA and the like, if they have a configuration file
    load_state_dict_users: tuple[str, ...]  # the modules whose `from_pretrained` calls it by name
    bfloat16_as: str  # in the headers of its safetensors files
    own_save_options: tuple[str, ...]  # under these, a checkpoint does not go to one folder as usual

    def splits_parameters(self, args: TrainingArguments) -> bool:
        """Whether sharding cuts the optimizer's state within a parameter."""

    def load_format(self, args: TrainingArguments) -> CheckpointFormat: ...

    def save_format(self, args: TrainingArguments) -> CheckpointFormat: ...

    def load_flex(self, trainer: Trainer, load: Callable[[str], None], folder: str) -> None:
        """Load a flex_checkpoint, with the trainer's `load` where that can."""

    def as_unified(self, args: TrainingArguments) -> AbstractContextManager[None]:
        """Within the block, the trainer asks its `unified_checkpoint_handler` for whatever it loads."""

    def saving_together(self, trainer: Trainer) -> AbstractContextManager[None]:
        """Within the block, every rank joins the collectives of `_save_checkpoint`."""
        return nullcontext()

    def offload_optimizer(self, trainer: Trainer) -> None:
        """Move the loaded state to where the trainer keeps it, unless the trainer does so afterwards."""

    def load_state(self, folder: Path) -> TrainerState:
        """Read a checkpoint's `TrainerState`, as the library's loop does at a resume."""

    def prepare_evaluation(self, trainer: Trainer, pipeline: Layer) -> None:
        """Tell a pipeline that was wrapped for an evaluation how to read a batch."""

    def stored_dtype(self, value: object, dtype: str) -> str | None:
        """How its safetensors files spell a tensor's or an array's dtype. None for one that it converts."""
        if isinstance(value, np.ndarray):
            return STORED_AS[dtype] if value.dtype.name == dtype != "bfloat16" else None
        return (
            None
            if dtype.startswith("float8")
            else self.bfloat16_as
            if dtype == "bfloat16"
            else STORED_AS[dtype]
        )

    def module(self, name: str) -> ModuleType:
        return import_module(f"{self.package}.{name}")

    @property
    def base(self) -> type[Trainer]:
        """The library's `Trainer`."""
        trainer_class: type[Trainer] = self.module("trainer.trainer").Trainer
        return trainer_class

    @property
    def version(self) -> str:
        """The version that is imported. A source checkout has no package metadata, or another's."""
        return str(import_module(self.package).__version__)

    @property
    def state_file(self) -> str:
        return str(self.module("trainer.trainer").TRAINER_STATE_NAME)

    @property
    def callback_class(self) -> type[Any]:
        callback_class: type[Any] = self.module("trainer").TrainerCallback
        return callback_class

    def overrides(self, trainer: Trainer, name: str) -> bool:
        return getattr(type(trainer), name) is not getattr(self.base, name)

    def info(self, message: str) -> None:
        """Log among the library's own lines."""
        self.module("utils.log").logger.info(message)

    def warn(self, message: str) -> None:
        self.module("utils.log").logger.warning(message)

    def skips_data(self, args: TrainingArguments, global_step: int) -> bool:
        """Whether `skip_data_intervals` has the loop drop the batches that follow that step."""
        return bool(self.module("trainer.trainer").should_skip_data(global_step, args.skip_data_intervals))

    def join_state_load(self, folder: Path, global_step: int) -> None:
        """Take part in the collectives with which other ranks' loops load and compare their state."""
        library, path = self.module("trainer.trainer"), str(folder / self.state_file)
        library.distributed_isfile(path)
        library.distributed_file(path)
        library.paddle.distributed.all_gather([], library.paddle.to_tensor([global_step], dtype="int64"))

    def note_quantized_resumes(self, count: int) -> None:
        """The library stops quantizing after a number of resumes, each of which loses precision."""
        unified = self.module("trainer.unified_checkpoint.unified_checkpoint")
        unified.infohub["quant_ckpt_resume_times"] = count
        if count >= unified.MAX_QUANTIZATION_TIMES:
            unified.infohub["quant_reach_limit"] = True

    def why_own_saves(self, args: TrainingArguments) -> str | None:
        """The first of `own_save_options` that is on."""
        return next((option for option in self.own_save_options if getattr(args, option)), None)

    def why_own_loads(self, trainer: Trainer) -> str | None:
        """The options under which the trainer converts what it loads."""
        args = trainer.args
        if self.load_format(args) != "flex_checkpoint":
            return "load_sharded_model is on" if args.should_load_sharding_stage1_model else None
        if self.overrides(trainer, "_load_flex_checkpoint"):
            return "the trainer has a _load_flex_checkpoint of its own"
        options = "aoa_config", "aoa_config_master_weight", "load_from_hf", "sharded_model_from_ema"
        return next((f"{option} is set" for option in options if getattr(args, option, None)), None)

    def moved(self, what: str) -> TrainerError:
        """The error for a part of the library that is not as we know it."""
        return TrainerError(
            f"{self.package} {self.version}",
            f"{what} is not as in {self.tested_version}",
            f"Install {self.package}=={self.tested_version}, or upgrade paddle-ucx",
        )

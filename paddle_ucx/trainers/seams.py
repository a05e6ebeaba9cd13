"""Where we enter a trainer, and the check that those places are still there."""

import inspect
import logging
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from paddle_ucx.errors import TrainerError
from paddle_ucx.trainers import paddleformers, paddlenlp

PARTICULARS = (paddlenlp, paddleformers)

_log = logging.getLogger("paddle_ucx")


class _Seam(NamedTuple):
    parameters: tuple[str, ...]  # the first ones, in order
    uses: tuple[str, ...] = ()  # names in its code


_LOOP = ("args", "model", "train_dataloader", "len_dataloader", "max_steps", "num_train_epochs")
_SEAMS = {
    "trainer.Trainer": {
        "train": _Seam(
            ("resume_from_checkpoint",), ("_inner_training_loop", "_load_optimizer_and_scheduler")
        ),
        "_inner_training_loop": _Seam(
            (
                *_LOOP,
                "num_update_steps_per_epoch",
                "num_train_samples",
                "resume_from_checkpoint",
                "ignore_keys_for_eval",
            ),
            (
                "_load_rng_state",
                "on_train_begin",
                "on_epoch_begin",
                "on_epoch_end",
                "on_step_begin",
                "on_step_end",
            ),
        ),
        "_load_from_checkpoint": _Seam(("resume_from_checkpoint",), ("load_unified_checkpoint",)),
        "_load_from_peft_checkpoint": _Seam(("resume_from_checkpoint",), ("_set_state_dict_in_model",)),
        "_set_state_dict_in_model": _Seam(("state_dict",)),
        "save_model": _Seam(("output_dir",), ("is_in_train",)),
        "_load_optimizer_and_scheduler": _Seam(("checkpoint",), ("load_unified_optimizer", "set_state_dict")),
        "_load_rng_state": _Seam(("checkpoint",)),
        "_maybe_log_save_evaluate": _Seam(
            ("tr_loss", "model", "epoch", "ignore_keys_for_eval"), ("_save_checkpoint", "on_save")
        ),
        "_save_checkpoint": _Seam(("model",), ("PREFIX_CHECKPOINT_DIR", "output_dir", "_rotate_checkpoints")),
        "_rotate_checkpoints": _Seam((), ("_sorted_checkpoints",)),
        "_wrap_model": _Seam(("model",), ("fleet", "distributed_model")),
        "evaluation_loop": _Seam((), ("fleet", "distributed_model")),
        "training_pipeline_step": _Seam(
            ("model", "inputs"), ("_pp_data_buffer", "forward_backward_pipeline")
        ),
    },
    "unified_checkpoint.unified_checkpoint.UnifiedCheckpointHandler": {
        "load_unified_checkpoint": _Seam(("model", "resume_from_checkpoint")),
        "load_unified_optimizer": _Seam(
            ("model", "optimizer", "resume_from_checkpoint"), ("infohub", "MAX_QUANTIZATION_TIMES")
        ),
    },
    "unified_checkpoint.async_handler.AsyncCheckpointHandler": {
        "_file_save_async_or_sync": _Seam(
            ("state_dict", "path", "signal_path", "is_sync", "state_dict_type"),
            (
                "_shared_save_model_flag",
                "_shared_save_optimizer_flag",
                "_shared_save_master_weight_flag",
                "_process_model_weight",
            ),
        ),
    },
}


class Library(NamedTuple):
    particulars: ModuleType
    base: Any  # its Trainer

    def module(self, name: str) -> Any:
        return import_module(f"{self.particulars.PACKAGE}.{name}")

    def why_own_saves(self, args: Any) -> str | None:
        """The option, if any, under which the trainer's files do not all go to one folder as usual."""
        options = (name for name in ("save_on_each_node", "pdc_download_ckpt") if getattr(args, name, False))
        return self.particulars.saves_elsewhere(args) or next(options, None)

    @property
    def state_file(self) -> str:
        return str(sys.modules[self.base.__module__].TRAINER_STATE_NAME)


def library_of(trainer: object) -> Library:
    for base in type(trainer).__mro__:
        for particulars in PARTICULARS:
            if (base.__module__, base.__name__) == (f"{particulars.PACKAGE}.trainer.trainer", "Trainer"):
                return _checked(Library(particulars, base), trainer)
    raise TrainerError(
        "trainer",
        f"a {type(trainer).__name__} is no Trainer of PaddleNLP or PaddleFormers",
        "Pass the trainer object; in a loop of your own, use ucx.save and ucx.resume",
    )


def moved(particulars: ModuleType, what: str) -> TrainerError:
    return TrainerError(
        f"{particulars.PACKAGE} {_version(particulars)}",
        f"{what} is not as in {particulars.TESTED_VERSION}",
        f"Install {particulars.PACKAGE}=={particulars.TESTED_VERSION}, or upgrade paddle-ucx",
    )


def bound(method: Callable[..., Any], arguments: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, with the defaults."""
    call = inspect.signature(method).bind(*arguments, **named)
    call.apply_defaults()
    return call.arguments


def position_of(name: str, method: Callable[..., Any], arguments: tuple[Any, ...]) -> int:
    """Counted from 1, if it is among the positional arguments. A subclass that takes *args has it first."""
    parameters = list(inspect.signature(method).parameters)
    position = parameters.index(name) + 1 if name in parameters else 1
    takes_it = name in parameters or inspect.getfullargspec(method).varargs
    return position if takes_it and position <= len(arguments) else 0


def parameter_names(library: Library, method: str) -> list[str]:
    return list(inspect.signature(getattr(library.base, method)).parameters)[1:]


def _version(particulars: ModuleType) -> str:
    """Of the code that runs. A source checkout has no record of an installation, or that of another."""
    return str(import_module(particulars.PACKAGE).__version__)


def _checked(library: Library, trainer: Any) -> Library:
    particulars = library.particulars
    for owner, seams in _SEAMS.items():
        module, _, class_name = owner.rpartition(".")
        for name, seam in seams.items():
            try:
                method = inspect.unwrap(
                    getattr(getattr(library.module(f"trainer.{module}"), class_name), name)
                )
                parameters = tuple(inspect.signature(method).parameters)[1 : 1 + len(seam.parameters)]
                intact = parameters == seam.parameters and set(seam.uses) <= set(method.__code__.co_names)
            except (AttributeError, ImportError):
                intact = False
            if not intact:
                raise moved(particulars, f"{class_name}.{name}")
    if not hasattr(trainer, "callback_handler"):
        raise TrainerError("trainer", "it has no model", "Attach after Trainer.__init__ has run with one")
    try:
        (
            particulars.splits_parameters(trainer.args),
            particulars.saves_elsewhere(trainer.args),
            particulars.load_format(trainer.args),
            library.state_file,
        )
    except AttributeError as error:
        raise moved(particulars, repr(error.name)) from None
    if (version := _version(particulars)) != particulars.TESTED_VERSION:
        _log.warning(
            "%s %s is untested, but is entered as %s is.",
            particulars.PACKAGE,
            version,
            particulars.TESTED_VERSION,
        )
    return library

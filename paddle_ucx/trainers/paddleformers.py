"""What is particular to PaddleFormers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from paddle_ucx.backend import flex
from paddle_ucx.checkpoint.files import exists

PACKAGE, TESTED_VERSION = "paddleformers", "1.2.0"
ADAPTERS = ("lora",)


def splits_parameters(args: Any) -> bool:
    return bool(args.sharding_parallel_size > 1 and args.split_param)


def load_format(args: Any) -> str:
    return _format(args.load_checkpoint_format)


def save_format(args: Any) -> str:
    return _format(args.save_checkpoint_format)


def _format(chosen: str) -> str:
    return chosen if chosen in ("unified_checkpoint", "flex_checkpoint") else "pickles"


def load_flex(trainer: Any, load: Callable[[str], None], folder: str) -> None:
    """The trainer's `load` takes fleet for granted, and the optimizer's files even when they go unused."""
    args = trainer.args
    is_whole = all(any(Path(folder, part).glob("*.distcp")) for part in ("optimizer_state", "master_weight"))
    if args.ignore_load_lr_and_optim and not is_whole and exists(Path(folder, "model_state")):
        flex.load(trainer.model, Path(folder, "model_state"), args.aoa_config, args.load_via_cpu)
        return
    with flex.without_fleet(trainer.optimizer):
        load(folder)


def saves_elsewhere(args: Any) -> str | None:
    """The option, if any, under which checkpoints are not written by `_save_checkpoint` as usual."""
    return next(
        (name for name in ("enable_auto_parallel", "enable_zero_cost_checkpoint") if getattr(args, name)),
        None,
    )


def prepare_evaluation(trainer: Any, pipeline: Any) -> None:
    """The trainer itself hands the model's way of reading a batch to the pipeline."""

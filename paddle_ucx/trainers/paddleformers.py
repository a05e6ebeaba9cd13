"""What is particular to PaddleFormers."""

from typing import Any

PACKAGE, TESTED_VERSION = "paddleformers", "1.2.0"


def splits_parameters(args: Any) -> bool:
    return bool(args.sharding_parallel_size > 1 and args.split_param)


def saves_elsewhere(args: Any) -> str | None:
    """The option, if any, under which checkpoints are not written by `_save_checkpoint` as usual."""
    return next(
        (name for name in ("enable_auto_parallel", "enable_zero_cost_checkpoint") if getattr(args, name)),
        None,
    )


def prepare_evaluation(trainer: Any, pipeline: Any) -> None:
    """The trainer itself hands the model's way of reading a batch to the pipeline."""

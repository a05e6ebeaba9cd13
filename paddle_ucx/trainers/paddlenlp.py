"""What is particular to PaddleNLP."""

from typing import Any

PACKAGE, TESTED_VERSION = "paddlenlp", "3.0.0b4"


def splits_parameters(args: Any) -> bool:
    return args.sharding_parallel_degree > 1 and "split_param" in args.sharding_parallel_config


def saves_elsewhere(args: Any) -> str | None:
    """The option, if any, under which checkpoints are not written by `_save_checkpoint` as usual."""
    return "enable_auto_parallel" if args.enable_auto_parallel else None

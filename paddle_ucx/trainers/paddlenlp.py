"""What is particular to PaddleNLP."""

from functools import partial
from typing import Any

PACKAGE, TESTED_VERSION = "paddlenlp", "3.0.0b4"
ADAPTERS = ("lora", "vera", "lokr", "prefix")  # those with a configuration file of their own


def splits_parameters(args: Any) -> bool:
    return args.sharding_parallel_degree > 1 and "split_param" in args.sharding_parallel_config


def load_format(args: Any) -> str:
    return "unified_checkpoint" if args.unified_checkpoint else "pickles"


save_format = load_format


def saves_elsewhere(args: Any) -> str | None:
    """The option, if any, under which checkpoints are not written by `_save_checkpoint` as usual."""
    return "enable_auto_parallel" if args.enable_auto_parallel else None


def prepare_evaluation(trainer: Any, pipeline: Any) -> None:
    """Only `train` tells a pipeline how to read a batch. Without that, evaluation drops all but input_ids."""
    own = getattr(trainer.model, "_prepare_pipeline_inputs_func", None)
    pipeline._prepare_pipeline_inputs_func = own or partial(_inputs_and_labels, trainer.label_names)


def _inputs_and_labels(label_names: list[str], batch: dict[str, Any]) -> list[Any]:
    groups = ["input_ids", "attention_mask", "position_ids"], label_names
    found = (tuple(batch[name] for name in names if name in batch) for names in groups)
    return [parts[0] if len(parts) == 1 else parts or None for parts in found]

"""Every place where we patch a trainer or its library, and the check that those places are still there."""

import inspect
import logging
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from paddle_ucx.errors import TrainerError
from paddle_ucx.integrations.adapter import Trainer, TrainerAdapter
from paddle_ucx.integrations.paddleformers import PaddleFormers
from paddle_ucx.integrations.paddlenlp import PaddleNLP
from paddle_ucx.integrations.training_loop import LoopArguments

ADAPTERS: tuple[TrainerAdapter, ...] = (PaddleNLP(), PaddleFormers())

_log = logging.getLogger("paddle_ucx")


class HookPoint(NamedTuple):
    """An attribute of a library's object that we replace, or whose code we rely on."""

    name: str
    patched: Literal["for good", "in train", "in a save", "in a load", "in fast_loading", "never"]
    reason: str
    parameters: str | None = None  # its first ones, in order; None if `attach` does not check it
    uses: str = ""  # names that its code must have


_EVENT = "args state control"

# By the owner's path, within the library unless it is Paddle's. A class stands for the trainer's object.
HOOK_POINTS = {
    "trainer.trainer.Trainer": (
        HookPoint(
            "train",
            "for good",
            "Chooses and checks the checkpoint, and installs the patches that last for the call",
            "resume_from_checkpoint",
            "_inner_training_loop _load_optimizer_and_scheduler",
        ),
        HookPoint(
            "save_model",
            "for good",
            "Commits the final model. Also on the class while an override runs, to commit within `super()`",
            "output_dir",
            "is_in_train",
        ),
        HookPoint(
            "_save_checkpoint",
            "for good",
            "Commits the checkpoint, and tells `save_model` that it writes a checkpoint's weights",
            "model",
            "PREFIX_CHECKPOINT_DIR output_dir _rotate_checkpoints",
        ),
        HookPoint(
            "_wrap_model",
            "for good",
            "In a pipeline, chooses our DualPipeV. At a resume, keeps stage 3 from allocating whole weights. "
            "After a failed load, returns the first call's result",
            "model",
            "fleet distributed_model",
        ),
        HookPoint(
            "evaluation_loop",
            "for good",
            "The same for an evaluation before training",
            "",
            "fleet distributed_model",
        ),
        HookPoint(
            "create_optimizer",
            "for good",
            "In a pipeline, sees the plain model's names, by which it spares parameters from weight decay",
            "",
        ),
        HookPoint(
            "_inner_training_loop",
            "in train",
            "Runs as a fresh loop from the data position. Also on the class that an override calls",
            " ".join(LoopArguments._fields),
            "_load_rng_state _maybe_log_save_evaluate should_skip_data "
            "on_train_begin on_epoch_begin on_epoch_end on_step_begin on_step_end",
        ),
        HookPoint(
            "_maybe_log_save_evaluate",
            "in train",
            "Gets the true epoch, which a resumed loop counts from 0. After SIGTERM, saves and exits",
            "tr_loss model epoch ignore_keys_for_eval",
            "_save_checkpoint on_save",
        ),
        HookPoint(
            "get_train_dataloader", "in train", "Tells a resumed run's length before its schedule is built"
        ),
        HookPoint(
            "create_optimizer_and_scheduler",
            "in train",
            "Gets the steps that a run counted in epochs has after a change of its batch size",
            "num_training_steps",
        ),
        HookPoint("dp_group", "in a save", "All replicas must join PaddleFormers' save of a flex_checkpoint"),
        HookPoint("evaluate", "in train", "Waits for the thread that reads ahead, and can be interrupted"),
        HookPoint("_load_rng_state", "in train", "Restores the RNG state once, from our file", "checkpoint"),
        HookPoint(
            "_load_from_checkpoint",
            "in train",
            "Sends any format to our loader, or notices pickled weights that the library skips",
            "resume_from_checkpoint",
            "load_unified_checkpoint",
        ),
        HookPoint(
            "_load_from_peft_checkpoint",
            "in train",
            "The same for an adapter, and loads what the library misses",
            "resume_from_checkpoint",
            "_set_state_dict_in_model",
        ),
        HookPoint("_set_state_dict_in_model", "in train", "Notes which weights a pickle has", "state_dict"),
        HookPoint(
            "_load_optimizer_and_scheduler",
            "in train",
            "Sends any format to our loader, and compares the job with the saved one",
            "checkpoint",
            "load_unified_optimizer set_state_dict",
        ),
        HookPoint("_load_flex_checkpoint", "in train", "Reads with our loader, or checks the library's load"),
        HookPoint("is_unified_checkpoint", "in a load", "Says yes, so that the library asks its handler"),
        HookPoint("unified_checkpoint_handler", "in a load", "Is ours, for a checkpoint in another format"),
        HookPoint("_sorted_checkpoints", "in train", "Hides the folders that rotation must not delete"),
        HookPoint(
            "_rotate_checkpoints", "in a save", "Rotates only after the commit", "", "_sorted_checkpoints"
        ),
        HookPoint(
            "__getattribute__",
            "for good",
            "Under paddle-ucx run, attaches each trainer; with `train`, on the class",
        ),
        HookPoint("training_step", "in train", "Under paddle-ucx run, stops a loop that has not resumed"),
        HookPoint("is_in_train", "in a save", "Keeps the final model from being written in the background"),
        HookPoint(
            "training_pipeline_step",
            "never",
            "Keeps the pending micro-batches in `_pp_data_buffer`, which we save and set",
            "model inputs",
            "_pp_data_buffer forward_backward_pipeline",
        ),
    ),
    "trainer.trainer_callback.CallbackHandler": (
        HookPoint(
            "callbacks", "in train", "Gains one that ends saves in flight and loads the best checkpoint"
        ),
        HookPoint(
            "on_train_begin", "in train", "Shows the callbacks the restored state and their loader", _EVENT
        ),
        HookPoint(
            "call_event", "in train", "Notes which callback stops training; saves at a late SIGTERM", "event"
        ),
        HookPoint("train_dataloader", "in train", "Is the trainer's loader again, not the one of the loop"),
        HookPoint("on_epoch_begin", "in train", "Restores the RNG state at an epoch's boundary", _EVENT),
        HookPoint(
            "on_epoch_end", "in train", "Keeps a replayed epoch from being evaluated and saved", _EVENT
        ),
        HookPoint("on_step_begin", "in train", "Checks that a resume got the batch that it meant", _EVENT),
        HookPoint(
            "on_step_end", "in train", "Corrects `state.epoch`; notes the pending micro-batches", _EVENT
        ),
        HookPoint("on_substep_end", "in train", "After SIGTERM, gives up a step that is long", _EVENT),
        HookPoint("on_prediction_step", "in train", "After SIGTERM, leaves the evaluation", _EVENT),
        HookPoint(
            "on_save", "in train", "Adds a callback's files to the manifest, even if it raises", _EVENT
        ),
    ),
    "trainer.trainer_utils": (
        HookPoint(
            "get_last_checkpoint",
            "for good",
            "Under paddle-ucx run, finds no unfinished save; also where it is imported",
        ),
    ),
    "paddle.distributed.launch.controllers.controller.ControllerBase": (
        HookPoint("signal_handler", "for good", "Under paddle-ucx run, ignores a second SIGTERM"),
    ),
    "trainer.training_args.TrainingArguments": (
        *(
            HookPoint(
                name, "for good", "Under paddle-ucx run, lets a script accept the files of its earlier start"
            )
            for name in ("__post_init__", "overwrite_output_dir", "_ucx_claimed_output_dir")
        ),
        *(
            HookPoint(name, "in train", "Under paddle-ucx run, holds only for a run's first start")
            for name in ("resume_from_checkpoint", "ignore_load_lr_and_optim", "ignore_data_skip")
        ),
        *(
            HookPoint(
                name,
                "for good",
                "Names a working folder in place of a URL, or in train of a mount that cannot rename. "
                "Under paddle-ucx run, is a subfolder for each later call of `train`",
            )
            for name in ("output_dir", "output_signal_dir", "logging_dir")
        ),
        HookPoint("save_on_each_node", "in train", "Is off, since we copy each file to a second node"),
        *(
            HookPoint(name, "in a load", "Makes the library ask its handler for a checkpoint in any format")
            for name in (
                "unified_checkpoint",
                "load_checkpoint_format",
                "save_checkpoint_format",
            )
        ),
        HookPoint(
            "gradient_accumulation_steps",
            "in train",
            "Is lower for an epoch's last step, once sizes have changed",
        ),
        HookPoint(
            "unified_checkpoint_config",
            "in train",
            "Loses `skip_save_model_weight` if weights are frozen, since those have no master weights",
        ),
    ),
    "trainer.unified_checkpoint.unified_checkpoint.UnifiedCheckpointHandler": (
        HookPoint(
            "load_unified_checkpoint",
            "in train",
            "Reads with our loader, or checks the files for the library's",
            "model resume_from_checkpoint",
        ),
        HookPoint(
            "load_unified_optimizer",
            "in train",
            "The same for the optimizer's state",
            "model optimizer resume_from_checkpoint",
            "infohub MAX_QUANTIZATION_TIMES",
        ),
    ),
    "trainer.unified_checkpoint.async_handler.AsyncCheckpointHandler": (
        HookPoint(
            "_file_save_async_or_sync",
            "in a save",
            "Notes what each file holds and who writes it, or gives its tensors to a background save",
            "state_dict path signal_path is_sync state_dict_type",
            "_shared_save_model_flag _shared_save_optimizer_flag _shared_save_master_weight_flag "
            "_process_model_weight",
        ),
        *(
            HookPoint(f"_process_{kind}", "for good", "Is cleared once we have stopped a failed run's writer")
            for kind in ("model_weight", "optimizer_weight", "master_weight")
        ),
    ),
    "trainer.unified_checkpoint.load_save_single_card": (
        HookPoint("save_file_sync", "in a save", "Gives one process's tensors to a background save"),
    ),
    "trainer.utils.async_save.AsyncSaver": (
        HookPoint("run", "in a save", "The same for a pickled optimizer"),
        HookPoint("pool", "for good", "Is started again in `train`, so that its worker outlives SIGTERM"),
    ),
    "paddle.nn.Layer": (
        HookPoint("state_dict", "in a save", "Numbers a model's experts globally, for the unified format"),
        HookPoint("sharded_state_dict", "in a save", "The same, and corrects shards that it calls whole"),
    ),
    "paddle": (
        HookPoint("save", "in a save", "Notes a pickle's tensors, or gives them to a background save"),
    ),
    "paddle.distributed": (
        HookPoint("load_state_dict", "in a load", "Reads with our loader, also in fast_loading"),
    ),
    "paddle.optimizer.Optimizer": (
        HookPoint(
            "set_state_dict", "in a load", "Does nothing after our loader, and needs no scheduler's state"
        ),
        HookPoint(
            "sharded_state_dict",
            "in a save",
            "Is empty, also in a load, if we store all of the optimizer's state",
        ),
    ),
    "paddle.optimizer.lr.LRScheduler": (
        HookPoint(
            "set_state_dict", "in a load", "Only notes the saved state, since the schedule may be another"
        ),
    ),
    "paddle.distributed.fleet": (
        HookPoint("distributed_model", "in a load", "Gives our DualPipeV, while the trainer wraps its model"),
    ),
    "paddle.distributed.fleet.meta_parallel.PipelineParallel": (
        HookPoint(
            "_prepare_pipeline_inputs_func",
            "for good",
            "PaddleNLP sets it for `train` and not for `evaluate`",
        ),
    ),
    "transformers.model_utils": (
        HookPoint("load_state_dict", "in fast_loading", "Reads with our loader, also where it is imported"),
        HookPoint(
            "_load_state_dict_into_model", "in fast_loading", "Reads PaddleNLP's weights into the model"
        ),
    ),
    "transformers.model_utils.PretrainedModel": (
        HookPoint("from_pretrained", "in fast_loading", "Ties the hooks below to one call; all on the class"),
        HookPoint(
            "_resolve_model_file_path",
            "in fast_loading",
            "Notes the file, and puts off its reading. In use_dualpipev, adds the other stages' files",
        ),
        HookPoint("convert", "in fast_loading", "Works out PaddleNLP's conversion, and reads nothing yet"),
        HookPoint("convert_fuse_and_split", "in fast_loading", "Leaves weights alone that we have fused"),
        HookPoint("_load_pretrained_model", "in fast_loading", "Gets our plan; refuses a load of nothing"),
    ),
    "transformers.auto.modeling._BaseAutoModelClass": (
        HookPoint("_from_pretrained", "in fast_loading", "Gets a local folder that stands in for a URL"),
    ),
    "transformers.auto.configuration.AutoConfig": (
        HookPoint("from_pretrained", "in fast_loading", "The same"),
    ),
    "transformers.configuration_utils.PretrainedConfig": (
        HookPoint("from_pretrained", "in fast_loading", "The same"),
    ),
    # The models of LoRA, VeRA, LoKr, prefix tuning and ReFT.
    "peft": (
        HookPoint(
            "from_pretrained", "in a load", "Notices weights left untrained; in fast_loading on the class"
        ),
        HookPoint("set_state_dict", "in fast_loading", "Notes which weights a pickle has; on the class"),
        HookPoint("get_trainable_state_dict", "in a save", "Gains the frozen weights that have changed"),
        HookPoint("can_generate", "in a save", "The unified writer calls it, and a prefix model has none"),
        *(
            HookPoint(f"{kind}_config", "in a save", "Names the frozen weights that the adapter's file holds")
            for kind in PaddleNLP.adapter_kinds
        ),
    ),
}


def adapter_for(trainer: Trainer) -> TrainerAdapter:
    """The adapter of the trainer's library, once that has passed the check of the hook points."""
    classes = {f"{kind.__module__}.{kind.__name__}" for kind in type(trainer).__mro__}
    for adapter in ADAPTERS:
        if f"{adapter.package}.trainer.trainer.Trainer" in classes:
            _check_library(adapter, trainer)
            return adapter
    raise TrainerError(
        "trainer",
        f"a {type(trainer).__name__} is no Trainer of PaddleNLP or PaddleFormers",
        "Pass the trainer object; in a loop of your own, use ucx.save and ucx.resume",
    )


def bind_arguments(
    method: Callable[..., Any], arguments: tuple[Any, ...], named: dict[str, Any]
) -> dict[str, Any]:
    """A call's arguments by name, with the defaults."""
    call = inspect.signature(method).bind(*arguments, **named)
    call.apply_defaults()
    return call.arguments


def position_of(name: str, method: Callable[..., Any], arguments: tuple[Any, ...]) -> int:
    """Where `name` is among the positional arguments, counted from 1, or 0. With *args it is the first."""
    parameters = list(inspect.signature(method).parameters)
    position = parameters.index(name) + 1 if name in parameters else 1
    takes_it = name in parameters or inspect.getfullargspec(method).varargs
    return position if takes_it and position <= len(arguments) else 0


def _check_library(adapter: TrainerAdapter, trainer: Trainer) -> None:
    for owner, points in HOOK_POINTS.items():
        module, _, class_name = owner.rpartition(".")
        for point in points:
            if not _is_intact(adapter, module, class_name, point):
                raise adapter.moved(f"{class_name}.{point.name}")
    if not hasattr(trainer, "callback_handler"):
        raise TrainerError("trainer", "it has no model", "Attach after Trainer.__init__ has run with one")
    try:
        for read_options in adapter.splits_parameters, adapter.why_own_saves, adapter.load_format:
            read_options(trainer.args)
        _ = adapter.state_file
    except AttributeError as error:
        raise adapter.moved(repr(error.name)) from None
    if adapter.version != adapter.tested_version:
        _log.warning(
            "%s %s is untested. Its hook points are as in %s.",
            adapter.package,
            adapter.version,
            adapter.tested_version,
        )


def _is_intact(adapter: TrainerAdapter, module: str, class_name: str, point: HookPoint) -> bool:
    if point.parameters is None:
        return True
    try:
        method = inspect.unwrap(getattr(getattr(adapter.module(module), class_name), point.name))
        names = method.__code__.co_names
    except (AttributeError, ImportError):
        return False
    expected, parameters = point.parameters.split(), list(inspect.signature(method).parameters)[1:]
    return parameters[: len(expected)] == expected and set(point.uses.split()) <= set(names)

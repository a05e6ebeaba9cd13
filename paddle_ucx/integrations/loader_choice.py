"""When a library's own loader has to read a trainer's checkpoint. Each function gives one rank's reason."""

import re

from paddle_ucx.backend import adapters, conventions, layers, optimizers, ranks, tensors
from paddle_ucx.checkpoint.formats.part_names import index_name
from paddle_ucx.errors import CheckpointError, UnmergeableError, some_of
from paddle_ucx.integrations import unified_files
from paddle_ucx.integrations.attachment import Attachment
from paddle_ucx.integrations.unified_files import OPTIMIZER_PARTS, WEIGHT_PARTS
from paddle_ucx.state import state_dict
from paddle_ucx.state.checkpoint_reader import CheckpointReader

_STAGES_PICKLE = re.compile(r".*[._]pp\d+.*\.pdparams")


def why_upstream(attachment: Attachment, checkpoint: CheckpointReader) -> str | None:
    """Why our loader cannot fill this model, if it cannot."""
    trainer, adapter, _, geometry = attachment
    model = layers.without_parallelism(trainer.model)
    if adapters.kind_of(model) not in (None, "lora"):
        return f"the model is a {type(model).__name__}"
    if adapters.kind_of(model) and (model.lora_config.loraga or model.quantized):
        return "LoRA-GA or quantized LoRA is on"
    if reason := adapter.why_own_loads(trainer):
        return reason
    inner = layers.unwrapped(model)
    # Of the library's loaders, only that of pickles calls it.
    is_pickled = checkpoint.formats.get("model") == "pickle"
    if is_pickled and conventions.overrides(inner, "set_state_dict"):
        return "the model has a set_state_dict of its own"
    if trainer.model_wrapped is not trainer.model and any(
        option.value == "offload" for option in trainer.args.sharding
    ):
        return "sharding has offloaded the master weights"
    state = layers.state_of(inner)
    if layers.copies_in(inner, state):
        return "the model's state_dict makes copies"
    if any(map(tensors.is_gathered, filter(tensors.is_tensor, state.values()))):
        return "sharding stage 3 holds gathered copies of them"
    describes_itself = checkpoint.formats.get("model") == "flex" and hasattr(model, "sharded_state_dict")
    if describes_itself and (reason := geometry.why_not_flex()):
        return reason
    return _why_not_global(checkpoint, WEIGHT_PARTS, attachment)


def why_upstream_optimizer(attachment: Attachment, checkpoint: CheckpointReader) -> str | None:
    """What else keeps it from filling the optimizer."""
    model, optimizer = attachment.trainer.model, attachment.trainer.optimizer
    index, has_table = unified_files.optimizer_index(checkpoint), checkpoint.has_table("optimizer")
    if index.get("optim_shard_num", 1) > 1 and not has_table:
        return "optim_shard_num is set"
    try:
        state_dict.checked_optimizer(optimizer)
        state_dict.keys_by_parameter(state_dict.weights_of(model), optimizers.parameters(optimizer))
    except CheckpointError as error:
        return f"of the optimizer, {error.cause}"
    return _why_not_global(checkpoint, OPTIMIZER_PARTS, attachment)


def library_can_read(attachment: Attachment, checkpoint: CheckpointReader) -> bool:
    """Whether the checkpoint is in a format that the trainer is set to load."""
    args, is_flex = attachment.trainer.args, "flex" in checkpoint.formats.values()
    kind = attachment.adapter.load_format(args)
    if kind == "flex_checkpoint":
        return is_flex or bool(args.load_from_hf)
    return "pickle" in checkpoint.formats.values() or not (
        is_flex or (_is_unified(checkpoint) and kind == "pickles")
    )


def _cuts(topology: ranks.Topology) -> dict[str, int]:
    return {axis: size for axis, size in topology if axis != "data"}


def _is_unified(checkpoint: CheckpointReader) -> bool:
    return any(index_name(part) in checkpoint.names for part in checkpoint.parts)


def _why_not_global(
    checkpoint: CheckpointReader, parts: tuple[str, ...], attachment: Attachment
) -> str | None:
    """The files of ranks that nothing joins fit the layout that wrote them, where the library finds them."""
    if parts == WEIGHT_PARTS and not {*parts, "master_weights"} & {*checkpoint.parts}:
        return "it has no weights under a standard name"
    for name in filter(checkpoint.parts.__contains__, parts):
        if (
            checkpoint.formats.get(name) == "safetensors"
            and _is_unified(checkpoint)
            and not checkpoint.has_table(name)
        ):
            continue  # the plan tells, and the library is then ready to take over
        try:
            part = checkpoint.part(name)
        except UnmergeableError as error:
            if checkpoint.rank_state and _cuts(checkpoint.rank_state.topology) != _cuts(ranks.topology()):
                raise
            return error.cause
        if ranks.is_pipeline() and any(_STAGES_PICKLE.fullmatch(file.path.name) for file in part.files):
            return "each stage has saved its tensors under keys of its own"
        declarable = part.undeclared if attachment.geometry.of_model else ()
        if checkpoint.has_same_layout and (apart := [key for key in part.per_rank if key not in declarable]):
            return f"{some_of(apart, 3)} were saved for each rank apart"
    return None

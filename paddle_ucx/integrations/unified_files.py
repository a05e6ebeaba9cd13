"""When a library's own loader has to read a unified checkpoint, and the checks before it does."""

from typing import Any, TypedDict, cast

from paddle_ucx._util import jsontext
from paddle_ucx.backend import layers, optimizers, ranks
from paddle_ucx.backend.protocols import Layer
from paddle_ucx.checkpoint import manifest
from paddle_ucx.checkpoint.formats.detect import index_name
from paddle_ucx.checkpoint.matching import is_known_format, unknown_format
from paddle_ucx.errors import CheckpointError, some_of
from paddle_ucx.integrations.adapter import TrainerAdapter, TrainingArguments
from paddle_ucx.state import state_dict
from paddle_ucx.state.checkpoint_reader import CheckpointReader

WEIGHT_PARTS = ("model", "peft_model")
OPTIMIZER_PARTS = ("optimizer", "master_weights")


class OptimizerIndex(TypedDict, total=False):
    """The fields of `optimizer.safetensors.index.json` that decide how it is loaded."""

    weight_map: dict[str, str]
    optim_shard_num: int
    ckpt_quant_stage: str
    quant_ckpt_resume_times: int


def optimizer_index(checkpoint: CheckpointReader) -> OptimizerIndex:
    """Empty if it cannot be parsed. Opening the part then gives the error."""
    if index_name("optimizer") not in checkpoint.names:
        return {}
    try:
        text = manifest.read_small_file(checkpoint.folder / index_name("optimizer"), checkpoint.manifest)
        return cast(OptimizerIndex, jsontext.parse_file(text))
    except ValueError:
        return {}


def why_upstream(wrapped: Layer, args: TrainingArguments) -> str | None:
    """Why our loader cannot fill this model, if it cannot."""
    model = layers.without_parallelism(wrapped)
    classes = {kind.__name__ for kind in type(model).__mro__}
    if not classes & {"PretrainedModel", "LoRAModel"}:
        return f"the model is a {type(model).__name__}"
    if "LoRAModel" in classes and (model.lora_config.loraga or model.quantized):
        return "LoRA-GA or quantized LoRA is on"
    if args.use_expert_parallel:
        return "use_expert_parallel is on"
    if {option.value for option in args.sharding} - {"stage1"}:
        return "sharding is past stage 1"
    inner = layers.unwrapped(model)
    return "the model's state_dict makes copies" if layers.copies_in(inner, layers.state_of(inner)) else None


def why_upstream_optimizer(
    call: dict[str, Any], index: OptimizerIndex, args: TrainingArguments, adapter: TrainerAdapter
) -> str | None:
    """`call` has the arguments of `load_unified_optimizer`."""
    model, optimizer = call["model"], call["optimizer"]
    if reason := why_upstream(model, args):
        return reason
    if adapter.splits_parameters(args):
        return "split_param is on"
    if call.get("offload") or index.get("optim_shard_num", 1) > 1:
        return "tensorwise_offload_optimizer or optim_shard_num is set"
    try:
        state_dict.checked_optimizer(optimizer)
        state_dict.keys_by_parameter(state_dict.weights_of(model), optimizers.parameters(optimizer))
    except CheckpointError as error:
        return f"of the optimizer, {error.cause}"
    return None


def prepare_upstream(checkpoint: CheckpointReader, parts: tuple[str, ...], call: dict[str, Any]) -> None:
    """Refuse what the library's loader would silently misread, and set the files' layout in its `call`."""
    for name in set(parts) & set(checkpoint.parts):
        if name in OPTIMIZER_PARTS and "weight_map" not in optimizer_index(checkpoint):
            continue
        part = checkpoint.part(name)
        if part.second_copies:
            raise CheckpointError(
                checkpoint.folder,
                f"several files hold {some_of(part.second_copies)}, and the trainer's own loader, "
                "which this job needs, ignores the index",
                "Remove the stale copies, or load the model with ucx.load_into and save it again",
            )
        if ranks.world_size() == 1 and len(part.files) > 1:
            raise CheckpointError(
                checkpoint.folder,
                f"in one process the trainer's own loader would read only the first of its {name} files",
                "Resume it on several ranks",
            )
        for tensor in part.tensors.values():
            if not is_known_format(tensor.format) and len(tensor.shape) == 2:
                raise unknown_format(tensor, "Load the model with ucx.load_into and transpose=")
        layouts = {file.format for file in part.files}
        if "convert_from_hf" in call and layouts in ({"pt"}, {"np"}):
            call["convert_from_hf"] = layouts == {"pt"}

"""The checks before a library's own loader reads a unified checkpoint."""

from typing import Any, NoReturn, TypedDict, cast

from paddle_ucx._util import jsontext
from paddle_ucx.backend import ranks
from paddle_ucx.checkpoint import manifest
from paddle_ucx.checkpoint.formats.part_names import index_name
from paddle_ucx.checkpoint.matching import is_known_format, unknown_format
from paddle_ucx.errors import CheckpointError, some_of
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


def refuse(model: object, resume_from_checkpoint: str = "", convert_from_hf: bool = False) -> NoReturn:
    """Stands in for the library's unified loader in a trainer that is set to another format."""
    cause = "only the library's unified loader can read it, and the trainer loads another format"
    raise CheckpointError(resume_from_checkpoint, cause, "Set it to that one")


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

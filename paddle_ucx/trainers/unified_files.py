"""A unified checkpoint's files, examined before a library's own loader reads them."""

from typing import Any

from paddle_ucx import jsontext
from paddle_ucx.backend import ranks
from paddle_ucx.checkpoint import manifest
from paddle_ucx.checkpoint.locate import index_name
from paddle_ucx.checkpoint.matching import is_known_format, unknown_format
from paddle_ucx.errors import CheckpointError, some_of
from paddle_ucx.training.source import Source

OPTIMIZER_PARTS = ("optimizer", "master_weights")


def prepare_for_library(source: Source, parts: tuple[str, ...], call: dict[str, Any]) -> None:
    """Refuse what its loader would read wrongly, and set the layout in the `call` of it."""
    for name in set(parts) & set(source.parts):
        if name in OPTIMIZER_PARTS and "weight_map" not in optimizer_index(source):
            continue
        part = source.part(name)
        shards = part.shards
        if part.second_copies:
            raise CheckpointError(
                source.folder,
                f"several files hold {some_of(part.second_copies)}, and the trainer's own loader, "
                "which this job needs, does not ask the index",
                "Remove the stale copies, or load the model with ucx.load_into and save it again",
            )
        if ranks.world_size() == 1 and len(shards) > 1:
            raise CheckpointError(
                source.folder,
                f"in one process the stock loader would read only the first of its {name} shards",
                "Resume it on several ranks",
            )
        layouts = {shard.format for shard in shards}
        for tensor in part.tensors.values():
            if not is_known_format(tensor.shard.format) and len(tensor.shape) == 2:
                raise unknown_format(tensor, "Load the model with ucx.load_into and transpose=")
        if "convert_from_hf" in call and layouts in ({"pt"}, {"np"}):
            call["convert_from_hf"] = layouts == {"pt"}


def optimizer_index(source: Source) -> dict[str, Any]:
    """Empty if it cannot be parsed, which opening the part explains."""
    if index_name("optimizer") not in source.names:
        return {}
    try:
        text = manifest.read_small_file(source.folder / index_name("optimizer"), source.listing)
        return jsontext.parse_object(jsontext.as_utf8(text))
    except ValueError:
        return {}

"""Our stand-in for `paddle.distributed.load_state_dict`, through which PaddleFormers loads by default."""

import re
from contextlib import suppress
from pathlib import Path

from paddle_ucx import storage
from paddle_ucx.backend.flex import LoadCall
from paddle_ucx.checkpoint import filenames
from paddle_ucx.checkpoint.formats.detect import locate
from paddle_ucx.checkpoint.formats.dispatch import read_part
from paddle_ucx.checkpoint.formats.part_names import FLEX_DATA, FLEX_METADATA, index_name
from paddle_ucx.checkpoint.formats.safetensors import PADDLE_FORMATS
from paddle_ucx.checkpoint.matching import Match, is_known_format
from paddle_ucx.checkpoint.metadata import CheckpointMetadata, StoredTensor
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import CheckpointError, RankLostError, UnknownSplitError, some_of
from paddle_ucx.integrations import pretrained_files
from paddle_ucx.integrations.pretrained_call import LoadLog, current_call
from paddle_ucx.integrations.sharded_load import AoaConfig, plan_sharded, write_sharded

_TASK = "fast_loading"
# With these, the order of a fused weight's columns depends on the number of its shards.
_REORDERING = re.compile(r"->\s*(?P<key>[^\s,]+)\s*,(?P<options>\s*fused_(ffn|qkv_old)\b.*)")


def load_state_dict(log: LoadLog, call: LoadCall) -> bool:
    """Whether it has loaded. If not, it has checked the folder for Paddle's loader."""
    log.count += 1
    try:
        if not call.on_all_ranks:
            raise UnknownSplitError(call.folder, "only some of the ranks load it", "")
        source, matched = _plan(call)
    except UnknownSplitError as error:
        log.left_to_library(call.folder, error.cause)
        pretrained_files.check_folder(call.folder, call.on_all_ranks)
        return False
    write_sharded(matched, source)
    return True


def _plan(call: LoadCall) -> tuple[CheckpointMetadata, Match]:
    pretrained, coordinator = current_call(), current_coordinator()
    weights = pretrained.weights if pretrained else None
    coordinator.barrier(_TASK)  # another rank may still be saving
    if weights is None or weights.parent != call.folder:
        _require_shared(call.folder)
        source = coordinator.run(_TASK, lambda: _open_folder(call))
        return source, plan_sharded(call.state_dict, source, call.aoa_config)
    source = coordinator.run(_TASK, lambda: _open_weights(weights))
    formats = {tensor.format for tensor in source.tensors.values()}
    if source.name != "model" or not formats.issubset(PADDLE_FORMATS):
        return source, plan_sharded(call.state_dict, source, call.aoa_config)
    # The model's statements are for PyTorch's layout, and would transpose these weights.
    try:
        return source, plan_sharded(call.state_dict, source, _without_conversion(call.aoa_config, source))
    except (RankLostError, UnknownSplitError):
        raise
    except CheckpointError:
        with suppress(CheckpointError):  # whatever wrote the files may have declared only NumPy's arrays
            return source, plan_sharded(call.state_dict, source, call.aoa_config)
        raise


def _without_conversion(aoa_config: AoaConfig | None, source: CheckpointMetadata) -> AoaConfig:
    """Of a model's statements, what applies to its own tensors too."""
    matches = filter(None, map(_REORDERING.search, (aoa_config or {}).get("aoa_statements", ())))
    statements = [
        f"{match['key']} -> {match['key']},{match['options']}"
        for match in matches
        if "$" in match["key"] or match["key"] in source.tensors
    ]
    return {"aoa_statements": list(dict.fromkeys(statements))}


def _open_weights(weights: Path) -> CheckpointMetadata:
    """For `from_pretrained`, which has chosen among the folder's variants and passes on only the folder."""
    if weights.name.startswith("pytorch_model"):
        raise UnknownSplitError(weights, "it is a pickle of PyTorch's", "")
    source = pretrained_files.open_weights(weights)
    if unknown := [tensor for tensor in source.tensors.values() if not is_known_format(tensor.format)]:
        raise UnknownSplitError(weights, f"its format is {unknown[0].format!r}", "")
    return source


def _require_shared(folder: Path) -> None:
    """Where each host has only the files that it wrote, Paddle's loader sends the tensors between them."""
    coordinator = current_coordinator()
    names = coordinator.run(_TASK, lambda: sorted(storage.names_in(folder)))
    listings, _ = coordinator.gather_unique(_TASK, list(filter(FLEX_DATA.fullmatch, names)), len)
    if listings > 1:
        raise UnknownSplitError(folder, "the ranks see different files in it", "")


def _open_folder(call: LoadCall) -> CheckpointMetadata:
    """For a program's own call, which may ask for a tensor of any file."""
    folder, names = call.folder, storage.names_in(call.folder)
    if metadata := [name for name in names if name.endswith(".metadata") and name != filenames.LOADERS_CACHE]:
        chosen = [name for name in metadata if call.unique_id is None or name == f"{call.unique_id}.metadata"]
        if len(chosen) != 1 or not FLEX_METADATA.fullmatch(chosen[0]):
            raise UnknownSplitError(folder, f"its metadata is {some_of(metadata)}", "")
        location = locate(folder / chosen[0], "model")
        return pretrained_files.with_warnings_logged(read_part(location, as_stored=True))
    if not call.safetensors:
        raise UnknownSplitError(folder, "it has no .metadata file", "")
    indexes = [name for name in map(index_name, ("model", "peft_model")) if name in names]
    indexed = [read_part(locate(folder / name, "model"), as_stored=True) for name in indexes]
    listed = {file.path.name for part in indexed for file in part.files}
    others = [name for name in names if name.endswith(".safetensors") and name not in listed]
    parts = [read_part(locate(folder / name, "model"), as_stored=True) for name in others]
    files = [file for part in (*indexed, *parts) for file in part.files]
    decided = _joined(indexed, {})
    return CheckpointMetadata("model", folder, files, _joined(parts, decided) | decided)


def _joined(parts: list[CheckpointMetadata], decided: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for part in parts:
        if copies := [key for key in part.tensors if key in tensors and key not in decided]:
            raise CheckpointError(
                part.path,
                f"it has a second copy of {some_of(copies)}, and no index says which is the right one",
                "Move the stale file out of the folder",
            )
        tensors |= part.tensors
    return tensors

"""PaddleNLP's `from_pretrained`, worked out on views of the files and then read into the model in place.

The library's own functions rename, transpose, fuse and split the views, so no model's rule is repeated.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from paddle_ucx import storage
from paddle_ucx.backend import conventions, places
from paddle_ucx.backend.protocols import Layer, Tensor
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint import casts
from paddle_ucx.checkpoint.formats.safetensors import PADDLE_FORMATS
from paddle_ucx.checkpoint.io.threads import thread_count
from paddle_ucx.checkpoint.load import allocate, gc_paused, write_matched
from paddle_ucx.checkpoint.metadata import CheckpointMetadata
from paddle_ucx.errors import CheckpointError, UnavailableError, UnknownSplitError
from paddle_ucx.integrations import pretrained_files
from paddle_ucx.integrations.pretrained_call import LoadLog, PretrainedCall, Resolved, Unread, current_call
from paddle_ucx.integrations.stored_views import StoredView, have_one_shape, match_views, memory_of

Views = dict[str, StoredView]


class _Placeholder(NamedTuple):
    """A view in a state dict of the library's, which compares its shape with a tensor's list."""

    view: StoredView
    shape: list[int]


class _UnreadState(dict[str, _Placeholder]):
    """A state dict that is fused and split already, and still lies in its files."""

    def __init__(self, source: CheckpointMetadata, views: Views) -> None:
        super().__init__({key: _Placeholder(view, list(view.shape)) for key, view in views.items()})
        self.source = source


def put_off_reading(
    log: LoadLog, call: PretrainedCall, resolved: Resolved, given: Mapping[str, Any]
) -> Resolved:
    """For weights in Paddle's layout. What it passes over is read file by file, into new tensors."""
    weights = Path(resolved.file)
    files = list(map(Path, resolved.files or [resolved.file]))
    if (
        call.options.get("state_dict") is not None
        or given["config"].quantization_config.is_weight_quantize()
        or (given["convert_from_torch"] and ".pdparams" not in weights.name)
        or pretrained_files.is_of_one_rank(weights)
        # A host may have only the files of its pipeline stages.
        or not all(file.parent == weights.parent and storage.exists(file) for file in files)
    ):
        return resolved
    with suppress(UnavailableError):
        source = pretrained_files.open_weights(weights)
        if all(file.format in (None, *PADDLE_FORMATS) and not file.other_keys for file in source.files):
            call.unread = Unread(source, _whole(source), is_converted=False)
        elif any(file.format == "pt" for file in source.files):  # which the library would call corrupted
            log.left_to_library(weights, pretrained_files.NEEDS_CONVERSION)
    if call.unread is None or resolved.is_sharded:
        return resolved
    # The library reads a single file before it builds the model, and a list of files afterwards.
    keys = list(call.unread.views)
    index = {"all_checkpoint_keys": keys, "file_map": {weights.name: keys}}
    return Resolved(resolved.file, [resolved.file], index, is_sharded=True)


def convert(log: LoadLog, upstream: Any, weight_file: str, config: Any, cache_dir: str) -> object:
    """In `from_pretrained` it reads nothing, since there is no model yet, and writes no converted copy."""
    call, path = current_call(), Path(weight_file)
    if call is None or call.weights != path:
        return upstream(weight_file, config, cache_dir)
    log.count += 1
    try:
        if ".safetensors" not in path.name:
            raise UnknownSplitError(path, "it is a pickle of PyTorch's", "")
        if config.quantization_config.is_weight_quantize():
            raise UnknownSplitError(path, "the weights are to be quantized", "")
        source, mappings = pretrained_files.open_weights(path), upstream.__self__._get_name_mappings(config)
        call.unread = Unread(source, _on_views(source, _renamed, mappings, _whole(source)), is_converted=True)
    except UnknownSplitError as error:
        log.left_to_library(path, error.cause)
        pretrained_files.check_folder(path.parent, on_all_ranks=False)
        return upstream(weight_file, config, cache_dir)
    return {}


def state_arguments(log: LoadLog, unread: Unread, model: Any, config: Any) -> dict[str, object]:
    """Those of `_load_pretrained_model` that bring it the weights. With none, it opens the files itself."""
    state: Mapping[str, object] | None = None
    models = model, getattr(model, model.base_model_prefix, model)
    if not any(conventions.overrides(layer, "set_state_dict", "state_dict") for layer in models):
        with suppress(UnknownSplitError):
            views = _on_views(unread.source, _as_held, type(model), config, dict(unread.views))
            state = _UnreadState(unread.source, views)
    if state is None and not unread.is_converted:
        return {}
    log.count += 1
    state = _as_new_tensors(unread) if state is None else state
    return {"state_dict": state, "loaded_keys": list(state), "sharded_metadata": None}


def convert_fuse_and_split(
    upstream: Callable[..., object], config: Any, state_dict: object, *more: object, **named: object
) -> object:
    is_done = isinstance(state_dict, _UnreadState)
    return (state_dict, {}) if is_done else upstream(config, state_dict, *more, **named)


def load_into_model(
    upstream: Callable[..., object], model_to_load: Layer, state_dict: object, start_prefix: str
) -> object:
    if not isinstance(state_dict, _UnreadState):
        return upstream(model_to_load, state_dict, start_prefix)
    source = state_dict.source
    views = {key.removeprefix(start_prefix): placeholder.view for key, placeholder in state_dict.items()}
    memories = {key: memory_of(key, held) for key, held in model_to_load.state_dict().items() if key in views}
    for key, memory in memories.items():
        if not have_one_shape(views[key].shape, memory.shape):
            raise CheckpointError(
                key,
                f"{source.path} gives it as {list(views[key].shape)}, but the target is {list(memory.shape)}",
                "Check the model's configuration, or pass ignore_mismatched_sizes=True to leave it random",
            )
    _fill(source, views, memories)
    return []  # the library's list of errors


def _whole(source: CheckpointMetadata) -> Views:
    return {key: StoredView.whole(key, tensor.shape) for key, tensor in source.tensors.items()}


def _on_views(source: CheckpointMetadata, rearrange: Callable[..., Views], *arguments: object) -> Views:
    try:
        views = rearrange(*arguments)
        if not all(isinstance(view, StoredView) for view in views.values()):
            raise TypeError("it makes tensors of its own")
    except Exception as error:  # the model's code has run, and may do anything with an array
        cause = f"its conversion does more than move values ({error})"
        raise UnknownSplitError(source.path, cause, "") from None
    return views


def _renamed(mappings: list[Any], views: Views) -> Views:
    for mapping in mappings:
        if mapping.source_name in views:
            views[mapping.target_name] = mapping.run(views, mapping.source_name)
    return views


def _as_held(model_class: Any, config: Any, stored: Views) -> Views:
    """Fused as the configuration says, and cut to this rank's shards."""
    before = dict(stored)
    views: Views = model_class.convert_fuse_and_split(config, stored)[0]
    if config.tensor_parallel_degree <= 1:
        return views
    if any(view is not before.get(key, view) for key, view in views.items()):
        raise ValueError("the library reorders such a weight after it has cut it")
    actions = model_class.get_tensor_parallel_convert_actions(config, list(views), ignore_error=True)
    return views | {key: actions[key](views[key]) for key in views.keys() & actions.keys()}


def _as_new_tensors(unread: Unread) -> dict[str, Tensor]:
    memories = {}
    for key, view in unread.views.items():
        stored = [unread.source.tensors[block.stored_key].read_as("bfloat16") for block in view.blocks]
        dtype = casts.loaded_dtype(stored[0], None) if stored else "float32"
        memories[key] = allocate(view.shape, dtype, places.HOST)
    _fill(unread.source, unread.views, memories)
    return {key: memory.tensor for key, memory in memories.items()}


@gc_paused()
def _fill(source: CheckpointMetadata, views: Views, memories: Mapping[str, Memory]) -> None:
    matched = match_views(source, {key: (views[key], memory) for key, memory in memories.items()})
    write_matched(matched, source, thread_count(None), None)

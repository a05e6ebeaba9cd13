"""PaddleNLP's `convert_from_torch`, worked out on views and then read into the model in place.

The library's own functions rename, transpose, fuse and split the views, so no model's rule is repeated.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from paddle_ucx.backend import places
from paddle_ucx.backend.protocols import Layer
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint import casts
from paddle_ucx.checkpoint.formats.detect import locate
from paddle_ucx.checkpoint.formats.dispatch import read_part
from paddle_ucx.checkpoint.io.threads import thread_count
from paddle_ucx.checkpoint.load import allocate, gc_paused, write_matched
from paddle_ucx.checkpoint.metadata import CheckpointMetadata
from paddle_ucx.errors import CheckpointError, UnknownSplitError
from paddle_ucx.integrations import pretrained_files
from paddle_ucx.integrations.pretrained_call import LoadLog, current_call
from paddle_ucx.integrations.stored_views import StoredView, have_one_shape, match_views, memory_of

Views = dict[str, StoredView]


class _Unread(NamedTuple):
    """A view in a state dict of the library's, which compares its shape with a tensor's list."""

    view: StoredView
    shape: list[int]


class _UnreadState(dict[str, _Unread]):
    """A state dict that is converted already, and still lies in its files."""

    def __init__(self, source: CheckpointMetadata, views: Views) -> None:
        super().__init__({key: _Unread(view, list(view.shape)) for key, view in views.items()})
        self.source = source


def convert(log: LoadLog, upstream: Any, weight_file: str, config: Any, cache_dir: str) -> object:
    """In `from_pretrained` it reads nothing, since there is no model yet, and writes no converted copy."""
    call, path = current_call(), Path(weight_file)
    if call is None or call.weights != path:
        return upstream(weight_file, config, cache_dir)
    log.count += 1
    try:
        if ".safetensors" not in path.name:
            raise UnknownSplitError(path, "it is no safetensors file", "")
        if config.quantization_config.is_weight_quantize():
            raise UnknownSplitError(path, "the weights are to be quantized", "")
        source = read_part(locate(path, "model"), as_stored=True)
        call.converted = _UnreadState(source, _converted(upstream.__self__, config, source))
    except UnknownSplitError as error:
        log.left_to_library(path, error.cause)
        pretrained_files.check_folder(path.parent, on_all_ranks=False)
        return upstream(weight_file, config, cache_dir)
    return {}


def _converted(model_class: Any, config: Any, source: CheckpointMetadata) -> Views:
    """Under the model's keys, as this rank holds them."""
    views = {key: StoredView.whole(key, tensor.shape) for key, tensor in source.tensors.items()}
    mappings = model_class._get_name_mappings(config)
    try:
        for mapping in mappings:
            if mapping.source_name in views:
                views[mapping.target_name] = mapping.run(views, mapping.source_name)
        views, _ = model_class.convert_fuse_and_split(config, views)
        if config.tensor_parallel_degree > 1:
            actions = model_class.get_tensor_parallel_convert_actions(config, list(views), ignore_error=True)
            views |= {key: actions[key](views[key]) for key in views.keys() & actions.keys()}
        if not all(isinstance(view, StoredView) for view in views.values()):
            raise TypeError("it makes tensors of its own")
    except Exception as error:  # the model's code has run on views, and may do anything with an array
        raise UnknownSplitError(
            source.path, f"its conversion is more than moving values ({error})", ""
        ) from None
    return views


def convert_fuse_and_split(
    upstream: Callable[..., object], config: Any, state_dict: object, *more: object
) -> object:
    return (state_dict, {}) if isinstance(state_dict, _UnreadState) else upstream(config, state_dict, *more)


def load_into_model(
    upstream: Callable[..., object], model: Layer, state_dict: object, start_prefix: str
) -> object:
    if not isinstance(state_dict, _UnreadState):
        return upstream(model, state_dict, start_prefix)
    source, views = state_dict.source, {key: unread.view for key, unread in state_dict.items()}
    if _has_own_loader(model):
        memories = {
            key: allocate(view.shape, _dtype_of(source, view), places.HOST) for key, view in views.items()
        }
        _fill(source, views, memories)
        return upstream(model, {key: memory.tensor for key, memory in memories.items()}, start_prefix)
    views = {key.removeprefix(start_prefix): view for key, view in views.items()}
    memories = {key: memory_of(key, tensor) for key, tensor in model.state_dict().items() if key in views}
    for key, memory in memories.items():
        if not have_one_shape(views[key].shape, memory.shape):
            raise CheckpointError(
                key,
                f"{source.path} gives it as {list(views[key].shape)}, but the target is {list(memory.shape)}",
                "Check the model's configuration, or pass ignore_mismatched_sizes=True to leave it random",
            )
    _fill(source, views, memories)
    return []  # the library's list of errors


def _has_own_loader(model: Layer) -> bool:
    """A model for inference rearranges the tensors in its `set_state_dict`. A pipeline only renames them."""
    owner = next(kind for kind in type(model).__mro__ if "set_state_dict" in vars(kind))
    return owner.__name__ not in ("Layer", "PipelinePretrainedModel")


def _dtype_of(source: CheckpointMetadata, view: StoredView) -> str:
    stored = [source.tensors[block.stored_key].read_as("bfloat16") for block in view.blocks]
    return casts.loaded_dtype(stored[0], None) if stored else "float32"


@gc_paused()
def _fill(source: CheckpointMetadata, views: Views, memories: Mapping[str, Memory]) -> None:
    matched = match_views(source, {key: (views[key], memory) for key, memory in memories.items()})
    write_matched(matched, source, thread_count(None), None)

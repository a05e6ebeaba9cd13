"""A V-shaped PipelineLayer (`use_dualpipev=True`): what it holds, and what Paddle leaves out for it."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeAlias

import paddle
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc
from paddle.distributed.fleet.meta_parallel.parallel_layers.pp_layers import LocalSharedLayerDesc

from paddle_ucx._util import patching
from paddle_ucx.backend import ranks
from paddle_ucx.backend.layers import uses_dualpipev
from paddle_ucx.backend.protocols import Layer, Tensor, internals
from paddle_ucx.errors import PipelineError

LossFunction: TypeAlias = Callable[[Any, Any], object]  # of the outputs and the labels


def rank_count(layers: PipelineLayer) -> int:
    return int(layers._num_stages)


def stage_boundaries(layers: PipelineLayer) -> list[int]:
    return list(map(int, layers.segment_parts))


def loss_functions(layers: PipelineLayer) -> list[LossFunction]:
    return list(layers._loss_fn)


def uses_overlap_protocol(layers: PipelineLayer) -> bool:
    """The protocol allows neither recompute_interval nor a second loss, so such a model runs without it."""
    has_protocol = hasattr(type(layers), "overlapped_forward_backward")
    return has_protocol and not layers._recompute_interval and len(layers._loss_fn) == 1


def tied_parameters(layers: PipelineLayer) -> list[Tensor]:
    """The trainable parameters that both of this rank's stages use."""
    down, up = (chunk.parameters() for chunk in layers._model_chunks)
    names = {parameter.name for parameter in up}
    return [parameter for parameter in down if parameter.trainable and parameter.name in names]


def unregistered_shared_layers(layers: PipelineLayer) -> list[str]:
    """The shared layers with a forward_func, if the model was built before `patch_pipeline_layer`."""
    return [
        item.layer_name
        for start, chunk in zip(layers._start_poss, layers._model_chunks, strict=True)
        for item, built in zip(layers._layers_desc[start:], chunk.run_function, strict=False)
        if isinstance(item, LocalSharedLayerDesc)
        and isinstance(built, partial)
        and built.args[0] not in chunk.children()
    ]


def unsynchronized_ties(layers: PipelineLayer) -> list[str]:
    """The weights that would drift apart: Paddle keeps only a SharedLayerDesc's equal, on two ranks."""
    holders = defaultdict(set)  # by name, and by the number of ranks that may hold it
    for index, item in enumerate(layers._layers_desc):
        if isinstance(item, LocalSharedLayerDesc):
            holders[item.layer_name, 1].add(_rank_of(layers, index))
        elif isinstance(item, SharedLayerDesc):
            for attribute in item.shared_weight_attr:
                holders[f"{item.layer_name}.{attribute}", 2].add(_rank_of(layers, index))
        elif isinstance(item, paddle.nn.Layer):
            for parameter in item.parameters():
                if parameter.trainable:
                    holders[parameter.name, 1].add(_rank_of(layers, index))
    return [name for (name, limit), holding in holders.items() if len(holding) > limit]


@cache
def patch_pipeline_layer() -> None:
    """Make SharedLayerDesc, `save_state_dict` and `set_state_dir` work in V-shaped models, and only there."""
    # PipelineLayer reads it, and on the CPU nothing sets it.
    patching.replace(paddle.distributed.ParallelEnv, _device_id=0)
    patching.wrap(
        PipelineLayer,
        get_stage_from_index=partial(_if_v_shaped, lambda layers, _, layer_idx: _rank_of(layers, layer_idx)),
        _build_layer_impl=partial(_if_v_shaped, _build_chunk),
        _synchronize_shared_weights=partial(_if_v_shaped, _synchronize),
        save_state_dict=partial(_if_v_shaped, _as_interleaved),
        set_state_dir=partial(_if_v_shaped, _as_interleaved),
    )


def _if_v_shaped(
    wrapper: Callable[..., object], original: Callable[..., object], *arguments: object, **named: object
) -> object:
    layers = internals(original).__self__
    return (
        wrapper(layers, original, *arguments, **named)
        if uses_dualpipev(layers)
        else original(*arguments, **named)
    )


def _rank_of(layers: PipelineLayer, index: int) -> int:
    stage = bisect_right(layers.segment_parts, index) - 1
    return min(stage, 2 * rank_count(layers) - 1 - stage)


def _as_interleaved(layers: PipelineLayer, original: Callable[[str], object], path: str) -> object:
    """Paddle writes and reads a file for each chunk only in an interleaved model."""
    with patching.replaced(layers, _num_virtual_pipeline_stages=2):
        return original(path)


def _synchronize(layers: PipelineLayer, original: Callable[[], None]) -> None:
    original()
    # Paddle means to count a tied weight once in the global norm, but looks it up by the wrong name.
    for tie in layers.shared_comm.values():
        for attribute in tie["weight_attr"]:
            is_first = ranks.rank() == min(tie["ranks"])
            patching.replace(getattr(tie["layer"], attribute), is_firstly_shared=is_first)


def _build_chunk(layers: PipelineLayer, original: Callable[[int, int], Any], start: int, end: int) -> object:
    items = [
        _TiedLayerDesc(layers, item) if isinstance(item, SharedLayerDesc) else item
        for item in layers._layers_desc
    ]
    with patching.replaced(layers, _layers_desc=items):
        chunk = original(start, end)
    for position, (item, built) in enumerate(zip(items[start:end], chunk.run_function, strict=False)):
        # A forward_func hides its layer from the chunk, and so from the optimizer and the state dict.
        if isinstance(item, _TiedLayerDesc | LocalSharedLayerDesc) and isinstance(built, partial):
            chunk.add_sublayer(str(position), built.args[0])
    return chunk


class _TiedLayerDesc(LayerDesc):  # type: ignore[misc]
    """A SharedLayerDesc whose key may occur twice on one rank, since both ends of the model are there.

    Paddle would run the key's first layer for both, which is right only for equal descriptions. A different
    one, such as a head of its own class, is built and gets the first layer's weight.
    """

    def __init__(self, layers: PipelineLayer, description: SharedLayerDesc) -> None:
        self._layers, self._description = layers, description

    def build_layer(self) -> object:
        shared, description = self._layers.shared_layers, self._description
        if description.layer_name not in shared:
            layer = shared[description.layer_name] = description.build_layer()
            layer._described_by = description
        elif _are_equal(shared[description.layer_name]._described_by, description):
            layer = shared[description.layer_name]
        else:
            layer = description.build_layer()
            for attribute in description.shared_weight_attr:
                _tie(layer, attribute, getattr(shared[description.layer_name], attribute))
        return partial(description.forward_func, layer) if description.forward_func else layer


def _are_equal(first: SharedLayerDesc, second: SharedLayerDesc) -> bool:
    fields = "layer_func", "layer_spec", "inputs", "kwargs"
    try:
        return all(getattr(first, name, None) == getattr(second, name, None) for name in fields)
    except ValueError:  # arrays among the arguments
        return False


def _tie(layer: Layer, attribute: str, weight: Tensor) -> None:
    untied = getattr(layer, attribute)  # often a property that leads into a sublayer
    if untied.shape == weight.shape:
        for parameters in (internals(owner)._parameters for owner in layer.sublayers(include_self=True)):
            parameters.update({name: weight for name, parameter in parameters.items() if parameter is untied})
    if getattr(layer, attribute) is not weight:
        raise PipelineError(
            f"{type(layer).__name__}.{attribute}",
            f"it cannot be tied to the first layer's weight of shape {list(weight.shape)}",
            "Name a parameter of that shape in shared_weight_attr",
        )

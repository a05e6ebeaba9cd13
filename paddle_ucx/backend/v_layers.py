"""A PipelineLayer that is folded into a V: what it holds, and what stock Paddle leaves out for it."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial, partialmethod
from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc
from paddle.distributed.fleet.meta_parallel.parallel_layers.pp_layers import LocalSharedLayerDesc

from paddle_ucx.backend import ranks
from paddle_ucx.backend.layers import Layer, is_v
from paddle_ucx.backend.tensors import Tensor
from paddle_ucx.errors import PipelineError
from paddle_ucx.patching import replaced


def rank_count(layers: Layer) -> int:
    return int(layers._num_stages)


def loss_functions(layers: Layer) -> list[Any]:
    return list(layers._loss_fn)


def overlaps_itself(layers: Layer) -> bool:
    """Stock's protocol has no place for recompute_interval or a second loss; such a model runs plainly."""
    has_protocol = hasattr(type(layers), "overlapped_forward_backward")
    return has_protocol and not layers._recompute_interval and len(layers._loss_fn) == 1


def tied_parameters(layers: Layer) -> list[Tensor]:
    """The trained ones that both of this rank's stages use."""
    down, up = (chunk.parameters() for chunk in layers._model_chunks)
    names = {one.name for one in up}
    return [one for one in down if one.trainable and one.name in names]


def hidden_layers(layers: Layer) -> list[str]:
    """The shared layers with a forward_func, if the model was built before `complete`."""
    return [
        item.layer_name
        for start, chunk in zip(layers._start_poss, layers._model_chunks, strict=True)
        for item, built in zip(layers._layers_desc[start:], chunk.run_function, strict=False)
        if isinstance(item, LocalSharedLayerDesc)
        and isinstance(built, partial)
        and built.args[0] not in chunk.children()
    ]


def ties_that_would_break(layers: Layer) -> list[str]:
    """Stock keeps a weight equal on two ranks by SharedLayerDesc, and in no other way and on no more."""
    holders = defaultdict(set)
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
    return [name for (name, most), holding in holders.items() if len(holding) > most]


@cache
def complete() -> None:
    """Teach the class shared layers and its own files. Layers that are not folded behave as before."""
    paddle.distributed.ParallelEnv._device_id = 0  # the class reads it, and on the CPU nothing sets it
    methods: dict[str, Callable[..., Any]] = {
        "get_stage_from_index": lambda layers, _, layer_idx: _rank_of(layers, layer_idx),
        "_build_layer_impl": _build_chunk,
        "_synchronize_shared_weights": _synchronize,
        "save_state_dict": _as_interleaved,
        "set_state_dir": _as_interleaved,
    }
    for name, method in methods.items():
        setattr(PipelineLayer, name, partialmethod(_if_folded, getattr(PipelineLayer, name), method))


def _if_folded(
    layers: Layer, stock: Callable[..., Any], method: Callable[..., Any], *arguments: Any, **named: Any
) -> Any:
    bound = partial(stock, layers)
    return method(layers, bound, *arguments, **named) if is_v(layers) else bound(*arguments, **named)


def _rank_of(layers: Layer, index: int) -> int:
    stage = bisect_right(layers.segment_parts, index) - 1
    return min(stage, 2 * rank_count(layers) - 1 - stage)


def _as_interleaved(layers: Layer, stock: Callable[..., Any], path: str) -> Any:
    with replaced(layers, _num_virtual_pipeline_stages=2):
        return stock(path)


def _synchronize(layers: Layer, stock: Callable[[], None]) -> None:
    stock()
    # Stock means to count a tied weight once in the global norm, but looks it up by the wrong name.
    for tie in layers.shared_comm.values():
        for attribute in tie["weight_attr"]:
            getattr(tie["layer"], attribute).is_firstly_shared = ranks.rank() == min(tie["ranks"])


def _build_chunk(layers: Layer, stock: Callable[[int, int], Layer], start: int, end: int) -> Layer:
    items = [_Shared(layers, one) if isinstance(one, SharedLayerDesc) else one for one in layers._layers_desc]
    with replaced(layers, _layers_desc=items):
        chunk = stock(start, end)
    for position, (item, built) in enumerate(zip(items[start:end], chunk.run_function, strict=False)):
        # A forward_func hides its layer from the chunk, and so from the optimizer and the state dict.
        if isinstance(item, _Shared | LocalSharedLayerDesc) and isinstance(built, partial):
            chunk.add_sublayer(str(position), built.args[0])
    return chunk


class _Shared(LayerDesc):  # type: ignore[misc]
    """Both ends of the model are on one rank, where stock would run the first layer of a key for both.

    That is right for two descriptions of one layer. A head of another class is built, and tied.
    """

    def __init__(self, layers: Layer, description: Any) -> None:
        self._layers, self._description = layers, description

    def build_layer(self) -> Any:
        shared, description = self._layers.shared_layers, self._description
        if description.layer_name not in shared:
            layer = shared[description.layer_name] = description.build_layer()
            layer._described_by = description
        elif _are_alike(shared[description.layer_name]._described_by, description):
            layer = shared[description.layer_name]
        else:
            layer = description.build_layer()
            for attribute in description.shared_weight_attr:
                _tie(layer, attribute, getattr(shared[description.layer_name], attribute))
        return partial(description.forward_func, layer) if description.forward_func else layer


def _are_alike(first: Any, second: Any) -> bool:
    recipe = "layer_func", "layer_spec", "inputs", "kwargs"
    try:
        return all(getattr(first, name, None) == getattr(second, name, None) for name in recipe)
    except ValueError:  # arrays among the arguments
        return False


def _tie(layer: Layer, attribute: str, weight: Any) -> None:
    own = getattr(layer, attribute)  # often a property that leads into a sublayer
    if own.shape == weight.shape:
        for owner in layer.sublayers(include_self=True):
            owner._parameters.update({name: weight for name, one in owner._parameters.items() if one is own})
    if getattr(layer, attribute) is not weight:
        raise PipelineError(
            f"{type(layer).__name__}.{attribute}",
            f"it cannot be tied to the first layer's weight of shape {list(weight.shape)}",
            "Name a parameter of that shape in shared_weight_attr",
        )

"""Making a PipelineLayer V-shaped whose code does not ask for that, and what such a model is built from."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddle.distributed.fleet.meta_parallel.parallel_layers.pp_layers import SegmentLayers

from paddle_ucx._util import patching
from paddle_ucx.backend.descriptions import Description
from paddle_ucx.backend.layers import unwrapped
from paddle_ucx.backend.protocols import Layer

SegMethod = str | list[int]

_MARK = "_ucx_runs_on_dualpipev"


class Blueprint(NamedTuple):
    """What a model's code passes to PipelineLayer."""

    model: Layer  # whose layers do not exist yet
    descriptions: list[Description]
    loss_fn: Any
    seg_method: SegMethod
    ranks: int


@contextmanager
def building_v_shaped(cut: Callable[[Blueprint], SegMethod]) -> Iterator[None]:
    with patching.wrapped(PipelineLayer, __init__=partial(_build, cut)):
        yield


def counted_layers(descriptions: list[Description], seg_method: str) -> list[int]:
    """The indices of the layers that `layer:NAME` deals out."""
    try:
        return list(SegmentLayers(descriptions, 1)._gen_layer_weight(seg_method.split(":")[1]))
    except AssertionError:  # there are none
        return []


@cache
def distribute_with(distributed_model: Callable[[Layer], Layer]) -> None:
    """Make fleet hand the models of `building_v_shaped` to that function. It would run them as 1F1B."""

    def choose(fleets: Callable[[Layer], Layer], model: Layer) -> Layer:
        is_marked = getattr(inner := unwrapped(model), _MARK, False)
        return distributed_model(inner) if is_marked else fleets(model)

    patching.wrap(fleet, distributed_model=choose)


def leave_to_fleet(model: Layer) -> None:
    vars(unwrapped(model)).pop(_MARK, None)


def _build(
    cut: Callable[[Blueprint], SegMethod], initialize: Callable[..., None], *arguments: Any, **named: Any
) -> None:
    model, call = initialize.__self__, inspect.signature(initialize).bind(*arguments, **named)  # type: ignore[attr-defined]
    call.apply_defaults()
    given = call.arguments
    topology = given["topology"]
    if not vars(model).get(_MARK) and (topology or given["num_stages"]):  # the innermost block decides
        ranks = int(topology.get_dim_size("pipe") if topology else given["num_stages"])
        given["layers"] = list(given["layers"])
        given["seg_method"] = cut(
            Blueprint(model, given["layers"], given["loss_fn"], given["seg_method"], ranks)
        )
        given |= {"use_dualpipev": True, "num_virtual_pipeline_stages": None}
        patching.replace(model, **{_MARK: True})
    initialize(*call.args, **call.kwargs)

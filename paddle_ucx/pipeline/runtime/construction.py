"""`use_dualpipev`."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from paddle_ucx.backend import library_inputs, v_construction
from paddle_ucx.backend.v_construction import Blueprint, SegMethod
from paddle_ucx.errors import PipelineError
from paddle_ucx.pipeline import pretrained
from paddle_ucx.pipeline.runtime import startup
from paddle_ucx.pipeline.runtime.flat_tensors import Nest
from paddle_ucx.pipeline.runtime.partitioning import as_tensors, partition
from paddle_ucx.pipeline.schedule.even_cut import even_cut, halved, require_enough_layers


@contextmanager
def use_dualpipev(
    seg_method: SegMethod | None = None, *, sample: Nest = None, **options: Any
) -> Iterator[None]:
    """Cut each PipelineLayer that is built in the block for DualPipeV, such as a library's model.

    `fleet.distributed_model`, and so a trainer, then runs it on ours.

    Args:
        seg_method: A cut in place of the model's own, in any of Paddle's forms.
        sample: One micro-batch, on which `partition` finds the cut: a pair, or a collator's dict.
        options: The other keyword arguments of `partition`, such as `path`.
    """
    if sample is not None and seg_method is not None:
        raise PipelineError("use_dualpipev", "it got both a seg_method and a sample", "Give one of them")
    if sample is None and options:
        cause = f"without a sample nothing is measured, so {', '.join(options)} has no use"
        raise PipelineError("use_dualpipev", cause, "Give sample= too. max_activations belongs to attach")
    inspect.signature(partition).bind([], sample, **options)
    startup.prepare()
    v_construction.distribute_with(startup.distributed_model)
    cut = partial(_by_count, seg_method) if sample is None else partial(_by_measurement, sample, options)
    with v_construction.building_v_shaped(cut), pretrained.reading_all_stages():
        yield


def _by_measurement(sample: Nest, options: dict[str, Any], blueprint: Blueprint) -> list[int]:
    options = {"loss_fn": blueprint.loss_fn, "ranks": blueprint.ranks} | options
    if isinstance(sample, Mapping):
        sample = library_inputs.as_sample(
            blueprint.model, blueprint.descriptions[0], as_tensors(dict(sample))
        )
    with library_inputs.reporting_nothing(options["loss_fn"]):
        return partition(blueprint.descriptions, sample, **options)


def _by_count(given: SegMethod | None, blueprint: Blueprint) -> list[int]:
    layers, ranks = len(blueprint.descriptions), blueprint.ranks
    method = blueprint.seg_method if given is None else given
    require_enough_layers(layers, ranks)
    if method == "uniform":
        return even_cut(layers, ranks)
    if isinstance(method, str) and method.startswith("layer:"):
        counted = v_construction.counted_layers(blueprint.descriptions, method)
        if counted or given is None:  # ERNIE's own names a class that it does not have
            return even_cut(layers, ranks, counted)
    if isinstance(method, list | tuple) and all(isinstance(index, int) for index in method):
        boundaries = list(method) if layers in method else [*method, layers]
        if boundaries[0] == 0 and boundaries[-1] == layers and boundaries == sorted(set(boundaries)):
            if len(boundaries) == 2 * ranks + 1:
                return boundaries
            if len(boundaries) == ranks + 1:  # as the model is cut for 1F1B
                return halved(boundaries) or even_cut(layers, ranks)
    raise PipelineError(
        "seg_method",
        f"{method!r} does not cut {layers} layers into {2 * ranks} stages",
        f"Give 'uniform', 'layer:NAME', or {2 * ranks + 1} rising indices from 0 to {layers}",
    )

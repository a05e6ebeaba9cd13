"""`partition`."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import paddle

from paddle_ucx import storage
from paddle_ucx.backend import descriptions, fleet_pipeline
from paddle_ucx.backend import ranks as job
from paddle_ucx.backend.descriptions import Description
from paddle_ucx.errors import PipelineError
from paddle_ucx.pipeline import stored_cut
from paddle_ucx.pipeline.runtime.executor import shared_executor
from paddle_ucx.pipeline.runtime.flat_tensors import Nest, map_leaves
from paddle_ucx.pipeline.runtime.group import reduce_over_job
from paddle_ucx.pipeline.runtime.layer_costs import Measurement, measure_layers
from paddle_ucx.pipeline.runtime.microbatches import Batch, check_count
from paddle_ucx.pipeline.runtime.startup import agree
from paddle_ucx.pipeline.schedule.even_cut import even_cut, require_enough_layers
from paddle_ucx.pipeline.schedule.partition import LayerCost, evaluate_cut, find_cut
from paddle_ucx.pipeline.schedule.search import check_limit
from paddle_ucx.pipeline.stored_cut import CutRequest

_TASK = "pipeline.partition"
# Any device that trains has this much, so up to here a cut may need more than the even one.
_SURE_MEMORY = 8 * 2**30
_log = logging.getLogger("paddle_ucx")


def partition(
    layers: Iterable[Description],
    sample: Nest,
    *,
    loss_fn: Callable[..., object] | list[Callable[..., object]] | None = None,
    path: storage.PathLike | None = None,
    max_activations: int | None = None,
    memory_limit: int | None = None,
    ranks: int | None = None,
    micro_batches: int | None = None,
) -> list[int]:
    """The `seg_method` with which DualPipeV's simulated step is shortest. All ranks call it for one answer.

    Args:
        layers: The descriptions of the PipelineLayer.
        sample: One micro-batch, as [inputs, labels].
        loss_fn: That of the PipelineLayer. With a large vocabulary it takes much of the last stage's time.
        path: A file that keeps the cut, so that a restart has the same one and measures nothing.
        max_activations: What `distributed_model` will get.
        memory_limit: The bytes that a rank has for weights, gradients, optimizer state and activations. By
            default as many as the even cut needs, or 8 GiB if that is more.
        ranks: By default fleet's `pp_degree`.
        micro_batches: By default fleet's `accumulate_steps`.
    """
    layers = list(layers)
    loss_fns = [function for function in (loss_fn if isinstance(loss_fn, list) else [loss_fn]) if function]
    request = CutRequest(
        list(map(descriptions.name_of, layers)), *_sizes(ranks, micro_batches), max_activations, memory_limit
    )
    agree(_TASK, lambda: _checked(request, sample, bool(loss_fns))._asdict() | {"path": path is None})
    file = None if path is None else storage.as_path(path)
    stored: list[int] | None = reduce_over_job(
        _TASK, lambda: None, lambda _: file and stored_cut.read(file, request)
    )
    if stored:
        return stored

    def measure() -> list[Measurement] | None:
        measurements = measure_layers(layers, _as_batch(sample, bool(loss_fns)), loss_fns)
        return measurements if job.is_first_replica() else None

    def decide(_: object) -> list[int]:
        boundaries = _best_cut(costs, request, descriptions.on_one_rank(layers))
        if file:
            stored_cut.write(file, request, boundaries)
        return boundaries

    medians = reduce_over_job(_TASK, measure, _medians, has_collectives=True)
    costs = _with_transfers(list(map(Measurement._make, medians)))
    boundaries: list[int] = reduce_over_job(_TASK, lambda: None, decide)
    return boundaries


def as_tensors(nest: Nest) -> Nest:
    """A collator may leave arrays for the data loader to convert."""
    return map_leaves(lambda leaf: paddle.to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf, nest)


def _sizes(ranks: int | None, micro_batches: int | None) -> tuple[int, int]:
    strategy = fleet_pipeline.strategy()
    if ranks is None and strategy is None:
        raise PipelineError(_TASK, "fleet is not set up", "Call ucx.pipeline.init first, or give ranks=")
    ranks = len(fleet_pipeline.pipeline_ranks()) if ranks is None else ranks
    check_count("ranks", ranks)
    if micro_batches is None:
        micro_batches = 4 * ranks if strategy is None else strategy.pipeline_configs["accumulate_steps"]
    return ranks, micro_batches


def _checked(request: CutRequest, sample: Nest, has_loss: bool) -> CutRequest:
    check_count("micro_batches", request.micro_batches)
    if request.max_activations is not None:
        check_limit(request.max_activations)
    if request.memory_limit is not None:
        check_count("memory_limit", request.memory_limit)
    require_enough_layers(len(request.layers), request.ranks)
    _as_batch(sample, has_loss)
    return request


def _as_batch(sample: Nest, has_loss: bool) -> Batch:
    if isinstance(sample, tuple | list) and len(sample) == 2:
        return Batch(*as_tensors(sample))
    if has_loss or sample is None:
        raise PipelineError("sample", "it is not a pair", "Give one micro-batch as [inputs, labels]")
    return Batch(as_tensors(sample), None)


def _medians(by_rank: list[Any]) -> list[list[float]]:
    by_layer = zip(*filter(None, by_rank), strict=True)
    return [list(map(median, zip(*of_ranks, strict=True))) for of_ranks in by_layer]


def _with_transfers(measurements: Sequence[Measurement]) -> list[LayerCost]:
    """A message's time is taken to grow evenly, from that of one byte to that of the largest."""
    largest = int(max(1, *(layer.output_bytes for layer in measurements[:-1])))
    shortest = longest = 0.0
    if job.is_pipeline():
        timed = partial(shared_executor().time_transfers, [1, largest])
        shortest, longest = reduce_over_job(_TASK, timed, _slowest, has_collectives=True)
    slope = max(0.0, longest - shortest) / largest
    return [
        LayerCost(forward, dx, dw, shortest + slope * sent, int(activations), int(state))
        for forward, dx, dw, sent, activations, state in measurements
    ]


def _slowest(by_rank: list[list[float]]) -> list[float]:
    return list(map(max, zip(*by_rank, strict=True)))


def _best_cut(costs: list[LayerCost], request: CutRequest, together: list[list[int]]) -> list[int]:
    _, ranks, micro_batches, max_activations, memory_limit = request
    even = evaluate_cut(costs, even_cut(len(costs), ranks), micro_batches, max_activations)
    best = find_cut(
        costs,
        ranks,
        micro_batches,
        max_activations=max_activations,
        memory_limit=memory_limit or max(_SURE_MEMORY, *even.peak_bytes),
        together=together,
        start=even.boundaries,
    )
    for name, cut in ("even", even), ("chosen", best):
        figures = cut.boundaries, cut.step, max(cut.peak_bytes) / 1e6
        _log.info("The %s cut %s has a simulated step of %.1f ms, and a peak of %.0f MB.", name, *figures)
    return list(best.boundaries)

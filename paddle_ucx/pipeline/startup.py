"""Setting a pipeline up. What cannot work is refused here, on all ranks and before any traffic."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod
from numbers import Real
from pathlib import Path
from typing import Any

import paddle
from paddle.distributed import fleet

from paddle_ucx.agreement import require_same, together
from paddle_ucx.backend import fleet_pipeline, groups, places, ranks, v_layers
from paddle_ucx.backend.layers import Layer, is_sequence_parallel, is_v
from paddle_ucx.errors import CheckpointError, PipelineError, some_of
from paddle_ucx.pipeline.batches import check_sizes
from paddle_ucx.pipeline.runtime import DualPipeV
from paddle_ucx.pipeline.step import shared_runner

_DEGREES = ("dp_degree", "pp_degree", "mp_degree", "sharding_degree", "sep_degree")


def prepare() -> None:
    """What `init` changes in Paddle, for a job in which something else calls `fleet.init` afterwards."""
    groups.give_gloo_groups_own_stores()
    v_layers.complete()


def init(strategy: Any, *, log_level: int | str = "INFO") -> None:
    """In place of `fleet.init`, and before the PipelineLayer is built. Every rank must call it."""

    def grid() -> dict[str, Any]:
        wanted, earlier = _grid(strategy), fleet_pipeline.strategy()
        if earlier is not None and _grid(earlier) != wanted:
            raise PipelineError(
                "pipeline.init",
                f"fleet is already set up as {dict(ranks.topology())}, and would stay so",
                "Call it once, in place of fleet.init",
            )
        return wanted

    agree("pipeline.init", grid)
    prepare()
    fleet.init(is_collective=True, strategy=strategy, log_level=log_level)


def distributed_model(
    layers: Layer,
    early_send: bool = True,
    *,
    split_linears: bool = True,
    timeout: float = 1800.0,
    trace: str | os.PathLike[str] | None = None,
) -> DualPipeV:
    """In place of `fleet.distributed_model`, for a `PipelineLayer(use_dualpipev=True)`. All ranks call it.

    `early_send` sends a stage's input gradient before its weight gradients are computed. `split_linears`
    makes the linear layers put theirs off. `timeout` is how many seconds a rank waits for a living stage.
    `trace` is the file in which rank 0 keeps a Chrome trace of the latest step.
    """

    def settings() -> dict[str, Any]:
        _check_options(timeout, trace)
        return {"early_send": bool(early_send), **_layout(layers)}

    if groups.backend() == "bkcl":
        warnings.warn(
            "Paddle may run an XPU's transfers on its compute stream. Then none overlaps a pass, and "
            "DualPipeV can be slower than 1F1B: compare their step times.",
            stacklevel=2,
        )
    agree("pipeline.distributed_model", settings)
    groups.give_gloo_groups_own_stores()
    with _as_pipeline_error():
        runner = shared_runner()
    return DualPipeV(
        layers,
        runner,
        early_send=early_send,
        split_linears=split_linears,
        timeout=float(timeout),
        trace=trace,
    )


def agree(task: str, settings: Callable[[], dict[str, Any]]) -> None:
    """A collective call, which raises on all ranks if `settings` raises on one or the results differ."""
    with _as_pipeline_error():
        together(task, settings, _require_same_settings)


@contextmanager
def _as_pipeline_error() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise PipelineError(error.subject, error.cause, error.remedy) from None


def _require_same_settings(of_ranks: list[dict[str, Any]]) -> None:
    for name in of_ranks[0]:
        require_same(name, [settings[name] for settings in of_ranks])


def _grid(strategy: Any) -> dict[str, Any]:
    if not isinstance(strategy, fleet.DistributedStrategy):
        raise PipelineError(
            "strategy", f"it is a {type(strategy).__name__}", "Pass a fleet.DistributedStrategy"
        )
    if not paddle.in_dynamic_mode():
        raise PipelineError(
            "pipeline.init", "Paddle is in static graph mode", "Call paddle.disable_static first"
        )
    degrees = {name: strategy.hybrid_configs[name] for name in _DEGREES}
    if degrees["dp_degree"] < 0:  # fleet fills it in, from these two alone
        degrees["dp_degree"] = ranks.world_size() // (
            max(1, degrees["pp_degree"]) * max(1, degrees["mp_degree"])
        )
    needed = prod(max(1, degree) for degree in degrees.values())
    if needed != ranks.world_size():
        raise PipelineError(
            "hybrid_configs",
            f"its degrees {degrees} need {needed} ranks, and the job has {ranks.world_size()}",
            "Change them, or start that many with python -m paddle.distributed.launch",
        )
    return degrees | {"order": list(strategy.hybrid_parallel_order)}


def _check_options(timeout: Any, trace: Any) -> None:
    if isinstance(timeout, bool) or not isinstance(timeout, Real) or not float(timeout) > 0:
        raise PipelineError("timeout", f"it is {timeout!r}", "Give a number of seconds above zero")
    if not isinstance(trace, str | os.PathLike | None) or trace == "":
        raise PipelineError("trace", f"it is {trace!r}", "Give the name of a file, or None")
    if trace is not None and ranks.rank() == 0 and (Path(trace).is_dir() or not Path(trace).parent.is_dir()):
        raise PipelineError(trace, "the trace cannot be written there", "Name a file in a folder that exists")


def _layout(layers: Layer) -> dict[str, Any]:
    strategy = fleet_pipeline.strategy()
    if strategy is None:
        raise PipelineError("distributed_model", "fleet is not set up", "Call ucx.pipeline.init first")
    if not is_v(layers):
        raise PipelineError(
            type(layers).__name__,
            "it is not cut for DualPipeV",
            "Build a PipelineLayer with use_dualpipev=True",
        )
    size, cut = len(fleet_pipeline.pipeline_ranks()), v_layers.rank_count(layers)
    if cut != size or size == 1 < ranks.world_size():
        raise PipelineError(
            "pp_degree",
            f"it is {size}, and the model is cut for {cut} of {ranks.world_size()} ranks",
            "Set it to 2 or more, and give the PipelineLayer fleet's topology",
        )
    if size > 1 and groups.is_gloo() != (places.current_device() == places.HOST):
        raise PipelineError(
            places.current_device(),
            "the job's process groups are for another kind of device",
            "Use the device that launch chose, or set PADDLE_DISTRI_BACKEND to match",
        )
    _check_shared_weights(layers, strategy)
    sizes = {name: strategy.pipeline_configs[name] for name in ("accumulate_steps", "micro_batch_size")}
    check_sizes(*sizes.values())
    return sizes | {
        "delay_scale_loss": strategy.hybrid_configs["pp_configs"].delay_scale_loss,
        "the cuts between stages": list(map(int, layers.segment_parts)),
        "overlapped_forward_backward": v_layers.overlaps_itself(layers),
    }


def _check_shared_weights(layers: Layer, strategy: Any) -> None:
    if names := v_layers.hidden_layers(layers):
        raise PipelineError(
            some_of(names),
            "Paddle has built this shared layer so that the optimizer may not see it",
            "Call ucx.pipeline.prepare before the model is built",
        )
    if names := v_layers.ties_that_would_break(layers):
        raise PipelineError(
            some_of(names),
            "the ranks that share this weight would train it apart",
            "Keep it on one rank, or share it between two with SharedLayerDesc",
        )
    pipeline, sharding = (strategy.hybrid_configs[name] for name in ("pp_configs", "sharding_configs"))
    counts_gradients = pipeline.dp_comm_overlap or pipeline.sharding_comm_overlap or sharding.comm_overlap
    tied = v_layers.tied_parameters(layers)
    if counts_gradients and (names := [one.name for one in tied]):
        raise PipelineError(
            some_of(names),
            "a tied weight gets several gradients for each micro-batch, and fleet's comm_overlap expects one",
            "Turn off dp_comm_overlap and sharding's comm_overlap",
        )
    if names := [one.name for one in tied if is_sequence_parallel(one)]:
        raise PipelineError(
            some_of(names),
            "a tied weight gets several gradients for each micro-batch, and the hooks of a sequence parallel "
            "one expect one",
            "Do not mark it as sequence parallel, and all-reduce its gradient yourself before the update",
        )

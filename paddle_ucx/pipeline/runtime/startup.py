"""Setting a pipeline up. What cannot work is refused here, on all ranks and before any transfer."""

import os
import warnings
from collections.abc import Callable, Mapping
from math import prod
from numbers import Real

import paddle
from paddle.distributed import fleet

from paddle_ucx import storage
from paddle_ucx._util.jsontext import Json
from paddle_ucx.backend import fleet_pipeline, groups, places, ranks, v_layers
from paddle_ucx.backend.empty_optimizers import allow_empty_optimizers
from paddle_ucx.backend.layers import is_sequence_parallel, uses_dualpipev
from paddle_ucx.backend.protocols import Layer
from paddle_ucx.distributed.coordinator import require_same
from paddle_ucx.errors import PipelineError, some_of
from paddle_ucx.pipeline.runtime.connections import Ports, use_ports
from paddle_ucx.pipeline.runtime.control_plane import SILENCE_SECONDS, Timeouts
from paddle_ucx.pipeline.runtime.executor import shared_executor
from paddle_ucx.pipeline.runtime.group import reduce_over_job
from paddle_ucx.pipeline.runtime.microbatches import check_sizes
from paddle_ucx.pipeline.runtime.model import DualPipeV
from paddle_ucx.pipeline.schedule.search import check_limit

# By name, what must be equal on all ranks.
Settings = Mapping[str, Json]

_DEGREES = ("dp_degree", "pp_degree", "mp_degree", "sharding_degree", "sep_degree")


def prepare(*, ports: Ports | None = None) -> None:
    """Make `init`'s patches of Paddle, for a job in which something else calls `fleet.init` afterwards."""
    if ports is not None:  # else the variable is checked later, on all ranks at once
        use_ports(ports)
    groups.give_gloo_groups_own_stores()
    v_layers.patch_pipeline_layer()
    allow_empty_optimizers()


def init(
    strategy: fleet.DistributedStrategy, *, log_level: int | str = "INFO", ports: Ports | None = None
) -> None:
    """In place of `fleet.init`, and before the PipelineLayer is built. Every rank must call it.

    `ports` are the first and the last on which the pipeline may listen, or a range.
    """

    def topology() -> Settings:
        use_ports(ports)
        requested, earlier = _topology(strategy), fleet_pipeline.strategy()
        if earlier is not None and _topology(earlier) != requested:
            raise PipelineError(
                "pipeline.init",
                f"fleet is already set up as {dict(ranks.topology())}, and would stay so",
                "Call it once, in place of fleet.init",
            )
        return requested

    agree("pipeline.init", topology)
    prepare()
    fleet.init(is_collective=True, strategy=strategy, log_level=log_level)


def distributed_model(
    layers: Layer,
    early_send: bool = True,
    *,
    max_activations: int | None = None,
    split_linears: bool = True,
    pp_stream: bool = True,
    timeout: float = 1800.0,
    silence_timeout: float = SILENCE_SECONDS,
    trace: str | os.PathLike[str] | None = None,
    ports: Ports | None = None,
) -> DualPipeV:
    """In place of `fleet.distributed_model`, for a `PipelineLayer(use_dualpipev=True)`. All ranks call it.

    With `max_activations`, a rank may hold that many stages' activations, and the passes are ordered for the
    costs that the first step measures.
    `early_send` sends a stage's input gradient before its weight gradients are computed. `split_linears`
    makes the linear layers defer theirs. `pp_stream` offers `overlapped_forward_backward` a stream.
    `timeout` is how many seconds a rank waits for a living stage, and `silence_timeout` for a silent host.
    `trace` is the file in which rank 0 keeps a Chrome trace of the latest step. `ports` are as in `init`.
    """

    def settings() -> Settings:
        use_ports(ports)
        _check_options(trace, timeout=timeout, silence_timeout=silence_timeout)
        if max_activations is not None:
            check_limit(max_activations)
        return {"early_send": bool(early_send), "max_activations": max_activations, **_model_settings(layers)}

    if groups.backend() == "bkcl":
        warnings.warn(
            "Paddle may run an XPU's transfers on its compute stream. Then none overlaps a pass, and "
            "DualPipeV can be slower than 1F1B: compare their step times.",
            stacklevel=2,
        )
    agree("pipeline.distributed_model", settings)
    groups.give_gloo_groups_own_stores()
    return DualPipeV(
        layers,
        shared_executor(),
        early_send=early_send,
        max_activations=max_activations,
        split_linears=split_linears,
        pp_stream=pp_stream,
        timeouts=Timeouts(float(timeout), float(silence_timeout)),
        trace=trace,
    )


def agree(task: str, settings: Callable[[], Settings]) -> None:
    """A collective call, which raises on all ranks if `settings` raises on one or the results differ."""
    reduce_over_job(task, settings, _require_same_settings)


def _require_same_settings(by_rank: list[Settings]) -> None:
    for name in by_rank[0]:
        require_same(name, [settings[name] for settings in by_rank])


def _topology(strategy: fleet.DistributedStrategy) -> Settings:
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


def _check_options(trace: object, **timeouts: object) -> None:
    for name, seconds in timeouts.items():
        if isinstance(seconds, bool) or not isinstance(seconds, Real) or not float(seconds) > 0:
            raise PipelineError(name, f"it is {seconds!r}", "Give a number of seconds above zero")
    if not isinstance(trace, str | os.PathLike | None) or trace == "":
        raise PipelineError("trace", f"it is {trace!r}", "Give the name of a file, or None")
    if trace is not None and ranks.rank() == 0 and not storage.can_hold_report(trace):
        raise PipelineError(trace, "the trace cannot be written there", "Name a file in a folder that exists")


def _model_settings(layers: Layer) -> Settings:
    strategy = fleet_pipeline.strategy()
    if strategy is None:
        raise PipelineError("distributed_model", "fleet is not set up", "Call ucx.pipeline.init first")
    if not uses_dualpipev(layers):
        raise PipelineError(
            type(layers).__name__,
            "it was not built for DualPipeV",
            "Build it inside ucx.pipeline.use_dualpipev(), or pass use_dualpipev=True to its PipelineLayer",
        )
    size, built_for = len(fleet_pipeline.pipeline_ranks()), v_layers.rank_count(layers)
    if built_for != size or size == 1 < ranks.world_size():
        raise PipelineError(
            "pp_degree",
            f"it is {size}, and the model was built for {built_for} of {ranks.world_size()} ranks",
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
        "the cuts between stages": v_layers.stage_boundaries(layers),
        "overlapped_forward_backward": v_layers.uses_overlap_protocol(layers),
    }


def _check_shared_weights(layers: Layer, strategy: fleet.DistributedStrategy) -> None:
    if names := v_layers.unregistered_shared_layers(layers):
        raise PipelineError(
            some_of(names),
            "Paddle has built this shared layer so that the optimizer may not see it",
            "Call ucx.pipeline.prepare before the model is built",
        )
    if names := v_layers.unsynchronized_ties(layers):
        raise PipelineError(
            some_of(names),
            "the ranks that share this weight would train it apart",
            "Keep it on one rank, or share it between two with SharedLayerDesc",
        )
    pipeline, sharding = (strategy.hybrid_configs[name] for name in ("pp_configs", "sharding_configs"))
    counts_gradients = pipeline.dp_comm_overlap or pipeline.sharding_comm_overlap or sharding.comm_overlap
    tied = v_layers.tied_parameters(layers)
    if counts_gradients and (names := [weight.name for weight in tied]):
        raise PipelineError(
            some_of(names),
            "a tied weight gets several gradients for each micro-batch, and fleet's comm_overlap expects one",
            "Turn off dp_comm_overlap and sharding's comm_overlap",
        )
    if names := [weight.name for weight in tied if is_sequence_parallel(weight)]:
        raise PipelineError(
            some_of(names),
            "a tied weight gets several gradients for each micro-batch, and the hooks of a sequence parallel "
            "one expect one",
            "Do not mark it as sequence parallel, and all-reduce its gradient yourself before the update",
        )

"""`auto.Strategy` as `dist.Strategy`. Each field is carried over or refused, unless it changes no result."""

from copy import deepcopy
from typing import NoReturn

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel import Strategy

from legacy_migration import removed
from legacy_migration.errors import MigrationError
from legacy_migration.runtime.layout import Layout
from legacy_migration.runtime.warning import warn
from paddle_ucx.backend import ranks
from paddle_ucx.backend.protocols import Layer, Optimizer, internals

_SCHEDULES = {"1F1B", "FThenB", "Eager1F1B"}


def check(strategy: Strategy) -> None:
    if not isinstance(strategy, Strategy):
        raise MigrationError("strategy", f"it is a {type(strategy).__name__}", "Pass an auto.Strategy")
    defaults = Strategy()
    for name, fields in removed.STRATEGY_FIELDS.items():
        section, default = (getattr(root, name) if name else root for root in (strategy, defaults))
        for field, remedy in fields.items() if getattr(section, "enable", True) else ():
            value = getattr(section, field)
            # Configs spell an empty list as None.
            if value != getattr(default, field) and (value or getattr(default, field)):
                if remedy not in removed.HARMLESS:
                    _refuse(f"{name}.{field}".lstrip("."), value, remedy)
                warn(f"strategy.{name}.{field} has no equivalent today, and is ignored. {remedy}.")
    if strategy.amp.enable and strategy.amp.level.lower() not in ("o1", "o2"):
        _refuse("amp.level", strategy.amp.level, 'Use "o2"')
    if strategy.pipeline.enable and strategy.pipeline.schedule_mode not in _SCHEDULES:
        _refuse("pipeline.schedule_mode", strategy.pipeline.schedule_mode, 'Use "1F1B" or "FThenB"')
    merge, pipeline = strategy.gradient_merge, strategy.pipeline
    if pipeline.enable and merge.enable and merge.k_steps != pipeline.accumulate_steps:
        remedy = "Turn it off: pipeline.accumulate_steps accumulates the gradients already"
        _refuse("gradient_merge.k_steps", merge.k_steps, remedy)


def without_pipeline(strategy: Strategy) -> Strategy:
    """The stages stay, and a run takes its batch in one piece."""
    plain = deepcopy(strategy)
    if strategy.pipeline.enable:
        plain.pipeline.enable = plain.gradient_merge.enable = False
    return plain


def accumulation_steps(strategy: Strategy) -> int:
    """The micro-batches of one optimizer step."""
    return micro_batches_per_run(strategy) * runs_per_update(strategy)


def micro_batches_per_run(strategy: Strategy) -> int:
    return int(strategy.pipeline.accumulate_steps) if strategy.pipeline.enable else 1


def runs_per_update(strategy: Strategy) -> int:
    is_merging = strategy.gradient_merge.enable and not strategy.pipeline.enable
    return int(strategy.gradient_merge.k_steps) if is_merging else 1


def gradient_factor(strategy: Strategy, replicas: int) -> float:
    """What averages the gradients. Paddle's averaging now comes after clipping, and only for Adam and SGD."""
    steps = accumulation_steps(strategy) if strategy.pipeline.enable or strategy.gradient_merge.avg else 1
    return 1 / (steps * (replicas if strategy.gradient_scale else 1))


def scales_loss(strategy: Strategy) -> bool:
    return bool(strategy.amp.enable and strategy.amp.dtype == "float16")


def shards_weights(strategy: Strategy) -> bool:
    return bool(strategy.sharding.enable and strategy.sharding.stage == 3)


def translate(strategy: Strategy, layout: Layout, is_training: bool) -> dist.Strategy:
    translated = dist.Strategy()
    translated.return_numpy = strategy.return_numpy
    translated._amp, translated._pipeline = deepcopy(strategy.amp), deepcopy(strategy.pipeline)
    if strategy.pipeline.enable:
        # 2.6 counted the stages itself. With the default of one stage, 1F1B deadlocks.
        translated._pipeline.pp_degree = len(layout.stages)
        translated._pipeline.schedule_mode = _schedule_mode(strategy, layout.stages)
    if is_training:
        translated._recompute = deepcopy(strategy.recompute)
        translated._recompute.sr, translated._recompute.no_recompute_segments = 0, []
        translated.gradient_merge.enable = runs_per_update(strategy) > 1
        translated.gradient_merge.k_steps = runs_per_update(strategy)
    return translated


def check_sending_back(translated: dist.Strategy) -> None:
    """For a forward pass in which a tensor goes to an earlier stage. 1F1B would wait for it forever."""
    if translated.pipeline.enable and translated.pipeline.schedule_mode != "FThenB":
        remedy = 'Use "FThenB", since the forward pass comes back to ranks that it has left'
        _refuse("pipeline.schedule_mode", translated.pipeline.schedule_mode, remedy)


def forget_programs(optimizer: Optimizer) -> None:
    """Drop its state, which belongs to an earlier Engine's program. 2.6 gave each Engine a copy of it."""
    for name in (
        "_accumulators",
        "_master_weights",
        "_already_create_accumulator",
        "_auxiliary_vars",
        "_learning_rate_map",
    ):
        getattr(optimizer, name).clear()


def decorate_for_amp(model: Layer, optimizer: Optimizer | None, strategy: Strategy) -> None:
    """2.6's Engine cast the weights for O2 itself."""
    if strategy.amp.enable and strategy.amp.level.lower() == "o2":
        paddle.amp.decorate(model, optimizer, level="O2", dtype=strategy.amp.dtype, master_weight=True)


def distribute_optimizer(optimizer: Optimizer, model: Layer, strategy: Strategy, layout: Layout) -> Optimizer:
    """Give it the model's distributed parameters, and shard its state if the strategy says so."""
    sharding, replicas = strategy.sharding, layout.replicas
    # Stage 3 shards all of these, and each replica has a BatchNorm's statistics of its own.
    statistics = {
        id(getattr(layer, name, None)) for layer in model.sublayers(True) for name in ("_mean", "_variance")
    }
    internals(optimizer)._parameter_list = [
        parameter for parameter in model.parameters() if id(parameter) not in statistics
    ]
    if not sharding.enable or 1 in (replicas, sharding.degree):
        return optimizer
    if sharding.degree != replicas:
        _refuse("sharding.degree", sharding.degree, f"Set it to the number of replicas, {replicas}")
    if sharding.stage == 3 and replicas < ranks.world_size():
        _refuse("sharding.stage", 3, "Use 2: beside tensor or pipeline parallelism Paddle's stage 3 fails")
    if not isinstance(optimizer, paddle.optimizer.AdamW | paddle.optimizer.SGD):
        remedy = f"Turn it off, or use AdamW or SGD in place of {type(optimizer).__name__}"
        _refuse("sharding.enable", True, remedy)
    # In a program Paddle's stage 2 shards no more than stage 1, and with a loss scale it fails.
    stages = {1: dist.ShardingStage1, 2: dist.ShardingStage1, 3: dist.ShardingStage3}
    if sharding.stage not in stages:
        _refuse("sharding.stage", sharding.stage, "Use 1, 2 or 3")
    sharded: Optimizer = dist.shard_optimizer(
        optimizer, stages[sharding.stage](layout.data_axis, layout.first_mesh)
    )
    return sharded


def _schedule_mode(strategy: Strategy, stages: list[frozenset[int]]) -> str:
    """The schedule changes no result. Today's 1F1B needs at least one micro-batch for each stage."""
    pipeline = strategy.pipeline
    if pipeline.schedule_mode == "FThenB" or pipeline.accumulate_steps < len(stages):
        return "FThenB"
    return "1F1B"


def _refuse(field: str, value: object, remedy: str) -> NoReturn:
    raise MigrationError(f"strategy.{field}", f"{value!r} has no equivalent on today's executor", remedy)

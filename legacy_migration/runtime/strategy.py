"""`auto.Strategy` as `dist.Strategy`. Every field is carried over, applied by the Engine, or refused."""

from copy import deepcopy
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel import Strategy

from legacy_migration import removed
from legacy_migration.errors import MigrationError
from legacy_migration.runtime.layout import Layout
from paddle_ucx.backend import ranks

_SCHEDULES = {"1F1B", "FThenB", "Eager1F1B"}


def check(strategy: Any) -> None:
    if not isinstance(strategy, Strategy):
        raise MigrationError("strategy", f"it is a {type(strategy).__name__}", "Pass an auto.Strategy")
    defaults = Strategy()
    for name, fields in removed.STRATEGY_FIELDS.items():
        section, default = (getattr(one, name) if name else one for one in (strategy, defaults))
        for field, remedy in fields.items() if getattr(section, "enable", True) else ():
            value = getattr(section, field)
            # Configs spell an empty list as None.
            if value != getattr(default, field) and (value or getattr(default, field)):
                _refuse(f"{name}.{field}".lstrip("."), value, remedy)
    if strategy.amp.enable and strategy.amp.level.lower() not in ("o1", "o2"):
        _refuse("amp.level", strategy.amp.level, 'Use "o2"')
    if strategy.pipeline.enable and strategy.pipeline.schedule_mode not in _SCHEDULES:
        _refuse("pipeline.schedule_mode", strategy.pipeline.schedule_mode, 'Use "1F1B" or "FThenB"')
    merge, pipeline = strategy.gradient_merge, strategy.pipeline
    if pipeline.enable and merge.enable and merge.k_steps != pipeline.accumulate_steps:
        _refuse(
            "gradient_merge.k_steps", merge.k_steps, "Turn it off: pipeline.accumulate_steps merges already"
        )


def micro_steps(strategy: Any) -> int:
    if strategy.pipeline.enable:
        return int(strategy.pipeline.accumulate_steps)
    return int(strategy.gradient_merge.k_steps) if strategy.gradient_merge.enable else 1


def merged_runs(strategy: Any) -> int:
    """How many runs make one update. A pipeline does all its micro-batches in one."""
    return 1 if strategy.pipeline.enable else micro_steps(strategy)


def gradient_factor(strategy: Any, replicas: int) -> float:
    """Paddle's own averaging now comes after clipping, and only for Adam and SGD."""
    merged = micro_steps(strategy) if strategy.pipeline.enable or strategy.gradient_merge.avg else 1
    return 1 / (merged * (replicas if strategy.gradient_scale else 1))


def scales_loss(strategy: Any) -> bool:
    return bool(strategy.amp.enable and strategy.amp.dtype == "float16")


def translated(strategy: Any, layout: Layout, training: bool) -> Any:
    """Evaluation gets nothing that belongs to an update."""
    new = dist.Strategy()
    new.return_numpy = strategy.return_numpy
    new._amp, new._pipeline = deepcopy(strategy.amp), deepcopy(strategy.pipeline)
    if strategy.pipeline.enable:
        # 2.6 counted the stages itself. With the default of one, 1F1B's ranks wait for each other.
        new._pipeline.pp_degree = len(layout.stages)
        new._pipeline.schedule_mode = _schedule(strategy.pipeline, layout.stages)
    if training:
        new._recompute = deepcopy(strategy.recompute)
        new.gradient_merge.enable = merged_runs(strategy) > 1
        new.gradient_merge.k_steps = merged_runs(strategy)
    return new


def _schedule(pipeline: Any, stages: list[frozenset[int]]) -> str:
    """The order of the micro-batches changes no result. Today's 1F1B needs one for each stage."""
    if pipeline.schedule_mode == "FThenB" or pipeline.accumulate_steps < len(stages):
        return "FThenB"
    if sum(map(len, stages)) > ranks.world_size():
        remedy = 'Use "FThenB", since the forward pass comes back to ranks that it has left'
        _refuse("pipeline.schedule_mode", pipeline.schedule_mode, remedy)
    return "1F1B"


def decorate_for_amp(model: Any, optimizer: Any, strategy: Any) -> None:
    """2.6 cast the weights for O2 itself."""
    if strategy.amp.enable and strategy.amp.level.lower() == "o2":
        paddle.amp.decorate(model, optimizer, level="O2", dtype=strategy.amp.dtype, master_weight=True)


def shards_weights(strategy: Any) -> bool:
    return bool(strategy.sharding.enable and strategy.sharding.stage == 3)


def for_optimizer(optimizer: Any, model: Any, strategy: Any, layout: Layout) -> Any:
    """Today sharding is a property of the optimizer."""
    sharding, replicas = strategy.sharding, layout.replicas
    optimizer._parameter_list = model.parameters()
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
    return dist.shard_optimizer(optimizer, stages[sharding.stage](layout.data_axis, layout.first_mesh))


def _refuse(field: str, value: Any, remedy: str) -> None:
    raise MigrationError(f"strategy.{field}", f"{value!r} has no equivalent on today's executor", remedy)

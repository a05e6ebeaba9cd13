"""`auto.Strategy` as `dist.Strategy`. Every field is carried over, applied by the Engine, or refused."""

from copy import deepcopy
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel import Strategy

from legacy_migration import removed
from legacy_migration.errors import MigrationError
from legacy_migration.runtime.layout import Layout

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
    """The loss carries the averaging. Paddle's own now comes after clipping, and only for Adam and SGD."""
    merged = micro_steps(strategy) if strategy.pipeline.enable or strategy.gradient_merge.avg else 1
    return 1 / (merged * (replicas if strategy.gradient_scale else 1))


def translated(strategy: Any, training: bool) -> Any:
    """Evaluation gets nothing that belongs to an update."""
    new = dist.Strategy()
    new.return_numpy = strategy.return_numpy
    new._amp, new._pipeline = deepcopy(strategy.amp), deepcopy(strategy.pipeline)
    if training:
        new._recompute = deepcopy(strategy.recompute)
        new.gradient_merge.enable = merged_runs(strategy) > 1
        new.gradient_merge.k_steps = merged_runs(strategy)
    return new


def decorate_for_amp(model: Any, optimizer: Any, strategy: Any) -> None:
    """2.6 cast the weights for O2 itself."""
    if strategy.amp.enable and strategy.amp.level.lower() == "o2":
        paddle.amp.decorate(model, optimizer, level="O2", dtype=strategy.amp.dtype, master_weight=True)


def for_optimizer(optimizer: Any, model: Any, strategy: Any, layout: Layout) -> Any:
    """Today sharding is a property of the optimizer."""
    sharding, replicas = strategy.sharding, layout.replicas
    optimizer._parameter_list = model.parameters()
    if not sharding.enable or 1 in (replicas, sharding.degree):
        return optimizer
    if sharding.degree != replicas:
        _refuse("sharding.degree", sharding.degree, f"Set it to the number of replicas, {replicas}")
    stages = {1: dist.ShardingStage1, 2: dist.ShardingStage2, 3: dist.ShardingStage3}
    if sharding.stage not in stages:
        _refuse("sharding.stage", sharding.stage, "Use 1, 2 or 3")
    return dist.shard_optimizer(optimizer, stages[sharding.stage](layout.data_axis, layout.first_mesh))


def _refuse(field: str, value: Any, remedy: str) -> None:
    raise MigrationError(f"strategy.{field}", f"{value!r} has no equivalent on today's executor", remedy)

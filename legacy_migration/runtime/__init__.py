"""Paddle 2.6's auto-parallel Engine, on today's executor and dataloader."""

import paddle_ucx.backend  # noqa: F401  (explains a missing Paddle)

# isort: split
from legacy_migration.removed import use_new_executor
from legacy_migration.runtime.annotations import fetch, shard_op, shard_tensor
from legacy_migration.runtime.engine import Engine

__all__ = ["Engine", "fetch", "shard_op", "shard_tensor", "use_new_executor"]

"""Paddle 2.6's auto-parallel Engine, on today's executor and dataloader."""

from paddle_ucx.backend import versions

versions.require(versions.ENGINE)  # before the imports that an older Paddle would fail

from legacy_migration.removed import use_new_executor
from legacy_migration.runtime.annotations import fetch, shard_op, shard_tensor
from legacy_migration.runtime.engine import Engine
from legacy_migration.runtime.static_mode import allow_switching_programs, enable_static

__all__ = ["Engine", "enable_static", "fetch", "shard_op", "shard_tensor", "use_new_executor"]

allow_switching_programs()

"""Paddle 2.6's Engine assumes a GPU. This lets it run on a CPU build, so that a job can be compared there."""

from __future__ import annotations

import os
import sys
from typing import Any

import paddle
from paddle.distributed.auto_parallel.static import cluster
from paddle.distributed.auto_parallel.static.process_group import ProcessGroup
from paddle.distributed.fleet import auto

from . import hooks
from .settings import Settings


def let_the_engine_run(settings: Settings) -> None:
    if paddle.is_compiled_with_cuda() or paddle.get_device() != "cpu":
        return

    def default_cluster(*_: Any) -> Any:
        machine = cluster.Cluster()
        machine.gen_default_config_cluster(node_count=1, device_count=settings.ranks)
        return machine

    modules = [module for name, module in sys.modules.items() if name.startswith("paddle.")]
    hooks.rebind(modules, {cluster.get_default_cluster: default_cluster})
    paddle.static.cuda_places = lambda *_: paddle.static.cpu_places(1)
    if settings.ranks > 1:
        _use_gloo(settings)


def _use_gloo(settings: Settings) -> None:
    """Its operators then reduce over all ranks, which is right for data parallelism."""
    has_joined = False

    def join_once(join: hooks.Function, /, *arguments: Any, **named: Any) -> None:
        nonlocal has_joined
        if not has_joined:  # the job may do it itself
            has_joined = True
            join(*arguments, **named)

    def prepare() -> None:
        os.environ.pop("POD_NAME", None)  # or the Engine would start NCCL
        ProcessGroup.instantiate = lambda _: None
        address = f"127.0.0.1:{settings.spare_port}"
        paddle.distributed.gloo_init_parallel_env(paddle.distributed.get_rank(), settings.ranks, address)

    hooks.wrap(paddle.distributed, "gloo_init_parallel_env", join_once)
    hooks.before(auto.Engine, "__init__", prepare)

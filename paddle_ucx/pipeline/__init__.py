"""DualPipeV for fleet's PipelineLayer. Planning a schedule needs no Paddle, so the runtime loads on use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paddle_ucx.pipeline.runtime.construction import use_dualpipev
    from paddle_ucx.pipeline.runtime.partitioning import partition
    from paddle_ucx.pipeline.runtime.startup import distributed_model, init, prepare

__all__ = ["distributed_model", "init", "partition", "prepare", "use_dualpipev"]

_MODULES = dict.fromkeys(__all__, "startup") | {"partition": "partitioning", "use_dualpipev": "construction"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from paddle_ucx.backend import versions

    versions.require(versions.PIPELINE)
    return getattr(import_module(f"{__name__}.runtime.{_MODULES[name]}"), name)

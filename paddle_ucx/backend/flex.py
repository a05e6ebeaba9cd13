"""Paddle's flex_checkpoint loader, which PaddleFormers uses by default."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import paddle
from paddle.distributed import fleet

from paddle_ucx import patching
from paddle_ucx.backend.layers import Layer
from paddle_ucx.backend.optimizers import Optimizer


@contextmanager
def without_fleet(optimizer: Optimizer) -> Iterator[None]:
    """On one device nothing sets fleet up or wraps the optimizer, and PaddleFormers asks for both.

    It uses neither there, so any object will do.
    """
    with ExitStack() as stack:
        for owner, name in (fleet.fleet, "_hcg"), (optimizer, "_inner_opt"):
            if not hasattr(owner, name):
                stack.enter_context(patching.replaced(owner, **{name: object()}))
        yield


def load(model: Layer, folder: Path, aoa_config: Any, offload: bool) -> None:
    paddle.distributed.load_state_dict(
        model.sharded_state_dict(), str(folder), aoa_config=aoa_config, offload=offload
    )


@contextmanager
def with_whole_parameters(wrapped: Layer) -> Iterator[None]:
    """Sharding stage 3 gives them memory for the length of a load, and then keeps its shards of it."""
    is_stage_3 = hasattr(type(wrapped), "init_slice_param")
    if is_stage_3:
        wrapped.init_slice_param()
    yield
    if is_stage_3:
        wrapped.align_param_to_buffer_and_clear_slice_param()


Shape = tuple[int, ...]
# A source's key, the box that is taken from it, the box that it fills, and the order of its axes there.
Copy = tuple[str, tuple[slice, ...], tuple[slice, ...], Shape]


def has_conversions(model: Layer) -> bool:
    return hasattr(model, "_gen_aoa_config")


def conversions(model: Layer, shapes: Mapping[str, Shape]) -> tuple[dict[str, Shape], dict[str, list[Copy]]]:
    """The files' tensors that a PaddleFormers model's `from_pretrained` expects, and how it fills each key.

    The model's AOA statements say so. Only the shapes are taken from those for saving: the copies come from
    those for loading, which are the ones that will run.
    """
    loading, dtype = model._gen_aoa_config(model.config), "float32"
    if hasattr(model, "_gen_inv_aoa_config"):
        saving = model._gen_inv_aoa_config(model.config)
    else:
        saving = loading | {"aoa_config_reverse": True}

    def run(config: dict[str, Any], sources: Mapping[str, Shape], targets: Mapping[str, Shape] | None) -> Any:
        from paddle.distributed.flex_checkpoint.aoa.aoa_engine import AOAEngine
        from paddle.distributed.flex_checkpoint.dcp.sharded_weight import ShardedWeightDesc

        def described(table: Mapping[str, Shape]) -> dict[str, Any]:
            return {
                key: [ShardedWeightDesc(key, shape, shape, (0,) * len(shape), dtype)]
                for key, shape in table.items()
            }

        return AOAEngine(
            config | {"enable_traceback": False}, described(sources), described(targets) if targets else None
        ).output_vars

    stored = {key: tuple(tensor.shape) for key, tensor in run(saving, shapes, None).items()}
    return stored, {
        key: [
            (source, taken, filled, _axes(len(taken), steps))
            for source, taken, filled, steps in tensor.slices
        ]
        for key, tensor in run(loading, stored, shapes).items()
        if tensor is not None
    }


def _axes(count: int, steps: list[str] | None) -> Shape:
    """A step is a permutation or a cast."""
    axes = tuple(range(count))
    for step in steps or ():
        if step.startswith("["):
            axes = tuple(axes[axis] for axis in json.loads(step))
    return axes


def before_each_load(action: Callable[[Path, bool], None]) -> AbstractContextManager[None]:
    """Within the block, `action` gets each folder that `paddle.distributed.load_state_dict` is to read.

    It is also told whether all ranks are making that call.
    """

    def load_state_dict(
        load: Callable[..., Any],
        state_dict: Any,
        path: str,
        process_group: Any = None,
        *more: Any,
        **named: Any,
    ) -> Any:
        action(Path(path), process_group is None)
        return load(state_dict, path, process_group, *more, **named)

    return patching.wrapped(paddle.distributed, load_state_dict=load_state_dict)

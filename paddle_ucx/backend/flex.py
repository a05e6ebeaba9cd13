"""Paddle's flex_checkpoint loader, which PaddleFormers uses by default."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import paddle
from paddle.distributed import fleet

from paddle_ucx._util import patching
from paddle_ucx.backend.protocols import Layer, Optimizer, internals

Shape = tuple[int, ...]


@contextmanager
def without_fleet(optimizer: Optimizer) -> Iterator[None]:
    """On one device nothing sets fleet up or wraps the optimizer, and PaddleFormers asks for both.

    It uses neither there, so any object will do.
    """
    with ExitStack() as stack:
        if not hasattr(fleet.fleet, "_hcg"):
            stack.enter_context(patching.replaced(fleet.fleet, _hcg=object()))
        if not hasattr(optimizer, "_inner_opt"):
            stack.enter_context(patching.replaced(optimizer, _inner_opt=object()))
        yield


def load(model: Layer, folder: Path, aoa_config: object, offload: bool) -> None:
    paddle.distributed.load_state_dict(
        internals(model).sharded_state_dict(), str(folder), aoa_config=aoa_config, offload=offload
    )


@contextmanager
def with_full_parameters(wrapped: Layer) -> Iterator[None]:
    """Under sharding stage 3, give the full parameters memory for a load, and then keep only the shards."""
    is_stage_3 = hasattr(type(wrapped), "init_slice_param")
    if is_stage_3:
        internals(wrapped).init_slice_param()
    yield
    if is_stage_3:
        internals(wrapped).align_param_to_buffer_and_clear_slice_param()


class Copy(NamedTuple):
    """A box of a stored tensor, and the box of a model's tensor that it fills."""

    stored_key: str
    source: tuple[slice, ...]
    target: tuple[slice, ...]
    axes: Shape  # the order of the source's axes in the target


def has_conversions(model: Layer) -> bool:
    return hasattr(model, "_gen_aoa_config")


def conversions(model: Layer, shapes: Mapping[str, Shape]) -> tuple[dict[str, Shape], dict[str, list[Copy]]]:
    """The files' tensors that a PaddleFormers model's `from_pretrained` expects, and how it fills each key.

    The model's AOA statements say so. Only the shapes are taken from those for saving: the copies come from
    those for loading, which are the ones that will run.
    """
    pretrained, dtype = internals(model), "float32"
    loading = pretrained._gen_aoa_config(pretrained.config)
    if hasattr(pretrained, "_gen_inv_aoa_config"):
        saving = pretrained._gen_inv_aoa_config(pretrained.config)
    else:
        saving = loading | {"aoa_config_reverse": True}

    def run(
        config: dict[str, object], sources: Mapping[str, Shape], targets: Mapping[str, Shape] | None
    ) -> Any:
        # Imported late, since older releases of Paddle lack them.
        from paddle.distributed.flex_checkpoint.aoa.aoa_engine import AOAEngine
        from paddle.distributed.flex_checkpoint.dcp.sharded_weight import ShardedWeightDesc

        def described(table: Mapping[str, Shape]) -> dict[str, list[object]]:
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
            Copy(source, taken, filled, _axes(len(taken), steps))
            for source, taken, filled, steps in tensor.slices
        ]
        for key, tensor in run(loading, stored, shapes).items()
        if tensor is not None
    }


def _axes(count: int, steps: list[str] | None) -> Shape:
    """The order of the axes after these steps, each of which is a permutation or a cast."""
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
        load: Callable[..., object],
        state_dict: object,
        path: str,
        process_group: object = None,
        *more: object,
        **named: object,
    ) -> object:
        action(Path(path), process_group is None)
        return load(state_dict, path, process_group, *more, **named)

    return patching.wrapped(paddle.distributed, load_state_dict=load_state_dict)

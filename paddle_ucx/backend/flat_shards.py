"""The flat ranges into which sharding cuts a parameter: stage 3 the weight, and `split_param` its state.

Both pad the flattened parameter at its end, so a range may reach past it.
"""

from contextlib import suppress
from typing import Any, NamedTuple

from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3

from paddle_ucx._util import patching
from paddle_ucx.backend import tensors
from paddle_ucx.backend.protocols import Tensor


class FlatRange(NamedTuple):
    """In elements."""

    start: int
    size: int


def watch() -> None:
    """Only the wrapper knows a rank's range, and a save may get the model inside it, or its state dict."""
    patching.wrap(GroupShardedStage3, _param_storage=_note_range)


def _note_range(shard: Any, parameter: Tensor, *more: object) -> None:
    shard(parameter, *more)
    wrapper = shard.__self__
    start, stop = wrapper._param2buffer[parameter.name][wrapper._rank]
    patching.replace(parameter, _ucx_flat_range=FlatRange(int(start), int(stop - start)))


def is_stage_3(parameter: Tensor) -> bool:
    return tensors.local_storage(parameter) is not parameter


def of_stage_3(parameter: Tensor) -> FlatRange | None:
    """None if it was sharded before this package was imported."""
    flat_range: FlatRange | None = vars(parameter).get("_ucx_flat_range")
    return flat_range


def finish_gathering(sharding: Any) -> None:
    """With an overlapped all-gather, a rank gets the others' ranges only in its next forward pass."""
    is_overlapped = getattr(sharding, "_all_gather_overlap_forward", False)
    for buffer in sharding._comm_buffer_list if is_overlapped else ():
        if buffer.status == buffer.Status.SHARDED:
            buffer.sync_params()
        elif buffer.status == buffer.Status.SYNCING and buffer.sync_param_task is not None:
            buffer.sync_param_task.wait()
        buffer.status = buffer.Status.READY


def attach_gradients(sharding: Any) -> None:
    """As its first step does, but only after the replicas' average, which that step therefore lacks."""
    has_replicas = (
        sharding._hcg.get_data_parallel_world_size() * sharding._hcg.get_sep_parallel_world_size() > 1
    )
    # Gradients that are released are attached anew in each step.
    if has_replicas and sharding._comm_buffer_list and not getattr(sharding, "sd_release_grads", False):
        sharding._assign_slice_grad()


def of_split_param(sharding: Any) -> dict[str, FlatRange]:
    """By generated name, for the parameters of which this rank of a `DygraphShardingOptimizerV2` has some."""
    with suppress(AssertionError):  # there are none yet
        sharding._collect_comm_buffers()  # a pipeline that overlaps its communication makes them itself
    return {
        name: FlatRange(int(view._param_begin - view._index), int(view._param_end - view._param_begin))
        for buffer in sharding._comm_buffer_list
        for name, view in buffer._sharding_param_grad_view.items()
        if view._param_begin < view._param_end
    }

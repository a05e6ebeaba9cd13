"""Master weights that must follow their parameters after a load."""

import weakref
from collections.abc import Iterable

import paddle

from paddle_ucx.backend import auto_parallel, tensors
from paddle_ucx.backend.flat_shards import FlatRange
from paddle_ucx.backend.optimizers import all_parameters
from paddle_ucx.backend.protocols import Optimizer, Tensor, internals

_built = weakref.WeakValueDictionary[int, Optimizer]()


def refresh_master(parameter: Tensor, master: Tensor, flat_range: FlatRange | None = None) -> None:
    with paddle.no_grad():
        values = parameter.astype("float32")
        if flat_range:
            start, stop = (min(index, values.size) for index in (flat_range.start, sum(flat_range)))
            padding = paddle.zeros([flat_range.size - (stop - start)], "float32")
            values = paddle.concat([values.reshape([-1])[start:stop], padding])
        elif master.is_dist():
            values = paddle.distributed.reshard(
                values, internals(master).process_mesh, internals(master).placements
            )
        auto_parallel.local_value(master).copy_(auto_parallel.local_value(values), True)


def note_built(optimizer: Optimizer) -> None:
    _built[id(optimizer)] = optimizer


def refresh_early_masters(loaded: Iterable[Tensor]) -> None:
    """Sharding stages 2 and 3 copy the weights as they wrap them, and the first step would put those back.

    Once an optimizer has other state, its master weights are its own.
    """
    weights = set(map(id, loaded))
    for optimizer in list(_built.values()):
        fields = vars(optimizer)
        masters = fields.get("_master_weights")
        if masters and not (fields.get("_accumulators_holder") or _has_stepped(optimizer)):
            for name, parameter in all_parameters(optimizer).items():
                if name in masters and id(local := tensors.local_storage(parameter)) in weights:
                    refresh_master(local, masters[name])


def _has_stepped(optimizer: Optimizer) -> bool:
    fields = vars(optimizer)
    return any(fields.get("_accumulators", {}).values()) or bool(fields.get("_already_create_accumulator"))

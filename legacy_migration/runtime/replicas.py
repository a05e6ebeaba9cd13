"""Data parallelism as on 2.6: each replica computes on its own samples, and only the gradients meet.

Today Paddle would treat the batch as one tensor, and take a mean or a BatchNorm over all replicas. So it is
told that the replicas' tensors are equal copies, and learns the truth only about the gradients.
"""

import paddle
import paddle.distributed as dist
from paddle import pir

from legacy_migration.runtime import dist_attrs
from legacy_migration.runtime.precision import ParamsGrads


def sum_gradients(params_grads: ParamsGrads, data_axis: str) -> ParamsGrads:
    """Declare each a partial sum. Paddle then adds them up once for each update."""
    return [
        (parameter, None if gradient is None else _as_partial_sum(gradient, data_axis))
        for parameter, gradient in params_grads
    ]


def _as_partial_sum(gradient: pir.Value, data_axis: str) -> pir.Value:
    pir.set_insertion_point_after(gradient.get_defining_op())  # so that the original is freed at once
    copy = paddle.assign(gradient)
    pir.reset_insertion_point_to_end()
    placements = dist_attrs.with_placement(
        gradient.process_mesh, gradient.placements, data_axis, dist.Partial()
    )
    dist_attrs.declare(copy, dist_attrs.dist_attr(copy, gradient.process_mesh, placements))
    return copy

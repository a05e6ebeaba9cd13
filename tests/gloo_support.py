"""What fleet's kinds of parallelism need and the CPU lacks, made from gloo's own collectives."""

from contextlib import nullcontext

import paddle
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer import (
    DygraphShardingOptimizerV2,
)
from paddle.distributed.fleet.meta_parallel import tensor_parallel
from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_storage
from paddle.distributed.fleet.utils import tensor_fusion_helper


class GatherColumns(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, shard, group):
        context.group, shards = group, []
        paddle.distributed.all_gather(shards, shard.contiguous(), group=group)
        return paddle.concat(shards, axis=-1)

    @staticmethod
    def backward(context, gradient):
        return gradient.chunk(context.group.nranks, axis=-1)[context.group.rank].contiguous()


def enable_hybrid_parallel():
    def all_reduce(group, tensor, op=paddle.base.core.ReduceOp.SUM):
        return group.all_reduce(tensor, op, True)

    def gather_columns(shard, group=None):
        return GatherColumns.apply(shard, group)

    paddle.base.core.ProcessGroup.all_reduce_on_calc_stream = all_reduce
    paddle.base.core.ProcessGroup.send_on_calc_stream = lambda group, tensor, peer: group.send(
        tensor, peer, True
    )
    paddle.base.core.ProcessGroup.recv_on_calc_stream = lambda group, tensor, peer: group.recv(
        tensor, peer, True
    )
    paddle._C_ops.c_identity = lambda tensor, *options: tensor.clone()
    mp_ops._c_concat = paddle.distributed.collective._c_concat = gather_columns
    # The rank's shard is a view of the buffer, so reducing the entire buffer will do.
    paddle.distributed.reduce_scatter = lambda shard, buffer, **options: paddle.distributed.all_reduce(
        buffer, **options
    )
    tensor_fusion_helper.get_current_device_type = lambda: "gpu"
    group_sharded_storage.device_guard = lambda *device: nullcontext()
    # On the CPU, clear_gradient lets the next backward pass replace the view of sharding's buffer.
    DygraphShardingOptimizerV2.clear_grad = lambda optimizer, set_to_zero=True: [
        parameter.grad.zero_() for parameter in optimizer._parameter_list if not parameter.stop_gradient
    ]
    # The ranks read the same batches already.
    tensor_parallel.broadcast_input_data = lambda groups, *inputs, **named: (inputs, named)
    paddle.distributed.ParallelEnv._device_id = 0

"""What fleet's kinds of parallelism need and the CPU lacks, made from gloo's own collectives."""

from contextlib import nullcontext

import paddle
from paddle.distributed.auto_parallel.static.process_group import new_process_group
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer import (
    DygraphShardingOptimizerV2,
)
from paddle.distributed.fleet.meta_parallel import tensor_parallel
from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_storage
from paddle.distributed.fleet.utils import tensor_fusion_helper


class GatherColumns(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, share, group):
        context.group, shares = group, []
        paddle.distributed.all_gather(shares, share.contiguous(), group=group)
        return paddle.concat(shares, axis=-1)

    @staticmethod
    def backward(context, gradient):
        return gradient.chunk(context.group.nranks, axis=-1)[context.group.rank].contiguous()


def fill():
    def all_reduce(group, tensor, op=paddle.base.core.ReduceOp.SUM):
        return group.all_reduce(tensor, op, True)

    def gather_columns(share, group=None):
        return GatherColumns.apply(share, group)

    paddle.base.core.ProcessGroup.all_reduce_on_calc_stream = all_reduce
    paddle.base.core.ProcessGroup.send_on_calc_stream = lambda group, tensor, peer: group.send(
        tensor, peer, True
    )
    paddle.base.core.ProcessGroup.recv_on_calc_stream = lambda group, tensor, peer: group.recv(
        tensor, peer, True
    )
    paddle._C_ops.c_identity = lambda tensor, *options: tensor.clone()
    mp_ops._c_concat = paddle.distributed.collective._c_concat = gather_columns
    # The rank's share is a view of the whole, so reducing all of it will do.
    paddle.distributed.reduce_scatter = lambda share, whole, **options: paddle.distributed.all_reduce(
        whole, **options
    )
    tensor_fusion_helper.get_current_device_type = lambda: "gpu"
    group_sharded_storage.device_guard = lambda *device: nullcontext()
    # On the CPU, clear_gradient lets the next backward pass replace the view of sharding's buffer.
    DygraphShardingOptimizerV2.clear_grad = lambda optimizer, set_to_zero=True: [
        one.grad.zero_() for one in optimizer._parameter_list
    ]
    # The ranks read the same batches already.
    tensor_parallel.broadcast_input_data = lambda groups, *inputs, **named: (inputs, named)
    paddle.distributed.ParallelEnv._device_id = 0


def fill_static_sends():
    """Programs have no send or receive on the CPU. Between two ranks a broadcast is both."""
    executor = paddle.base.executor._StandaloneExecutor
    create = executor.__init__

    def with_broadcasts(self, place, plan, scope):
        for program in map(plan.ir_program, plan.job_types()):
            for op in program.global_block().ops:
                if op.name() in ("pd_op.send_v2", "pd_op.recv_v2"):
                    with paddle.static.program_guard(program):
                        _replace_by_broadcast(op)
        create(self, place, plan, scope)

    executor.__init__ = with_broadcasts


def _replace_by_broadcast(op):
    # All of a process's operators share one communicator.
    ring, rank = new_process_group([0, 1]).id, paddle.distributed.get_rank()
    paddle.pir.set_insertion_point(op)
    if op.name() == "pd_op.send_v2":
        paddle._C_ops.broadcast(op.operand_source(0), ring, rank)
    else:
        received = op.result(0)
        received.replace_all_uses_with(
            paddle._C_ops.broadcast(paddle.zeros(received.shape, received.dtype), ring, 1 - rank)
        )
    op.erase()

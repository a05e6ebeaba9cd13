"""The operators between ranks that programs lack on the CPU, put in just before one runs.

Their messages are files, so a send never waits for its receiver.
"""

import time
from collections import Counter
from unittest.mock import patch

import numpy as np
import paddle
from paddle.distributed import get_rank
from paddle.distributed.auto_parallel.static.process_group import get_process_group
from paddle.static.amp.decorator import OptimizerWithMixedPrecision

from legacy_migration.runtime import communication

REDUCTIONS = {0: np.sum, 1: np.max, 2: np.min}


class Post:
    def __init__(self, folder):
        self.folder, self.counts = folder, Counter()

    def send(self, array, rank):
        draft = self.folder / f"draft{get_rank()}.npy"
        np.save(draft, array)
        draft.rename(self._next(get_rank(), rank, "sent"))
        return array

    def receive(self, rank):
        message = self._next(rank, get_rank(), "received")
        while not message.exists():
            time.sleep(0.001)
        return np.load(message)

    def gather(self, array, ranks):
        for rank in ranks:
            self.send(array, rank)
        return [self.receive(rank) for rank in ranks]

    def _next(self, *route):
        self.counts[route] += 1
        return self.folder / f"{route[0]}-{route[1]}-{self.counts[route]}.npy"


def fill(folder, *, several_groups):
    """gloo's own collectives stay, unless the program has several groups, which they would mix up."""
    post = Post(folder)
    operators = {
        "send_v2": lambda x, ranks, options: post.send(x, ranks[options["peer"]]),
        "recv_v2": lambda _, ranks, options: post.receive(ranks[options["peer"]]),
        "reduce_scatter": lambda x, ranks, _: np.split(sum(post.gather(x, ranks)), len(ranks))[
            ranks.index(get_rank())
        ],
    }
    if several_groups:
        communication._on_gloo = lambda group: None
        operators["all_gather"] = lambda x, ranks, _: np.concatenate(post.gather(x, ranks))
        operators["broadcast"] = lambda x, ranks, options: post.gather(x, ranks)[options["root"]]
        operators["all_reduce"] = lambda x, ranks, options: REDUCTIONS[options["reduce_type"]](
            post.gather(x, ranks), axis=0
        ).astype(x.dtype)
    paddle.set_flags({"FLAGS_new_executor_sequential_run": True})  # messages are matched by their order
    executor = paddle.base.executor._StandaloneExecutor
    create = executor.__init__

    def filled(self, place, plan, scope):
        for program in map(plan.ir_program, plan.job_types()):
            for op in program.global_block().ops:
                if op.has_attr("events_to_wait"):  # those of the sends' streams
                    op.set_str_array_attr("events_to_wait", [])
                if operator := operators.get(op.name().removeprefix("pd_op.")):
                    with paddle.static.program_guard(program):
                        _replace(op, operator)
                else:
                    assert not several_groups or not op.has_attr("ring_id"), op.name()
        create(self, place, plan, scope)

    executor.__init__ = filled


def in_two_dtypes(first=slice(0, None, 2), second=slice(1, None, 2)):
    """On a card O2 leaves the norms in float32, and their gradients are checked for overflow apart."""

    def split(optimizer, pairs):
        gradients = [gradient for _, gradient in pairs]
        return gradients, gradients[first], gradients[second]

    return patch.object(OptimizerWithMixedPrecision, "_split_grads", split)


def _replace(op, operator):
    paddle.pir.set_insertion_point(op)
    options = {name: op.int_attr(name) for name in ("peer", "root", "reduce_type") if op.has_attr(name)}
    ranks = get_process_group(op.int_attr("ring_id")).ranks
    model = op.result(0) if op.num_results() else op.operand_source(0)
    meta = paddle.static.MetaTensor(dtype=model.dtype, shape=model.shape)

    def run(tensor):
        return paddle.to_tensor(operator(tensor.numpy(), ranks, options))

    def described(tensor):
        return meta

    in_python = paddle.static.register_op(
        run, name=f"gap{op.id()}", infer_meta=described, input_names=["x"], output_names=["y"]
    )
    result = in_python(op.operand_source(0) if op.num_operands() else paddle.zeros([1]))
    if op.num_results():
        op.result(0).replace_all_uses_with(result)
    op.erase()

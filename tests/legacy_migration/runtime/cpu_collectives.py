"""Stand-ins for the collectives that static programs lack on the CPU.

Their messages are files, so a send never waits for its receiver.
"""

import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
import paddle
from paddle.base.executor import _StandaloneExecutor
from paddle.base.framework import flag_guard
from paddle.distributed import get_rank
from paddle.distributed.auto_parallel.static.process_group import get_process_group
from paddle.static.amp.decorator import OptimizerWithMixedPrecision

from legacy_migration.runtime import communication
from paddle_ucx._util.patching import wrapped

REDUCTIONS = {0: np.sum, 1: np.max, 2: np.min}


class FileChannel:
    """Ordered messages between the ranks, through a folder."""

    def __init__(self, folder):
        self.folder, self.counts = folder, Counter()

    def send(self, array, rank):
        draft = self.folder / f"draft{get_rank()}.npy"
        np.save(draft, array)
        draft.rename(self._next_message(get_rank(), rank, "sent"))
        return array

    def receive(self, rank):
        message = self._next_message(rank, get_rank(), "received")
        while not message.exists():
            time.sleep(0.005)
        return np.load(message)

    def gather(self, array, ranks):
        for rank in ranks:
            self.send(array, rank)
        return [self.receive(rank) for rank in ranks]

    def _next_message(self, *route):
        self.counts[route] += 1
        return self.folder / f"{route[0]}-{route[1]}-{self.counts[route]}.npy"


@contextmanager
def through_files(folder, *, several_groups):
    """gloo's collectives stay, unless the program has several groups: the CPU would use one for all."""
    channel = FileChannel(folder)
    operators = {
        "reduce_scatter": lambda x, ranks, _: np.split(sum(channel.gather(x, ranks)), len(ranks))[
            ranks.index(get_rank())
        ],
    }

    def replace_operators(create_executor, place, plan, scope):
        for program in map(plan.ir_program, plan.job_types()):
            for op in program.global_block().ops:
                if operator := operators.get(op.name().removeprefix("pd_op.")):
                    with paddle.static.program_guard(program):
                        _replace(op, operator)
                else:
                    assert not several_groups or not op.has_attr("ring_id"), op.name()
        create_executor(place, plan, scope)

    with ExitStack() as stack:
        if several_groups:
            operators["all_gather"] = lambda x, ranks, _: np.concatenate(channel.gather(x, ranks))
            operators["broadcast"] = lambda x, ranks, options: channel.gather(x, ranks)[options["root"]]
            operators["all_reduce"] = lambda x, ranks, options: REDUCTIONS[options["reduce_type"]](
                channel.gather(x, ranks), axis=0
            ).astype(x.dtype)
            # The Engine refuses such a program only because of the collectives that are replaced here.
            stack.enter_context(patch.object(communication, "_require_one_collective_group"))
        # Messages are matched by their order.
        stack.enter_context(flag_guard("FLAGS_new_executor_sequential_run", True))
        stack.enter_context(wrapped(_StandaloneExecutor, __init__=replace_operators))
        yield


def gradients_in_two_dtypes(first=slice(0, None, 2), second=slice(1, None, 2)):
    """On a device O2 leaves the norms in float32, and their gradients are checked for overflow separately."""

    def split(optimizer, params_grads):
        gradients = [gradient for _, gradient in params_grads]
        return gradients, gradients[first], gradients[second]

    return patch.object(OptimizerWithMixedPrecision, "_split_grads", split)


def _replace(op, operator):
    paddle.pir.set_insertion_point(op)
    options = {name: op.int_attr(name) for name in ("root", "reduce_type") if op.has_attr(name)}
    ranks = get_process_group(op.int_attr("ring_id")).ranks
    like = op.result(0)
    meta = paddle.static.MetaTensor(dtype=like.dtype, shape=like.shape)

    def run(tensor):
        return paddle.to_tensor(operator(tensor.numpy(), ranks, options))

    def infer_meta(tensor):
        return meta

    python_op = paddle.static.register_op(
        run, name=f"stand_in{op.id()}", infer_meta=infer_meta, input_names=["x"], output_names=["y"]
    )
    like.replace_all_uses_with(python_op(op.operand_source(0)))
    op.erase()

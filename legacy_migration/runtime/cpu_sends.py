"""Sends between pipeline stages on the CPU, where Paddle's static programs have no kernel for them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import numpy as np
import paddle
from paddle import pir
from paddle.base import core
from paddle.base.dygraph.base import switch_to_static_graph
from paddle.base.framework import flag_guard
from paddle.distributed.auto_parallel.static.process_group import get_process_group

from legacy_migration.errors import MigrationError
from paddle_ucx.backend import groups, ranks
from paddle_ucx.backend.protocols import Tensor

_SEND, _RECEIVE = "pd_op.send_v2", "pd_op.recv_v2"
_FIRST_GROUP_ID = 1_000_000  # those of `new_group` and of static programs share one table


class _Channel:
    """One direction between two ranks. A send on gloo blocks, and in 1F1B both ends send at once."""

    def __init__(self, sender: int, receiver: int) -> None:
        index = int(ranks.rank() == receiver)
        group_id = _FIRST_GROUP_ID + sender * ranks.world_size() + receiver
        with groups.own_store(f"sends {sender} {receiver}", index, 2) as store:
            self._group = core.ProcessGroupGloo.create(store, index, 2, group_id)
        self._thread = ThreadPoolExecutor(1)

    def send(self, tensor: Tensor) -> Future[object]:
        message = _as_message(tensor.numpy())
        return self._thread.submit(self._group.send, message, 1, True)

    def receive(self, like: np.ndarray) -> np.ndarray:
        message = _as_message(like)
        self._group.recv(message, 0, True)
        return message.numpy().view(like.dtype).reshape(like.shape)


class CpuSends:
    """Those of one mode's programs."""

    def __init__(self, programs: Sequence[pir.Program]) -> None:
        self._pending: list[Future[object]] = []
        transfers = [
            op for program in programs for op in program.global_block().ops if op.name() in (_SEND, _RECEIVE)
        ]
        self._is_used = bool(transfers) and groups.is_gloo()
        if not self._is_used:
            return
        if not hasattr(paddle.static, "register_op"):
            raise MigrationError(
                "the pipeline", "this Paddle cannot send between stages on the CPU", "Use Paddle 3.3"
            )
        for ends in sorted(set(map(_ends, transfers))):  # in one order, since each waits for its other end
            channel_between(*ends)
        for program in programs:
            self._replace_all(program)

    @contextmanager
    def running(self) -> Iterator[None]:
        if not self._is_used:
            yield
            return
        with flag_guard("FLAGS_new_executor_sequential_run", True):  # messages are matched by their order
            yield
        while self._pending:
            self._pending.pop().result()

    @switch_to_static_graph  # type: ignore[untyped-decorator]
    def _replace_all(self, program: pir.Program) -> None:
        with paddle.static.program_guard(program):
            for op in program.global_block().ops:
                if op.has_attr("events_to_wait"):  # those of the sends' streams
                    op.set_str_array_attr("events_to_wait", [])
                if op.name() in (_SEND, _RECEIVE):
                    self._replace(op)

    def _replace(self, op: pir.Operation) -> None:
        channel, is_send = channel_between(*_ends(op)), op.name() == _SEND
        pir.set_insertion_point(op)
        operand = op.operand_source(0) if is_send else paddle.zeros([1])
        like = operand if is_send else op.result(0)
        shape, dtype = list(like.shape), like.dtype
        stored_dtype, pending = paddle.base.data_feeder.convert_dtype(dtype), self._pending

        def run(tensor: Tensor) -> Tensor:
            if is_send:
                pending.append(channel.send(tensor))
                return _tensor(tensor.numpy())
            return _tensor(channel.receive(np.empty(shape, stored_dtype)))

        def infer_meta(_: object) -> object:
            return paddle.static.MetaTensor(dtype=dtype, shape=shape)

        python_op = paddle.static.register_op(
            run, name=f"cpu_transfer{op.id()}", infer_meta=infer_meta, input_names=["x"], output_names=["y"]
        )
        result = python_op(operand)
        if not is_send:
            op.result(0).replace_all_uses_with(result)
        op.erase()


def _ends(op: pir.Operation) -> tuple[int, int]:
    """The sender and the receiver."""
    peer = get_process_group(op.int_attr("ring_id")).ranks[op.int_attr("peer")]
    return (ranks.rank(), peer) if op.name() == _SEND else (peer, ranks.rank())


@cache
def channel_between(sender: int, receiver: int) -> _Channel:
    return _Channel(sender, receiver)


def _as_message(array: np.ndarray) -> Tensor:
    return _tensor(np.ascontiguousarray(array).reshape(-1).view(np.uint8))


def _tensor(array: np.ndarray) -> Tensor:
    """Also in static mode, in which the executor calls an operator."""
    tensor: Tensor = core.eager.Tensor(value=array, place=paddle.CPUPlace())
    return tensor

"""The schedule of Paddle's DualPipeV as data, from a dry run of its own loop."""

from collections import Counter, deque
from types import SimpleNamespace

from paddle.distributed.fleet.meta_parallel.dualpipev import DualPipeVParallel

from paddle_ucx.pipeline.schedule.actions import CommOp, Compute, Schedule


def paddle_dualpipev(ranks, micro_batches):
    layout = Schedule([*range(ranks), *reversed(range(ranks))], [])
    return layout._replace(actions=[DryRun(layout, rank, micro_batches).actions for rank in range(ranks)])


class DryRun(DualPipeVParallel):
    """One rank's loop, which records its actions in place of taking them."""

    def __init__(self, layout, rank, micro_batches):
        stages = rank, len(layout.rank_of_stage) - 1 - rank
        vars(self).update(
            group_rank=rank,
            num_ranks=len(layout.rank_of_stage) // 2,
            accumulate_steps=micro_batches,
            need_recv_meta=False,
            pp_group=None,
            overlapped_forward_backward=False,
            _overlap_p2p_comm=False,
            _p2p_helper=SimpleNamespace(recv_meta_from_head=lambda *_: None),
            _layers=SimpleNamespace(allreduce_shared_weight_gradients=lambda: None),
            _broadcast_final_loss=lambda: None,
            layout=layout,
            stages=stages,
            actions=[],
            counts=Counter(),
            deferred=deque(),
            batches={"F": [], "B": []},
        )
        self.forward_backward_pipeline(None, None)

    __setattr__ = object.__setattr__

    def _next(self, purpose, kind, phase):
        self.counts[purpose, kind, phase] += 1
        return Compute(kind, self.stages[phase], self.counts[purpose, kind, phase] - 1)

    def _queue(self, comm_type, kind, phase):
        messages_of = self.layout.sent_after if comm_type == "send" else self.layout.received_for
        self.batches[kind] += [
            CommOp(comm_type, message) for message in messages_of(self._next(comm_type, kind, phase))
        ]

    def _recv_forward(self, phase):
        self._queue("receive", "F", phase)

    def _send_forward(self, phase):
        self._queue("send", "F", phase)

    def _recv_backward(self, phase):
        self._queue("receive", "B", phase)

    def _send_backward(self, phase):
        self._queue("send", "B", phase)

    def _commit_and_wait_comm(self, *_):
        for batch in self.batches.values():
            self.actions += [*batch, *(CommOp("wait", op.message) for op in batch)]
            batch.clear()

    def _forward_compute(self, phase, _):
        self.actions.append(self._next("compute", "F", phase))

    def _backward_compute(self, phase, enable_zb=False):
        full = self._next("compute", "B", phase)
        self.actions.append(full._replace(kind="dX") if enable_zb else full)
        if enable_zb:
            self.deferred.append(full._replace(kind="dW"))

    def _weight_pass(self):
        self._commit_and_wait_comm()
        self.actions.append(self.deferred.popleft())

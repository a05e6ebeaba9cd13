"""Stock DualPipeV's schedule as data, from a dry run of its own loop."""

from collections import Counter, deque
from types import SimpleNamespace

from paddle.distributed.fleet.meta_parallel.dualpipev import DualPipeVParallel

from paddle_ucx.pipeline.actions import Compute, Schedule, Traffic


def stock_dualpipev(ranks, micro_batches):
    empty = Schedule([*range(ranks), *reversed(range(ranks))], [])
    return empty._replace(actions=[DryRun(empty, rank, micro_batches).actions for rank in range(ranks)])


class DryRun(DualPipeVParallel):
    def __init__(self, empty, rank, micro_batches):
        stages = rank, len(empty.rank_of_stage) - 1 - rank
        vars(self).update(
            group_rank=rank,
            num_ranks=len(empty.rank_of_stage) // 2,
            accumulate_steps=micro_batches,
            need_recv_meta=False,
            pp_group=None,
            overlapped_forward_backward=False,
            _overlap_p2p_comm=False,
            _p2p_helper=SimpleNamespace(recv_meta_from_head=lambda *_: None),
            _layers=SimpleNamespace(allreduce_shared_weight_gradients=lambda: None),
            _broadcast_final_loss=lambda: None,
            empty=empty,
            stages=stages,
            actions=[],
            counts=Counter(),
            owed=deque(),
            batches={"F": [], "B": []},
        )
        self.forward_backward_pipeline(None, None)

    __setattr__ = object.__setattr__

    def _next(self, purpose, kind, phase):
        self.counts[purpose, kind, phase] += 1
        return Compute(kind, self.stages[phase], self.counts[purpose, kind, phase] - 1)

    def _queue(self, verb, kind, phase):
        messages_of = self.empty.made_by if verb == "send" else self.empty.needed_by
        self.batches[kind] += [Traffic(verb, one) for one in messages_of(self._next(verb, kind, phase))]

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
            self.actions += [*batch, *(one._replace(verb="wait") for one in batch)]
            batch.clear()

    def _forward_compute(self, phase, _):
        self.actions.append(self._next("compute", "F", phase))

    def _backward_compute(self, phase, enable_zb=False):
        whole = self._next("compute", "B", phase)
        self.actions.append(whole._replace(kind="dX") if enable_zb else whole)
        if enable_zb:
            self.owed.append(whole._replace(kind="dW"))

    def _weight_pass(self):
        self._commit_and_wait_comm()
        self.actions.append(self.owed.popleft())

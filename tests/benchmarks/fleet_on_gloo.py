"""Lets fleet's own schedules run on gloo, with none of their code changed.

They post sends and receives in batches and expect them to run at once. Here each direction between two ranks
has a group and a thread, and a batch ends when all of it has.
"""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import paddle
from paddle.distributed.fleet.meta_parallel import dualpipev


class Direction:
    """The group and the thread for one rank's sends to another."""

    def __init__(self, group):
        self.group, self.thread = group, ThreadPoolExecutor(1)

    def post(self, verb, tensor):
        move = getattr(self.group.process_group, verb)
        return SimpleNamespace(wait=self.thread.submit(move, tensor, 1 - self.group.rank, True).result)


class BatchingGroup:
    """A process group with the batched sends and receives that gloo's lacks."""

    def __init__(self, group):
        self.collectives, self.batch = group.process_group, None
        ring = range(group.nranks)
        self.directions = {
            ends: Direction(paddle.distributed.new_group(list(ends)))
            for ends in sorted({(rank, (rank + step) % len(ring)) for rank in ring for step in (1, -1)})
        }
        self.rank = group.rank

    def __getattr__(self, name):
        return getattr(self.collectives, name)

    def send(self, tensor, peer, sync_op=True):
        return self.directions[self.rank, peer].post("send", tensor)

    def recv(self, tensor, peer, sync_op=True):
        return self.directions[peer, self.rank].post("recv", tensor)

    def send_on_calc_stream(self, tensor, peer):
        self._join(self.send(tensor, peer))

    def recv_on_calc_stream(self, tensor, peer):
        self._join(self.recv(tensor, peer))

    def _join(self, task):
        task.wait() if self.batch is None else self.batch.append(task)

    def _start_coalescing(self):
        self.batch = []

    def _end_coalescing(self, tasks=None):
        batch, self.batch = self.batch, None
        for task in batch:
            task.wait()

    def get_stream(self, place):
        return None


def install(pipeline_group):
    """For a job that is one pipeline."""
    pipeline_group._pg = BatchingGroup(pipeline_group)
    # Its DualPipeV makes CUDA events even when nothing waits for them.
    dualpipev.deep_ep = SimpleNamespace(get_event_from_custom_stream=lambda stream: None)
    paddle.device.current_stream = lambda: SimpleNamespace(stream_base=None)

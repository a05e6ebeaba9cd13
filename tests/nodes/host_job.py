"""A job for two hosts: it trains up to a step, from its last checkpoint, and prints each loss."""

import os
import sys

import paddle

import paddle_ucx as ucx
from tests.state import layouts

if __name__ == "__main__":
    layouts.start("sharding", replicas=1)
    del os.environ["GLOO_SOCKET_IFNAME"]  # a job on devices has no need of it
    model, optimizer = layouts.build("sharding", 1)
    print("latest", ucx.latest(sys.argv[1]), flush=True)
    with ucx.Checkpointer(sys.argv[1], model, optimizer, every=2, keep=2) as checkpoints:
        for step in range(checkpoints.resume() + 1, int(sys.argv[2]) + 1):
            [loss] = layouts.train(model, optimizer, 1)
            print(f"rank {paddle.distributed.get_rank()} step {step} loss {loss!r}", flush=True)
            checkpoints.step(step)

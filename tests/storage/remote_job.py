"""A job that trains up to a step, with its checkpoints in the given folder. It prints each step's weights."""

import sys

import paddle
import xxhash

import paddle_ucx as ucx
from tests.state.jobs import adamw, build, train

output, last = sys.argv[1], int(sys.argv[2])
model = build(1, width=8)
# Large enough for a multipart upload, and different on each rank.
rank = paddle.distributed.get_rank()
model.register_buffer(f"of_rank_{rank}", paddle.rand([4_300_000]) + rank)
optimizer = adamw(model)
with ucx.Checkpointer(output, model, optimizer, every=1, keep=2) as checkpoints:
    for step in range(checkpoints.resume() + 1, last + 1):
        train(model, optimizer, 1)
        getattr(model, f"of_rank_{rank}").scale_(1.5)
        values = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
        print(f"step {step}: {xxhash.xxh3_64_hexdigest(values)}", flush=True)
        checkpoints.step(step)

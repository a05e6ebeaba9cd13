"""Saves, resumes and rotates in a folder on a bucket's mount."""

import os
import sys
from pathlib import Path

import paddle

import paddle_ucx as ucx
from paddle_ucx.cli import main
from paddle_ucx.storage import mounts
from tests import faults
from tests.state.jobs import adamw, build, train

mount = Path(sys.argv[1])
assert mounts.is_bucket(mount)


def run(seed, last, background=False):
    model = build(seed)
    model.register_buffer("large", paddle.rand([5_000_000]))  # several threads write its file
    optimizer, losses = adamw(model), []
    with ucx.Checkpointer(
        mount / "run", model, optimizer, every=1, keep=2, background=background
    ) as checkpoints:
        for step in range(checkpoints.resume() + 1, last + 1):
            losses += train(model, optimizer, 1)
            checkpoints.step(step)
    return losses


losses = run(1, last=2)
assert faults.in_child(lambda: run(2, last=3), kill_at=12)
losses += run(3, last=4, background=True)
straight = build(1)
paddle.rand([5_000_000])
assert losses == train(straight, adamw(straight), 4)
assert sorted(os.listdir(mount / "run")) == ["checkpoint-3", "checkpoint-4"], os.listdir(mount / "run")
for version in 1, 2:
    ucx.save(mount / "last", straight, extra=version)
assert ucx.resume(mount / "last", straight) == 2
assert (
    main(["accept", str(mount / "last")]) == main(["export", str(mount / "last"), str(mount / "model")]) == 0
)

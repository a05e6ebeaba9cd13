"""One of two ranks, of which one fails in each of several ways. Both must raise, and both go on."""

import os
import signal
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.checkpoint import commit, failed_loads
from tests.training.jobs import flip_bit
from tests.training.test_commit import room_for

paddle.distributed.init_parallel_env()
rank, output = paddle.distributed.get_rank(), Path(sys.argv[1])
folder, state = output / "c", {f"w{rank}": paddle.ones([1_000_000])}


def interrupt(*signalled):
    raise KeyboardInterrupt


def refused(cause):
    return pytest.raises(ucx.UcxError, match=cause)


ucx.save(folder, state, extra="old")
for failing in 0, 1:
    with refused("free space"), room_for(10_000) if rank == failing else nullcontext():
        ucx.save(folder, state, extra="new")
    with refused("cannot keep a set"):
        ucx.save(folder, state, extra={1} if rank == failing else None)
with refused("rank 0 has 'c0' and rank 1 has 'c1'"):
    ucx.save(output / f"c{rank}", state)
with refused("do not see the same folder"):
    ucx.save(output / f"host{rank}" / "c", state)
with refused("rank 1 is at 'resume'"):
    (ucx.resume if rank else ucx.save)(folder, state)
# Rank 1 is interrupted while it waits, and rank 0 while it publishes.
publish = commit.Transaction.commit
commit.Transaction.commit = lambda *arguments: time.sleep(2) or interrupt()
signal.signal(signal.SIGALRM, interrupt)
signal.alarm(rank)
with pytest.raises(KeyboardInterrupt):
    ucx.save(folder, state, extra="new")
commit.Transaction.commit = publish
assert ucx.resume(folder, state) == "old"
assert sorted(os.listdir(output)) == ["c", "host0"]

if rank:
    flip_bit(folder / "model-00002-of-00002.safetensors", 30_000_000)
with refused("model-00002-of-00002.*checksum"):
    ucx.resume(folder, state)
# Rank 0 has read its own share without fault, and the model as a whole is still half loaded.
with refused("failed midway"):
    failed_loads.require_loaded(state.values())
print("every failure was raised")

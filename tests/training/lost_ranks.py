"""One of three ranks that were started without launch, which would end the others at the first death.

Usage: lost_ranks.py FOLDER CASE. A rank that survives prints its error, and how long it waited.
"""

import ctypes
import os
import signal
import sys
import time

import paddle

import paddle_ucx as ucx
from paddle_ucx.backend import rendezvous, store
from paddle_ucx.checkpoint import writer

folder, case = sys.argv[1:]
paddle.distributed.init_parallel_env()
rank, state, write_files = paddle.distributed.get_rank(), {"w": paddle.ones([4])}, writer.write_files
if case != "lost host":
    store.FROZEN_SECONDS = 3


def while_writing(action):
    writer.write_files = lambda *arguments: (action(), write_files(*arguments))[1]


def die(how=signal.SIGKILL):
    os.kill(os.getpid(), how)


paddle.distributed.all_reduce(paddle.ones([1]))  # so that no rank dies while gloo still connects
if case == "dead before the first call" and rank == 1:
    time.sleep(1)
    die()
if case == "dead while writing" and rank == 2:
    while_writing(die)
if case == "rank 0 dead" and rank == 0:
    while_writing(die)
if case == "rank 0 frozen" and rank == 0:
    while_writing(lambda: die(signal.SIGSTOP))
if case == "dead while rank 0 is stuck":
    ucx.save(f"{folder}/first", state)
    if rank != 1:
        die() if rank else time.sleep(200)
if case == "lost host" and rank == 2:
    while_writing(lambda: print("writing", flush=True) or time.sleep(2))
if case == "late":
    rendezvous.TIMEOUT_SECONDS = 200 if rank == 0 else 4
    time.sleep(200 * (rank == 2))
if case == "slow disk" and rank != 1:
    while_writing(lambda: ctypes.PyDLL(None).sleep(6 + rank))  # with the GIL, as some writers hold it

started = time.monotonic()
try:
    ucx.save(f"{folder}/c", state)
except ucx.CheckpointError as error:
    print(f"after {time.monotonic() - started:.0f} s: {error.cause}", flush=True)
else:
    print("saved", flush=True)

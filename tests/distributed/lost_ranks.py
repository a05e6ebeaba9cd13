"""Three ranks that save, of which one is lost. Launch would end the others at the first death."""

import ctypes
import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import paddle

import paddle_ucx as ucx
from paddle_ucx.backend import store
from paddle_ucx.distributed import rendezvous
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.rng import fileformat
from tests.processes import rank_variables

SECONDS = 200


def outcomes(case, thread, folder, survivors):
    """What the save of each surviving rank ended with. They are forked from one import of Paddle."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "paddle_ucx.state.save"])
    with ExitStack() as stack:
        ranks = []
        for variables in rank_variables(3, folder):
            ranks.append(process := context.Process(target=run_rank, args=(case, thread, folder, variables)))
            process.start()
            stack.callback(process.kill)
        for rank in survivors:
            ranks[rank].join(SECONDS)
            assert ranks[rank].exitcode == 0
    return [(folder / f"outcome of {rank}").read_text() for rank in survivors]


def run_rank(case, thread, folder, variables):
    os.environ.update(variables)
    paddle.distributed.init_parallel_env()
    paddle.distributed.all_reduce(paddle.ones([1]))  # so that no rank dies while gloo still connects
    rank = paddle.distributed.get_rank()

    def save():
        case(rank, thread)
        try:
            ucx.save(folder / "checkpoint", {"w": paddle.ones([4])})
        except ucx.CheckpointError as error:
            return error.cause
        return "saved"

    with ThreadPoolExecutor(1) as pool:
        outcome = save() if thread == "main" else pool.submit(save).result()
    (folder / f"outcome of {rank}").write_text(outcome)
    ctypes.pythonapi.Py_Exit(0)  # multiprocessing would skip the exit handlers


def die(how=signal.SIGKILL):
    os.kill(os.getpid(), how)


def while_writing(action):
    write = fileformat.write
    fileformat.write = lambda *arguments: (action(), write(*arguments))


def wait_for_count(key, count):
    """On Paddle's own connection, so that this rank stays unknown to the monitor."""
    while paddle.base.core.create_or_get_global_tcp_store().add(key, 0) < count:
        time.sleep(0.05)


def dead_before_the_first_call(rank, thread):
    if rank == 1:
        wait_for_count(f"ucx/slow/{thread}", 1)
        die()


def dead_while_writing(rank, thread):
    if rank == 2:
        while_writing(die)


def dead_while_rank0_is_stuck(rank, thread):
    current_coordinator().barrier("starting")
    if rank == 0:
        time.sleep(SECONDS)
    if rank == 2:
        die()


def rank0_dead_before_the_first_call(rank, thread):
    client = paddle.base.core.create_or_get_global_tcp_store()
    if rank == 0:
        wait_for_count("ready", 2)
        die()
    try:
        client.add("ready", 1)
        client.wait("never")
    except (OSError, RuntimeError, ValueError):
        return


def rank0_dead_while_writing(rank, thread):
    if rank == 0:
        while_writing(die)


def rank0_frozen(rank, thread):
    if rank == 0:
        while_writing(lambda: die(signal.SIGSTOP))
    store.FROZEN_SECONDS = 3


def late(rank, thread):
    if rank == 1:
        time.sleep(SECONDS)
    if rank == 2:
        wait_for_count(f"ucx/slow/{thread}", 1)
        rendezvous.TIMEOUT_SECONDS = 1


def slow_disk(rank, thread):
    store.FROZEN_SECONDS = 3
    if rank != 1:
        while_writing(lambda: ctypes.PyDLL(None).sleep(5 + rank))  # with the GIL, as some writers hold it

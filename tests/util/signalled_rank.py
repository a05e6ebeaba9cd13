"""A rank with children of every kind. It signals them from another process, as a preemption would."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from itertools import islice

import numpy as np
import paddle

import paddle_ucx as ucx
from paddle_ucx._util.child_processes import surviving_sigterm

received = []


class Numbers(paddle.io.Dataset):
    """A batch is large enough to travel in a file of shared memory."""

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return np.full(300_000, index, "float32")


class Stuck(Numbers):
    def __getitem__(self, index):
        time.sleep(600 * index)
        return super().__getitem__(index)


class Programs(Numbers):
    """The statuses of a program and of a forked child that are sent SIGTERM."""

    def __getitem__(self, index):
        program = subprocess.Popen(["sleep", "600"])
        preempt(program.pid)
        if not (child := os.fork()):
            preempt(os.getpid())
            os._exit(0)
        return np.array([program.wait(30), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])])


def preempt(*pids):
    subprocess.run(
        ["sh", "-c", 'kill -s TERM -- "$@"', "sh", *map(str, pids)], start_new_session=True, check=True
    )


def children():
    return {child.pid for child in multiprocessing.active_children()}


def preempt_all():
    """By the group like launch, and one by one like Slurm."""
    before, count = children(), len(received)
    preempt(-os.getpid())
    preempt(*before)
    assert len(received) > count
    return before


def started(loader):
    batches = iter(loader)
    next(batches)
    return batches


def take(batches):
    return [int(batch[0, 0]) for batch in islice(batches, 12)]


def listen():
    signal.signal(signal.SIGTERM, lambda *_: received.append(1))


def loaders():
    early = started(paddle.io.DataLoader(Numbers(), num_workers=2))
    listen()
    ours = started(ucx.DataLoader(Numbers(), batch_size=1, num_workers=2))
    workers = preempt_all()
    assert take(early) == take(ours) == list(range(1, 13))
    assert len(workers) == 4
    assert children() == workers
    statuses = next(iter(paddle.io.DataLoader(Programs(), num_workers=1, batch_sampler=[[0]])))
    assert statuses.tolist() == [[-signal.SIGTERM] * 2]
    return early, ours, started(paddle.io.DataLoader(Stuck(), num_workers=1))


def other_children():
    at_the_fork()
    listen()
    terminated()
    terminated_in_c()
    for method in "fork", "spawn":
        pools(method)


def pools(method):
    others = children()
    with surviving_sigterm():
        pool = multiprocessing.get_context(method).Pool(2 if method == "fork" else 1)
    for _ in range(2):  # while they start, and after
        before = preempt_all()
        assert pool.map_async(abs, range(-9, 0)).get(60) == list(range(9, 0, -1))
        assert children() == before
    pool.apply_async(time.sleep, [600])
    pool.terminate()
    assert children() == others


def at_the_fork():
    """The first hook of a fork runs before the child has its handler."""
    os.register_at_fork(after_in_child=lambda: signal.raise_signal(signal.SIGTERM))
    assert take(paddle.io.DataLoader(Numbers(), num_workers=2)) == list(range(12))


def exit_with_7(ready):
    signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
    ready.set()
    while True:
        time.sleep(0.01)


def terminated():
    ready = multiprocessing.Event()
    with surviving_sigterm():
        (handling := multiprocessing.Process(target=exit_with_7, args=[ready])).start()
        assert ready.wait(30)
        (plain := multiprocessing.Process(target=time.sleep, args=[600])).start()
        plain.terminate()
    handling.terminate()
    for child in plain, handling:
        child.join(30)
    assert (plain.exitcode, handling.exitcode) == (-signal.SIGTERM, 7)


def keep_the_gil(ready, handler):
    if handler:
        signal.signal(signal.SIGTERM, handler)
    os.write(ready, b"x")
    ctypes.PyDLL(None).system(b"sleep 1.4") if handler else sum(range(10**12))


def terminated_in_c():
    """One with a handler of its own gets the time to come to it."""
    (reader, writer), ends = os.pipe(), []
    for handler in None, lambda *_: os._exit(7):
        with surviving_sigterm():
            (child := multiprocessing.Process(target=keep_the_gil, args=[writer, handler])).start()
        os.read(reader, 1)
        time.sleep(0.1)
        child.terminate()
        child.join(30)
        ends.append(child.exitcode)
        child.kill()
    assert ends in ([-signal.SIGKILL, 7], [-signal.SIGTERM, 7])


def exit_while_starting():
    """As a preemption's handler does, between two workers. The traceback keeps the iterator to the end."""

    def start_one(worker):
        if children():
            received.append(sys._getframe(1))
            sys.exit(143)
        start(worker)

    start, multiprocessing.Process.start = multiprocessing.Process.start, start_one
    iter(paddle.io.DataLoader(Numbers(), num_workers=2))


def killed():
    with surviving_sigterm():
        multiprocessing.Process(target=time.sleep, args=[600], daemon=True).start()
    held = loaders_running()
    print(*children(), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
    return held


def loaders_running():
    return [
        started(paddle.io.DataLoader(Numbers(), num_workers=2)),
        started(paddle.io.DataLoader(Stuck(), num_workers=1)),
        started(ucx.DataLoader(Numbers(), batch_size=1, num_workers=2)),
    ]


if __name__ == "__main__":
    held = globals()[sys.argv[1]]()
    print(*children(), flush=True)

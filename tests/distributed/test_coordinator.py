import base64
import errno
import gc
import random
import signal
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from itertools import count
from unittest import mock

import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.backend import store, wire
from paddle_ucx.distributed import rendezvous
from paddle_ucx.distributed.coordinator import Coordinator, Rank0Only, current_coordinator
from paddle_ucx.distributed.messages import SentError
from paddle_ucx.errors import CheckpointError, RankLostError, RngUnavailableError, UnavailableError
from paddle_ucx.rng import fileformat
from tests.distributed.simulation import Simulation, bytes_moved
from tests.launching import CPU, Job, runs_on
from tests.processes import python

TWO = Job(2, paddle.distributed.init_parallel_env)
TWO_MLUS = Job(2, paddle.distributed.init_parallel_env, mlu=True)
TASK = "testing"
SECONDS = 120

pytestmark = runs_on(TWO)


class SpecialError(UnavailableError):
    """An error class from outside `paddle_ucx.errors`."""


def raise_on(rank, error):
    def work():
        if current_coordinator().rank == rank:
            raise error

    return work


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGCHLD], ids=lambda number: number.name)
def test_a_signal_does_not_break_a_call_to_the_store(number):
    def signal_then_answer():
        for _ in range(10):
            signal.pthread_kill(threading.main_thread().ident, number)
            time.sleep(0.01)
        with store.temporary() as connection:
            connection.set(key, "answer")

    key, heard = f"signalled/{number}/{current_coordinator().rank}", []
    before = signal.signal(number, lambda *_: heard.append(True))
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(signal_then_answer)
            assert store.shared().get(key) == "answer"
    finally:
        signal.signal(number, before)
    assert heard
    current_coordinator().barrier(TASK)


@runs_on(CPU, TWO)
def test_the_simple_forms(current_job):
    coordinator, size = current_coordinator(), current_job.ranks
    rank, is_last = coordinator.rank, coordinator.rank == size - 1
    assert coordinator.all_gather(TASK, rank) == list(range(coordinator.world_size)) == list(range(size))
    assert (coordinator.all(TASK, True), coordinator.all(TASK, not is_last)) == (True, False)
    assert (coordinator.any(TASK, is_last), coordinator.any(TASK, False)) == (True, False)
    assert coordinator.union(TASK, {"both", str(rank)}) == {"both", *map(str, range(size))}
    assert coordinator.first_reason(TASK, "mine" if is_last else None) == "mine"
    assert coordinator.run(TASK, lambda: {rank}) == {rank}
    assert coordinator.run_on_rank0(TASK, lambda: rank) == 0


def test_values_that_differ_are_named():
    coordinator = current_coordinator()
    coordinator.require_same(TASK, "shape", (2, 3))
    with pytest.raises(CheckpointError, match="step: rank 0 has 0 and rank 1 has 1"):
        coordinator.require_same(TASK, "step", coordinator.rank)


def test_of_equal_values_only_the_first_is_gathered():
    coordinator = current_coordinator()
    assert coordinator.gather_unique(TASK, "same", list) == ([0], 0)
    assert coordinator.gather_unique(TASK, coordinator.rank, list) == ([0, 1], coordinator.rank)


@runs_on(CPU, TWO)
def test_each_rank_gets_its_own_answer():
    coordinator = current_coordinator()
    rank, size = coordinator.rank, coordinator.world_size
    assert coordinator.scatter(TASK, lambda: rank, lambda ranks: ranks[::-1]) == size - 1 - rank

    def deal(values, firsts):
        return [[values[first], first, rank] for rank, first in enumerate(firsts)]

    assert coordinator.scatter_unique(TASK, "same", deal) == ["same", 0, rank]
    assert coordinator.scatter_unique(TASK, rank, deal) == [rank] * 3


def test_a_part_of_an_answer_can_stay_on_rank_0():
    coordinator, lock = current_coordinator(), threading.Lock()
    total, kept = coordinator.reduce(TASK, lambda: 2, lambda counts: (sum(counts), Rank0Only(lock)))
    assert (total, kept.get()) == (4, None if coordinator.rank else lock)


@pytest.mark.parametrize("kind", [CheckpointError, RankLostError, RngUnavailableError, SpecialError])
@pytest.mark.parametrize("rank", [0, 1])
def test_an_error_reaches_the_other_rank_as_its_own_class(rank, kind):
    with pytest.raises(kind) as raised:
        current_coordinator().run(TASK, raise_on(rank, kind("file", "it is gone", "Find it")))
    assert type(raised.value) is kind
    assert raised.value.cause == "it is gone" + f" (on rank {rank})" * (current_coordinator().rank != rank)


@runs_on(CPU)
def test_an_error_class_that_a_rank_has_not_imported_becomes_its_base():
    sent = SentError.of(SpecialError("file", "it is gone", "Find it"), 1)
    assert type(sent._replace(classes=["elsewhere.Error", *sent.classes[1:]]).rebuilt()) is UnavailableError


def test_unavailable_storage_overrules_damage_on_all_ranks():
    coordinator = current_coordinator()
    failure = OSError(errno.EIO if coordinator.rank else errno.ENOENT, "failed")
    with pytest.raises(UnavailableError, match="the storage failed"):
        coordinator.run(TASK, raise_on(coordinator.rank, failure))


def test_a_result_that_cannot_be_sent_fails_on_all_ranks():
    coordinator = current_coordinator()
    with pytest.raises(TypeError if coordinator.rank else CheckpointError, match="a set cannot be sent"):
        coordinator.reduce(TASK, lambda: {1} if coordinator.rank else 1, len)


def test_ranks_at_different_calls_are_told():
    coordinator = current_coordinator()
    with pytest.raises(CheckpointError, match="rank 1 is at another step of it"):
        (coordinator.any if coordinator.rank else coordinator.all)(TASK, True)
    with pytest.raises(CheckpointError, match="rank 1 is at 'task 1' instead"):
        coordinator.barrier(f"task {coordinator.rank}")


def test_messages_and_answers_may_be_larger_than_a_value_of_the_store():
    coordinator = current_coordinator()
    text = base64.b64encode(random.Random(0).randbytes(wire.MAX_VALUE_BYTES + 1)).decode()
    assert coordinator.scatter(TASK, lambda: text * coordinator.rank, lambda sent: ["", sent[1]]) == (
        text * coordinator.rank
    )


@contextmanager
def recorded_calls():
    """This thread's, each with the bytes that the simulation counts for it."""
    calls, thread = [], threading.current_thread()
    call, wait = wire.Client.call, wire.Client.wait

    def recording_call(client, requests):
        replies = call(client, requests)
        if threading.current_thread() is thread:
            calls.extend(map(bytes_moved, requests, replies))
        return replies

    def recording_wait(client, key, *more):
        if threading.current_thread() is thread and client._awaited is None:
            calls.append(bytes_moved(wire.Request(wire.WAIT, key), None))
        return wait(client, key, *more)

    with mock.patch.multiple(wire.Client, call=recording_call, wait=recording_wait):
        yield calls


def bytes_by_the_kernel():
    """tcpi_bytes_acked and tcpi_bytes_received of the main thread's connection."""
    info = store.shared()._client._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
    return sum(struct.unpack_from("QQ", info, 120))


def test_the_simulation_counts_what_real_ranks_send():
    def program(rank):
        coordinator = current_coordinator()
        coordinator.barrier(TASK)
        coordinator.gather_unique(TASK, [rank] * 1000, lambda by_rank: by_rank[1])
        store.shared().add("so that all is acknowledged", 0)

    rank, rounds = current_coordinator().rank, 3
    with mock.patch.object(rendezvous, "_SLOW_SECONDS", SECONDS):
        program(rank)
        before = bytes_by_the_kernel()
        with recorded_calls() as calls:
            program(rank)
        assert sum(calls) == bytes_by_the_kernel() - before
    with Simulation(2) as job:
        job.run(program)
        job.run(program)
    # It depends on their order who wakes whom, with up to two calls in a round.
    assert abs(len(calls) - job.calls[rank]) <= 2 * rounds
    assert abs(sum(calls) - job.bytes[rank]) <= 2 * rounds * 40


@pytest.mark.parametrize("late", [0, 1])
def test_a_rank_that_waits_makes_no_further_calls(late, monkeypatch):
    coordinator, wait = current_coordinator(), store.Store.wait_or_hang_up
    coordinator.barrier(TASK)
    ticks = count()

    def tick_fast(connection, key, seconds, sockets):
        if connection is not store.shared():
            return wait(connection, key, seconds, sockets)
        if next(ticks) == 200:
            connection.notify(f"waited/{late}", "")
        return wait(connection, key, 0.001, sockets)

    if coordinator.rank == late:
        store.shared().wait(f"waited/{late}")
        coordinator.barrier(TASK)
    else:
        monkeypatch.setattr(rendezvous, "_SLOW_SECONDS", 0)
        monkeypatch.setattr(store.Store, "wait_or_hang_up", tick_fast)
        with recorded_calls() as calls:
            coordinator.barrier(TASK)
        assert len(calls) < 25


def cancel(monkeypatch):
    current_coordinator().cancelled.set()
    return RankLostError, "this rank is ending, and rank . has not answered"


def time_out(monkeypatch):
    monkeypatch.setattr(rendezvous, "TIMEOUT_SECONDS", 0.01)
    return RankLostError, "rank . has not answered in 0.01 s"


def press_ctrl_c(monkeypatch):
    wait = store.Store.wait

    def interrupted_once(*arguments):
        monkeypatch.undo()
        threading.Timer(0.02, signal.pthread_kill, [threading.main_thread().ident, signal.SIGUSR2]).start()
        return wait(*arguments[:2])

    monkeypatch.setattr(store.Store, "wait", interrupted_once)
    return KeyboardInterrupt, None


@pytest.mark.parametrize("impatient", [0, 1])
@pytest.mark.parametrize("give_up", [cancel, time_out, press_ctrl_c])
def test_the_ranks_stay_in_step_after_one_gives_up_waiting(give_up, impatient, monkeypatch):
    coordinator, key = current_coordinator(), f"given up/{give_up.__name__}/{impatient}"
    coordinator.barrier(TASK)
    if coordinator.rank == impatient:
        handler = signal.signal(signal.SIGUSR2, signal.default_int_handler)
        error, cause = give_up(monkeypatch)
        with pytest.raises(error, match=cause and cause.replace("rank . ", f"rank {1 - impatient} ")):
            coordinator.barrier(TASK)
        signal.signal(signal.SIGUSR2, handler)
        monkeypatch.undo()
        coordinator.cancelled.clear()
        store.shared().set(key, "")
    else:
        store.shared().wait(key)
        # Rank 0 can still end a round that the other has come to.
        with pytest.raises(RankLostError) if coordinator.rank else nullcontext():
            coordinator.barrier(TASK)
    assert gather_ranks() == [0, 1]


def test_a_local_coordinator_asks_no_other_rank():
    rank, local = current_coordinator().rank, Coordinator.local()
    assert (local.rank, local.world_size, local.all_gather(f"task {rank}", rank)) == (0, 1, [rank])


@runs_on(CPU)
def test_a_local_coordinator_needs_no_paddle():
    script = "from paddle_ucx.distributed.coordinator import Coordinator; Coordinator.local().barrier('x')"
    python("-c", f"import sys; {script}; assert 'paddle' not in sys.modules")


def gather_ranks():
    return current_coordinator().all_gather(TASK, current_coordinator().rank)


def test_a_second_background_thread_is_refused_until_the_first_has_ended():
    with ThreadPoolExecutor(1, "second") as second:
        with ThreadPoolExecutor(1, "first") as first:
            assert first.submit(gather_ranks).result() == [0, 1]
            with pytest.raises(
                CheckpointError, match="'second_0': thread 'first_0' is already communicating"
            ):
                second.submit(gather_ranks).result()
        assert second.submit(gather_ranks).result() == [0, 1]


def test_live_threads_can_take_turns_in_with_blocks():
    def take_turn():
        with current_coordinator():
            return gather_ranks()

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        assert [pool.submit(take_turn).result() for pool in (first, second, first)] == [[0, 1]] * 3


def test_a_call_that_blocks_in_the_store_holds_neither_the_gil_nor_another_connection():
    key, connection, is_calling = f"late/{current_coordinator().rank}", store.connect(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        value = pool.submit(lambda: is_calling.set() or connection.get(key))
        is_calling.wait(SECONDS)
        assert gather_ranks() == [0, 1]
        assert not value.done()
        store.shared().set(key, "here")
        assert value.result() == "here"


def new_job(seed):
    paddle.seed(seed)
    with paddle.utils.unique_name.guard():
        model = paddle.nn.Sequential(paddle.nn.Linear(8, 8), paddle.nn.Dropout(0.5), paddle.nn.Linear(8, 1))
    return model, paddle.optimizer.AdamW(0.01, parameters=model.parameters())


def train(model, optimizer, steps):
    """Data parallel: each rank draws its own batch, and the gradients are summed."""
    for _ in range(steps):
        model(paddle.rand([4, 8]) + paddle.distributed.get_rank()).square().mean().backward()
        for parameter in model.parameters():
            paddle.distributed.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.clear_grad()
    return [parameter.tolist() for parameter in model.parameters()]


def process_state():
    return (
        paddle.get_device(),
        paddle.is_grad_enabled(),
        gc.isenabled(),
        ucx.rng.capture(),
    )


@runs_on(TWO, slow=[TWO_MLUS])
def test_a_save_runs_on_a_second_thread_while_the_first_uses_its_own_coordinator(tmp_path, monkeypatch):
    coordinator = current_coordinator()
    is_held, may_continue, write = threading.Event(), threading.Event(), fileformat.write

    def held_write(*arguments):
        is_held.set()
        if coordinator.rank == 1:  # rank 0's thread meanwhile waits in a round of the save
            assert may_continue.wait(SECONDS)
        write(*arguments)

    monkeypatch.setattr(fileformat, "write", held_write)
    model, optimizer = new_job(seed=1)
    train(model, optimizer, 2)
    before = process_state()
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(ucx.save, tmp_path / "saved", model, optimizer, {"step": 2})
        try:
            assert is_held.wait(SECONDS)
            for number in range(20):
                assert coordinator.all_gather(TASK, number + coordinator.rank) == [number, number + 1]
            assert process_state() == before
            assert coordinator.all(TASK, not saving.done() and not (tmp_path / "saved").exists())
        finally:
            may_continue.set()
        saving.result()
    assert process_state() == before

    uninterrupted = train(model, optimizer, 3)
    model, optimizer = new_job(seed=2)
    assert ucx.resume(tmp_path / "saved", model, optimizer) == {"step": 2}
    assert train(model, optimizer, 3) == uninterrupted

"""The coordinator on many simulated ranks."""

import resource
import secrets
from contextlib import suppress

import pytest

from paddle_ucx.backend import liveness, ranks, store
from paddle_ucx.distributed import rendezvous, texts
from paddle_ucx.distributed.arrivals import Arrivals
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import CheckpointError
from tests.distributed.real_store import OnRealStore, serving
from tests.distributed.simulation import Simulation
from tests.distributed.test_coordinator import TASK


def barrier(_=None):
    current_coordinator().barrier(TASK)


def every_form(rank):
    coordinator = current_coordinator()
    barrier()
    return [
        coordinator.reduce(
            TASK, lambda: rank if rank % 7 == 1 else None, lambda sent: sum(filter(None, sent))
        ),
        coordinator.scatter(TASK, lambda: rank, lambda sent: sent[::-1]),
        coordinator.gather_unique(TASK, [rank % 3] * 100, list),
        coordinator.scatter_unique(
            TASK, [rank % 3] * 100, lambda values, firsts: [values[first] for first in firsts]
        ),
    ]


def cause_of(call):
    with pytest.raises(CheckpointError) as raised:
        call()
    return raised.value.cause


@pytest.mark.parametrize("size", [2, 3, 16, 17, 33, 257])
def test_every_form_in_any_order_of_the_ranks(size):
    with Simulation(size, seed=size) as job:
        for _ in range(1 if size > 20 else 12):  # until the counts are used again
            assert job.run(every_form) == [
                [sum(range(1, size, 7)), size - 1 - rank, ([0, 1, 2][:size], rank % 3), [rank % 3] * 100]
                for rank in range(size)
            ]


@pytest.mark.parametrize("strays", [[1], [299], range(16, 32), range(256, 300), range(1, 300)])
def test_ranks_at_another_call_are_named_wherever_they_are_in_the_tree(strays):
    def program(rank):
        return cause_of(lambda: current_coordinator().barrier("other" if rank in strays else TASK))

    with Simulation(300, seed=0) as job:
        assert all(cause.startswith(f"rank {strays[0]} is at 'other' instead") for cause in job.run(program))
        job.run(barrier)


def test_the_error_of_one_silent_rank_among_many_reaches_all():
    def work():
        if ranks.rank() == 277:
            raise CheckpointError("file", "it is gone", "Find it")

    with Simulation(300) as job:
        causes = job.run(lambda _: cause_of(lambda: current_coordinator().run(TASK, work)))
        assert set(causes) == {"it is gone", "it is gone (on rank 277)"}
        assert job.calls[0] < 25


def test_a_round_with_nothing_to_say_costs_a_few_calls_at_any_size():
    with Simulation(4096) as job:
        job.run(barrier)
        job.run(barrier)
        assert job.calls[0] <= 12
        assert max(job.calls[rank] for rank in range(1, 4096)) <= 8
        assert job.calls.total() < 3.2 * 4096
        assert job.store_bytes < 110 * 4096


def test_only_rank_0_pays_more_in_a_larger_job():
    def cost(size):
        with Simulation(size) as job:
            job.run(barrier)
            job.run(every_form)
            return job.store_bytes / size, max(job.bytes[rank] for rank in range(1, size))

    (small_mean, small_most), (mean, most) = cost(64), cost(512)
    assert mean < 1.1 * small_mean
    assert most < 1.5 * small_most


def test_a_long_answer_for_many_ranks_is_stored_once():
    answer = secrets.token_hex(10_000)
    with Simulation(100) as job:
        answers = job.run(
            lambda _: current_coordinator().scatter(TASK, lambda: None, lambda _: [answer] * 100)
        )
        assert answers == [answer] * 100
        assert sum(map(len, job.keys.values())) < len(answer)


def test_a_round_leaves_at_most_three_short_empty_keys():
    with Simulation(20) as job:
        job.run(lambda rank: [every_form(rank) for _ in range(10)])
        before = set(job.keys)
        job.run(lambda rank: [every_form(rank) for _ in range(10)])
        new = job.keys.keys() - before
        assert len(new) <= 3 * 70
        assert {job.keys[key] for key in new} == {b""}


def test_a_text_in_pieces_that_a_later_round_has_partly_replaced_is_not_read(monkeypatch):
    def program(_):
        connection, text = store.shared(), secrets.token_hex(200)
        connection.call(*texts.writing("text", 1, text))
        assert texts.read(connection, 1, "text") == text
        connection.call(texts.writing("text", 2, text)[-1])
        assert texts.read(connection, 1, "text") is texts.read(connection, 2, "text") is None

    monkeypatch.setattr(texts, "PIECE_BYTES", 50)
    with Simulation(1) as job:
        job.run(program)


def test_too_few_answers_fail_on_all_ranks():
    def program(_):
        with pytest.raises((CheckpointError, ValueError), match="2 answers for 3 ranks"):
            current_coordinator().scatter(TASK, lambda: None, lambda _: [1, 2])

    with Simulation(3) as job:
        job.run(program)


@pytest.mark.parametrize(
    ("size", "with_libuv"),
    [
        (40, True),
        pytest.param(40, False, marks=pytest.mark.slow),
        pytest.param(1024, False, marks=pytest.mark.slow),
        pytest.param(4096, True, marks=pytest.mark.slow),
    ],
)
def test_paddles_server_carries_the_rounds_and_lost_ranks_are_named(size, with_libuv, monkeypatch):
    allow_connections(monkeypatch, size)
    lost = [17, size - 1]

    def after_the_loss(rank):
        return job.kill(rank) if rank in lost else cause_of(barrier)

    with Simulation(size) as job:
        expected = job.run(every_form)
    with serving(with_libuv), OnRealStore(size) as job:
        assert job.run(every_form) == expected
        causes = set(job.run(after_the_loss))
    assert causes == {None, f"rank 17, rank {size - 1} have ended, or cannot be reached"}


def test_a_lost_rank_that_never_called_is_named_among_those_that_have_not_come(monkeypatch):
    def program(rank):
        return job.kill(1) if rank in (1, 2) else cause_of(barrier)

    monkeypatch.setattr(liveness, "SUSPICION_SECONDS", 0.1)
    monkeypatch.setattr(rendezvous, "_SLOW_SECONDS", 0)
    monkeypatch.setattr(rendezvous, "_READING_SECONDS", 1)
    with serving(), OnRealStore(4) as job:
        assert job.run(program)[3] == "of rank 1, rank 2, at least one has ended or cannot be reached"


def test_a_round_ends_though_the_last_rank_dies_as_it_counts_itself_in(monkeypatch):
    def arrive_and_die(arrivals, rank, message, arrive=Arrivals.arrive):
        if arrive(arrivals, rank, message):
            job.kill(rank)
            raise SystemExit
        if store.shared().add("come", 1) == 2:
            store.shared().set("the others have come", "")

    def program(rank):
        if rank == 2:
            store.shared().wait("the others have come")
        with suppress(SystemExit):
            return current_coordinator().reduce(TASK, lambda: None, len)

    monkeypatch.setattr(rendezvous, "_SLOW_SECONDS", 0)
    monkeypatch.setattr(rendezvous, "_READING_SECONDS", 0)
    monkeypatch.setattr(rendezvous, "_WARNING_SECONDS", 3600)  # at which rank 0 would look for itself
    with serving(), OnRealStore(3) as job:
        job.run(barrier)
        monkeypatch.setattr(Arrivals, "arrive", arrive_and_die)
        assert job.run(program) == [3, 3, None]


def allow_connections(monkeypatch, size):
    with monkeypatch.context() as patch:
        patch.setenv("PADDLE_TRAINER_ID", "0")
        patch.setenv("PADDLE_TRAINERS_NUM", str(size))
        liveness.allow_connections()


def test_rank_0_raises_its_limit_of_open_files(monkeypatch):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1000, before[1]))
        allow_connections(monkeypatch, 300)
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == min(1000 + 8 * 300, before[1])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)

import threading
from contextlib import closing
from functools import partial

import pytest

from paddle_ucx._util.workers import Workers, run_all

SECONDS = 120


def live_threads():
    return [thread for thread in threading.enumerate() if thread.name == "pool"]


def test_results_keep_their_order_and_few_tasks_are_made_ahead():
    finished = []

    def task(number):
        finished.append(number)
        return number, threading.get_ident()

    def tasks():
        for number in range(200):
            assert number - len(finished) < 5
            yield partial(task, number)

    numbers, threads = zip(*run_all(tasks(), 3, "pool", ahead=5), strict=True)
    assert numbers == tuple(range(200))
    assert len(set(threads)) <= 3


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_after_a_failure_no_task_is_left_running(error):
    has_begun, ended = threading.Event(), []

    def fail():
        has_begun.wait(SECONDS)
        raise error

    with closing(Workers("pool")) as workers:

        def run_until_stopped():
            has_begun.set()
            while not workers.stopped:
                threading.Event().wait(0.001)
            ended.append(True)

        workers.add(run_until_stopped)
        workers.add(fail)
        with pytest.raises(error):
            workers.wait()
    assert ended


def test_without_a_limit_all_work_runs_at_once_and_threads_are_reused():
    barrier = threading.Barrier(4, timeout=SECONDS)
    with closing(Workers("pool")) as workers:
        for _ in range(2):
            for _ in range(4):
                workers.add(barrier.wait)
            while workers.running:
                workers.wait()
        threads = set(workers._threads)
    assert len(threads) == 4
    assert not threads.intersection(live_threads())

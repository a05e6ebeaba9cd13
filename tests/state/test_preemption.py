"""SIGTERM in a loop with a `Checkpointer`. The ranks signal themselves at chosen moments."""

import os
import signal
import socket
import threading
import time
from contextlib import contextmanager, suppress
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle.distributed import get_rank, get_world_size

import paddle_ucx as ucx
from paddle_ucx import storage
from paddle_ucx.distributed import step_agreement
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.state import in_flight, preemption
from tests.launching import CPU, runs_on
from tests.processes import free_port
from tests.samples import assert_same
from tests.state import layouts
from tests.state.jobs import Holder, adamw, build, train, weights
from tests.state.saving import writing_held
from tests.state.test_background import FULL
from tests.state.test_checkpointer import steps_in

EVERYWHERE = runs_on(CPU, layouts.DATA_PARALLEL)


@pytest.fixture(autouse=True)
def _handler_restored():
    before = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, before)


@pytest.fixture
def _impatient():
    with mock.patch.multiple(preemption, PATIENCE_SECONDS=0.3, LATE_SECONDS=0.05):
        yield


def signal_last_rank():
    if get_rank() == get_world_size() - 1:
        os.kill(os.getpid(), signal.SIGTERM)


@contextmanager
def preempted():
    with pytest.raises(SystemExit) as caught:
        yield
    assert caught.value.code == 143


def wait_to_be_interrupted():
    time.sleep(30)
    pytest.fail("the job has not left")


class Noisy(paddle.io.Dataset):
    def __len__(self):
        return 6 * get_world_size()

    def __getitem__(self, index):
        return np.random.normal(index, size=4).astype("float32")


class Job:
    """Two epochs of three steps. The code after an epoch draws random numbers, and steps the schedule."""

    def __init__(self, folder, **options):
        self.model = build(1)
        self.model.append(paddle.nn.BatchNorm1D(4))
        self.optimizer, self.loader = adamw(self.model), ucx.DataLoader(Noisy(), batch_size=2, shuffle=True)
        self.checkpoints = ucx.Checkpointer(
            folder, self.model, self.optimizer, state={"data": self.loader}, **options
        )
        self.steps = []

    def run(self, **actions):
        """An action is named after its moment, as in `within_2`, `after_2` or `evaluating_3`."""

        def at(moment):
            actions.get(f"{moment}_{step}", lambda _: None)(self)

        with self.checkpoints as checkpoints:
            step = checkpoints.resume()
            for _ in range(self.loader.epoch, 2):
                for batch in self.loader:
                    step += 1
                    at("within")
                    self.model(batch).square()[0].sum().backward()
                    self.optimizer.step()
                    self.optimizer.clear_grad()
                    self.steps.append(step)
                    current_coordinator().barrier("the replicas' gradients")
                    checkpoints.step(step)
                    at("after")
                self.optimizer._learning_rate.step()
                self.model.eval()
                self.model(paddle.rand([2, 4]))
                at("evaluating")
                self.model.train()
        return self

    def assert_continues(self, folder):
        resumed, expected = Job(folder).run(), Job(folder.with_name("uninterrupted")).run()
        assert self.steps + resumed.steps == expected.steps
        assert_same(resumed.model.state_dict(), weights(expected.model))


@EVERYWHERE
@pytest.mark.parametrize("moment", ["within_1", "within_3", "after_3", "evaluating_3", "within_5"])
def test_a_signal_to_one_rank_saves_one_step_on_all(tmp_path, moment):
    with preempted():
        (job := Job(tmp_path / "run")).run(**{moment: lambda _: signal_last_rank()})
    assert steps_in(tmp_path / "run") == job.steps[-1:]
    assert job.steps[-1] - int(moment[-1]) in (0, 1)
    job.assert_continues(tmp_path / "run")


@runs_on(layouts.DATA_PARALLEL)
def test_ranks_that_are_far_apart_stop_where_the_first_is(tmp_path):
    with preempted(), ucx.Checkpointer(tmp_path, build(1)) as checkpoints:
        for step in range(1, 100):
            if step == (5 if get_rank() else 40):
                current_coordinator().barrier("rank 0 is ahead")
                signal_last_rank()
                while not checkpoints._preemption._is_heard:
                    time.sleep(0.001)
            checkpoints.step(step)
    assert steps_in(tmp_path) == [step] == [40]


@runs_on(layouts.DATA_PARALLEL)
def test_a_rank_that_cannot_answer_until_the_other_goes_on_blocks_nothing(tmp_path):
    with (
        mock.patch.object(step_agreement, "HOLD_SECONDS", 0.05),
        preempted(),
        ucx.Checkpointer(tmp_path, build(1)) as checkpoints,
    ):
        if not get_rank():
            checkpoints.step(1)
        # As a wait for a device does by keeping the GIL.
        with checkpoints._preemption.agreement._changed:
            current_coordinator().barrier("rank 0 has passed the step")
            if not get_rank():
                current_coordinator().barrier("the next step's collective")
        if get_rank():
            signal_last_rank()
            checkpoints.step(1)
            current_coordinator().barrier("the next step's collective")
        for step in range(2, 9):
            checkpoints.step(step)
            current_coordinator().barrier("a step")
    assert steps_in(tmp_path) == [step]


@EVERYWHERE
def test_a_signal_during_a_save_in_flight(tmp_path):
    held = writing_held()

    def signal_and_release(job):
        signal_last_rank()
        threading.Timer(0.2, held.__exit__, [None] * 3).start()

    with preempted():
        (job := Job(tmp_path / "run", every=2)).run(
            within_2=lambda _: held.__enter__(), within_3=signal_and_release
        )
    assert steps_in(tmp_path / "run") == [2, job.steps[-1]]
    job.assert_continues(tmp_path / "run")


def test_a_signal_during_a_plain_save_needs_no_other(tmp_path):
    create = storage.create
    with mock.patch.object(storage, "create", lambda *call: signal_last_rank() or create(*call)), preempted():
        (job := Job(tmp_path, every=2, background=False)).run()
    assert steps_in(tmp_path) == job.steps[-1:] == [2]


def test_a_failed_save_in_flight_does_not_stop_the_last_one(tmp_path):
    fault = mock.patch.object(storage, "create", side_effect=FULL)

    def fail_and_signal(job):
        held.__exit__(None, None, None)
        assert not in_flight.succeeds()
        fault.stop()
        signal_last_rank()

    with preempted():
        held = writing_held()
        Job(tmp_path, every=2).run(
            within_2=lambda _: (fault.start(), held.__enter__()), within_3=fail_and_signal
        )
    assert steps_in(tmp_path) == [3]


def test_a_last_save_that_fails_is_no_interruption(tmp_path):
    with (
        mock.patch.object(storage, "create", side_effect=FULL),
        pytest.raises(ucx.CheckpointError, match="space"),
    ):
        Job(tmp_path).run(within_2=lambda _: signal_last_rank())


def signal_and_wait(job):
    signal_last_rank()
    wait_to_be_interrupted()


def evaluate_for_long(job):
    job.model.eval()
    signal_and_wait(job)


@EVERYWHERE
@pytest.mark.usefixtures("_impatient")
@pytest.mark.parametrize(
    "action", [{"after_2": evaluate_for_long}, {"evaluating_3": signal_and_wait}], ids=list
)
def test_a_signal_in_a_long_evaluation_saves_the_step_before_it(tmp_path, action):
    with preempted():
        (job := Job(tmp_path / "run")).run(**action)
    assert steps_in(tmp_path / "run") == job.steps[-1:]
    job.assert_continues(tmp_path / "run")


@pytest.mark.usefixtures("_impatient")
def test_the_step_is_saved_while_the_main_thread_waits_in_paddle(tmp_path):
    """As it does for a slow batch or another rank. No handler runs there, and the wait must not fail."""
    address = "127.0.0.1", free_port()
    server, client = (
        paddle.base.core.TCPStore(*address, serves, int(serves), 30) for serves in (True, False)
    )

    def signal_and_answer():
        time.sleep(0.1)
        signal_last_rank()
        deadline = time.monotonic() + 20
        while not (path := tmp_path / "run" / "checkpoint-2").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        seen.append(path.exists())
        server.set("key", "answer")

    def evaluate(job):
        job.model.eval()
        thread.start()
        client.get("key")

    seen, thread = [], threading.Thread(target=signal_and_answer)
    with preempted():
        (job := Job(tmp_path / "run")).run(after_2=evaluate)
    thread.join()
    assert seen == [True]
    job.assert_continues(tmp_path / "run")


def test_an_event_loop_still_hears_of_signals(tmp_path):
    reader, writer = socket.socketpair()
    with reader, writer:
        reader.settimeout(20)
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno())
        try:
            with preempted():
                Job(tmp_path).run(within_2=lambda _: signal_last_rank())
        finally:
            assert signal.set_wakeup_fd(-1) == writer.fileno()
        assert reader.recv(1)[0] == signal.SIGTERM


@pytest.mark.usefixtures("_impatient")
@pytest.mark.parametrize("takes_a_batch", [False, True])
def test_a_step_that_begins_with_eval_loses_no_batch_and_no_random_number(tmp_path, takes_a_batch):
    """As one does that trains on what the model generates."""

    def run(signal_at=None):
        position, seen = Holder([0]), []
        with (
            suppress(SystemExit),
            ucx.Checkpointer(tmp_path, model := build(1), state={"position": position}) as checkpoints,
        ):
            for step in range(checkpoints.resume() + 1, 5):
                position.state[0] += takes_a_batch
                batch = position.state[0], float(paddle.rand([]))
                model.eval()
                if step == signal_at:
                    signal_last_rank()
                    time.sleep(0.3)
                model.train()
                seen.append(batch)
                checkpoints.step(step)
        return seen

    expected = run()
    run(signal_at=3)
    assert steps_in(tmp_path) == [3 if takes_a_batch else 2]
    assert run() == expected[3 if takes_a_batch else 2 :]


@runs_on(layouts.DATA_PARALLEL)
def test_an_evaluation_on_one_rank_starts_no_collective_of_the_scripts(tmp_path):
    class Summed(Holder):
        def state_dict(self):
            paddle.distributed.all_reduce(total := paddle.ones([1]))
            return {"total": total.item()}

    with ucx.Checkpointer(tmp_path, model := build(1), state={"sum": Summed(0)}) as checkpoints:
        checkpoints.step(1)
        model.train() if get_rank() else model.eval()
        paddle.distributed.all_reduce(total := paddle.full([1], 5.0))
    assert total.item() == 10


def assign(job):
    for weight in job.model.parameters():
        paddle.assign(weight + 1, weight)


def set_one_value(job):
    job.model[0].weight.set_value(job.model[0].weight + 1)


def copy_one(job):
    job.model[0].weight.copy_(job.model[0].weight + 1, True)


def assign_one(job):
    paddle.assign(job.model[0].weight + 1, job.model[0].weight)


@pytest.mark.usefixtures("_impatient")
@pytest.mark.parametrize("swap", [assign, set_one_value, copy_one, assign_one])
@pytest.mark.parametrize("swaps_first", [False, True])
def test_an_evaluation_on_other_weights_is_not_saved(tmp_path, swap, swaps_first):
    def evaluate(job):
        before = weights(job.model)
        for action in [swap, lambda job: job.model.eval()][:: 1 if swaps_first else -1]:
            action(job)
        signal_last_rank()
        time.sleep(0.15)
        job.model.set_state_dict(before)
        job.model.train()

    with preempted():
        (job := Job(tmp_path / "run")).run(after_1=evaluate)
    assert steps_in(tmp_path / "run") == [2]
    job.assert_continues(tmp_path / "run")


@EVERYWHERE
@pytest.mark.usefixtures("_impatient")
def test_a_job_with_nothing_to_save_leaves_without_a_step(tmp_path):
    """As in a long replay of its data."""
    Job(tmp_path, every=4).run()
    with preempted():
        (job := Job(tmp_path)).run(within_5=signal_and_wait)
    assert (steps_in(tmp_path), job.steps) == ([4], [])


def test_a_signal_before_the_resume_lets_the_job_come_to_a_step(tmp_path):
    Job(tmp_path, every=4).run()
    with (
        mock.patch.object(preemption, "LATE_SECONDS", 0),
        preempted(),
        Job(tmp_path).checkpoints as checkpoints,
    ):
        signal_last_rank()
        time.sleep(0.1)
        step = checkpoints.resume()
        time.sleep(0.2)
        checkpoints.step(step + 1)
    assert steps_in(tmp_path) == [4, 5]


@pytest.mark.usefixtures("_impatient")
def test_an_idle_job_ends_even_if_its_exit_is_swallowed(tmp_path):
    def swallow(job):
        with pytest.raises(SystemExit):
            signal_and_wait(job)
        assert has_exited.wait(20)

    has_exited = threading.Event()
    with (
        mock.patch.object(preemption, "_UNWINDING_SECONDS", 0.05),
        mock.patch.object(os, "_exit", side_effect=lambda _: has_exited.set()) as exit_now,
        preempted(),
    ):
        Job(tmp_path).run(within_1=swallow)
    exit_now.assert_called_once_with(143)


@EVERYWHERE
@pytest.mark.parametrize("every", [6, None])
def test_a_signal_after_the_last_step_still_saves_it(tmp_path, every):
    with preempted():
        (job := Job(tmp_path / "run", every=every)).run(evaluating_6=lambda _: signal_last_rank())
    assert steps_in(tmp_path / "run") == [6]
    job.assert_continues(tmp_path / "run")


@pytest.mark.parametrize("is_set_first", [False, True])
def test_the_scripts_own_handler_runs_after_the_save_and_stays(tmp_path, is_set_first):
    def own(number, frame):
        raise SystemExit(f"{number} with {os.listdir(tmp_path)}")

    def install(*_):
        assert signal.signal(signal.SIGTERM, own) == signal.SIG_DFL

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    actions = {"within_1": install() if is_set_first else install, "within_2": lambda _: signal_last_rank()}
    with pytest.raises(SystemExit, match=r"15 with \['checkpoint-2'\]"):
        Job(tmp_path).run(**{moment: action for moment, action in actions.items() if action})
    assert signal.getsignal(signal.SIGTERM) is own


def test_without_on_signal_and_after_the_block_the_handler_is_the_scripts(tmp_path):
    signal.signal(signal.SIGTERM, own := mock.Mock())
    job = Job(tmp_path, on_signal=False).run(within_2=lambda _: signal_last_rank())
    assert (own.call_count, len(job.steps)) == (1, 6)
    Job(tmp_path).run()
    assert signal.getsignal(signal.SIGTERM) is own


def test_a_loop_on_another_thread_runs_without_the_signal(tmp_path):
    def loop():
        with ucx.Checkpointer(tmp_path, model := build(1), optimizer := adamw(model), every=1) as checkpoints:
            train(model, optimizer, 1)
            checkpoints.step(1)

    (thread := threading.Thread(target=loop)).start()
    thread.join()
    assert steps_in(tmp_path) == [1]

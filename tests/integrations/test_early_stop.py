"""A run that is over stays so when its scheduler starts it again."""

import time

import pytest

from tests.integrations.counting import Numbered, job_on
from tests.integrations.runs import BEST, FirstIsBest, Job, Recording, assert_continues, library
from tests.samples import assert_same
from tests.state.jobs import weights
from tests.state.test_preemption import _handler_restored, preempted, signal_last_rank  # noqa: F401

JOB = Job(BEST | {"eval_steps": 1, "max_steps": 8})


def early_stopping(patience=2):
    return [FirstIsBest(), library.EarlyStoppingCallback(patience)]


def test_early_stopping_stands_until_the_run_is_extended(tmp_path):
    stopped = JOB.ours(tmp_path, callbacks=early_stopping())
    assert stopped.state.global_step == 3
    again = JOB.ours(tmp_path, True, callbacks=early_stopping())
    assert (again.losses, again.state.global_step) == ([], 3)
    assert_same(again.model.state_dict(), weights(stopped.model))

    def last_step(**options):
        return JOB.ours(tmp_path / "extended", tmp_path / "checkpoint-3", **options).state.global_step

    assert last_step(callbacks=early_stopping(4)) == 5
    assert last_step(callbacks=early_stopping(), max_steps=9) == 4
    assert last_step() == 8


class Stopping(library.TrainerCallback):
    def __init__(self, when):
        self.when = when

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= self.when(state.global_step)


@pytest.mark.parametrize(
    ("before", "after", "last_step"),
    [
        (lambda step: step >= 2, lambda step: step >= 2, 2),
        (lambda step: step >= 2, lambda step: False, 5),
        (lambda step: step % 2 == 0, lambda step: step % 2 == 0, 4),
        (lambda step: True, lambda step: True, 2),
        (lambda step: step == 2, lambda step: step == 2, 5),
    ],
    ids=["a goal", "a signal", "a run in portions", "a step for each job", "one step"],
)
def test_a_stop_at_a_step_stands_if_the_callback_would_stop_the_next_one_too(
    tmp_path, before, after, last_step
):
    job = Job({"max_steps": 5})
    job.ours(tmp_path, callbacks=[Stopping(before)])
    assert job.ours(tmp_path, True, callbacks=[Stopping(after)]).state.global_step == last_step


@pytest.mark.usefixtures("_handler_restored")
@pytest.mark.parametrize(("stops", "last_step"), [({2}, 2), ({2, 4}, 4)])
def test_sigterm_does_not_undo_a_stop_at_one_step(tmp_path, stops, last_step):
    job, signalling = Job({"max_steps": 5}), library.TrainerCallback()
    signalling.on_step_begin = lambda args, state, control, **_: (
        signal_last_rank() if state.global_step else None
    )
    with preempted():
        job.ours(tmp_path, callbacks=[signalling, Stopping(stops.__contains__)])
    assert job.ours(tmp_path, True, callbacks=[Stopping(stops.__contains__)]).state.global_step == last_step


class Target(library.TrainerCallback):
    def __init__(self, step):
        self.step, self.built = step, time.perf_counter()

    def on_evaluate(self, args, state, control, **_):
        control.should_training_stop |= state.global_step >= self.step


def test_a_verdict_on_an_evaluation_stands_until_its_callback_has_other_settings(tmp_path):
    JOB.ours(tmp_path, callbacks=[Target(2)])
    assert [JOB.ours(tmp_path, True, callbacks=[Target(step)]).state.global_step for step in (2, 3)] == [2, 3]


def test_a_goal_that_is_read_from_the_logs_stands(tmp_path):
    class Goal(library.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            control.should_training_stop |= "loss" in logs and state.global_step >= 2

    job = Job({"max_steps": 5, "logging_steps": 1}, kind=Logging)
    job.ours(tmp_path, callbacks=[Goal()])
    assert job.ours(tmp_path, True, callbacks=[Goal()]).state.global_step == 2


class Logging(Recording):
    log = library.Trainer.log


class Meddling(Stopping):
    def on_step_begin(self, *_, **__):
        self.has_begun = True

    def on_step_end(self, args, state, control, model, lr_scheduler, **_):
        first, second = model.parameters()[:2]
        first.set_value(first * 0.5)
        second.detach().scale_(0.5)
        lr_scheduler.step()
        assert self.has_begun
        super().on_step_end(args, state, control)


def test_asking_a_callback_whether_it_would_stop_again_changes_nothing(tmp_path):
    job = Job({"max_steps": 4})
    whole = job.ours(tmp_path / "whole", callbacks=[Meddling(lambda step: False)])
    job.ours(tmp_path, callbacks=[Meddling(lambda step: step == 2)])
    assert_continues(job.ours(tmp_path, True, callbacks=[Meddling(lambda step: False)]), whole, 2)


def test_a_finished_run_stays_so_at_another_batch_size_until_it_gets_more_epochs(tmp_path):
    job = job_on(lambda: Numbered(10), num_train_epochs=1, save_steps=2, gradient_accumulation_steps=2)
    finished = job.ours(tmp_path)
    assert job.ours(tmp_path, True, per_device_train_batch_size=1).trained == []
    extended = job.ours(tmp_path, True, per_device_train_batch_size=1, num_train_epochs=2)
    assert sorted(finished.trained + extended.trained) == sorted(2 * list(range(10)))

"""SIGTERM in an attached trainer, at each of its events."""

import json
import os
import signal
import subprocess
import time
from unittest import mock

import numpy as np
import pytest

import paddle_ucx as ucx
from paddle_ucx.integrations import preemption_hooks
from paddle_ucx.state import preemption
from tests.integrations import layouts
from tests.integrations.layouts import MAIN, on_layouts
from tests.integrations.matrices import MAIN_FORMAT, slow_except
from tests.integrations.runs import (
    BEST,
    FORMATS,
    FORMERS,
    Job,
    Recording,
    Samples,
    Stream,
    checkpoints,
    library,
)
from tests.integrations.test_background import at, train
from tests.samples import DATA, assert_same
from tests.state.jobs import weights
from tests.state.test_preemption import _handler_restored, preempted, signal_and_wait, signal_last_rank  # noqa: F401

EVENTS = ["on_epoch_begin", "on_step_begin", "on_substep_end", "on_step_end", "on_epoch_end"]
EVENTS += ["on_prediction_step", "on_evaluate", "on_log", "on_train_end"]
BY_STEPS = BEST | {"save_steps": 4}
BY_EPOCHS = BEST | {"evaluation_strategy": "epoch", "save_strategy": "epoch"}


class Evaluating(Recording):
    """Its evaluation has three batches, and draws from the generators that training uses."""

    def __init__(self, **arguments):
        super().__init__(**arguments | {"eval_dataset": self.evaluated()})

    def evaluated(self):
        return Samples(6, "global")

    def training_step(self, model, inputs):
        inputs["input_ids"][0, 0] = np.random.randint(3, 64)
        return super().training_step(model, inputs)


class OnTwoDatasets(Evaluating):
    def evaluated(self):
        return {"a": Samples(4, "global"), "b": Samples(4, "global")}


class Scores(library.TrainerCallback):
    """A callback whose state counts the evaluations. The second is the best."""

    def __init__(self):
        self.steps = []

    def on_evaluate(self, args, state, control, metrics, **others):
        self.steps.append(state.global_step)
        metrics["eval_loss"] = abs(len(self.steps) - 2) + np.random.rand() / 2

    def state_dict(self):
        return {"steps": self.steps}

    def set_state_dict(self, state):
        self.steps = state["steps"]


class Signals:
    """Counts the events of a run, and sends the signal at those that `is_due` chooses by name and number."""

    def __init__(self, is_due=lambda event, number: False):
        self.count, self._is_due = 0, is_due
        self.callback = at(**{event: lambda _, event=event: self._note(event) for event in EVENTS})

    def _note(self, event):
        self.count += 1
        if self._is_due(event, self.count):
            signal_last_rank()


def run(job, output, signals, background=False):
    """Returns the trainer, and whether it was preempted."""
    trainers, scores = [], Scores()
    try:
        train(job, output, ucx.latest(output), [signals.callback, scores], trainers.append, background)
    except SystemExit as error:
        return trainers[0], error.code == 143
    trainers[0].scores = scores.steps
    return trainers[0], False


def assert_nothing_is_lost(job, output, moments=None, background=False):
    """One run is preempted at each of those events' numbers, and then continues to its end."""
    whole, _ = run(job, output / "whole", counted := Signals())
    for moment in moments or range(1, counted.count + 1):
        moment %= counted.count + 1  # -1 is the last
        folder = output / str(moment)
        first, was_preempted = run(
            job, folder, Signals(lambda _, number, at=moment: number == at), background
        )
        if not was_preempted:  # the best weights were loaded, so the script gets them
            assert first.args.load_best_model_at_end, moment
            assert moment >= counted.count - 1
            assert_ends_alike(first, whole, [], moment)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            continue
        assert ucx.latest(folder).name == f"checkpoint-{first.state.global_step}", moment
        resumed, _ = run(job, folder, Signals(), background)
        assert_ends_alike(resumed, whole, first.losses, moment)


def assert_ends_alike(resumed, whole, earlier_losses, note=None):
    # The micro-batches that an epoch leaves over count toward the next step, and run again.
    losses = earlier_losses + resumed.losses
    assert list(dict.fromkeys(losses)) == whole.losses, note
    assert whole.args.gradient_accumulation_steps > 1 or losses == whole.losses, note
    assert (resumed.scores, resumed.state.best_metric) == (whole.scores, whole.state.best_metric), note
    assert_same(resumed.model.state_dict(), weights(whole.model))


def job_with(data=lambda: Samples(6, "global"), kind=Evaluating, **arguments):
    return Job(
        {"max_steps": 6, "per_device_eval_batch_size": 2} | FORMATS[MAIN_FORMAT] | arguments, data, kind=kind
    )


JOBS = {
    "steps": job_with(**BY_STEPS),
    "epochs": job_with(**BY_EPOCHS, max_steps=-1, num_train_epochs=3),
    "leftovers": job_with(lambda: Samples(10, "global"), **BY_EPOCHS, gradient_accumulation_steps=2),
    "stream": job_with(lambda: Stream(Samples(6, "global")), **BY_STEPS),
    "workers": job_with(**BY_STEPS, dataloader_num_workers=2),
    "two datasets": job_with(kind=OnTwoDatasets, **BY_STEPS),
    "no saves": job_with(save_strategy="no"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("background", [False, True])
def test_a_signal_at_any_event_loses_nothing(tmp_path, name, background):
    assert_nothing_is_lost(JOBS[name], tmp_path, background=background)


@pytest.mark.parametrize("name", slow_except(JOBS, "steps", *["epochs", "two datasets"] * (not FORMERS)))
def test_a_run_that_is_preempted_again_and_again(tmp_path, name):
    """Each start gets further than the one before, or the evaluation would never end."""
    whole, losses = run(JOBS[name], tmp_path / "whole", Signals())[0], []
    for moment in range(2, 40):
        trainer, was_preempted = run(
            JOBS[name], tmp_path / "run", Signals(lambda _, number, at=moment: number == at)
        )
        if not was_preempted:
            break
        losses += trainer.losses
    assert moment > 4
    assert_ends_alike(trainer, whole, losses)


@pytest.mark.parametrize("name", ["steps", "no saves"])
def test_a_signal_after_the_last_step_loses_nothing(tmp_path, name):
    """In the last epoch's end, the summary's log and `on_train_end`."""
    assert_nothing_is_lost(JOBS[name], tmp_path, [-3, -2, -1], background=True)


@pytest.mark.mainly_paddlenlp
def test_weights_that_on_train_end_has_changed_are_left_to_the_script(tmp_path):
    def halving(trainer):
        def halve(step):
            trainer.model.set_state_dict({key: values / 2 for key, values in weights(trainer.model).items()})
            signal_last_rank()

        trainer.add_callback(at(on_train_end=halve))

    job = Job({"max_steps": 2, "save_strategy": "no"})
    signal.signal(signal.SIGTERM, own := mock.Mock())
    train(job, tmp_path, state=halving)
    assert (own.call_count, checkpoints(tmp_path)) == (1, [])
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    train(job, tmp_path, state=halving)
    with preempted():  # the signal still holds for the script's next training
        train(job, tmp_path)
    assert checkpoints(tmp_path) == ["checkpoint-1"]


def test_an_evaluation_is_left_at_its_next_batch_and_a_finished_run_ends_as_before(tmp_path):
    batches = []
    signals = Signals(
        lambda event, _: event == "on_prediction_step" and not batches.append(1) and len(batches) == 7
    )
    first, _ = run(job := JOBS["steps"], tmp_path / "run", signals)
    assert (len(batches), first.state.global_step) == (7, 6)
    resumed, whole = (run(job, tmp_path / name, Signals())[0] for name in ("run", "whole"))
    assert_ends_alike(resumed, whole, first.losses)


@pytest.mark.mainly_paddlenlp
def test_an_evaluation_on_other_weights_ends_first(tmp_path):
    def swapping(trainer):
        def swap_in(step):
            if trainer.control.should_evaluate:
                kept.update(weights(trainer.model))
                trainer.model.set_state_dict({key: values / 2 for key, values in kept.items()})

        back = lambda _: trainer.model.set_state_dict(kept)  # noqa: E731
        trainer.add_callback(
            at(on_step_end=swap_in, on_evaluate=back, on_prediction_step=lambda _: signal_last_rank())
        )

    kept = {}
    with preempted():
        train(job_with(**BY_STEPS), tmp_path, state=swapping, background=False)
    assert_same(ucx.load(tmp_path / "checkpoint-2", transpose=False), kept)


@pytest.mark.mainly_paddlenlp
def test_a_long_step_is_given_up_and_runs_again(tmp_path):
    job = job_with(lambda: Samples(18, "global"), gradient_accumulation_steps=3, save_steps=9, max_steps=3)
    whole, _ = run(job, tmp_path / "whole", Signals())
    with mock.patch.object(preemption_hooks, "LONG_SECONDS", -1e9):
        first, _ = run(job, tmp_path / "run", Signals(lambda _, number: number == 6))
    assert (checkpoints(tmp_path / "run"), len(first.losses)) == (["checkpoint-1"], 4)
    assert_ends_alike(run(job, tmp_path / "run", Signals())[0], whole, first.losses)


@pytest.mark.mainly_paddlenlp
def test_a_replay_of_the_data_is_left_and_saves_nothing(tmp_path):
    class Slow(Stream):
        def __iter__(self):
            signal_last_rank()
            time.sleep(1)
            yield from super().__iter__()

    train(JOBS["stream"], tmp_path, max_steps=4)
    with mock.patch.object(preemption, "PATIENCE_SECONDS", 0.1), preempted():
        train(job_with(lambda: Slow(Samples(6, "global"))), tmp_path, True)
    assert checkpoints(tmp_path) == ["checkpoint-4"]


@pytest.mark.mainly_paddlenlp
def test_without_on_signal_the_handler_is_the_scripts(tmp_path):
    signal.signal(signal.SIGTERM, own := mock.Mock())
    trainer = ucx.attach(Job({"max_steps": 2}).trainer(tmp_path), on_signal=False)
    trainer.add_callback(at(on_step_begin=lambda _: signal_last_rank()))
    trainer.train()
    assert own.call_count == 2


@pytest.mark.mainly_paddlenlp
def test_a_trainer_within_another_leaves_the_signal_to_that(tmp_path):
    def train_another(step):
        train(
            Job({"max_steps": 2}), tmp_path / "inner", None, [at(on_step_begin=lambda _: signal_last_rank())]
        )

    with preempted():
        train(Job({"save_steps": 9}), tmp_path / "outer", None, [at(on_step_begin=train_another)])
    assert [ucx.latest(tmp_path / name).name for name in ("inner", "outer")] == [
        "checkpoint-2",
        "checkpoint-1",
    ]


@pytest.mark.slow
def test_the_worker_of_use_async_save_outlives_the_signal(tmp_path):
    def signal_worker(step):
        pool = trainer._async_optimizer_saver.pool
        subprocess.run(["sh", "-c", f"kill {(worker := pool.apply(os.getpid))}"], check=True)
        survived.append(pool.apply_async(os.getpid).get(20) == worker)

    job, survived = Job({"max_steps": 1, "save_strategy": "no", "use_async_save": True}), []
    (trainer := ucx.attach(job.trainer(tmp_path))).add_callback(at(on_step_begin=signal_worker))
    trainer.train()
    assert survived == [True]


@on_layouts(MAIN)
@pytest.mark.parametrize("option", slow_except(["background", "", "async_save"], "background"))
def test_ranks_stop_together(tmp_path, current_job, option):
    arguments = layouts.ARGUMENTS[current_job.arguments["layout"]] | BY_STEPS
    arguments |= {"unified_checkpoint_config": option, **FORMATS["unified"]} if option == "async_save" else {}
    job = job_with(lambda: Samples(12, "global"), **arguments)
    assert_nothing_is_lost(job, tmp_path, [6, 17], option == "background")
    job = job_with(lambda: Samples(12, "global"), **arguments | {"load_best_model_at_end": False})
    assert_nothing_is_lost(job, tmp_path / "end", [-1], option == "background")


@pytest.mark.skipif(FORMERS, reason="PaddleNLP wrote the sample")
def test_version_3_of_the_data_position_still_completes_its_evaluation(tmp_path):
    scores, folder = Scores(), DATA / "trainers" / "data-v3"
    job = job_with(evaluation_strategy="steps", eval_steps=2, save_steps=100)
    resumed = train(job, tmp_path, ucx.latest(folder), [scores], background=False)
    assert scores.steps == [2, 4, 6]
    np.testing.assert_allclose(resumed.losses, json.loads((folder / "next_losses.json").read_text()), 1e-4)

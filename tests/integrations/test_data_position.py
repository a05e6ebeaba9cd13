"""A trainer that comes back with other sizes, or was stopped within a step, trains on each sample once."""

import json
import random
import threading
from collections import Counter
from dataclasses import replace
from itertools import islice

import datasets
import numpy as np
import paddle
import pytest

import paddle_ucx as ucx
from tests.data_loading.datasets import InPlaceSampler
from tests.integrations.counting import (
    Counting,
    Numbered,
    NumberedStream,
    Preempted,
    StreamWithState,
    each,
    job_on,
)
from tests.integrations.runs import FORMERS, Job, Recording, Samples, Stream, assert_continues, library
from tests.samples import UPSTREAM, assert_same
from tests.state.jobs import weights


def sizes(batch, accumulation=1, workers=0):
    names = "per_device_train_batch_size", "gradient_accumulation_steps", "dataloader_num_workers"
    return dict(zip(names, (batch, accumulation, workers), strict=True))


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 30))]
)
def test_each_sample_is_trained_on_once_an_epoch_across_random_changes(tmp_path, seed):
    choose = random.Random(seed).randint
    count = choose(20, 31)
    job, trained, step = job_on(lambda: Numbered(count)), [], 0
    chosen = [sizes(choose(1, 3), choose(1, 3), choose(0, 1) * (seed > 1)) for _ in range(3)]
    chosen[1]["per_device_train_batch_size"] = chosen[0]["per_device_train_batch_size"] % 3 + 1
    for number, options in enumerate(chosen):
        step += choose(1, 2) if number == 0 else choose(1, 6)
        stop = Preempted(step, "on_substep_end" if choose(0, 1) and number else "on_step_end")
        run = job.ours(tmp_path, ucx.latest(tmp_path), callbacks=[stop] * (number < 2), **options)
        trained, step = trained + run.trained, run.state.global_step
        if run.state.epoch == 2:
            break
    assert sorted(trained[:count]) == sorted(trained[count:]) == list(range(count))
    assert (run.state.epoch, run.state.global_step) == (2, run.state.max_steps)


def test_a_larger_batch_continues_in_the_same_order_and_the_schedule_ends_with_the_data(tmp_path):
    job = job_on(lambda: Numbered(20), num_train_epochs=1, save_steps=6)
    whole = job.ours(tmp_path)
    resumed = job.ours(tmp_path, tmp_path / "checkpoint-6", **sizes(4))
    assert resumed.trained == whole.trained[12:]
    assert resumed.state.global_step == 8
    np.testing.assert_allclose(resumed.rates, [0.01 * 2 / 8, 0.01 * 1 / 8])


def test_a_changed_run_takes_all_its_steps_and_resumes_exactly(tmp_path):
    job = job_on(lambda: Numbered(11), max_steps=8, save_steps=1)
    job.ours(tmp_path / "first", max_steps=1, **sizes(1))
    changed = job.ours(tmp_path, tmp_path / "first" / "checkpoint-1", **sizes(2, 2))
    assert changed.state.global_step == 8
    assert Counter(changed.trained[10:21]) == each(11, 1)
    for step in 3, 4, 6:  # before an epoch's short step, after it, and within a later epoch
        again = job.ours(tmp_path / "again", tmp_path / f"checkpoint-{step}", **sizes(2, 2), save_steps=9)
        assert_continues(again, changed, step)


class InSteps(paddle.io.BatchSampler):
    def __iter__(self):
        order = [index for start in range(3) for index in range(start, 18, 3)]
        return (order[start : start + self.batch_size] for start in range(0, 18, self.batch_size))


class WithOwnSampler(Counting):
    def _get_train_sampler(self):
        return InSteps(self.train_dataset, batch_size=self.args.per_device_train_batch_size)


class WithOurLoader(Counting):
    def get_train_dataloader(self):
        size = self.args.per_device_train_batch_size
        return ucx.DataLoader(
            self.train_dataset, batch_size=size, shuffle=True, collate_fn=self.data_collator
        )


@pytest.mark.parametrize("kind", [WithOwnSampler, WithOurLoader])
def test_a_subclasss_sampler_or_loader_continues_at_another_batch_size(tmp_path, kind):
    job = replace(job_on(lambda: Numbered(18), save_steps=2), kind=kind)
    whole = job.ours(tmp_path)
    assert job.ours(tmp_path, tmp_path / "checkpoint-2", **sizes(3, 2)).trained == whole.trained[4:]


def test_an_own_samplers_last_samples_get_a_step(tmp_path):
    job = replace(job_on(lambda: Numbered(18), num_train_epochs=1, save_steps=2), kind=WithOwnSampler)
    whole = job.ours(tmp_path)
    assert job.ours(tmp_path, tmp_path / "checkpoint-2", **sizes(7, 3)).trained == whole.trained[4:]


@pytest.mark.parametrize("data", [NumberedStream, StreamWithState])
def test_ignore_data_skip_starts_a_stream_anew(tmp_path, data):
    job = job_on(lambda: data(10), max_steps=4, save_steps=2)
    whole = job.ours(tmp_path)
    assert job.ours(tmp_path, tmp_path / "checkpoint-2", ignore_data_skip=True).trained == whole.trained[:4]


class FromHuggingFace(NumberedStream):
    def __init__(self, count, buffer=0):
        super().__init__(count)
        self.rows = datasets.Dataset.from_dict({"index": list(range(count))}).to_iterable_dataset()
        self.rows = self.rows.shuffle(seed=0, buffer_size=buffer) if buffer else self.rows
        self.state_dict, self.load_state_dict = self.rows.state_dict, self.rows.load_state_dict

    def __iter__(self):
        return (self.samples[row["index"]] for row in self.rows)


def test_a_hugging_face_stream_begins_its_later_epochs_at_the_start(tmp_path):
    job = job_on(lambda: FromHuggingFace(6), max_steps=6, save_steps=2)
    whole = job.ours(tmp_path)
    assert job.ours(tmp_path, tmp_path / "checkpoint-2").trained == whole.trained[4:]


@pytest.mark.parametrize("buffer", [0, 4])
def test_a_hugging_face_stream_loses_nothing_in_an_own_loop(buffer):
    def make():
        return ucx.DataLoader(FromHuggingFace(12, buffer), batch_size=2)

    seen, state = [], make().state_dict()
    for batches in 2, 0, 1, None:
        (loader := make()).set_state_dict(state)
        seen += [number for batch in islice(loader, batches) for number in batch["input_ids"][:, 0].tolist()]
        state = loader.state_dict()
    assert sorted(seen) == list(range(12))


class Resampled(Numbered):
    offset = 0

    def __getitem__(self, index):
        return super().__getitem__(index + self.offset)


class Resampling(library.TrainerCallback):
    def on_epoch_begin(self, args, state, control, train_dataloader, **_):
        train_dataloader.dataset.offset = np.random.randint(40) + int(state.epoch)


class ShufflingInPlace(Counting):
    def _get_train_sampler(self):
        return paddle.io.BatchSampler(sampler=InPlaceSampler(6), batch_size=2)


@pytest.mark.parametrize("kind", [Counting, ShufflingInPlace])
def test_data_that_is_prepared_at_random_for_each_epoch_resumes_exactly(tmp_path, kind):
    job = replace(job_on(lambda: Resampled(6), num_train_epochs=3, save_steps=1), kind=kind)
    whole = job.ours(tmp_path, callbacks=[Resampling()])
    for step in 3, 4:
        folder = tmp_path / f"checkpoint-{step}"
        resumed = job.ours(tmp_path / "resumed", folder, callbacks=[Resampling()], save_strategy="no")
        assert_continues(resumed, whole, step)


@pytest.mark.parametrize("data", [NumberedStream, StreamWithState])
def test_a_stream_continues_at_another_batch_size(tmp_path, data):
    job = job_on(lambda: data(10), max_steps=10, save_steps=7)
    whole = job.ours(tmp_path)
    resumed = job.ours(tmp_path, tmp_path / "checkpoint-7", **sizes(3), max_steps=9)
    assert resumed.trained == whole.trained[14:]
    assert getattr(resumed.train_dataset, "read", 6) == 6


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_a_stream_with_state_resumes_exactly(tmp_path, workers, strategy):
    job = job_on(lambda: StreamWithState(10), max_steps=7, save_steps=1, **sizes(2, 2, workers))
    whole = job.ours(tmp_path, save_strategy=strategy)
    for folder in sorted(tmp_path.glob("checkpoint-*"))[:3]:
        resumed = job.ours(tmp_path / "resumed", folder, save_strategy="no")
        assert_continues(resumed, whole, int(folder.name.split("-")[1]))


@pytest.mark.skipif(FORMERS, reason="PaddleNLP wrote the sample")
def test_a_position_of_version_1_continues_at_another_batch_size(tmp_path, caplog):
    job, folder = (
        job_on(lambda: Samples(8), max_steps=7),
        UPSTREAM.parent / "trainers" / "v1" / "checkpoint-6",
    )
    assert job.ours(tmp_path, folder, **sizes(4)).trained == job.ours(tmp_path, folder, max_steps=8).trained
    assert "estimated" not in caplog.text


def test_a_librarys_own_checkpoint_continues_at_another_batch_size(tmp_path):
    job = job_on(lambda: Samples(12), num_train_epochs=1, save_steps=2)
    whole = job.upstream(tmp_path)
    assert job.ours(tmp_path, tmp_path / "checkpoint-2", **sizes(4)).trained == whole.trained[4:]


def test_a_dataset_of_another_length_is_refused_within_an_epoch_with_ways_to_continue(tmp_path):
    job_on(lambda: Numbered(8), save_steps=2).ours(tmp_path / "short")
    longer, folder = job_on(lambda: Numbered(10)), tmp_path / "short" / "checkpoint-2"
    with pytest.raises(ucx.DataChangedError, match=r"from 8 to 10.*ignore_data_skip=True.*reseed"):
        longer.ours(tmp_path, folder)
    assert Counter(longer.ours(tmp_path, folder, ignore_data_skip=True).trained) == each(10, 2)
    assert len(longer.ours(tmp_path, folder, reseed=1).trained) == 16
    assert Counter(longer.ours(tmp_path, folder.with_name("checkpoint-4")).trained) == each(10, 1)


def test_the_number_of_workers_does_not_change_the_training(tmp_path):
    job = Job({"max_steps": 6, "save_steps": 3}, lambda: Samples(8, "global"))
    whole = job.ours(tmp_path)
    assert_continues(job.ours(tmp_path, tmp_path / "checkpoint-3", dataloader_num_workers=2), whole, 3)


def test_a_trainer_loads_later_batches_during_a_step(tmp_path):
    read_ahead = threading.Semaphore(0)

    class Announcing(Numbered):
        def __getitem__(self, index):
            if threading.current_thread() is not threading.main_thread():
                read_ahead.release()
            return super().__getitem__(index)

    class Waiting(library.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            # The first sample is loaded in the loop, so each step here waits for one that is still to come.
            assert read_ahead.acquire(timeout=30)

    trainer = job_on(lambda: Announcing(24), max_steps=3).ours(tmp_path, callbacks=[Waiting()], **sizes(1))
    assert len(trainer.trained) == 3


class WithBatchNorm(Recording):
    def __init__(self, model, **arguments):
        model.norm = paddle.nn.BatchNorm1D(8, weight_attr=False, bias_attr=False)
        super().__init__(model=model, **arguments)

    def training_step(self, model, inputs):
        model.train()
        self.model.norm(inputs["input_ids"].astype("float32"))
        return super().training_step(model, inputs)


STOPS = {
    "map-style": (lambda: Samples(12, "global"), 1, "on_substep_end"),
    "iterable": (lambda: Stream(Samples(12, "global")), 1, "on_substep_end"),
    "in the first step": (lambda: Samples(12, "global"), 0, "on_substep_end"),
    "in an epoch's first step": (lambda: Samples(12, "global"), 3, "on_substep_end"),
    "in an epoch's leftover batch": (lambda: Samples(10, "global"), 2, "on_substep_end"),
    "as a step begins": (lambda: Samples(12, "global"), 1, "on_step_begin"),
}


@pytest.mark.parametrize("case", STOPS)
def test_a_stop_between_two_micro_batches_loses_nothing(tmp_path, case):
    data, step, event = STOPS[case]
    job = Job({"max_steps": 5, "save_steps": 100, "gradient_accumulation_steps": 2}, data, kind=WithBatchNorm)
    whole = job.ours(tmp_path / "whole")
    job.ours(tmp_path, callbacks=[Preempted(step, event)])
    assert_continues(job.ours(tmp_path, True), whole, step)


@pytest.mark.parametrize("data", [lambda: Samples(10, "global"), lambda: Stream(Samples(10, "global"))])
def test_a_stop_in_a_step_that_began_in_the_epoch_before_loses_nothing(tmp_path, data):
    class AfterTheEpoch(Preempted):
        def on_epoch_end(self, *_, **__):
            super().__init__(0, "on_substep_end")

        def __init__(self):
            pass

    arguments = {"max_steps": 4, "save_steps": 100, "gradient_accumulation_steps": 2}
    job = Job(arguments | {"evaluation_strategy": "epoch"}, data, kind=WithBatchNorm)
    whole = job.ours(tmp_path / "whole")
    job.ours(tmp_path, callbacks=[AfterTheEpoch()])
    assert_continues(job.ours(tmp_path, True), whole, 2)


def test_the_same_trainer_continues_without_the_gradients_of_its_unfinished_step(tmp_path):
    job = Job({"max_steps": 3, "save_steps": 100, "gradient_accumulation_steps": 2})
    whole = job.ours(tmp_path / "whole")
    trainer = job.ours(tmp_path, callbacks=[stop := Preempted(1, "on_substep_end")])
    trainer.remove_callback(stop)
    trainer.train(resume_from_checkpoint=True)
    assert_same(trainer.model.state_dict(), weights(whole.model))


STORED = {
    "v1/stream": (Job({"max_steps": 8}, lambda: Stream(Samples(8, "global"))), {}),
    "data-v2": (job_on(lambda: Numbered(11), max_steps=8), sizes(3)),
}


@pytest.mark.skipif(FORMERS, reason="PaddleNLP wrote the samples")
@pytest.mark.parametrize("name", STORED)
def test_each_version_of_the_data_position_still_resumes(tmp_path, name):
    (job, options), folder = STORED[name], UPSTREAM.parent / "trainers" / name
    losses = job.ours(tmp_path, ucx.latest(folder), save_steps=100, **options).losses
    np.testing.assert_allclose(losses, json.loads((folder / "next_losses.json").read_text()), 1e-4)

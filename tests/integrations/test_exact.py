"""A resumed trainer against an uninterrupted one, bit for bit."""

import multiprocessing
import random
from functools import partial
from importlib import import_module

import numpy as np
import paddle
import pytest

from tests.integrations.runs import (
    FORMERS,
    LIBRARY,
    Job,
    Recording,
    Samples,
    Stream,
    assert_continues,
    assert_resumes_exactly,
    library,
)

WORKERS = {"dataloader_num_workers": 2, "max_steps": 6}
EVALUATED = {"evaluation_strategy": "epoch", "do_eval": True, "max_steps": 6}
BY_EPOCH = {"save_strategy": "epoch", "max_steps": 7}
SKIPPING = {"skip_data_intervals": [[5, 5], [7, 8]], "max_steps": 10}
ACCUMULATED = {"gradient_accumulation_steps": 2, "max_steps": 7}


class Pretraining(Recording):
    def _get_train_sampler(self):
        sampler = import_module(f"{LIBRARY}.utils.batch_sampler").DistributedBatchSampler
        return sampler(self.train_dataset, 2, num_replicas=1, rank=0, drop_last=True)


class CountingItsEpochs(Recording):
    def _get_train_sampler(self):
        return paddle.io.DistributedBatchSampler(self.train_dataset, 2, num_replicas=1, rank=0, shuffle=True)


class DrawingInTheStep(Recording):
    def training_step(self, model, inputs):
        inputs["labels"][0, np.random.randint(8)] = 5
        return super().training_step(model, inputs)


class DrawingSampler(paddle.io.BatchSampler):
    """A sampler that draws for each batch, and gives more of them than its length says."""

    def __iter__(self):
        for _ in range(4):
            yield [random.randrange(len(self.sampler)) for _ in range(2)]

    def __len__(self):
        return 3


class WithDrawingSampler(Recording):
    def _get_train_sampler(self):
        return DrawingSampler(self.train_dataset)

    def training_step(self, model, inputs):
        inputs["labels"][0, random.randrange(8)] = 5
        return super().training_step(model, inputs)


def with_callback(**events):
    """A trainer class with a callback. Each event gets the trainer."""

    class WithCallback(Recording):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            methods = {name: lambda *_, act=act, **named: act(self) and None for name, act in events.items()}
            self.add_callback(type("Callback", (library.TrainerCallback,), methods)())

    return WithCallback


def stop_epoch_at_step_2(trainer):
    trainer.control.should_epoch_stop = trainer.state.global_step == 2


def stop_training_after_two_epochs(trainer):
    trainer.control.should_training_stop |= trainer.state.global_step >= 6


def tell_the_data_its_epoch(trainer):
    trainer.train_dataset.epochs = 3 * int(trainer.state.epoch)


def swap_the_collator(trainer):
    collate = trainer.data_collator
    trainer.callback_handler.train_dataloader.collate_fn = lambda samples: collate(samples[:1])


class StoppingEarly(Recording):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.add_callback(library.EarlyStoppingCallback(3, early_stopping_threshold=100))


class Mapped(paddle.io.Dataset):
    """A dataset that holds another one deep inside."""

    def __init__(self, samples, change):
        self.parts, self.change = {"all": [samples]}, change

    def __len__(self):
        return len(self.parts["all"][0])

    def __getitem__(self, index):
        return self.change(self.parts["all"][0][index])


def mask(sample, generator):
    sample["labels"][generator.randrange(8)] = 4
    return sample


def noisy(count=8):
    return lambda: Samples(count, "global")


def stream(count=8, kind="global"):
    return lambda: Stream(Samples(count, kind))


JOBS = {
    "plain": Job(),
    "a short last batch": Job({"max_steps": 6}, lambda: Samples(5)),
    "accumulation": Job(ACCUMULATED),
    "accumulation with batches left over": Job(ACCUMULATED, noisy(10)),
    "the same, saved and evaluated by epoch": Job(EVALUATED | ACCUMULATED | BY_EPOCH, noisy(10)),
    "LoRA": Job(model={"lora": True}),
    "tied embeddings": Job({"max_steps": 3}, model={"tie_word_embeddings": True}),
    "random data": Job(data=noisy()),
    "data with its own generator": Job(data=lambda: Samples(8, "own")),
    "random data in workers": Job(WORKERS, noisy(4)),
    "its own generator in workers": Job(WORKERS, lambda: Samples(6, "own")),
    "evaluation that draws": Job(EVALUATED, noisy(4)),
    "saved by epoch": Job(EVALUATED | BY_EPOCH, noisy(6)),
    "iterable": Job(data=stream(kind=None)),
    "iterable and random": Job(data=stream()),
    "iterable in workers": Job(WORKERS, stream(4)),
    "iterable with batches left over": Job(ACCUMULATED, stream(10)),
    "iterable, saved by epoch": Job(EVALUATED | BY_EPOCH, stream(6)),
    "iterable with leftovers, saved by epoch": Job(EVALUATED | ACCUMULATED | BY_EPOCH, stream(10)),
    "iterable, and a step that draws": Job(data=stream(), kind=DrawingInTheStep),
    "a step that draws": Job(data=noisy(), kind=DrawingInTheStep),
    "generators held out of sight": Job(
        {"max_steps": 5}, lambda: Mapped(Samples(8, "own"), partial(mask, generator=random.Random(1)))
    ),
    "a sampler that draws": Job(kind=WithDrawingSampler),
    "a sampler that draws, in workers": Job(WORKERS, kind=WithDrawingSampler),
    "an epoch that a callback ends": Job(
        {"max_steps": 5}, kind=with_callback(on_step_end=stop_epoch_at_step_2)
    ),
    "an epoch that a callback ends, in workers": Job(
        WORKERS, noisy(), kind=with_callback(on_step_end=stop_epoch_at_step_2)
    ),
    "iterable, with callbacks by epoch": Job(
        data=stream(6),
        kind=with_callback(
            on_epoch_begin=tell_the_data_its_epoch, on_epoch_end=lambda trainer: trainer.lr_scheduler.step()
        ),
    ),
    "skipped steps": Job(SKIPPING | {"gradient_accumulation_steps": 2}, noisy(12)),
    "iterable, with skipped steps": Job(SKIPPING, stream(6)),
    "counted in epochs": Job({"max_steps": -1, "num_train_epochs": 2.5}, noisy(6)),
    "stopped at an epoch's end": Job(
        data=noisy(6), kind=with_callback(on_epoch_end=stop_training_after_two_epochs)
    ),
    "iterable, stopped at an epoch's end": Job(
        data=stream(6), kind=with_callback(on_epoch_end=stop_training_after_two_epochs)
    ),
    "the pretraining sampler": Job(data=noisy(), kind=Pretraining),
    "a sampler that counts its epochs": Job(kind=CountingItsEpochs),
}
if not FORMERS:  # PaddleFormers' default format needs fleet: see test_ranks.py
    JOBS["pickled checkpoints"] = Job({"max_steps": 5, "unified_checkpoint": False})
# The jobs that the quick test resumes from three steps. The slow one resumes all jobs from every step.
QUICK_ON_BOTH = [
    "plain",
    "accumulation with batches left over",
    "the same, saved and evaluated by epoch",
    "iterable in workers" if FORMERS else "random data in workers",
    "iterable with leftovers, saved by epoch",
    "skipped steps",
    "the pretraining sampler",
]
QUICK_ON_PADDLENLP = [
    "LoRA",
    "pickled checkpoints",
    "evaluation that draws",
    "generators held out of sight",
    "a sampler that draws",
    "a sampler that counts its epochs",
    "an epoch that a callback ends",
    "iterable, and a step that draws",
    "iterable, with callbacks by epoch",
]


@pytest.mark.parametrize("name", QUICK_ON_BOTH + ([] if FORMERS else QUICK_ON_PADDLENLP))
def test_a_resume_is_exact(tmp_path, name):
    assert_resumes_exactly(JOBS[name], tmp_path, slice(1, 4))


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_a_resume_from_every_checkpoint_is_exact(tmp_path, name):
    assert_resumes_exactly(JOBS[name], tmp_path)


@pytest.mark.parametrize("name", ["stopped at an epoch's end", "iterable, stopped at an epoch's end"])
def test_a_callback_can_stop_training_at_the_end_of_the_saved_epoch(tmp_path, name):
    uninterrupted = JOBS[name].ours(tmp_path, save_steps=6)
    assert uninterrupted.state.global_step == 6
    assert_continues(JOBS[name].ours(tmp_path, tmp_path / "checkpoint-6"), uninterrupted, 6)


@pytest.mark.parametrize("data", [noisy(10), stream(10)], ids=["map-style", "iterable"])
def test_leftover_batches_are_kept_if_a_save_by_epoch_is_the_first_after_a_resume(tmp_path, data):
    job = Job(ACCUMULATED | {"max_steps": 4, "save_steps": 2}, data)
    uninterrupted = job.ours(tmp_path)
    job.ours(tmp_path / "by_epoch", tmp_path / "checkpoint-2", save_strategy="epoch")
    assert_continues(job.ours(tmp_path / "again", tmp_path / "by_epoch" / "checkpoint-2"), uninterrupted, 2)


UNCHANGED_BY_ATTACHING = {
    "plain": JOBS["plain"],
    "iterable": JOBS["iterable"],
    "batches left over": Job(ACCUMULATED, lambda: Samples(10)),
    "a callback that changes the loader": Job(kind=with_callback(on_epoch_begin=swap_the_collator)),
}
if FORMERS:  # alone, PaddleNLP shuffles after its workers have drawn their seed
    UNCHANGED_BY_ATTACHING["workers"] = Job(WORKERS, lambda: Samples(4))
else:  # alone, PaddleFormers' persistent workers can hang at an epoch's end
    UNCHANGED_BY_ATTACHING["iterable in workers"] = Job(WORKERS, stream(4, None))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * ("workers" in name)) for name in UNCHANGED_BY_ATTACHING],
)
def test_attaching_does_not_change_the_training(tmp_path, name):
    job = UNCHANGED_BY_ATTACHING[name]
    assert_continues(job.ours(tmp_path, save_steps=3), job.upstream(tmp_path, save_strategy="no"), 0)


def test_no_worker_outlives_a_loop_that_stops_early(tmp_path):
    """One that never got a batch, as after a resume near an epoch's end, can hang Python's exit."""
    others = set(multiprocessing.active_children())
    job = JOBS["an epoch that a callback ends, in workers"]
    assert job.ours(tmp_path, save_strategy="no", max_steps=5).state.global_step == 5
    assert set(multiprocessing.active_children()) <= others


def test_checkpoints_from_before_attaching_resume_exactly_if_only_the_shuffle_draws(tmp_path, caplog):
    uninterrupted = Job().upstream(tmp_path, save_steps=2)
    for step in 2, 4, 6:
        resumed = Job().ours(tmp_path / "resumed", tmp_path / f"checkpoint-{step}", save_strategy="no")
        assert_continues(resumed, uninterrupted, step)
    assert "no usable record of the data pipeline" in caplog.text


def test_early_stopping_keeps_its_count(tmp_path):
    best = {"evaluation_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    job = Job(best | {"metric_for_best_model": "loss"}, kind=StoppingEarly)
    uninterrupted = job.ours(tmp_path)
    assert uninterrupted.state.global_step == 4
    assert_continues(job.ours(tmp_path, tmp_path / "checkpoint-2"), uninterrupted, 2)

"""A resumed trainer against an uninterrupted one, bit for bit, from every step of several epochs."""

import random
from functools import partial
from importlib import import_module

import numpy as np
import paddle
import pytest

from tests.trainers.runs import (
    LIBRARY,
    Job,
    Recording,
    Samples,
    Stream,
    assert_continues,
    assert_resumes_from_every_checkpoint,
    library,
)

WORKERS = {"dataloader_num_workers": 2, "max_steps": 6}
EVALUATED = {"evaluation_strategy": "epoch", "do_eval": True, "max_steps": 6}
BY_EPOCH = {"save_strategy": "epoch", "max_steps": 7}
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
    """It draws for each batch, and gives more of them than it says."""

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
    """Each event gets the trainer."""

    class WithCallback(Recording):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            methods = {name: lambda *_, act=act, **named: act(self) and None for name, act in events.items()}
            self.add_callback(type("Callback", (library.TrainerCallback,), methods)())

    return WithCallback


def stop_epoch_at_step_2(trainer):
    trainer.control.should_epoch_stop = trainer.state.global_step == 2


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
    "iterable, with callbacks by epoch": Job(
        data=stream(6),
        kind=with_callback(
            on_epoch_begin=tell_the_data_its_epoch, on_epoch_end=lambda trainer: trainer.lr_scheduler.step()
        ),
    ),
    "the pretraining sampler": Job(data=noisy(), kind=Pretraining),
    "a sampler that counts its epochs": Job(kind=CountingItsEpochs),
}
if LIBRARY == "paddlenlp":  # PaddleFormers' own default format needs fleet: see test_ranks.py
    JOBS["pickled checkpoints"] = Job({"max_steps": 5, "unified_checkpoint": False})


@pytest.mark.parametrize("name", JOBS)
def test_a_resume_is_exact(tmp_path, name):
    assert_resumes_from_every_checkpoint(JOBS[name], tmp_path)


@pytest.mark.parametrize(
    "job",
    [
        JOBS["random data"],
        JOBS["iterable and random"],
        JOBS["accumulation with batches left over"],
        Job(WORKERS, lambda: Samples(4)),
        # Under the stock PaddleFormers, whose workers last, this one can hang at an epoch's end.
        *([JOBS["iterable in workers"]] if LIBRARY == "paddlenlp" else []),
        Job(kind=with_callback(on_epoch_begin=swap_the_collator)),
    ],
)
def test_attaching_does_not_change_the_training(tmp_path, job):
    assert_continues(job.ours(tmp_path / "ours"), job.stock(tmp_path / "stock"), 0)


def test_checkpoints_from_before_attaching_resume_exactly_if_only_the_shuffle_draws(tmp_path, caplog):
    whole = Job().stock(tmp_path)
    for step in 2, 4, 6:
        assert_continues(Job().ours(tmp_path / "resumed", tmp_path / f"checkpoint-{step}"), whole, step)
    assert "no usable record of the data pipeline" in caplog.text


def test_early_stopping_keeps_its_count(tmp_path):
    best = {"evaluation_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    job = Job(best | {"metric_for_best_model": "loss"}, kind=StoppingEarly)
    whole = job.ours(tmp_path)
    assert whole.state.global_step == 4
    assert_continues(job.ours(tmp_path, tmp_path / "checkpoint-2"), whole, 2)


def test_a_sampler_and_a_step_that_share_a_generator_do_not_repeat_its_numbers(tmp_path):
    drawn = []

    class Noting(Samples):
        def __getitem__(self, index):
            drawn.append(index)
            return super().__getitem__(index)

    Job({"max_steps": 12, "save_steps": 100}, lambda: Noting(100_000), kind=WithDrawingSampler).ours(tmp_path)
    assert len(set(drawn)) == len(drawn) == 24

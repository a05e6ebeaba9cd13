"""A resumed trainer against an uninterrupted one, bit for bit, from every step of several epochs."""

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
        JOBS["iterable in workers"],
    ],
)
def test_attaching_does_not_change_the_training(tmp_path, job):
    assert_continues(job.ours(tmp_path / "ours"), job.stock(tmp_path / "stock"), 0)


def test_checkpoints_from_before_attaching_resume_exactly_if_only_the_shuffle_draws(tmp_path, caplog):
    whole = Job().stock(tmp_path)
    for step in 2, 4, 6:
        assert_continues(Job().ours(tmp_path / "resumed", tmp_path / f"checkpoint-{step}"), whole, step)
    assert "no usable record of the data pipeline" in caplog.text

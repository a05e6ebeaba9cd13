"""Batches are loaded during the step, and neither sees the other's random numbers."""

import pickle
import random
import sqlite3
import threading
from random import random as imported_by_name

import numpy as np
import paddle
import pytest

import paddle_ucx as ucx
from tests.data_loading.datasets import Augmented, Numbers, Stream, draws, seed_all

SHARED = random.Random()


def step():
    return [*draws(), paddle.rand([1]).item(), SHARED.random()]


def past_the_functions():
    """As SciPy and scikit-learn draw."""
    return [np.random.mtrand._rand.rand()]


class LateDraw(Numbers):
    """A dataset that draws from Paddle only once it is being read ahead."""

    def __getitem__(self, index):
        return np.array([index, paddle.rand([1]).item() if index > 3 else 0])


DATASETS = {
    "global and its own": Augmented,
    "imported by name": lambda: Numbers(draw=lambda: [imported_by_name()]),
    "Paddle": lambda: Numbers(draw=lambda: paddle.rand([1]).tolist()),
    "Paddle, late": LateDraw,
    "past the functions": lambda: Numbers(draw=past_the_functions),
    "in both ways": lambda: Numbers(draw=lambda: past_the_functions() + draws()),
    "seeding": lambda: Numbers(draw=lambda: seed_all(random.getrandbits(30)) or draws()),
    "shared with the step": lambda: Numbers(draw=lambda: [SHARED.random()]),
    "a stream": Stream,
}


@pytest.mark.parametrize("name", DATASETS)
def test_the_data_and_the_step_draw_what_each_would_alone(name):
    def train(loader):
        seed_all(1), SHARED.seed(1)
        return [(batch.tolist(), step()) for batch in loader]

    batches, steps = zip(*train(ucx.DataLoader(DATASETS[name](), batch_size=2)), strict=True)
    assert list(steps) == [drawn for _, drawn in train([np.zeros(1)] * 6)]
    assert len({sample[1] for batch in batches[2:] for sample in batch}) == 8
    seed_all(2)
    loader = ucx.DataLoader(DATASETS[name](), batch_size=2, num_workers=1 if name == "a stream" else 2)
    assert list(batches) == [batch.tolist() for batch in loader]


class Announcing(Augmented):
    def __init__(self):
        super().__init__(160)
        self.started = [threading.Event() for _ in range(160)]

    def __getitem__(self, index):
        self.started[index].set()
        return super().__getitem__(index)


class AnnouncingStream(paddle.io.IterableDataset):
    def __init__(self):
        self.samples = Announcing()
        self.started = self.samples.started

    def __iter__(self):
        return (self.samples[index] for index in range(12))


@pytest.mark.parametrize("kind", [Announcing, AnnouncingStream])
def test_later_batches_are_loaded_during_a_step(kind):
    batches = iter(ucx.DataLoader(dataset := kind()))
    for _ in range(3):
        next(batches)
    assert dataset.started[4].wait(30)
    assert not dataset.started[5].is_set()


def test_nothing_is_read_ahead_while_a_generator_is_registered():
    ucx.rng.register("hidden", random.Random(1))
    try:
        threads = Numbers(draw=lambda: [threading.current_thread() is threading.main_thread()])
        assert all(batch[0, 1] for batch in ucx.DataLoader(threads))
    finally:
        ucx.rng.unregister("hidden")


def test_workers_seed_a_registered_generator_for_each_batch():
    ucx.rng.register("hidden", hidden := random.Random())
    dataset = Numbers(draw=lambda holder=(None,) * 300 + (hidden,): [holder[-1].random()])
    try:
        one, two = (
            [batch.tolist() for batch in ucx.DataLoader(dataset, num_workers=count)] for count in (1, 2)
        )
    finally:
        ucx.rng.unregister("hidden")
    assert one == two


class Table(Numbers):
    """SQLite lets only the thread that has made a connection use it."""

    def __init__(self, connects_at_once):
        super().__init__(6)
        self.connection = sqlite3.connect(":memory:") if connects_at_once else None

    def __getitem__(self, index):
        self.connection = self.connection or sqlite3.connect(":memory:")
        return np.array(self.connection.execute("select ?", [index]).fetchone())


class TableStream(paddle.io.IterableDataset):
    def __init__(self, connects_at_once):
        self.table = Table(connects_at_once)

    def __iter__(self):
        return map(self.table.__getitem__, range(6))


@pytest.mark.parametrize("connects_at_once", [True, False])
@pytest.mark.parametrize("kind", [Table, TableStream])
def test_data_that_is_bound_to_one_thread_is_read(kind, connects_at_once):
    assert [batch.item() for batch in ucx.DataLoader(kind(connects_at_once))] == list(range(6))


def test_a_change_to_the_dataset_applies_to_the_very_next_batch():
    dataset, seen = Numbers(draw=lambda: [0]), []
    for number, batch in enumerate(ucx.DataLoader(dataset)):
        seen.append(int(batch[0, 1]))
        if number == 4:
            dataset.draw = lambda: [1]
    assert seen == [0] * 5 + [1] * 7


def test_the_routed_functions_still_are_what_they_were():
    list(ucx.DataLoader(Augmented()))
    random.seed(3), np.random.seed(3)
    assert [random.random(), np.random.rand()] == [random.Random(3).random(), np.random.RandomState(3).rand()]
    assert pickle.loads(pickle.dumps([random.shuffle, np.random.rand])) == [random.shuffle, np.random.rand]
    assert np.random.rand.__name__ == "rand"

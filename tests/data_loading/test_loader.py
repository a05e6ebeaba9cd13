"""The resumable loaders, in a loop with no trainer."""

import random
from dataclasses import replace
from itertools import count, islice
from typing import NamedTuple

import numpy as np
import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.data.find_generators import generators_in
from paddle_ucx.data.loader import IterableLoader, MapStyleLoader
from paddle_ucx.data.position import DataPosition, LoaderState

BATCHES = 10  # of a run: three epochs and a bit


class Augmented(paddle.io.Dataset):
    """A dataset whose samples are their index and a number from each kind of generator."""

    def __init__(self, length=6):
        self.length, self.generator, self.loaded = length, np.random.default_rng(1), []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded.append(index)
        return np.array([index, random.random(), np.random.rand(), self.generator.random()])


class Shuffled(paddle.io.IterableDataset):
    def __init__(self, length=6):
        self.samples = Augmented(length)

    def __iter__(self):
        return (self.samples[index] for index in np.random.permutation(len(self.samples)))


class DrawingSampler(paddle.io.BatchSampler):
    def __iter__(self):
        for _ in range(3):
            yield [random.randrange(len(self.sampler)) for _ in range(2)]


def map_style(dataset=None, **options):
    loader = paddle.io.DataLoader(dataset or Augmented(), batch_size=2, shuffle=True, **options)
    return MapStyleLoader(loader, seed=5)


def with_drawing_sampler(length=6):
    dataset = Augmented(length)
    return MapStyleLoader(paddle.io.DataLoader(dataset, batch_sampler=DrawingSampler(dataset)), seed=5)


def iterable(length=6, **options):
    return IterableLoader(paddle.io.DataLoader(Shuffled(length), batch_size=2, **options))


LOADERS = {
    "map-style": map_style,
    "a sampler that draws": with_drawing_sampler,
    "workers": lambda: map_style(num_workers=1),
    "persistent workers": lambda: map_style(num_workers=1, persistent_workers=True),
    "iterable": iterable,
}


class Step(NamedTuple):
    """What a step saw, and what a checkpoint after it would hold."""

    values: list
    state: LoaderState
    rng: ucx.rng.RngState


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    paddle.seed(seed)


def train(loader, steps, first_epoch=()):
    """Each step draws from the generators that the data uses too."""

    def batches():
        yield from first_epoch
        for _ in count():
            yield from loader.read_epoch()

    return [
        Step([batch.tolist(), random.random(), np.random.rand()], loader.state(), ucx.rng.capture())
        for batch in islice(batches(), steps)
    ]


def skip_to(loader, position):
    batches = loader.read_epoch(position)
    while isinstance(loader, IterableLoader) and loader.is_before(position):
        batches = loader.read_epoch(position)
    return batches


@pytest.mark.parametrize("done", [3, 7], ids=["the first epoch's end", "third epoch"])
@pytest.mark.parametrize("name", LOADERS)
def test_a_new_loader_continues_from_a_saved_position(name, done):
    seed_all(1)
    uninterrupted = train(LOADERS[name](), BATCHES)
    seed_all(2)
    loader, (_, state, rng) = LOADERS[name](), uninterrupted[done - 1]
    batches = skip_to(loader, state.position)
    assert loader.is_at(state.position)
    assert loader.position.epoch == (done - 1) // 3
    ucx.rng.restore(rng)
    loader.rng.set(state.held_rng)
    resumed = train(loader, BATCHES - done, batches)
    assert [step.values for step in resumed] == [step.values for step in uninterrupted[done:]]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_last_batch_of_an_epoch_is_known_to_be_the_last(workers):
    steps = train(map_style(num_workers=workers), 4)
    assert [step.state.is_exhausted for step in steps] == [False, False, True, False]


def test_continuing_after_an_epoch_starts_the_next_with_the_samplers_counters():
    def counting():
        sampler = paddle.io.DistributedBatchSampler(dataset := Augmented(), 2, 1, 0, shuffle=True)
        return MapStyleLoader(paddle.io.DataLoader(dataset, batch_sampler=sampler), seed=5)

    uninterrupted, loader = train(counting(), 7), counting()
    loader.continue_after(uninterrupted[5].state)
    position, expected = train(loader, 1)[0].state.position, uninterrupted[6].state.position
    assert (position.epoch, position.last_digest) == (2, expected.last_digest)


def test_skipping_in_a_map_style_dataset_loads_nothing():
    dataset = Augmented(1000)
    batches = map_style(dataset).read_epoch(DataPosition(epoch=4, batches=499))
    assert not dataset.loaded
    assert len(list(batches)) == 1
    assert len(dataset.loaded) == 2


@pytest.mark.parametrize("make", [lambda: map_style(Augmented(100)), iterable], ids=["map-style", "iterable"])
def test_other_batches_do_not_count_as_the_saved_position(make):
    seed_all(1)
    position = train(make(), 2)[-1].state.position
    skip_to(loader := make(), replace(position, origin_rng=None))
    assert loader.position.batches == position.batches
    assert not loader.is_at(position)


def test_skipping_in_an_empty_iterable_dataset_ends():
    skip_to(loader := iterable(0), position := DataPosition(batches=2))
    assert not loader.is_at(position)


def test_the_batches_are_paddles_if_the_step_draws_nothing():
    seed_all(1)
    ours = [batch.tolist() for batch in map_style().read_epoch()]
    seed_all(1)
    assert ours == [batch.tolist() for batch in paddle.io.DataLoader(Augmented(), batch_size=2, shuffle=True)]


def test_the_number_of_workers_does_not_change_the_batches():
    def epoch(workers):
        loader = paddle.io.DataLoader(Augmented(), batch_size=2, num_workers=workers)
        return [batch.tolist() for batch in MapStyleLoader(loader, seed=5).read_epoch()]

    batches = epoch(1)
    assert batches == epoch(2)
    assert len({number for batch in batches for sample in batch for number in sample[1:]}) == 18


def test_a_sampler_and_a_step_that_use_one_generator_do_not_repeat_its_numbers():
    seed_all(1)
    loader, numbers = with_drawing_sampler(10**9), []
    for _ in range(4):
        for batch in loader.read_epoch():
            numbers += [*batch[:, 0].tolist(), random.randrange(10**9)]
    assert len(set(numbers)) == len(numbers) == 36


def test_generators_are_found_in_closures_and_containers():
    hidden, dataset = random.Random(1), Augmented()
    dataset.parts = {"all": [np.random.RandomState(2)]}
    loader = paddle.io.DataLoader(dataset, collate_fn=lambda samples: hidden.choice(samples))
    assert list(generators_in(loader)) == ["dataset.generator", "collator.hidden", "dataset.parts.all.0"]


def test_a_generator_that_appears_late_gets_one_warning(caplog):
    loader = map_style(dataset := Augmented())
    dataset.late = np.random.default_rng(0)
    train(loader, 2)
    assert caplog.text.count("'dataset.late' did not exist") == 1

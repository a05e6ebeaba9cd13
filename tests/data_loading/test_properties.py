"""Jobs that are stopped and changed at random. Each replica is a loader in this process."""

import json
from collections import Counter
from itertools import islice
from typing import NamedTuple

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paddle_ucx as ucx
from tests.data_loading.datasets import Augmented, StatefulStream, Stream, draws, numbers, seed_all

EPOCHS = 2
DATASETS = {"map-style": Augmented, "stream": Stream, "stream with state": StatefulStream}


class Sizes(NamedTuple):
    batch: int
    accumulation: int
    replicas: int
    workers: int
    persistent: bool


def sizes(workers):
    return st.builds(Sizes, *(st.integers(1, most) for most in (4, 3, 3)), workers, st.booleans())


def loaders_of(kind, length, size, state):
    options = {"batch_size": size.batch, "num_workers": size.workers, "persistent_workers": size.persistent}
    options |= {"shuffle": kind == "map-style", "seed": 3, "num_replicas": size.replicas}
    loaders = [ucx.DataLoader(DATASETS[kind](length), rank=rank, **options) for rank in range(size.replicas)]
    for loader in loaders if state else ():
        loader.set_state_dict(json.loads(state))
    return loaders


def global_batches(loaders):
    while (epoch := loaders[0].epoch) < EPOCHS:
        for batches in zip(*loaders, strict=True):
            yield epoch, batches


def stop(loaders):
    """The state, which is the same for all replicas."""
    [state] = {json.dumps(loader.state_dict()) for loader in loaders}
    for loader in loaders:
        loader.close()
    return state


def check_each_sample_once(kind, length, runs):
    state, seen, padding = None, [Counter() for _ in range(EPOCHS)], [0] * EPOCHS
    for number, (size, steps) in enumerate(runs, 1):
        loaders = loaders_of(kind, length, size, state)
        last_epoch = None
        limit = None if number == len(runs) else steps * size.accumulation
        for epoch, batches in islice(global_batches(loaders), limit):
            taken = [sample for batch in batches for sample in numbers(batch)]
            assert all(0 < len(batch) <= size.batch for batch in batches)
            # A sample is repeated only to leave no replica without one.
            if len(set(taken)) < len(taken):
                assert len(taken) == size.replicas
                assert kind != "map-style" or size.batch == 1 or epoch != last_epoch
                padding[epoch] += 1
            seen[epoch].update(set(taken))
            last_epoch = epoch
        state = stop(loaders)
    assert seen == [Counter(range(length))] * EPOCHS
    assert max(padding) <= (1 if kind == "map-style" else max(size.workers or 1 for size, _ in runs))


def check_equal_losses(kind, length, size, stops):
    def train(stops):
        seed_all(1)
        model, losses, state = paddle.nn.Linear(4, 1), [], None
        optimizer = paddle.optimizer.SGD(0.001, model.parameters())
        for steps in [*stops, None]:
            loaders = loaders_of(kind, length, size, state)
            batches = islice(global_batches(loaders), steps and steps * size.accumulation)
            for number, (_, by_replica) in enumerate(batches, 1):
                inputs = paddle.concat(by_replica)[:, :4].astype("float32") + sum(draws())
                loss = model(paddle.nn.functional.dropout(inputs)).square().mean()
                loss.backward()
                losses.append(loss.item())
                if not number % size.accumulation:
                    optimizer.step()
                    optimizer.clear_grad()
            state = stop(loaders)
        return losses

    assert train(stops) == train([])


kinds, lengths = st.sampled_from(list(DATASETS)), st.integers(1, 30)
# Examples with workers start dozens of processes.
each_mode = pytest.mark.parametrize(
    ("workers", "examples"),
    [
        (0, 60),
        (2, 3),
        pytest.param(0, 1000, marks=pytest.mark.slow),
        pytest.param(2, 60, marks=pytest.mark.slow),
    ],
)


@each_mode
def test_each_sample_comes_once_an_epoch_across_any_changes(workers, examples):
    runs = st.lists(st.tuples(sizes(st.integers(0, workers)), st.integers(0, 5)), min_size=2, max_size=4)
    check = given(kinds, lengths, runs)(check_each_sample_once)
    settings(max_examples=examples, deadline=None, derandomize=True, database=None)(check)()


@each_mode
def test_losses_are_equal_bit_for_bit_if_nothing_changes(workers, examples):
    stops = st.lists(st.integers(1, 6), min_size=1, max_size=2)
    check = given(kinds, lengths, sizes(st.integers(min(workers, 1), workers)), stops)(check_equal_losses)
    settings(max_examples=examples, deadline=None, derandomize=True, database=None)(check)()


def test_the_shuffle_is_even():
    """Each sample is as likely in each place. 99.99% of fair shuffles stay below the bound."""
    loader, counts = ucx.DataLoader(Augmented(6), batch_size=6, shuffle=True).resumable(), np.zeros((6, 6))
    order = loader.read_epoch() and loader.position.order
    for epoch in range(1200):
        counts[np.arange(6), order.lookup(6, epoch, None)(np.arange(6))] += 1
    assert ((counts - 200) ** 2 / 200).sum() < 72

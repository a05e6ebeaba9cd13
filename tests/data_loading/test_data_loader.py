"""`ucx.DataLoader` in one process."""

import json
import multiprocessing
import random
from itertools import islice, repeat
from pathlib import Path

import numpy as np
import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.data.find_generators import generators_in
from tests.data_loading.datasets import (
    Augmented,
    Numbers,
    StatefulStream,
    Stream,
    epoch_of,
    numbers,
    seed_all,
)
from tests.launching import CPU, MLU, runs_on
from tests.processes import in_new_process
from tests.samples import DATA


def values(batches):
    return [batch.tolist() for batch in batches]


def resumed(loader, batches, make):
    """A new loader with the state of this one after that many batches."""
    list(islice(loader, batches))
    other = make()
    other.set_state_dict(loader.state_dict())
    return other


def test_the_order_depends_on_the_seed_and_the_epoch_alone():
    def epochs(seed, **options):
        loader = ucx.DataLoader(Numbers(), shuffle=True, seed=seed, **options)
        return epoch_of(loader), epoch_of(loader)

    seed_all(1)
    first, second = epochs(5)
    seed_all(2)
    assert epochs(5, batch_size=5) == (first, second)
    assert first != second != epochs(6)[1]
    # Saved positions count in this order, so it must never change.
    assert first == [2, 7, 11, 1, 10, 3, 0, 9, 6, 5, 8, 4]


def test_iterating_gives_the_rest_of_the_epoch():
    loader = ucx.DataLoader(Numbers(6), batch_size=2)
    assert numbers(next(iter(loader))) == [0, 1]
    assert (loader.epoch, epoch_of(loader), loader.epoch) == (0, [2, 3, 4, 5], 1)
    assert (len(loader), epoch_of(loader)) == (3, list(range(6)))


def test_set_epoch_leaves_the_current_epoch_where_it_is():
    loader = ucx.DataLoader(Numbers(), shuffle=True)
    epochs = [epoch_of(loader) for _ in range(2)]
    loader.set_epoch(1)
    next(iter(loader))
    loader.set_epoch(1)
    assert epoch_of(loader) == epochs[1][1:]


def test_zipped_loaders_stay_in_step_also_when_they_resume_at_their_last_batch():
    def pair():
        return [ucx.DataLoader(Numbers(4)) for _ in range(2)]

    def epoch(loaders):
        return [numbers(first) + numbers(second) for first, second in zip(*loaders, strict=False)]

    loaders, others, whole = pair(), pair(), [[number] * 2 for number in range(4)]
    assert epoch(loaders) == epoch(loaders) == whole
    for _ in zip(*loaders, strict=False):
        states = [loader.state_dict() for loader in loaders]
    for other, state in zip(others, states, strict=True):
        other.set_state_dict(state)
    assert [epoch(others), epoch(others)] == [[], whole]
    assert [loader.epoch for loader in loaders + others] == [3, 3, 4, 4]


class Growing(Numbers):
    """Its state is its length."""

    def state_dict(self):
        return {"length": self.length}

    def set_state_dict(self, state):
        self.length = state["length"]


def test_a_dataset_gets_its_length_with_its_state_and_keeps_what_the_script_then_sets():
    loader = ucx.DataLoader(Growing(6))
    other = resumed(loader, 2, lambda: ucx.DataLoader(Growing(3)))
    assert epoch_of(other) == [2, 3, 4, 5]
    other = resumed(loader, 9, lambda: ucx.DataLoader(Growing(3)))
    other.dataset.length = 8
    assert epoch_of(other) == list(range(8))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_curriculum_is_not_taken_for_changed_data(workers):
    loader = ucx.DataLoader(Numbers(), num_workers=workers)
    next(iter(loader))
    loader.dataset.draw = lambda: [1]
    other = resumed(loader, 1, lambda: ucx.DataLoader(Numbers(draw=lambda: [1]), num_workers=workers))
    assert epoch_of(other) == list(range(2, 12))


def test_a_stream_with_state_loses_no_sample_of_an_interrupted_batch():
    def collate(rows):
        if calls.pop():
            raise KeyboardInterrupt
        return np.stack(rows)

    calls, seen = [True, False], []
    loader = ucx.DataLoader(StatefulStream(), batch_size=2, collate_fn=collate)
    with pytest.raises(KeyboardInterrupt):
        seen.extend(number for batch in loader for number in numbers(batch))
    other = resumed(loader, 0, lambda: ucx.DataLoader(StatefulStream(), batch_size=2))
    assert sorted(seen + epoch_of(other)) == list(range(12))


def test_paddles_plain_batch_sampler_is_dealt_to_the_replicas():
    sampler = paddle.io.BatchSampler(Numbers(), shuffle=True, batch_size=2)
    seen = [
        epoch_of(ucx.DataLoader(Numbers(), batch_sampler=sampler, num_replicas=2, rank=n)) for n in range(2)
    ]
    assert sorted(seen[0] + seen[1]) == list(range(12))


class Nested(Numbers):
    def __getitem__(self, index):
        return {
            "x": np.float32([index]),
            "pair": (index, [1.5, f"text {index}"]),
        }


def described(batch):
    if isinstance(batch, dict | list):
        return {
            key: described(batch[key]) for key in (batch if isinstance(batch, dict) else range(len(batch)))
        }
    return (batch.dtype, batch.stop_gradient, batch.tolist()) if isinstance(batch, paddle.Tensor) else batch


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 2},
        {"batch_size": 2, "drop_last": True, "num_workers": 1},
        {
            "batch_size": 2,
            "num_workers": 1,
            "use_shared_memory": False,
            "collate_fn": lambda rows: rows[0]["x"],
        },
        {"batch_size": None},
        {"batch_sampler": [[4], [0, 2]]},
    ],
    ids=str,
)
def test_the_batches_are_as_paddle_makes_them(options):
    ours, paddles = (kind(Nested(5), **options) for kind in (ucx.DataLoader, paddle.io.DataLoader))
    assert list(map(described, ours)) == list(map(described, paddles))
    assert len(ours) == len(paddles)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_needs_no_tensor(workers):
    loader = ucx.DataLoader(["a", "b", "c"], batch_size=2, num_workers=workers)
    assert list(loader) == [["a", "b"], ["c"]]


@runs_on(CPU, slow=[MLU])
@pytest.mark.parametrize("workers", [0, 1])
def test_tensors_arrive_whole_and_on_the_current_device(workers):
    """Paddle's own workers lose one in a few hundred."""
    dataset = Numbers(300)
    loader = ucx.DataLoader(
        dataset, collate_fn=lambda rows: [paddle.to_tensor(rows[0], "float32"), rows[0]], num_workers=workers
    )
    batches = list(loader)
    assert [[field.item() for field in batch] for batch in batches] == [[number] * 2 for number in range(300)]
    assert {str(field.place) for batch in batches for field in batch} == {str(paddle.zeros([1]).place)}


@pytest.mark.parametrize("shares", [True, False])
def test_workers_send_batches_of_any_size_and_leave_no_file(shares):
    def collate(rows):
        return [np.full(size, rows[0][0], "float32")[::2] for size in (0, 6, 400_000, 800_000)]

    before = set(Path("/dev/shm").glob("paddle_*"))
    loader = ucx.DataLoader(Numbers(20), collate_fn=collate, num_workers=2, use_shared_memory=shares)
    for number, batch in enumerate(list(islice(loader, 14))):
        assert [field.shape for field in batch] == [[0], [3], [200_000], [400_000]]
        assert all((field.numpy() == number).all() for field in batch)
    workers = [child.pid for child in multiprocessing.active_children()]
    loader.close()
    left = set(Path("/dev/shm").glob("paddle_*")) - before
    assert not [path for path in left if int(path.name.split("_")[1]) in workers]


def test_a_collator_may_fill_one_array_again_and_again():
    array = np.zeros((1, 1))
    assert epoch_of(ucx.DataLoader(Numbers(), collate_fn=lambda rows: np.stack(rows, out=array))) == list(
        range(12)
    )


def with_spawned_workers():
    return values(ucx.DataLoader(Augmented(2), num_workers=1))


@pytest.mark.slow
def test_workers_may_be_spawned():
    assert in_new_process(with_spawned_workers) == values(ucx.DataLoader(Augmented(2)))


def test_a_worker_sees_the_dataset_and_is_initialized():
    def init(number):
        dataset = paddle.io.get_worker_info().dataset
        dataset.draw = lambda: [number, isinstance(dataset, Numbers)]

    loader = ucx.DataLoader(Numbers(2), num_workers=2, worker_init_fn=init)
    assert values(loader) == [[[0, 0, 1]], [[1, 1, 1]]]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_datasets_error_reaches_the_loop_and_loses_no_batch(workers, tmp_path):
    class Flaky(Numbers):
        def __getitem__(self, index):
            if index == 5 and not (tmp_path / "back").exists():
                raise OSError("the disk is away")
            return super().__getitem__(index)

    loader, seen = ucx.DataLoader(Flaky(), batch_size=2, num_workers=workers), []
    with pytest.raises(OSError, match="the disk is away"):
        seen.extend(number for batch in loader for number in numbers(batch))
    (tmp_path / "back").touch()
    assert seen + epoch_of(loader) == list(range(12))


def test_workers_end_with_their_loader():
    others = set(multiprocessing.active_children())
    loader = ucx.DataLoader(Numbers(), num_workers=2, persistent_workers=True)
    next(iter(loader))
    loader.close()
    assert set(multiprocessing.active_children()) <= others
    assert epoch_of(loader) == list(range(1, 12))


class ToldItsEpoch(Numbers):
    def set_epoch(self, epoch):
        self.draw = lambda: [epoch]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_is_told_its_epoch(workers):
    loader = ucx.DataLoader(ToldItsEpoch(1), num_workers=workers, persistent_workers=True)
    assert [values(loader) for _ in range(3)] == [[[[0, epoch]]] for epoch in range(3)]


def test_a_resume_far_into_a_huge_dataset_loads_nothing_before_it():
    def make():
        return ucx.DataLoader(Numbers(10**12), batch_size=4, shuffle=True, use_buffer_reader=False)

    state = resumed(make(), 1, make).state_dict()
    state["position"]["samples"] = 10**12 - 18
    (loader := make()).set_state_dict(state)
    rest = epoch_of(loader)
    assert len(rest) == 18
    assert set(loader.dataset.loaded) == set(rest)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_with_state_is_not_read_again(workers):
    def make():
        return ucx.DataLoader(StatefulStream(20, tells=True), batch_size=2, num_workers=workers)

    loader = make()
    rest = np.concatenate(values(resumed(loader, 5, make)))
    assert rest[0, 1] == 2  # it draws as it begins, so it gives its last sample again
    assert rest[:, 0].tolist() == epoch_of(loader)


def test_a_persistent_worker_that_has_not_begun_the_epoch_resumes_exactly():
    def make():
        return ucx.DataLoader(StatefulStream(), batch_size=2, num_workers=2, persistent_workers=True)

    list(loader := make())
    assert values(resumed(loader, 1, make)) == values(loader)


class Endless(paddle.io.IterableDataset):
    def __iter__(self):
        return map(np.random.rand, repeat(1))


@pytest.mark.parametrize("first", [0, 5])
def test_an_endless_stream_resumes_in_epochs_that_the_loop_makes(first):
    loader = ucx.DataLoader(Endless())
    for epoch in range(first, first + 3):
        loader.set_epoch(epoch)
        list(islice(loader, 3))
    other = resumed(loader, 0, lambda: ucx.DataLoader(Endless()))
    assert (other.epoch, values(islice(other, 2))) == (first + 2, values(islice(loader, 2)))


def test_a_stream_without_state_is_replayed_with_a_progress_bar(capsys):
    loader = ucx.DataLoader(Stream(), batch_size=2)
    assert values(resumed(loader, 4, lambda: ucx.DataLoader(Stream(), batch_size=2))) == values(loader)
    assert "8/8" in capsys.readouterr().err


class Reversed(Numbers):
    def __getitem__(self, index):
        return super().__getitem__(self.length - 1 - index)


class Shifted(Stream):
    def __iter__(self):
        return islice(super().__iter__(), 1, None)


SHUFFLED = {"dataset": Numbers(), "shuffle": True}
CHANGES = {
    "length has changed from 12 to 14": (SHUFFLED, {"dataset": Numbers(14)}),
    "seed of the data's order has changed": (SHUFFLED, {"seed": 1}),
    "shuffled in only one": (SHUFFLED, {"shuffle": False}),
    "other samples at the same indices": (SHUFFLED, {"dataset": Reversed()}),
    "other batches": (
        {"dataset": Numbers(), "batch_sampler": [[0], [1], [3]]},
        {"batch_sampler": [[0], [2], [3]]},
    ),
    "other samples, or too few": ({"dataset": Stream()}, {"dataset": Shifted()}),
    "too few": ({"dataset": Stream()}, {"dataset": Stream(1)}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_data_is_refused_with_a_way_to_continue(change):
    before, after = CHANGES[change]
    with pytest.raises(ucx.DataChangedError, match=f"{change}.*allow_changed_data=True"):
        list(resumed(ucx.DataLoader(**before), 2, lambda: ucx.DataLoader(**before | after)))
    loader = resumed(
        ucx.DataLoader(**before), 2, lambda: ucx.DataLoader(**before | after, allow_changed_data=True)
    )
    assert len(epoch_of(loader)) == len(epoch_of(ucx.DataLoader(**before | after)))
    assert loader.epoch == 1


def test_the_data_may_change_between_two_epochs():
    assert epoch_of(resumed(ucx.DataLoader(Numbers(3)), 3, lambda: ucx.DataLoader(Numbers(5)))) == list(
        range(5)
    )


STORED = {
    "map-style": lambda: ucx.DataLoader(Augmented(), batch_size=2, shuffle=True, seed=3),
    "stream": lambda: ucx.DataLoader(Stream(), batch_size=2, seed=3),
    "stream with state": lambda: ucx.DataLoader(StatefulStream(), batch_size=2, seed=3, num_workers=2),
}


@pytest.mark.parametrize("name", STORED)
def test_version_1_of_the_state_gives_the_batches_that_followed_it(name):
    sample = json.loads((DATA / "loader" / "v1.json").read_text())[name]
    (loader := STORED[name]()).set_state_dict(sample["state"])
    assert values(loader) + values(loader) == sample["next"]


def test_a_dataset_that_never_repeats_a_sample_is_not_taken_for_changed():
    def make():
        return ucx.DataLoader(Numbers(draw=lambda: [random.SystemRandom().random()]))

    assert epoch_of(resumed(make(), 2, make)) == list(range(2, 12))


class ByLength:
    """A sampler that Paddle does not know, and that draws for each batch."""

    def __init__(self, batch_size):
        self.batch_size = batch_size

    def __iter__(self):
        remaining = list(range(12))
        while remaining:
            yield [remaining.pop(random.randrange(len(remaining))) for _ in range(self.batch_size)]


class Counting(ByLength):
    """A sampler whose state is its position."""

    done = 0

    def __iter__(self):
        while self.done < 12:
            self.done += self.batch_size
            yield list(range(self.done - self.batch_size, self.done))
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def set_state_dict(self, state):
        self.done = state["done"]


@pytest.mark.parametrize("batch_size", [2, 3])
@pytest.mark.parametrize("sampler", [ByLength, Counting])
def test_a_sampler_of_the_users_own_continues_at_any_batch_size(sampler, batch_size):
    loader = ucx.DataLoader(Numbers(), batch_sampler=sampler(2))
    other = resumed(loader, 2, lambda: ucx.DataLoader(Numbers(), batch_sampler=sampler(batch_size)))
    assert [epoch_of(other), epoch_of(other)] == [epoch_of(loader), epoch_of(loader)]


def test_a_sampler_that_training_steers_gives_what_it_would_have():
    class Steered(Counting):
        def __iter__(self):
            return ([self.done] for _ in range(8))

    def train(loader, steps):
        for batch in islice(loader, steps):
            loader.batch_sampler.done += 1
            yield numbers(batch)

    def make():
        return ucx.DataLoader(Numbers(), batch_sampler=Steered(1))

    list(train(loader := make(), 3))
    assert list(train(resumed(loader, 0, make), 5)) == list(train(loader, 5))


def test_paddles_distributed_sampler_says_which_replica_this_is():
    samplers = [paddle.io.DistributedBatchSampler(Numbers(7), 2, 2, rank, shuffle=True) for rank in range(2)]
    seen = [epoch_of(ucx.DataLoader(Numbers(7), batch_sampler=sampler)) for sampler in samplers]
    assert sorted(seen[0] + seen[1]) == list(range(7))


class CountingCollator:
    calls = 0

    def __call__(self, samples):
        self.calls += 1
        return np.stack(samples) + 100 * self.calls

    def state_dict(self):
        return {"calls": self.calls}

    def set_state_dict(self, state):
        self.calls = state["calls"]


@pytest.mark.parametrize("dataset", [Numbers, Stream])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_collators_state_is_that_of_the_last_batch_taken(dataset, workers):
    def make():
        return ucx.DataLoader(
            dataset(), collate_fn=CountingCollator(), num_workers=workers, persistent_workers=True
        )

    other = resumed(loader := make(), 3, make)
    assert [values(other), values(other)] == [values(loader), values(loader)]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"seed": None}, "seed must be an integer"), ({"num_replicas": 2}, "both"), ({"rank": 1}, "both")],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ucx.DataLoader(Numbers(), **options)


def test_another_objects_state_and_a_later_format_are_refused():
    loader = ucx.DataLoader(Numbers())
    with pytest.raises(ucx.CheckpointError, match="not the state of one"):
        loader.set_state_dict({"step": 3})
    with pytest.raises(ucx.CheckpointError, match="Upgrade paddle-ucx"):
        loader.set_state_dict(loader.state_dict() | {"version": 99})


def test_generators_are_found_in_closures_and_containers():
    hidden, dataset = random.Random(1), Augmented()
    dataset.parts = {"all": [np.random.RandomState(2)]}
    found = generators_in({"dataset": dataset, "collator": lambda samples: hidden.choice(samples)})
    assert list(found) == ["dataset.generator", "collator.hidden", "dataset.parts.all.0"]


def test_a_generator_that_appears_late_gets_one_warning(caplog):
    loader = ucx.DataLoader(dataset := Augmented())
    next(iter(loader))
    dataset.late = np.random.default_rng(0)
    loader.state_dict(), loader.state_dict()
    assert caplog.text.count("'dataset.late' did not exist") == 1

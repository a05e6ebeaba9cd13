"""Datasets, samplers and loops as people write them."""

import random
from dataclasses import dataclass
from itertools import islice

import numpy as np
import paddle
import pytest
from PIL import Image

import paddle_ucx as ucx
from tests.data_loading.datasets import InPlaceSampler, Numbers, draws, epoch_of, numbers, seed_all


def run(make, stops=(), epochs=3):
    """The batches of a job that is started anew after each of these numbers of them."""
    batches, state = [], None
    for number, stop in enumerate([*stops, None]):
        seed_all(number)
        loader = make()
        if state:
            loader.set_state_dict(state)
        while loader.epoch < epochs and len(batches) != stop:
            batches += (batch.tolist() for batch in islice(loader, stop and stop - len(batches)))
        state = loader.state_dict()
        loader.close()
    return batches


class CountingSampler(InPlaceSampler):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.RandomState(self.epoch).permutation(self.indices).tolist())


class Buckets(paddle.io.BatchSampler):
    def __init__(self):
        self.buckets = [[0, 1, 2], [3, 4, 5, 6, 7], [8, 9, 10, 11]]

    def __len__(self):
        return 3

    def __iter__(self):
        for members in self.buckets, *self.buckets:
            np.random.shuffle(members)
        return map(list, self.buckets)


class Resampling(Numbers):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def set_epoch(self, epoch):
        self.negatives = np.random.rand(12) + self.generator.random(12)

    def __getitem__(self, index):
        return np.array([index, self.negatives[index]])


class Lines(paddle.io.IterableDataset):
    """Its state is a count, in an order that it draws as it begins."""

    def __init__(self, augments):
        self.done, self.augments = 0, augments

    def __iter__(self):
        for number in np.random.permutation(12)[self.done :]:
            self.done += 1
            yield np.array([number, *draws()[: 3 * self.augments]])
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def set_state_dict(self, state):
        self.done = state["done"]


class Mixture(Lines):
    """It draws each sample's source, and sometimes twice."""

    def __init__(self):
        self.done = [0, 0]

    def __iter__(self):
        while sum(self.done) < 12:
            source = random.randrange(3) % 2 if self.done != [0, 0] else random.choice(random.choices([0, 1]))
            self.done[source] += 1
            yield np.array([source, self.done[source]])
        self.done = [0, 0]


class Deferring(Lines):
    """It applies a state only when it is next read, and shows its old one until then."""

    def __init__(self):
        self.done = self.start = 0

    def __iter__(self):
        self.done, self.start = self.start, 0
        while self.done < 12:
            self.done += 1
            yield np.array([self.done])
        self.done = 0

    def set_state_dict(self, state):
        self.start = state["done"]


class Buffered(Lines):
    """Its state is a shuffle buffer, of which NumPy would print only the ends."""

    def __init__(self):
        self.done = None

    def __iter__(self):
        if self.done is None:
            self.done = np.random.permutation(1200)
        while (self.done < 0).sum() < 12:
            place = 10 + np.random.choice(np.flatnonzero(self.done[10:-10] >= 0))
            number, self.done[place] = self.done[place], -1
            yield np.array([number])
        self.done = None


class Shards(Numbers):
    """It keeps one shard in memory."""

    shard = None

    def __getitem__(self, index):
        if index // 4 != self.shard:
            self.shard, self.rows = index // 4, [[index // 4 * 4 + row] for row in range(4)]
        assert self.rows[index % 4] == [index]
        return np.array(self.rows[index % 4])


def batched(sampler):
    return ucx.DataLoader(Numbers(), batch_sampler=paddle.io.BatchSampler(sampler=sampler, batch_size=4))


LOADERS = {
    "a sampler that shuffles in place": lambda: batched(InPlaceSampler()),
    "a sampler that counts its epochs": lambda: batched(CountingSampler()),
    "buckets that are shuffled in place": lambda: ucx.DataLoader(Numbers(), batch_sampler=Buckets()),
    "set_epoch draws": lambda: ucx.DataLoader(Resampling(), batch_size=4),
    "it draws in workers": lambda: ucx.DataLoader(
        Resampling(), batch_size=4, num_workers=1, persistent_workers=True
    ),
    "a stream that shuffles": lambda: ucx.DataLoader(Lines(False), batch_size=4),
    "it augments too": lambda: ucx.DataLoader(Lines(True), batch_size=4),
    "one sample at a time": lambda: ucx.DataLoader(Lines(True)),
    "in a worker": lambda: ucx.DataLoader(Lines(True), batch_size=4, num_workers=1),
    "a large state": lambda: ucx.DataLoader(Buffered(), batch_size=4),
    "one shard in memory": lambda: ucx.DataLoader(Shards(), batch_size=4, shuffle=True),
    "a mixture": lambda: ucx.DataLoader(Mixture(), batch_size=2),
    "a state that is applied later": lambda: ucx.DataLoader(Deferring(), batch_size=4),
}


@pytest.mark.parametrize("name", LOADERS)
def test_it_resumes_exactly_in_any_epoch(name):
    whole = run(LOADERS[name])
    assert whole[:3] != whole[3:6] or name == "a state that is applied later"
    assert run(LOADERS[name], [1, 1, 2, 3, 4, 6, 8]) == whole


class Rows(Numbers):
    def __init__(self, rows, transform):
        self.rows, self.transform, self.length = rows, transform, len(rows)

    def __getitem__(self, index):
        return self.transform(self.rows[index])


def test_a_transform_that_works_in_place_sees_each_sample_once():
    def add_end(row):
        row["tokens"].append(-1)
        return np.array(row["tokens"])

    dataset = paddle.io.Subset(Rows([{"tokens": [number]} for number in range(4)], add_end), range(4))
    assert next(iter(ucx.DataLoader(dataset, batch_size=4))).tolist() == [[n, -1] for n in range(4)]


def test_a_sample_that_is_prepared_only_once_stays_prepared():
    prepared = set()

    def prepare(row):
        if row[0] not in prepared:
            prepared.add(row[0])
            row.append(-1)
        return np.array(row)

    loader = ucx.DataLoader(Rows([[0], [1]], prepare), batch_size=2)
    assert next(iter(loader)).tolist() == [[0, -1], [1, -1]]


def test_files_may_lie_in_another_folder_at_a_resume():
    def make(folder):
        dataset = Rows(range(4), lambda number: (f"/{folder}/{number}.png", np.array([number])))
        return ucx.DataLoader(dataset, collate_fn=lambda rows: rows[0][1][None])

    next(iter(saved := make("first")))
    (resumed := make("second")).set_state_dict(saved.state_dict())
    assert epoch_of(resumed) == [1, 2, 3]


@dataclass
class Example:
    tokens: list


SAMPLES = {
    "an array": lambda number: np.array([number]),
    "a dataclass": lambda number: [Example([number, 0])],
    "an array of objects": lambda number: np.array([str(number), None]),
    "an image": lambda number: Image.new("L", (2, 2), number),
    "a text with a label": lambda number: {"text": str(number), "label": np.array([0])},
}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kind", SAMPLES)
def test_two_files_of_ten_that_have_changed_places_are_refused(kind, shuffle):
    def make(files):
        dataset = Rows([20 * file + line for file in files for line in range(20)], SAMPLES[kind])
        return ucx.DataLoader(dataset, batch_size=20, shuffle=shuffle, collate_fn=lambda rows: np.zeros(1))

    list(islice(saved := make(range(10)), 4))
    (changed := make([0, 1, 7, 3, 4, 5, 6, 2, 8, 9])).set_state_dict(saved.state_dict())
    with pytest.raises(ucx.DataChangedError, match="other samples"):
        next(iter(changed))


def test_augmentation_that_nothing_seeds_is_not_taken_for_changed_data():
    def make():
        return ucx.DataLoader(Numbers(64, lambda: [random.SystemRandom().randrange(2)]), batch_size=4)

    assert [numbers(np.array(batch))[0] for batch in run(make, range(1, 16), 1)] == list(range(0, 64, 4))


def test_a_transform_in_a_list_may_follow_a_curriculum():
    class Shift:
        by = 0

        def __call__(self, number):
            return np.array([number + self.by])

    def make(by):
        (shift := Shift()).by = by
        return shift, ucx.DataLoader(Rows(range(12), paddle.vision.transforms.Compose([shift])), batch_size=2)

    shift, loader = make(0)
    list(islice(loader, 2))
    shift.by = 100
    (resumed := make(100)[1]).set_state_dict(loader.state_dict())
    assert epoch_of(resumed) == epoch_of(loader) == list(range(104, 112))


def test_the_loop_may_give_a_stream_other_files_for_the_next_epoch():
    class Files(paddle.io.IterableDataset):
        def __init__(self, numbers):
            self.numbers = numbers

        def __iter__(self):
            return (np.array([number]) for number in self.numbers)

    epoch_of(first := ucx.DataLoader(Files(range(4))))
    (second := ucx.DataLoader(Files(range(4, 8)))).set_state_dict(first.state_dict())
    assert (epoch_of(second), second.epoch) == ([4, 5, 6, 7], 2)


def test_the_batch_size_may_grow_between_epochs():
    loader = ucx.DataLoader(dataset := Numbers(), batch_sampler=paddle.io.BatchSampler(dataset, batch_size=2))
    assert len(list(loader)) == 6
    loader.batch_sampler.batch_size = 4
    assert len(list(loader)) == len(loader) == 3


@pytest.mark.parametrize(("batch_size", "indices"), [(2, [2, 3, 4, 5]), (5, [1, 2])])
def test_batches_can_be_numbered_up_to_the_loaders_length(batch_size, indices):
    list(islice(saved := ucx.DataLoader(Numbers(), batch_size=2), 2))
    (loader := ucx.DataLoader(Numbers(), batch_size=batch_size)).set_state_dict(saved.state_dict())
    assert [index for index, _ in enumerate(loader, loader.batch_index)] == indices
    assert (len(loader), loader.batch_index) == (indices[-1] + 1, 0)


def test_a_loop_within_a_loop_does_not_take_its_batches_in_silence():
    next(outer := iter(loader := ucx.DataLoader(Numbers())))
    epoch_of(loader)
    with pytest.raises(RuntimeError, match="a loader of its own"):
        next(outer)
    loader = ucx.DataLoader(Numbers())
    assert [numbers(first) + numbers(second) for first, second in zip(loader, loader, strict=True)][5] == [
        10,
        11,
    ]

"""Datasets whose samples begin with their number."""

import random

import numpy as np
import paddle


def draws():
    return [random.random(), np.random.rand(), np.random.randn()]


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    paddle.seed(seed)


def numbers(batch):
    return [int(row[0]) for row in batch.tolist()]


def epoch_of(loader):
    return [number for batch in loader for number in numbers(batch)]


class Numbers(paddle.io.Dataset):
    """A dataset that adds what `draw` gives to each sample."""

    def __init__(self, length=12, draw=list):
        self.length, self.draw, self.loaded = length, draw, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded.append(index)
        return np.array([index, *self.draw()], "float64")


class Augmented(Numbers):
    """A dataset that draws from the global generators, and from one of its own."""

    def __init__(self, length=12):
        super().__init__(length, draws)
        self.generator = np.random.default_rng(1)

    def __getitem__(self, index):
        return np.append(super().__getitem__(index), self.generator.random())


def share_of_worker(length):
    worker = paddle.io.get_worker_info()
    return list(range(worker.id, length, worker.num_workers) if worker else range(length))


class Stream(paddle.io.IterableDataset):
    """A stream with a shuffle buffer, whose order also depends on how often it has been read."""

    def __init__(self, length=12):
        self.length, self.readings = length, 0

    def __iter__(self):
        self.readings += 1
        buffer = []
        for number in np.roll(share_of_worker(self.length), self.readings):
            buffer.append(np.array([number, *draws()]))
            if len(buffer) > 2:
                yield buffer.pop(np.random.randint(3))
        yield from buffer


class StatefulStream(paddle.io.IterableDataset):
    """A shuffled stream that can continue. Each sample tells how many this copy has read before it."""

    def __init__(self, length=12, tells=False):
        self.length, self.tells, self.remaining, self.read = length, tells, None, 0

    def __iter__(self):
        if self.remaining is None:
            self.remaining = np.random.permutation(share_of_worker(self.length)).tolist()
        while self.remaining:
            self.read += 1
            yield np.array([self.remaining.pop(), self.read * self.tells, *draws()])
        self.remaining = None

    def state_dict(self):
        return {"remaining": self.remaining}

    def load_state_dict(self, state):
        self.remaining = state["remaining"]


class InPlaceSampler(paddle.io.Sampler):
    """Each epoch's order rests on the one before."""

    def __init__(self, length=12):
        self.indices = list(range(length))

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)

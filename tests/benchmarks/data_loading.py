"""`ucx.DataLoader` beside Paddle's. Run with `make bench-data`."""

import argparse
import multiprocessing
import random
import time
from statistics import median

import numpy as np
import paddle

import paddle_ucx as ucx
from tests.processes import in_new_process

BATCH = 32


class Tokens(paddle.io.Dataset):
    """Rows of an array: next to no work, so the loader's own cost shows."""

    def __init__(self, length=64_000):
        self.length, self.rows = length, np.arange(1024 * 512).reshape(1024, 512)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        row = self.rows[index % 1024]
        return {"input_ids": row[:-1], "labels": row[1:]}


class Masked(Tokens):
    """A draw for each token in Python, so that the cost of routing a draw shows."""

    def __init__(self):
        super().__init__(16_000)

    def __getitem__(self, index):
        return np.array(
            [0 if random.random() < 0.15 else token for token in self.rows[index % 1024].tolist()]
        )


class Images(paddle.io.Dataset):
    """A random crop, a flip and a normalization."""

    def __init__(self):
        self.image = np.random.default_rng(0).integers(0, 256, (3, 128, 128), np.uint8)

    def __len__(self):
        return 16_000

    def __getitem__(self, index):
        top, left = np.random.randint(32, size=2)
        crop = self.image[:, top : top + 96, left : left + 96]
        return (crop[:, :, ::-1] if random.random() < 0.5 else crop).astype("float32") / 255, index


class SlowStorage(Tokens):
    """Each batch waits 4 ms for its storage, and so does each step for its device."""

    step_seconds = 0.004

    def __init__(self):
        super().__init__(9600)

    def __getitem__(self, index):
        if not index % BATCH:
            time.sleep(self.step_seconds)
        return super().__getitem__(index)


class Stream(paddle.io.IterableDataset):
    def __init__(self):
        self.samples = Tokens()

    def __iter__(self):
        worker = paddle.io.get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return map(self.samples.__getitem__, range(first, len(self.samples), step))


DATASETS = {kind.__name__: kind for kind in (Tokens, Masked, Images, SlowStorage, Stream)}


def samples_per_second(name, workers, is_ours):
    """Until the last batch, since Paddle then sleeps for a second."""
    multiprocessing.set_start_method("fork", force=True)  # as in a script; this process was spawned
    dataset = DATASETS[name]()
    total, step_seconds = len(getattr(dataset, "samples", dataset)), getattr(dataset, "step_seconds", 0)
    kind, shuffles = (
        ucx.DataLoader if is_ours else paddle.io.DataLoader,
        name not in ("Stream", "SlowStorage"),
    )
    loader = kind(dataset, batch_size=BATCH, shuffle=shuffles, num_workers=workers)
    for _ in range(2):  # the first epoch warms up
        started, count = time.perf_counter(), 0
        for _ in loader:
            count, seconds = count + BATCH, time.perf_counter() - started
            if step_seconds:
                time.sleep(step_seconds)
        assert count == total
    return total / seconds


def seconds_to_first_batch(samples):
    def make():
        return ucx.DataLoader(Tokens(20_000_000), batch_size=BATCH, shuffle=True)

    next(iter(loader := make()))
    state = loader.state_dict()
    state["position"]["samples"] = samples
    started = time.perf_counter()
    (loader := make()).set_state_dict(state)
    next(iter(loader))
    seconds = time.perf_counter() - started
    assert loader.state_dict()["position"]["samples"] == samples + BATCH
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--datasets", nargs="+", choices=DATASETS, default=list(DATASETS))
    arguments = parser.parse_args()
    for name in arguments.datasets:
        for workers in 0, 2:
            pairs = [
                [in_new_process(samples_per_second, name, workers, is_ours) for is_ours in (True, False)]
                for _ in range(arguments.repeats)
            ]
            ours, paddles = map(median, zip(*pairs, strict=True))
            ratios = sorted(ours / paddles for ours, paddles in pairs)
            print(
                f"{name:12} {workers} workers: {ours:,.0f} and Paddle's {paddles:,.0f} samples/s, "
                f"{median(ratios):.2f}x ({ratios[0]:.2f}-{ratios[-1]:.2f})",
                flush=True,
            )
    for samples in 0, 10_000_000:
        seconds = median(in_new_process(seconds_to_first_batch, samples) for _ in range(arguments.repeats))
        print(f"resume at sample {samples:,}: {seconds * 1e3:.1f} ms to the first batch")


if __name__ == "__main__":
    main()

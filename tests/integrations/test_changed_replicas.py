"""Trainers that come back on more ranks, or on fewer."""

import warnings
from dataclasses import replace

import paddle
import pytest

from paddle_ucx.distributed.coordinator import current_coordinator
from tests.integrations import layouts
from tests.integrations.counting import (
    Counting,
    Numbered,
    NumberedStream,
    Preempted,
    StreamWithState,
    each,
    job_on,
    record,
    recorded,
    trained_by_all,
)
from tests.integrations.layouts import DATA, MAIN, SHARDING
from tests.launching import runs_on
from tests.processes import python


class Strided(paddle.io.BatchSampler):
    """A distributed sampler of the user's own."""

    def __init__(self, args, length):
        self.indices = list(reversed(range(length)))[args.dataset_rank :: args.dataset_world_size]

    def __iter__(self):
        return (self.indices[start : start + 2] for start in range(0, len(self.indices), 2))

    def __len__(self):
        return -(-len(self.indices) // 2)


class WithOwnSampler(Counting):
    def _get_train_sampler(self):
        return Strided(self.args, len(self.train_dataset))


# Two epochs, of which the first job takes 8 samples. An odd length makes the samplers pad or drop.
CASES = {
    "map-style": (23, job_on(lambda: Numbered(23))),
    "own sampler": (24, replace(job_on(lambda: Numbered(24)), kind=WithOwnSampler)),
    "stream": (22, job_on(lambda: NumberedStream(22))),
    "stream with state": (22, job_on(lambda: StreamWithState(22))),
}


def train(folder, resumes, **layout):
    ranks = paddle.distributed.get_world_size()
    for name, (_, job) in CASES.items():
        (folder / name).mkdir(exist_ok=True)
        first_steps = 4 // (3 - ranks if resumes else ranks)
        steps = first_steps + (4 + 6 if ranks == 2 else 7 + 11)
        options = layout | ({"max_steps": steps} if "stream" in name else {})
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*world size changed")
            stop = [] if resumes else [Preempted(first_steps)]
            trained = trained_by_all(job.ours(folder / name, resumes or None, callbacks=stop, **options))
        if not paddle.distributed.get_rank():
            record(folder / name, trained + recorded(folder / name) if resumes else trained)


def train_alone(folder, resumes):
    script = f"from {__name__} import *; from pathlib import Path; train(Path({str(folder)!r}), {resumes})"
    current_coordinator().run_on_rank0("test", lambda: python("-c", script) and None)


@pytest.mark.mainly_paddlenlp
@runs_on(MAIN, slow=[job for job in (DATA, SHARDING) if job != MAIN])
@pytest.mark.parametrize(
    "grows", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["2 to 1", "1 to 2"]
)
def test_each_sample_is_trained_on_once_an_epoch(current_job, tmp_path, grows):
    layout = layouts.ARGUMENTS[current_job.arguments["layout"]]
    if grows:
        train_alone(tmp_path, resumes=False)
    train(tmp_path, resumes=grows, **layout)
    if not grows:
        train_alone(tmp_path, resumes=True)
    current_coordinator().barrier("test")
    for name, (count, _) in CASES.items():
        assert recorded(tmp_path / name) == each(count, 2), name

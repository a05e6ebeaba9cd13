"""An own loop with `ucx.DataLoader`, saved on one number of ranks and resumed on another."""

import warnings
from itertools import chain

import paddle
import pytest
from paddle.distributed import get_rank, get_world_size

import paddle_ucx as ucx
from paddle_ucx.distributed.coordinator import current_coordinator
from tests.data_loading.datasets import (
    Augmented,
    InPlaceSampler,
    Numbers,
    StatefulStream,
    Stream,
    epoch_of,
    numbers,
)
from tests.launching import runs_on
from tests.processes import python
from tests.state import layouts

DATASETS = {"map-style": (Augmented, 23), "stream": (Stream, 22), "stream with state": (StatefulStream, 22)}
DATASETS["own sampler"] = Augmented, 24
DATA = layouts.job("data")


def train(folder, stop_at=None):
    for name, (dataset, length) in DATASETS.items():
        paddle.seed(0)
        model, seen = paddle.nn.Linear(1, 1), []
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
        parallel = paddle.DataParallel(model) if get_world_size() > 1 else model
        options = {"batch_size": 2, "shuffle": name == "map-style"}
        if name == "own sampler":
            indices = list(reversed(range(length)))[get_rank() :: get_world_size()]
            options = {"batch_sampler": [indices[start : start + 2] for start in range(0, len(indices), 2)]}
        loader = ucx.DataLoader(dataset(length), num_workers=1, **options)
        if checkpoint := ucx.latest(folder / name):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*world size changed")
                seen = ucx.resume(checkpoint, model, optimizer, state={"data": loader})
        while loader.epoch < 2 and len(seen) != stop_at:
            for batch in loader:
                parallel(batch[:, :1].astype("float32")).mean().backward()
                optimizer.step()
                optimizer.clear_grad()
                seen += chain(*current_coordinator().all_gather("test", numbers(batch)))
                if len(seen) == stop_at:
                    break
        ucx.save(folder / name / f"checkpoint-{len(seen)}", model, optimizer, seen, state={"data": loader})
        loader.close()
        if not stop_at:
            assert sorted(seen[:length]) == sorted(seen[length:]) == list(range(length)), name


def train_alone(folder, stop_at=None):
    script = f"from {__name__} import train; import pathlib; train(pathlib.Path({str(folder)!r}), {stop_at})"
    current_coordinator().run_on_rank0("test", lambda: python("-c", script) and None)


@runs_on(DATA)
def test_two_ranks_come_back_as_one(tmp_path):
    train(tmp_path, stop_at=8)
    train_alone(tmp_path)
    assert ucx.latest(tmp_path / "map-style").name == "checkpoint-46"


@runs_on(slow=[DATA])
def test_one_rank_comes_back_as_two(tmp_path):
    train_alone(tmp_path, stop_at=6)
    train(tmp_path)
    assert ucx.latest(tmp_path / "map-style").name == "checkpoint-46"


def shuffling_its_share():
    (sampler := InPlaceSampler()).indices = list(range(get_rank(), 12, get_world_size()))
    return ucx.DataLoader(Numbers(), batch_sampler=paddle.io.BatchSampler(sampler=sampler, batch_size=2))


def take_the_next_epoch(folder):
    ucx.resume(folder, paddle.nn.Linear(1, 1), state={"data": (loader := shuffling_its_share())})
    assert sorted(epoch_of(loader)) == list(range(12))


@runs_on(DATA)
def test_shares_that_were_shuffled_in_place_are_no_obstacle_between_two_epochs(tmp_path):
    paddle.seed(0)
    epoch_of(loader := shuffling_its_share())
    ucx.save(tmp_path / "c", paddle.nn.Linear(1, 1), state={"data": loader})
    layouts.in_one_process(take_the_next_epoch, tmp_path / "c")


@runs_on(DATA)
def test_all_replicas_notice_if_one_has_skipped_other_samples(tmp_path):
    def loader_of(indices):
        return ucx.DataLoader(Numbers(), batch_sampler=[[index] for index in indices])

    indices, model = list(range(get_rank(), 12, 2)), paddle.nn.Linear(1, 1)
    batches = iter(loader := loader_of(indices))
    for _ in range(3):
        next(batches)
    ucx.save(tmp_path / "c", model, state={"data": loader})
    if get_rank():
        indices[1], indices[4] = indices[4], indices[1]
    ucx.resume(tmp_path / "c", model, state={"data": (loader := loader_of(indices))})
    with pytest.raises(ucx.DataChangedError, match="other batches"):
        next(iter(loader))


class OfThisRank(Stream):
    def __iter__(self):
        return (sample + 100 * get_rank() for sample in super().__iter__())


@runs_on(DATA)
@pytest.mark.parametrize("case", ["a stream that shards itself", "a subset", "another seed"])
def test_ranks_with_different_data_are_refused(case):
    options = {
        "a stream that shards itself": {"dataset": OfThisRank()},
        "a subset": {"dataset": paddle.io.Subset(Numbers(), range(get_rank(), 12, 2))},
        "another seed": {"dataset": Numbers(), "shuffle": True, "seed": get_rank()},
    }
    try:
        message = epoch_of(ucx.DataLoader(**options[case])) and ""
    except ValueError as error:
        message = str(error)
    assert current_coordinator().any("test", "pass num_replicas=1" in message)


@runs_on(DATA)
def test_a_random_sampler_that_knows_no_rank_is_refused_unless_each_replica_has_its_own_seed():
    def epoch(**options):
        sampler = paddle.io.BatchSampler(sampler=InPlaceSampler(), batch_size=4)
        try:
            return epoch_of(ucx.DataLoader(Numbers(), batch_sampler=sampler, **options))
        except ValueError as error:
            return str(error)

    assert current_coordinator().any("test", "get the same batches" in epoch())
    first, second = current_coordinator().all_gather("test", epoch(num_replicas=1))
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second


@runs_on(DATA)
def test_data_that_shards_itself_draws_other_numbers_on_each_rank():
    batches = [batch.tolist() for batch in ucx.DataLoader(Stream(), num_replicas=1)]
    first, second = current_coordinator().all_gather("test", batches)
    assert len(first) == len(second) == 12
    assert first != second


@runs_on(DATA)
def test_data_that_shards_itself_cannot_change_its_replicas_within_an_epoch():
    next(iter(loader := ucx.DataLoader(StatefulStream(), num_replicas=1)))
    with pytest.raises(ucx.DataChangedError, match="replicas have changed from 4 to 2"):
        loader.set_state_dict(loader.state_dict() | {"shards": 4})


@runs_on(slow=[layouts.job(name) for name in ("tensor", "pipeline", "sharding")])
def test_only_data_parallel_ranks_get_different_samples(current_job):
    batches = [batch.tolist() for batch in ucx.DataLoader(Augmented(), shuffle=True)]
    first, second = current_coordinator().all_gather("test", batches)
    is_dealt = current_job.arguments["layout"] == "sharding"
    assert (len(first), first == second) == (6 if is_dealt else 12, not is_dealt)

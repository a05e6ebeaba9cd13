"""Four ranks that share the writing, and that keep their plan from one save to the next."""

import json
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet, get_rank
from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear, RowParallelLinear
from safetensors.numpy import load_file

import paddle_ucx as ucx
from paddle_ucx.checkpoint.formats.converted import Block
from paddle_ucx.checkpoint.io import stream_writer
from paddle_ucx.cli import main
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.state import pretrained, replicas
from paddle_ucx.storage import shared_files
from tests.launching import runs_on
from tests.samples import assert_same, noise
from tests.state.jobs import adamw, weights
from tests.state.layouts import in_one_process, job, local_weights, train

FOUR = job("data", ranks=4)
STORAGES = pytest.mark.parametrize("shares_files", [True, False], ids=["shared_files", "separate_files"])


def storage_that(shares_files):
    return nullcontext() if shares_files else mock.patch.object(shared_files, "can_share", return_value=False)


@contextmanager
def balanced(folder):
    """By the kernel's count of the bytes that each rank writes."""

    def written():
        return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["wchar"])

    before = written()
    yield
    by_rank = current_coordinator().all_gather("test", written() - before)
    size = sum(path.stat().st_size for path in folder.rglob("*.*"))
    assert max(by_rank) <= 0.35 * size
    assert size <= sum(by_rank) <= 1.05 * size
    assert main(["verify", str(folder)]) == 0


def save(folder, *state, background=False, **options):
    if future := ucx.save(folder, *state, background=background, **options):
        future.result()


def tensors_of(arrays, trained=True):
    return {key: paddle.to_tensor(array, stop_gradient=not trained) for key, array in arrays.items()}


def assert_resumes(folder, arrays, **options):
    resumed = tensors_of({key: np.zeros_like(array) for key, array in arrays.items()})
    ucx.resume(folder, resumed, **options)
    assert_same(resumed, arrays)


def network(is_cut=False):
    def block():
        if is_cut:
            column = ColumnParallelLinear(400, 400, has_bias=True, gather_output=False)
            return column, RowParallelLinear(400, 400, input_is_parallel=True)
        return nn.Linear(400, 400), nn.Linear(400, 400)

    return nn.Sequential(
        nn.Linear(4, 400), *block(), *block(), *block(), nn.LayerNorm(400), nn.Linear(400, 4)
    )


def build(seed, is_cut):
    paddle.seed(seed)
    np.random.seed(seed + fleet.get_hybrid_communicate_group().get_data_parallel_rank())
    model = network(is_cut)
    return fleet.distributed_model(model), fleet.distributed_optimizer(adamw(model))


def resume_alone(folder):
    optimizer = adamw(model := network())
    ucx.resume(folder, model, optimizer, reseed=1)
    ucx.save(folder.with_name("alone"), model, optimizer)


@runs_on(FOUR, slow=[job("tensor", ranks=4, replicas=2), job("sharding", ranks=4, replicas=2)])
@STORAGES
@pytest.mark.parametrize("background", [False, True])
def test_the_busiest_writes_at_most_35_percent_and_training_continues_exactly(
    tmp_path, current_job, shares_files, background
):
    is_cut, folder = current_job.arguments["layout"] == "tensor", tmp_path / "c"
    train(*(trained := build(1, is_cut)), 2)
    with storage_that(shares_files), balanced(folder):
        save(folder, *trained, background=background)
    expected = train(*trained, 2)
    ucx.resume(folder, *(resumed := build(2, is_cut)))
    assert train(*resumed, 2) == expected
    assert_same(local_weights(resumed[0]), local_weights(trained[0]))
    if not (shares_files or background):
        in_one_process(resume_alone, folder)
        for part in "model", "optimizer":
            assert_same(ucx.load(tmp_path / "alone", part=part), weights(ucx.load(folder, part=part)))


@runs_on(FOUR)
@STORAGES
def test_replicated_shards_are_shared_too_and_resume_at_another_cut(tmp_path, shares_files):
    whole = {f"w{number}": noise(1024, 256, seed=number) for number in range(12)}
    halves = {key: np.vsplit(array, 2)[get_rank() % 2] for key, array in whole.items()}
    slices = {"*": ucx.Slice.row(get_rank() % 2, 2)}
    with storage_that(shares_files), balanced(tmp_path / "c"):
        ucx.save(tmp_path / "c", tensors_of(halves), slices=slices)
    assert_resumes(tmp_path / "c", halves, slices=slices)
    quarters = ucx.load(tmp_path / "c", slices={"*": ucx.Slice.column(get_rank(), 4)})
    assert_same(quarters, {key: np.hsplit(array, 4)[get_rank()] for key, array in whole.items()})
    table = json.loads((tmp_path / "c" / "ucx_manifest.json").read_text())["state"]["parts"]["model"]
    assert len(table["shardings"]) == (1 if shares_files else 2)


@runs_on(FOUR)
@pytest.mark.parametrize("background", [False, True])
def test_a_dominant_tied_tensor_is_shared_beside_batch_statistics(tmp_path, background):
    arrays = {"embedding": noise(2001, 1000), "odd": noise(333, dtype="float16"), "empty": noise(0, 3)}
    arrays |= {"mean": noise(99, seed=get_rank()), "head": arrays["embedding"]}
    state = tensors_of(arrays)
    state["head"], state["mean"].stop_gradient = state["embedding"], True
    with balanced(tmp_path / "c"):
        # The ranks need not hold the keys in one order.
        save(tmp_path / "c", dict(sorted(state.items(), reverse=get_rank() > 1)), background=background)
    assert_resumes(tmp_path / "c", arrays)
    assert_same(load_file(tmp_path / "c" / "model-00001-of-00001.safetensors"), arrays | {"mean": noise(99)})


@runs_on(FOUR)
@STORAGES
@pytest.mark.parametrize("background", [False, True])
def test_a_replica_that_drifts_between_two_saves_gets_its_own_values_back(tmp_path, shares_files, background):
    arrays = {f"w{number}": noise(512, 512, seed=number) for number in range(8)}
    for drifted, key, place in (None, "w0", 0), (2, "w5", -1), (0, "w5", -1), (3, "w1", 0), (None, "w0", 0):
        own = arrays | {key: arrays[key].copy()}
        own[key][place, place] += get_rank() == drifted
        with storage_that(shares_files):
            save(tmp_path / "c", tensors_of(own), background=background)
        assert_resumes(tmp_path / "c", own)
        assert (tmp_path / "c" / "model.safetensors.index.json").exists() == (drifted is None)


@runs_on(FOUR)
@STORAGES
def test_keys_that_a_library_stores_as_one_tensor_stay_together(tmp_path, shares_files):
    arrays = {
        f"{name}{layer}": noise(512, 512, seed=ord(name) + layer) for name in "qk" for layer in range(4)
    }

    def save_as(order):
        blocks = {
            key: [Block((0, 0), (512, 512), f"fused{key[1]}", (512 * order.index(key[0]), 0), (1, 0))]
            for key in arrays
        }
        conversion = pretrained.Conversion(blocks, {f"fused{layer}": (1024, 512) for layer in range(4)})
        with mock.patch.object(pretrained, "conversion_of", return_value=conversion):
            ucx.save(tmp_path / order, tensors_of(arrays))

    for order in "qk", "kq":  # the same keys, as of two models with other rules
        with storage_that(shares_files), balanced(tmp_path / order):
            save_as(order)
        assert_resumes(tmp_path / order, arrays)
        index = json.loads((tmp_path / order / "model.safetensors.index.json").read_text())["weight_map"]
        stored = load_file(tmp_path / order / index["fused3"])["fused3"]
        assert_same(stored, np.vstack([arrays[f"{name}3"].T for name in order]))


@runs_on(FOUR)
def test_a_plan_is_used_again_only_while_every_rank_has_the_same_requests(tmp_path):
    def is_planned(arrays, trained=True, **options):
        with mock.patch.object(replicas, "gather_distinct", wraps=replicas.gather_distinct) as describing:
            ucx.save(tmp_path / "c", tensors_of(arrays, trained), **options)
        assert_resumes(tmp_path / "c", arrays, **options)
        return describing.called

    replicas._caches.clear()
    first, is_last = {"a": noise(8, 4), "b": noise(4)}, get_rank() == 3
    assert is_planned(first)
    assert not is_planned({key: array + 1 for key, array in first.items()})
    assert is_planned(other_model := {"a": noise(8, 4), "c": noise(4)})
    assert not is_planned(first)
    assert not is_planned(other_model)
    for change in {"c": noise(2)}, {"b": noise(2, 2)}, {"b": noise(4, dtype="float16")}:
        assert is_planned(first | change if is_last else first)
        assert is_planned(first)
    assert is_planned(first, trained=not is_last)
    for position in get_rank() % 2, get_rank() // 2:
        assert is_planned(first | {"a": noise(8, 4, seed=position)}, slices={"a": ucx.Slice.row(position, 2)})
        assert_same(ucx.load(tmp_path / "c")["a"], np.vstack([noise(8, 4, seed=0), noise(8, 4, seed=1)]))
    for rank in 0, 2:
        is_planned(first)
        if get_rank() == rank:
            replicas._caches.clear()
        assert is_planned(first)
        assert not is_planned(first)


@runs_on(FOUR)
def test_one_writers_failure_loses_nothing_and_leaves_the_plan_usable(tmp_path):
    ucx.save(tmp_path / "c", tensors_of(old := {"w": noise(1024, 1024)}))
    full = mock.patch.object(stream_writer.SharedWriter, "finish", side_effect=OSError(28, "No space left"))
    with full if get_rank() == 2 else nullcontext(), pytest.raises(ucx.CheckpointError, match="No space"):
        ucx.save(tmp_path / "c", tensors_of(new := {"w": noise(1024, 1024, seed=1)}))
    assert_resumes(tmp_path / "c", old)
    ucx.save(tmp_path / "c", tensors_of(new))
    assert_resumes(tmp_path / "c", new)

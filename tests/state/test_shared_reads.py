"""Ranks that need the same bytes read them once."""

import errno
import time
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from safetensors.numpy import save_file

import paddle_ucx as ucx
from paddle_ucx.checkpoint.io import exchange
from paddle_ucx.checkpoint.planning import shared_reads
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.state import shared_reading
from paddle_ucx.storage import failures
from tests import plugin_device
from tests.launching import CPU, Job, runs_on
from tests.plugin_device import rules
from tests.samples import assert_same, noise
from tests.state import cut_models, layouts
from tests.state.jobs import Average, Holder, adamw, build, flip_bit, train, weights
from tests.state.layouts import DATA_PARALLEL, job
from tests.state.reads import counting, downloads

pytestmark = pytest.mark.filterwarnings("ignore:.*(world size|topology|device kind) changed")

FOUR, ON_MLUS = job("data", ranks=4), job("sharding", mlu=True)
TWO_AXES = job("sharding", ranks=4, replicas=2)
WITHOUT_FLEET = Job(3, dist.init_parallel_env, mlu=True, name="3mlus")
RANK = dist.get_rank()


@pytest.fixture
def in_small_pieces(monkeypatch):
    """A tiny model is then cut as a large one is, at places that suit no dtype."""
    monkeypatch.setattr(exchange, "SLAB_BYTES", 100)
    monkeypatch.setattr(exchange, "BUCKET_BYTES", 1001)
    monkeypatch.setattr(shared_reads, "RUN_BYTES", 50)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def large(seed):
    """Of 48 MB with the optimizer's state, most of it for one tensor."""
    paddle.seed(seed)
    model = nn.Sequential(nn.Linear(4, 1800), nn.Linear(1800, 2000), nn.LayerNorm(2000), nn.Linear(2000, 4))
    return model, adamw(model)


def state_of(model, optimizer):
    moments = [tensor for held in optimizer._accumulators.values() for tensor in held.values()]
    return weights(model) | weights({str(number): tensor for number, tensor in enumerate(moments)})


def trained_alike(make):
    model, optimizer = make(0)
    cut_models.train(model, optimizer, 1)
    return model, optimizer


@runs_on(FOUR, slow=[WITHOUT_FLEET, TWO_AXES])
def test_replicas_read_a_bucket_once(s3, proxy):
    ucx.save(path := f"{s3.url}/checkpoint-1", *(saved := trained_alike(large)))
    size = sum(map(len, map(s3.read, s3.keys())))
    for resume in partial(ucx.resume, path), lambda *job: ucx.Checkpointer(s3.url, *job).resume():
        resumed = large(1)
        with downloads() as reads:
            resume(*resumed)
        assert_same(state_of(*resumed), state_of(*saved))
        by_rank = reads.by_rank()
        assert 0.99 * size < sum(by_rank) < 1.3 * size
        assert max(by_rank) < 0.7 * size  # no run is shorter than 8 MiB


@runs_on(DATA_PARALLEL)
@pytest.mark.parametrize(("share_reads", "times"), [(None, 2), (False, 2), (True, 1)])
def test_a_local_disk_is_shared_only_on_request(tmp_path, share_reads, times):
    ucx.save(tmp_path / "c", {"w": paddle.to_tensor(expected := noise(5000, 1000))})
    with counting() as reads:
        ucx.resume(tmp_path / "c", state := {"w": paddle.zeros([5000, 1000])}, share_reads=share_reads)
    assert_same(state["w"], expected)
    assert round(sum(reads.by_rank()) / expected.nbytes) == times


@runs_on(CPU, DATA_PARALLEL)
def test_share_reads_is_checked(tmp_path):
    ucx.save(tmp_path / "c", state := {"w": paddle.ones([2])})
    ucx.resume(tmp_path / "c", state, share_reads=True)
    with pytest.raises(ucx.CheckpointError, match=r"share_reads: it is 'yes'.*True or False"):
        ucx.resume(tmp_path / "c", state, share_reads="yes")
    if dist.get_world_size() > 1:
        with pytest.raises(ucx.CheckpointError, match="share_reads: rank 0 has False and rank 1 has True"):
            ucx.resume(tmp_path / "c", state, share_reads=bool(RANK))
    assert state["w"].tolist() == [1, 1]


def mixed(seed):
    """Tensors of each kind. Some are the same on all ranks, some on half of them, and some on one alone."""
    common = {
        dtype: noise(37, 11, dtype=dtype, seed=seed) for dtype in ("float16", "float32", "float64", "int8")
    }
    arrays = common | {
        "scalar": noise(seed=seed),
        "empty": noise(0, 3),
        "experts": noise(3, 20, 9, seed=seed + 10 * (RANK % 2)),
        "drifted": noise(50, 7, seed=seed + 10 * (RANK == 1)),
        f"of rank {RANK}": noise(40, seed=seed + RANK),
    }
    state = {key: paddle.to_tensor(array) for key, array in arrays.items()}
    state["bfloat16"] = paddle.to_tensor(noise(19, 5, seed=seed), place="cpu").astype("bfloat16")
    state["on host"] = paddle.to_tensor(noise(30, 9, seed=seed), place="cpu")
    state["on one host"] = paddle.to_tensor(noise(31, 9, seed=seed), place=None if RANK else "cpu")
    state["tied"] = state["float32"]
    strided = noise(9, 14, seed=seed)
    state["strided"] = paddle.to_tensor(strided.T.copy()).T if RANK else paddle.to_tensor(strided)
    return state


@runs_on(FOUR, ON_MLUS, slow=[WITHOUT_FLEET, TWO_AXES])
def test_each_rank_gets_its_own_values(tmp_path, in_small_pieces):
    ucx.save(tmp_path / "c", saved := mixed(0))
    state = mixed(1)
    with late_and_strict():
        ucx.resume(tmp_path / "c", state, share_reads=True)
    assert_same(state, weights(saved))


@contextmanager
def late_and_strict():
    """On the MLU a missing wait reads stale values, and no communicator may be added."""
    if paddle.get_device() == "cpu":
        yield
        return
    dist.all_reduce(paddle.ones([1]), group=getattr(dist.fleet.fleet, "_hcg", None) and sharding_group())
    before = plugin_device.library().emulated_communicators()
    plugin_device.set_delay(1)
    try:
        with rules.following(refuse_bfloat16=True):
            yield
    finally:
        plugin_device.set_delay(0)
    assert plugin_device.library().emulated_communicators() == before


def sharding_group():
    return dist.fleet.get_hybrid_communicate_group().get_sharding_parallel_group()


@runs_on(DATA_PARALLEL, ON_MLUS)
def test_lazy_parameters_and_objects(tmp_path, in_small_pieces):
    saved, optimizer = trained_alike(lambda seed: cut_models.build("whole", seed))
    ucx.save(tmp_path / "c", saved, optimizer, state={"average": Average(dict(saved.state_dict()))})
    with paddle.LazyGuard():
        model = cut_models.Network()
    average = Average(dict(cut_models.build("whole", 2)[0].state_dict()))
    ucx.resume(tmp_path / "c", model, state={"average": average}, share_reads=True)
    assert_same(model.state_dict(), weights(saved))
    assert_same(average.shadow, weights(saved))


@runs_on(
    job("split_param"),
    slow=[TWO_AXES, job("split_param", ranks=4, replicas=2), job("tensor", ranks=4, replicas=2)],
)
def test_shards_come_from_another_layout_and_from_their_own(tmp_path, in_small_pieces):
    twin, optimizer = trained_alike(lambda seed: cut_models.build("whole", seed))
    ucx.save(tmp_path / "0", twin, optimizer)
    for step in range(2):
        model, cut = cut_models.build("fleet", seed=5)
        ucx.resume(tmp_path / str(step), model, cut, slices=cut_models.slices("fleet"), share_reads=True)
        np.testing.assert_allclose(
            cut_models.train(model, cut, 2), cut_models.train(twin, optimizer, 2), 1e-5
        )
        ucx.save(tmp_path / str(step + 1), model, cut, slices=cut_models.slices("fleet"))


@runs_on(DATA_PARALLEL, slow=[job("pipeline", ranks=4, replicas=2)])
def test_a_job_continues_exactly(tmp_path, current_job, in_small_pieces):
    layout = current_job.arguments["layout"]
    layouts.train(*(saved := layouts.build(layout, 0)), 2)
    ucx.save(tmp_path / "c", *saved)
    expected = layouts.train(*saved, 2)
    ucx.resume(tmp_path / "c", *(resumed := layouts.build(layout, 1)), share_reads=True)
    assert layouts.train(*resumed, 2) == expected
    assert_same(layouts.local_weights(resumed[0]), layouts.local_weights(saved[0]))


@runs_on(DATA_PARALLEL, ON_MLUS)
def test_a_read_that_fails_on_one_rank_fails_all(tmp_path, in_small_pieces, monkeypatch):
    ucx.save(tmp_path / "c", saved := cut_models.build("whole")[0])
    model, fill = cut_models.build("whole", 1)[0], shared_reading.fill

    def fail(*arguments):
        with mock.patch("os.preadv", side_effect=OSError(errno.EIO, "I/O error")):
            fill(*arguments)

    monkeypatch.setattr(failures, "RETRY_PAUSES", ())
    with (
        mock.patch.object(shared_reading, "fill", fail if RANK else fill),
        pytest.raises(ucx.CheckpointError, match=r"I/O error.*partly written"),
    ):
        ucx.resume(tmp_path / "c", model, share_reads=True)
    with pytest.raises(ucx.CheckpointError, match="failed midway"):
        model(paddle.ones([1, 4]))
    ucx.resume(tmp_path / "c", model, share_reads=True)
    assert_same(model.state_dict(), weights(saved))


@runs_on(slow=[DATA_PARALLEL])
def test_a_rank_may_read_for_longer_than_gloo_waits(tmp_path, in_small_pieces, monkeypatch):
    ucx.save(tmp_path / "c", saved := cut_models.build("whole")[0])
    fill = shared_reading.fill
    monkeypatch.setattr(shared_reading, "fill", lambda *given: (time.sleep(33 * RANK), fill(*given)))
    ucx.resume(tmp_path / "c", model := cut_models.build("whole", 1)[0], share_reads=True)
    assert_same(model.state_dict(), weights(saved))


@runs_on(DATA_PARALLEL)
def test_tied_weights_that_differ_are_refused_by_all(tmp_path):
    ucx.save(tmp_path / "c", {"first": paddle.ones([3]), "second": paddle.full([3], 2.0)})
    tied = dict.fromkeys(["first", "second"], paddle.zeros([3]))
    with pytest.raises(ucx.CheckpointError, match="their stored values differ"):
        ucx.resume(tmp_path / "c", tied, share_reads=True)


@runs_on(DATA_PARALLEL)
def test_files_without_a_manifest_are_not_taken_for_each_other(tmp_path):
    (folder := tmp_path / str(RANK) / "c").mkdir(parents=True)
    save_file({"w": noise(50, seed=RANK)}, folder / "model.safetensors", {"format": "np"})
    ucx.resume(folder, state := {"w": paddle.zeros([50])}, reseed=1, share_reads=True)
    assert_same(state["w"], noise(50, seed=RANK))


def run_of_two(folder):
    """Two checkpoints of a run with every kind of state, and what follows the first."""
    model, optimizer, state = job_with_objects(0)
    for step in 1, 2:
        train(model, optimizer, 1)
        state["average"].update()
        state["count"].state = step
        ucx.save(folder / f"checkpoint-{step}", model, optimizer, {"step": step}, state=state)


def job_with_objects(seed):
    model = build(seed, width=600)
    return model, adamw(model), {"average": Average(dict(model.state_dict())), "count": Holder(0)}


def continued(model, optimizer, state):
    return train(model, optimizer, 2), state["average"].update(), state["count"].state


def damage(path):
    current_coordinator().run_on_rank0("test", lambda: flip_bit(path, 8 * (path.stat().st_size - 9)))


@runs_on(DATA_PARALLEL, slow=[CPU, ON_MLUS])
@pytest.mark.parametrize("name", ["model-*", "optimizer-*", "ucx_state/*", "ucx_rng_0.json"])
@pytest.mark.parametrize("has_stepped", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_damage_that_the_load_finds_leads_to_the_checkpoint_before(tmp_path, caplog, name, has_stepped):
    run_of_two(tmp_path)
    model, optimizer, state = job_with_objects(1)
    ucx.resume(tmp_path / "checkpoint-1", model, optimizer, state=state)
    expected = continued(model, optimizer, state)
    damage(max((tmp_path / "checkpoint-2").glob(name)))

    model, optimizer, state = job_with_objects(2)
    train(model, optimizer, has_stepped)
    assert ucx.Checkpointer(tmp_path, model, optimizer, state=state, share_reads=True).resume(reseed=3) == 1
    assert f"Skipping {tmp_path / 'checkpoint-2'}" in caplog.text
    assert continued(model, optimizer, state) == expected


def test_a_failed_load_does_not_touch_weights_that_are_to_stay(tmp_path):
    ucx.save(tmp_path / "checkpoint-1", {"old": paddle.full([3], 1.0)})
    ucx.save(tmp_path / "checkpoint-2", {"old": paddle.full([3], 2.0), "new": paddle.full([3], 2.0)})
    damage(next((tmp_path / "checkpoint-2").glob("model-*")))
    state = {"old": paddle.zeros([3]), "new": paddle.zeros([3])}
    assert ucx.Checkpointer(tmp_path, state).resume(allow=iter(["missing_weights"])) == 1
    assert [tensor.tolist() for tensor in state.values()] == [[1] * 3, [0] * 3]


def test_a_checkpoint_that_does_not_fit_is_not_skipped(tmp_path):
    ucx.save(tmp_path / "checkpoint-1", state := {"w": paddle.ones([3])})
    ucx.save(tmp_path / "checkpoint-2", {"w": paddle.ones([4])})
    with pytest.raises(ucx.CheckpointError, match="checkpoint-2"):
        ucx.Checkpointer(tmp_path, state).resume()


def test_without_an_intact_checkpoint_the_model_refuses_to_be_used(tmp_path):
    ucx.save(tmp_path / "checkpoint-1", model := build(0))
    damage(next((tmp_path / "checkpoint-1").glob("model-*")))
    with pytest.raises(ucx.CheckpointError, match=r"none of its checkpoints .* damaged"):
        ucx.Checkpointer(tmp_path, model).resume()
    with pytest.raises(ucx.CheckpointError, match="failed midway"):
        model(paddle.ones([1, 4]))

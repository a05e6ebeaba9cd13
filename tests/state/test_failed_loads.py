"""A model after a load that failed midway. Also run on the emulated MLU."""

import numpy as np
import paddle
import pytest

import paddle_ucx as ucx
from tests.launching import CPU, MLU, runs_on
from tests.samples import assert_same
from tests.state.jobs import adamw, build, flip_bit, train, weights

pytestmark = runs_on(CPU, MLU)


@pytest.fixture
def saved(tmp_path):
    """Large enough that the damage lies in another chunk than the header."""
    model = build(1, width=100_000)
    optimizer = adamw(model)
    train(model, optimizer, 1)
    for name in "good", "model", "optimizer":
        ucx.save(tmp_path / name, model, optimizer)
        for shard in (tmp_path / name).glob(f"{name}-*"):
            flip_bit(shard, 8 * shard.stat().st_size - 1)
    return weights(model), train(model, optimizer, 2)


def refused():
    return pytest.raises(Exception, match="failed midway")


@pytest.mark.parametrize("part", ["model", "optimizer"])
@pytest.mark.parametrize("steps", [0, 1])
def test_it_refuses_to_run_step_and_save_until_a_resume_succeeds(tmp_path, saved, part, steps):
    model = build(2, width=100_000)
    optimizer = adamw(model)
    train(model, optimizer, steps)
    with pytest.raises(ucx.CheckpointError, match=r"checksum.*partly written"):
        ucx.resume(tmp_path / part, model, optimizer)
    for use in lambda: model(paddle.ones([1, 4])), optimizer.step, lambda: ucx.save(tmp_path / "c", model):
        with refused():
            use()
    assert not (tmp_path / "c").exists()
    ucx.resume(tmp_path / "good", model, optimizer)
    assert train(model, optimizer, 2) == saved[1]


def test_good_weights_do_not_excuse_a_half_written_optimizer(tmp_path, saved):
    model = build(2, width=100_000)
    optimizer = adamw(model)
    train(model, optimizer, 1)
    with pytest.raises(ucx.CheckpointError, match="checksum"):
        ucx.resume(tmp_path / "optimizer", model, optimizer)
    ucx.load_into(model, tmp_path / "good")
    for use in optimizer.step, lambda: ucx.save(tmp_path / "c", model, optimizer):
        with refused():
            use()
    assert np.isfinite(train(model, adamw(model), 1)).all()


def test_a_dict_of_tensors_refuses_gradients_until_anything_loads_it(tmp_path, saved):
    model = build(2, width=100_000)
    with pytest.raises(ucx.CheckpointError, match="checksum"):
        ucx.load_into(dict(model.state_dict()), tmp_path / "model")
    assert all(np.isnan(array).any() for array in weights(model).values())
    with refused():
        train(model, adamw(model), 1)
    model.clear_gradients()
    model.set_state_dict(saved[0])
    ucx.save(tmp_path / "c", model)
    assert_same(ucx.load(tmp_path / "c"), saved[0])
    assert np.isfinite(train(model, adamw(model), 1)).all()


def test_a_checkpoint_that_really_has_nan_loads_after_a_failure(tmp_path, saved):
    model = build(2, width=100_000)
    ucx.save(tmp_path / "nan", {key: paddle.full(array.shape, np.nan) for key, array in saved[0].items()})
    with pytest.raises(ucx.CheckpointError, match="checksum"):
        ucx.load_into(model, tmp_path / "model")
    ucx.load_into(model, tmp_path / "nan")
    assert model(paddle.ones([1, 4])).isnan().all()

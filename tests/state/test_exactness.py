"""A resume that would not be exact is an error, and the word in the error gets past it."""

import errno

import paddle
import pytest
from paddle.optimizer import Adam, AdamW

import paddle_ucx as ucx
from tests import faults
from tests.samples import assert_same
from tests.state.jobs import build, train, weights


def job(kind=AdamW, layers=slice(None), dtype="float32", rate=0.01, width=4, **options):
    model = build(1, dtype)[:width]
    optimizer = kind(rate() if callable(rate) else rate, parameters=model[layers].parameters(), **options)
    return model, optimizer


def step_and_save(folder, model, optimizer, scaler=None):
    for parameter in model.parameters():
        parameter.grad = paddle.ones_like(parameter)
    if model[0].weight.dtype == paddle.float32:
        optimizer.step()
    else:  # the CPU has no such update
        optimizer._create_accumulators(
            paddle.static.default_main_program().global_block(), model.parameters()
        )
    ucx.save(folder, model, optimizer, scaler=scaler)


class Scaler:
    """Paddle's turns itself off on the CPU."""

    def is_enable(self):
        return True

    def state_dict(self):
        return {"scale": 1024.0}


HEAD, HALF = {"layers": slice(3, None)}, {"dtype": "float16"}
MASTERS = HALF | {"multi_precision": True}
CHANGES = [
    ({}, HEAD, ["unused_optimizer_state"]),
    (HEAD, {}, ["missing_optimizer_state"]),
    ({}, {"kind": Adam}, ["other_optimizer"]),
    ({}, HALF, ["rounding"]),
    (HALF, {"dtype": "bfloat16"}, ["rounding"]),
    (MASTERS, HALF, ["rounding"]),
    (HALF, MASTERS, ["missing_master_weights"]),
    ({}, {"width": 3}, ["unused_weights", "unused_optimizer_state"]),
]


@pytest.mark.parametrize(("then", "now", "words"), CHANGES)
def test_each_difference_is_refused_until_it_is_allowed(tmp_path, caplog, then, now, words):
    step_and_save(tmp_path / "c", *job(**then))
    model, optimizer = job(**now)
    before = weights(model)
    for count, word in enumerate(words):
        with pytest.raises(ucx.CheckpointError, match=rf"allow=\['{word}'\] to resume"):
            ucx.resume(tmp_path / "c", model, optimizer, allow=words[:count])
        assert_same(model.state_dict(), before)
        assert not any(optimizer._accumulators.values())
    ucx.resume(tmp_path / "c", model, optimizer, allow=words)
    assert all(f"'{word}' is allowed" in caplog.text for word in words)
    assert any(optimizer._accumulators.values())


@pytest.mark.parametrize(("then", "now"), [(Scaler(), None), (None, Scaler())])
def test_a_loss_scale_on_one_side_only_is_refused_until_it_is_allowed(tmp_path, then, now):
    model, optimizer = job()
    step_and_save(tmp_path / "c", model, optimizer, then)
    with pytest.raises(ucx.CheckpointError, match="loss_scale"):
        ucx.resume(tmp_path / "c", model, optimizer, scaler=now)
    ucx.resume(tmp_path / "c", model, optimizer, scaler=now, allow="loss_scale")


@pytest.mark.parametrize("now", [{"dtype": "float64"}, MASTERS])
def test_a_cast_that_loses_nothing_needs_no_allow(tmp_path, now):
    saved = job()
    step_and_save(tmp_path / "c", *saved)
    model, optimizer = job(**now)
    ucx.resume(tmp_path / "c", model, optimizer)
    exact = optimizer._master_weights.get(model[0].weight.name, model[0].weight)
    assert (exact.numpy() == saved[0][0].weight.numpy()).all()


def test_a_parameter_that_was_frozen_until_the_save_is_no_difference(tmp_path):
    model, optimizer = job()
    model[0].weight.stop_gradient = True
    train(model, optimizer, 2)
    ucx.save(tmp_path / "c", model, optimizer)
    model[0].weight.stop_gradient = False
    expected = train(model, optimizer, 2)
    model, optimizer = job()
    ucx.resume(tmp_path / "c", model, optimizer)
    assert train(model, optimizer, 2) == expected


@pytest.mark.parametrize("allow", ["all", True, [None]])
def test_an_unknown_word_is_refused(tmp_path, allow):
    with pytest.raises(ucx.CheckpointError, match=r"is unknown\. Use some of 'missing_optimizer_state'"):
        ucx.resume(tmp_path, build(1), allow=allow)


def test_reseed_false_is_no_seed(tmp_path, monkeypatch):
    for name in "missing", "other ranks":
        ucx.save(tmp_path / name, build(1))
    (tmp_path / "missing" / "ucx_rng_0.json").unlink()
    with pytest.raises(ucx.UcxError, match="missing"):
        ucx.resume(tmp_path / "missing", build(1), reseed=False)
    monkeypatch.setattr("paddle_ucx.backend.ranks.topology", lambda: (("data", 2),))
    with pytest.raises(ucx.RngError, match="the topology changed"):
        ucx.resume(tmp_path / "other ranks", build(1), reseed=False)
    with pytest.warns(RuntimeWarning, match="Reseeding from 0"):
        ucx.resume(tmp_path / "missing", build(1), reseed=0)


def test_an_io_error_is_no_reason_to_reseed(tmp_path):
    ucx.save(tmp_path / "c", build(1))
    with faults.failing("open", tmp_path / "c" / "ucx_rng_0.json", errno.EIO):
        for resume in ucx.rng.load, lambda path, reseed: ucx.resume(path, build(1), reseed=reseed):
            with pytest.raises(ucx.CheckpointError, match="reading failed"):
                resume(tmp_path / "c", reseed=1)

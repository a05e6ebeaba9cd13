"""Gradients as state: those that `clear_grad` leaves, and those of a step that is not over."""

import warnings
from contextlib import nullcontext

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.amp.auto_cast import amp_global_state
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer, MixPrecisionOptimizer

import paddle_ucx as ucx
from paddle_ucx.checkpoint.formats.part_names import STATE_PART
from tests.launching import MLU, runs_on
from tests.samples import assert_same
from tests.state import layouts
from tests.state.jobs import adamw, weights
from tests.state.layouts import DATA_PARALLEL, in_one_process, job

rank = paddle.distributed.get_rank


class Experts(nn.Layer):
    """Each micro-batch goes to one expert, so the others get no gradient from it."""

    def __init__(self, sparse=False):
        super().__init__()
        self.table = nn.Embedding(16, 4, sparse=sparse)
        self.experts = nn.LayerList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, number):
        rows = paddle.to_tensor(np.random.RandomState(number).randint(16, size=6))
        return (self.experts[number // 2 % 3](self.table(rows)).astype("float32") - 1).square().mean()


def plain(seed, sparse=False):
    paddle.seed(seed)
    model = Experts(sparse)
    return model, paddle.optimizer.Adam(0.1, parameters=model.parameters(), lazy_mode=sparse)


def with_main_grad(seed):
    model, optimizer = plain(seed)
    return MixPrecisionLayer(model, "bfloat16"), MixPrecisionOptimizer(optimizer)


def train(model, optimizer, numbers, to_zero=True, clears_first=False):
    """Two micro-batches make a step."""
    losses = []
    for number in numbers:
        if clears_first and not number % 2:
            optimizer.clear_grad(to_zero)
        losses.append((loss := model(number)).item())
        loss.backward()
        if number % 2:
            optimizer.step()
            if not clears_first:
                optimizer.clear_grad(to_zero)
    return losses


@pytest.mark.parametrize("stop", [1, 4, 7, 8])
@pytest.mark.parametrize("clears_first", [False, True])
@pytest.mark.parametrize("to_zero", [True, False])
@pytest.mark.parametrize("build", [plain, with_main_grad, lambda seed: plain(seed, sparse=True)])
def test_a_job_with_idle_parameters_resumes_exactly_at_any_micro_batch(
    tmp_path, build, to_zero, clears_first, stop
):
    model, optimizer = build(1)
    train(model, optimizer, range(stop), to_zero, clears_first)
    ucx.save(tmp_path / "c", model, optimizer)
    assert (tmp_path / "c" / STATE_PART).exists() == bool(stop % 2)
    expected = train(model, optimizer, range(stop, 16), to_zero, clears_first)
    resumed, other = build(2)
    ucx.resume(tmp_path / "c", resumed, other)
    ucx.save(tmp_path / "again", resumed, other)
    assert train(resumed, other, range(stop, 16), to_zero, clears_first) == expected
    assert_same(weights(resumed), weights(model))
    if build is not with_main_grad:  # a wrapper's gradients are never released
        ucx.resume(tmp_path / "again", model, optimizer)
        assert train(model, optimizer, range(stop, 16), to_zero, clears_first) == expected


def test_gradients_that_were_cleared_after_a_backward_pass_are_not_written(tmp_path):
    model, optimizer = plain(1)
    train(model, optimizer, range(3))
    optimizer.clear_grad()
    ucx.save(tmp_path / "c", model, optimizer)
    assert not (tmp_path / "c" / STATE_PART).exists()


@pytest.mark.parametrize("stop", [7, 8])
def test_a_model_may_be_wrapped_for_float32_gradients_after_the_resume(tmp_path, stop):
    train(*(saved := with_main_grad(1)), range(stop))
    ucx.save(tmp_path / "c", *saved)
    model, optimizer = plain(2)
    ucx.resume(tmp_path / "c", model, optimizer)
    resumed = MixPrecisionLayer(model, "bfloat16"), MixPrecisionOptimizer(optimizer)
    assert train(*resumed, range(stop, 14)) == train(*saved, range(stop, 14))


def test_a_model_that_is_frozen_only_for_now_keeps_its_gradients_and_is_not_frozen_for_good(tmp_path):
    def set_frozen(is_frozen):
        for parameter in model.parameters():
            parameter.stop_gradient = is_frozen

    model, optimizer = plain(1)
    train(model, optimizer, range(7))
    set_frozen(True)
    ucx.save(tmp_path / "c", model, optimizer)
    set_frozen(False)
    expected = train(model, optimizer, range(7, 14))
    for is_frozen in False, True:
        model, optimizer = plain(2)
        set_frozen(is_frozen)
        ucx.resume(tmp_path / "c", model, optimizer)
        assert model.table.weight.stop_gradient == is_frozen
        set_frozen(False)
        assert train(model, optimizer, range(7, 14)) == expected


def test_a_second_optimizer_keeps_its_gradients(tmp_path):
    model, (second, optimizer) = nn.Linear(1, 1), plain(1)
    train(second, optimizer, range(7))
    ucx.save(tmp_path / "c", model, state={"second": second, "optimizer": optimizer})
    resumed, other = plain(2)
    ucx.resume(tmp_path / "c", model, state={"second": resumed, "optimizer": other})
    assert train(resumed, other, range(7, 14)) == train(second, optimizer, range(7, 14))


@runs_on(MLU)
def test_float32_gradients_of_half_precision_weights_come_back_unrounded(tmp_path, monkeypatch):
    monkeypatch.setattr(amp_global_state(), "use_master_grad", False)
    monkeypatch.setattr(amp_global_state(), "model_parameters", [])

    def build(seed):
        model = plain(seed)[0]
        optimizer = paddle.optimizer.AdamW(0.1, parameters=model.parameters(), multi_precision=True)
        model, optimizer = paddle.amp.decorate(model, optimizer, level="O2", master_grad=True)
        return paddle.amp.auto_cast(level="O2")(model), model, optimizer

    forward, model, optimizer = build(1)
    train(forward, optimizer, [0, 1, 2, 8, 14])
    ucx.save(tmp_path / "c", model, optimizer)
    saved, expected = model.table.weight.grad.numpy(), train(forward, optimizer, range(3, 10))
    forward, model, optimizer = build(2)
    ucx.resume(tmp_path / "c", model, optimizer)
    assert (saved.astype("float16") != saved).any()
    assert_same({"gradient": model.table.weight.grad.numpy()}, {"gradient": saved})
    assert train(forward, optimizer, range(3, 10)) == expected


def backward(model, seed, syncs=True):
    inputs = paddle.to_tensor(np.random.RandomState(seed).randn(6, 4).astype("float32"))
    with nullcontext() if syncs or not hasattr(model, "no_sync") else model.no_sync():
        (model(inputs) - inputs).square().mean().backward()


def assert_resumes_within_a_step(layout, folder):
    def finish(model, optimizer):
        backward(model, 10 + offset)
        optimizer.step()
        optimizer.clear_grad()
        return layouts.train(model, optimizer, 2)

    offset = 0 if layout == "tensor" else rank()
    model, optimizer = layouts.build(layout, 1)
    layouts.train(model, optimizer, 2)
    backward(model, offset, syncs=layout != "data")
    ucx.save(folder, model, optimizer)
    expected = finish(model, optimizer)
    model, optimizer = layouts.build(layout, 2)
    ucx.resume(folder, model, optimizer)
    assert finish(model, optimizer) == expected


@runs_on(DATA_PARALLEL, job("sharding"), job("split_param"), job("tensor"))
def test_ranks_resume_within_a_step(tmp_path, current_job):
    assert_resumes_within_a_step(current_job.arguments["layout"], tmp_path / "c")


@runs_on(job("sharding", mlu=True))
@pytest.mark.parametrize("level", ["os_g", "p_g_os"])
def test_sharding_stages_2_and_3_resume_within_a_step(tmp_path, level):
    assert_resumes_within_a_step(level, tmp_path / "c")


def gradients_of(model):
    held = {key.removeprefix("_layers."): weight.grad for key, weight in model.named_parameters()}
    return weights({key: gradient for key, gradient in held.items() if gradient is not None})


def average_and_save(folder):
    ucx.resume(folder, *(resumed := plain(2)))
    by_rank = [dict(np.load(folder.with_name(f"rank{number}.npz"))) for number in range(2)]
    mean = {key: sum(held.get(key, 0) for held in by_rank) / 2 for key in by_rank[0] | by_rank[1]}
    assert by_rank[0].keys() != by_rank[1].keys()
    assert_same(gradients_of(resumed[0]), mean)
    np.savez(folder.with_name("mean"), **mean)
    ucx.save(folder.with_name("one"), *resumed)


@runs_on(DATA_PARALLEL)
def test_other_replicas_get_the_same_mean_gradient(tmp_path):
    model, optimizer = plain(1)
    with (replicated := fleet.distributed_model(model)).no_sync():
        replicated(2 * rank()).backward()
    np.savez(tmp_path / f"rank{rank()}", **gradients_of(model))
    ucx.save(tmp_path / "c", model, optimizer)
    in_one_process(average_and_save, tmp_path / "c")
    with pytest.warns(RuntimeWarning, match="world size changed"):
        ucx.resume(tmp_path / "one", *(resumed := plain(3)))
    assert_same(gradients_of(resumed[0]), dict(np.load(tmp_path / "mean.npz")))


def refuse_cut_gradients(folder):
    model = nn.Sequential(nn.Linear(4, 8), nn.Identity(), nn.Linear(8, 4))
    before = weights(model)
    with pytest.raises(ucx.CheckpointError, match=r"between two micro-batches.*pending_gradients"):
        ucx.resume(folder, model, adamw(model))
    assert_same(weights(model), before)
    with warnings.catch_warnings(action="ignore"):
        ucx.resume(folder, model, adamw(model), allow="pending_gradients")
    assert [gradient.any() for gradient in gradients_of(model).values()] == [False] * 4


@runs_on(job("tensor"))
def test_pending_gradients_are_refused_at_another_tensor_parallel_degree(tmp_path):
    model, optimizer = layouts.build("tensor", 1)
    layouts.train(model, optimizer, 1)
    backward(model, 0)
    ucx.save(tmp_path / "c", model, optimizer)
    in_one_process(refuse_cut_gradients, tmp_path / "c")

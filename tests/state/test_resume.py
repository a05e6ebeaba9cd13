"""`save` and `resume` in one process."""

import json
import shutil

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.optimizer import lr

import paddle_ucx as ucx
from tests.launching import CPU, MLU, runs_on
from tests.samples import DATA, UPSTREAM, assert_same, noise, reference
from tests.state.jobs import adamw, build, train, weights

pytestmark = runs_on(CPU, MLU)

OPTIMIZERS = "SGD Momentum Adam AdamW Adamax Adagrad Adadelta Lamb NAdam RAdam Rprop"
CPU_ONLY = ["RMSProp", "ASGD"]  # their kernels cannot run as a fallback


def assert_resumes_exactly(folder, make_optimizer, saved_at=4, make_model=build):
    model = make_model(1)
    optimizer = make_optimizer(model)
    train(model, optimizer, saved_at)
    ucx.save(folder, model, optimizer)
    expected = train(model, optimizer, 5)

    # Built second, so Paddle generates other names for its parameters.
    resumed = make_model(2)
    optimizer = make_optimizer(resumed)
    ucx.resume(folder, resumed, optimizer)
    assert train(resumed, optimizer, 5) == expected
    assert_same(resumed.state_dict(), weights(model))


@pytest.mark.parametrize("saved_at", [0, 4])
def test_a_resumed_run_is_the_uninterrupted_one(tmp_path, saved_at):
    assert_resumes_exactly(tmp_path / "c", adamw, saved_at)


@pytest.mark.parametrize("name", OPTIMIZERS.split())
def test_with_each_optimizer(tmp_path, name):
    assert_resumes_with(tmp_path, name)


@runs_on(CPU)
@pytest.mark.parametrize("name", CPU_ONLY)
def test_with_each_optimizer_of_the_cpu(tmp_path, name):
    assert_resumes_with(tmp_path, name)


def assert_resumes_with(tmp_path, name):
    kind = getattr(paddle.optimizer, name)
    assert_resumes_exactly(tmp_path / "c", lambda model: kind(0.01, parameters=model.parameters()))


@pytest.mark.parametrize("options", [{"amsgrad": True}, {"use_multi_tensor": True}, {"name": "mine"}])
def test_with_adams_options(tmp_path, options):
    assert_resumes_exactly(
        tmp_path / "c", lambda model: paddle.optimizer.Adam(0.01, parameters=model.parameters(), **options)
    )


@pytest.mark.parametrize("saved_at", [0, 4])
def test_with_parameter_groups(tmp_path, saved_at):
    def grouped(model):
        first, *rest = model.parameters()
        groups = [{"params": [first], "beta1": 0.5, "learning_rate": 0.1}, {"params": rest}]
        return paddle.optimizer.AdamW(0.01, parameters=groups)

    assert_resumes_exactly(tmp_path / "c", grouped, saved_at)


def test_with_tied_frozen_and_unused_parameters(tmp_path):
    def odd(seed):
        model = build(seed, width=4)
        model[3].weight = model[0].weight
        model[2].bias.stop_gradient = True
        model.unused = model.create_parameter([3])
        return model

    assert_resumes_exactly(tmp_path / "c", adamw, make_model=odd)


class HalfPrecisionMomentum(paddle.optimizer.Momentum):
    """Paddle's own state, with an update in Python: its CPU kernels have no master weights."""

    def _append_optimize_op(self, block, parameter_and_gradient):
        parameter, gradient = parameter_and_gradient
        master, velocity = (
            self._master_weights[parameter.name],
            self._get_accumulator_master("velocity", parameter),
        )
        velocity.set_value(0.9 * velocity + gradient.astype("float32"))
        master.set_value(master - self.get_lr() * velocity)
        parameter.set_value(master.astype(parameter.dtype))


def half_precision(seed):
    parameter = paddle.create_parameter([300], "float16", default_initializer=nn.initializer.Constant(seed))
    return {"w": parameter}, HalfPrecisionMomentum(1e-4, parameters=[parameter], multi_precision=True)


def nudge(state, optimizer):
    state["w"].grad = paddle.to_tensor(noise(300, dtype="float16"))
    optimizer.step()
    return weights(optimizer.state_dict()["master_weights"]).popitem()[1]


def test_master_weights_keep_what_half_precision_rounds_away(tmp_path):
    state, optimizer = half_precision(1)
    master = nudge(state, optimizer)
    assert (master != weights(state)["w"]).any()
    ucx.save(tmp_path / "c", state, optimizer)
    assert_same(reference(tmp_path / "c", "master_weights"), {"w": master})

    resumed = half_precision(2)
    ucx.resume(tmp_path / "c", *resumed)
    assert_same(nudge(*resumed), nudge(state, optimizer))


@pytest.mark.parametrize("saved_at", [0, 3])
def test_a_running_job_rolls_back(tmp_path, saved_at):
    model = build(1)
    optimizer = adamw(model)
    train(model, optimizer, saved_at)
    ucx.save(tmp_path / "c", model, optimizer)
    expected = train(model, optimizer, 4)
    ucx.resume(tmp_path / "c", model, optimizer)
    assert train(model, optimizer, 4) == expected


def test_state_that_set_state_dict_only_put_aside_is_saved(tmp_path):
    with paddle.utils.unique_name.guard():
        model = build(1)
        optimizer = adamw(model)
        train(model, optimizer, 3)
    ucx.save(tmp_path / "direct", model, optimizer)
    with paddle.utils.unique_name.guard():
        again = adamw(model)
        again.set_state_dict(optimizer.state_dict())
        ucx.save(tmp_path / "again", model, again)
    assert_same(reference(tmp_path / "again", "optimizer"), reference(tmp_path / "direct", "optimizer"))


def test_the_files_are_the_unified_format(tmp_path):
    model = build(1)
    optimizer = adamw(model)
    train(model, optimizer, 1)
    ucx.save(tmp_path / "c", model, optimizer)
    assert_same(model.state_dict(), reference(tmp_path / "c"))
    slots = ["moment1_0", "moment2_0", "beta1_pow_acc_0", "beta2_pow_acc_0"]
    keys = {f"{key}/{slot}" for key in model.state_dict() for slot in slots}
    index = json.loads((tmp_path / "c" / "optimizer.safetensors.index.json").read_text())
    assert index["weight_map"] == dict.fromkeys(keys, "optimizer-00001-of-00001.safetensors")
    assert index["metadata"]["total_size"] == sum(
        array.nbytes for array in reference(tmp_path / "c", "optimizer").values()
    )
    assert paddle.load(str(tmp_path / "c" / "scheduler.pdparams")) == optimizer._learning_rate.state_dict()


def test_every_kind_of_tensor_comes_back(tmp_path):
    large = paddle.to_tensor(noise(1500, 2001))
    state = {
        "large": large,
        "transposed": large.T,
        "columns": large[:, 3:40],
        "odd bytes": paddle.to_tensor([True, False, True]),
        "scalar": paddle.to_tensor(7, "int64"),
        "empty": paddle.zeros([0, 3]),
        "bfloat16/名": paddle.to_tensor(noise(5)).astype("bfloat16"),
        **{f"tiny{number}": paddle.to_tensor([number], "int16") for number in range(1500)},
    }
    ucx.save(tmp_path / "c", state, threads=3)
    assert_same(ucx.load(tmp_path / "c"), weights(state))


@pytest.fixture
def saved(tmp_path):
    model = build(1)
    optimizer = adamw(model)
    train(model, optimizer, 2)
    ucx.save(tmp_path / "c", model, optimizer)
    return tmp_path / "c"


MISFITS = {
    "keeps .'velocity_0'": lambda model: paddle.optimizer.Momentum(0.1, parameters=model.parameters()),
    r"SGD keeps \[\]": lambda model: paddle.optimizer.SGD(0.1, model.parameters()),
    "which the model does not hold": lambda model: adamw(build(3)),
    r"LBFGS keeps \[\]": lambda model: paddle.optimizer.LBFGS(parameters=model.parameters()),
}


@pytest.mark.parametrize("cause", MISFITS)
def test_an_optimizer_that_does_not_fit_changes_nothing(saved, cause):
    model = build(2)
    optimizer, before = MISFITS[cause](model), weights(model)
    with pytest.raises(ucx.CheckpointError, match=cause):
        ucx.resume(saved, model, optimizer)
    assert_same(model.state_dict(), before)
    assert not any(optimizer._accumulators.values())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: state.pop("0.bias"), "the model lacks '0.bias'"),
        (lambda state: state.update(more=paddle.ones([1])), "the checkpoint lacks 'more'"),
        (lambda state: state.update({"0.bias": paddle.ones([9])}), r"the target is \[9\]"),
    ],
)
def test_a_model_that_does_not_fit_changes_nothing(saved, change, cause):
    state = dict(build(2).state_dict())
    change(state)
    before = weights(state)
    with pytest.raises(ucx.CheckpointError, match=cause):
        ucx.resume(saved, state)
    assert_same(state, before)


@pytest.mark.parametrize(
    ("optimizer", "cause"),
    [(lambda model: None, "without an optimizer"), (MISFITS[r"SGD keeps \[\]"], "saved with SGD, not AdamW")],
)
def test_absent_optimizer_state_is_not_taken_for_a_fresh_one(tmp_path, optimizer, cause):
    model = build(1)
    ucx.save(tmp_path / "c", model, optimizer(model))
    with pytest.raises(ucx.CheckpointError, match=cause):
        ucx.resume(tmp_path / "c", model, adamw(model))


def test_missing_rng_state_is_an_error_unless_a_seed_is_given(saved):
    (saved / "ucx_rng_0.json").unlink()
    model = build(2)
    before = weights(model)
    with pytest.raises(ucx.UcxError, match=r"ucx_rng_0\.json.*missing"):
        ucx.resume(saved, model)
    assert_same(model.state_dict(), before)
    with pytest.warns(RuntimeWarning, match="Reseeding from 5"):
        ucx.resume(saved, model, reseed=5)
    assert_same(model.state_dict(), reference(saved))


@pytest.mark.parametrize("name", ["nlp2-tp", "nlp2-sh1"])
def test_what_two_ranks_of_paddlenlp_saved_resumes_whole_in_one_process(tmp_path, name):
    stored = reference(UPSTREAM / name)
    state = {key: paddle.create_parameter(array.shape, "float32") for key, array in stored.items()}
    optimizer = paddle.optimizer.AdamW(lr.LambdaDecay(0.1, float), parameters=list(state.values()))
    with pytest.warns(RuntimeWarning, match="world size changed from 2 to 1"):
        assert ucx.resume(UPSTREAM / name, state, optimizer) is None
    ucx.save(tmp_path / "c", state, optimizer)
    assert_same(state, stored)
    assert_same(reference(tmp_path / "c", "optimizer"), reference(UPSTREAM / name, "optimizer"))
    assert optimizer._learning_rate.last_epoch == 3


def test_a_pickled_schedule_that_names_code_is_refused(tmp_path):
    folder = shutil.copytree(UPSTREAM / "nlp-base", tmp_path / "c")
    (folder / "scheduler.pdparams").write_bytes(b"cos\ngetcwd\n(tR.")
    state = {key: paddle.create_parameter(array.shape, "float32") for key, array in reference(folder).items()}
    with pytest.raises(ucx.CheckpointError, match=r"it names os\.getcwd"):
        ucx.resume(folder, state, paddle.optimizer.AdamW(0.1, parameters=list(state.values())))


def test_a_parameter_that_is_unfrozen_after_the_resume_has_its_state(tmp_path):
    model, resumed = build(1), build(2)
    optimizer = adamw(model)
    train(model, optimizer, 3)
    ucx.save(tmp_path / "c", model, optimizer)
    expected = train(model, optimizer, 3)
    resumed[0].weight.stop_gradient = True
    ucx.resume(tmp_path / "c", resumed, optimizer := adamw(resumed))
    resumed[0].weight.stop_gradient = False
    assert train(resumed, optimizer, 3) == expected


def test_a_wrapper_with_weights_of_its_own_is_saved_whole(tmp_path):
    class WithHead(nn.LayerDict):
        def get_trainable_state_dict(self):
            return self.state_dict()

    model = WithHead({"model": build(1), "head": nn.Linear(4, 1)})
    ucx.save(tmp_path / "c", model)
    assert_same(model.state_dict(), reference(tmp_path / "c"))


def test_version_1_of_the_formats_still_resumes():
    folder = DATA / "training" / "v1"
    model = build(2)
    optimizer = adamw(model)
    extra = ucx.resume(ucx.latest(folder), model, optimizer)
    assert extra == {"step": 3}
    assert_same(model.state_dict(), reference(folder / "checkpoint-3"))
    if paddle.get_device() == "cpu":
        np.testing.assert_allclose(
            train(model, optimizer, 3), json.loads((folder / "next_losses.json").read_text()), 1e-5
        )

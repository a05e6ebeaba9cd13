"""`state=` and `extra` in one process."""

import enum
import json
import math
import os
import shutil
from collections import Counter, OrderedDict, defaultdict, deque
from typing import NamedTuple

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.optimizer import SGD, Adam, lr

import paddle_ucx as ucx
from paddle_ucx.cli import main
from paddle_ucx.state import statefile
from tests.launching import CPU, MLU, runs_on
from tests.samples import DATA, assert_same, noise, reference, values
from tests.state.jobs import Average, Holder, adamw, build, flip_bit, weights


class Phase(enum.IntEnum):
    WARM = 1


class Best(NamedTuple):
    step: int
    loss: object


def every_type():
    return {
        "plain": [None, True, 3, -0.0, math.inf, math.nan, '"名"\n', {}, [], {"type": "tensor"}],
        "numbers": [2**80, -(7**9000), 1 + 2j, np.int64(3), np.float32(0.1), np.float64(2), np.bool_(True)],
        "containers": [
            (1, (2,)),
            {3},
            frozenset("ab"),
            deque([1], 5),
            b"\0\xff",
            bytearray(b"x"),
            np.str_(""),
        ],
        "keys": {1: "int", "1": "str", (1, 2): None, None: 0.5, 2.5: b""},
        "dicts": [OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1])],
        "classes": [Phase.WARM, Best(3, paddle.to_tensor(0.5))],
        "small": [
            np.array(2.5),
            np.zeros((0, 3), "i2"),
            np.array(["ab"]),
            noise(3).astype(ml_dtypes.bfloat16),
        ],
        "large": [
            *(
                np.arange(6000).reshape(20, 300).T.astype(kind)
                for kind in ("f4", "u2", "u8", ">i4", "c16", "?")
            ),
            noise(3000).astype(ml_dtypes.bfloat16),
            np.arange(900).astype("datetime64[s]"),
            np.ones(900, [("a", "i4"), ("b", "f8", (2,))]),
        ],
        "tensors": [
            paddle.to_tensor(7, "int32"),
            paddle.zeros([0, 3]),
            paddle.to_tensor([True, False]),
            paddle.to_tensor(noise(4, 5)).T,
            paddle.to_tensor(noise(5)).astype("bfloat16"),
            paddle.to_tensor([1.0], stop_gradient=False),
        ],
        "a/b": {"c": paddle.ones([1])},
        "a": {"b/c": paddle.zeros([1])},
    }


def assert_identical(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, paddle.Tensor):
        assert (actual.stop_gradient, str(actual.place)) == (expected.stop_gradient, str(expected.place))
        assert_identical(values(actual), values(expected))
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape, actual.tobytes()) == (
            expected.dtype,
            expected.shape,
            expected.tobytes(),
        )
        assert actual.flags.writeable
    elif isinstance(expected, dict):
        assert getattr(actual, "default_factory", None) is getattr(expected, "default_factory", None)
        assert_identical(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    else:
        assert (
            actual == expected
            if isinstance(expected, int | set | frozenset)
            else repr(actual) == repr(expected)
        )


@runs_on(CPU, MLU)
def test_nothing_comes_back_as_another_type(tmp_path):
    ucx.save(tmp_path / "c", build(1), extra=every_type(), state={"held": Holder(every_type())})
    held = Holder()
    assert_identical(ucx.resume(tmp_path / "c", build(2), state={"held": held}), every_type())
    assert_identical(held.state, every_type())


def test_a_schedulers_state_keeps_its_types(tmp_path):
    class Remembering(lr.StepDecay):
        memory = None

        def state_dict(self):
            return super().state_dict() | {"memory": self.memory}

        def set_state_dict(self, state):
            self.memory = state.pop("memory")
            super().set_state_dict(state)

    model, saved, resumed = build(1), Remembering(0.1, 2), Remembering(0.1, 2)
    saved.memory = every_type()
    ucx.save(tmp_path / "c", model, SGD(saved, model.parameters()))
    ucx.resume(tmp_path / "c", model, SGD(resumed, model.parameters()))
    assert_identical(resumed.memory, every_type())


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"a": Holder({"b": [print]})}, r"state\['a'\]\['b'\]\[0\]: a builtin_function_or_method cannot be"),
        ({"a": Holder(np.array([None]))}, "array of Python objects"),
        ({"a": Holder({paddle.ones([1]): 1})}, "as a key"),
        ({"a": 3}, "int lacks state_dict"),
        ({"a/b": Holder()}, "cannot name an object"),
        ([Holder()], "Pass a dict"),
    ],
)
def test_what_cannot_be_saved_is_refused(tmp_path, state, cause):
    with pytest.raises(ucx.CheckpointError, match=cause):
        ucx.save(tmp_path / "c", build(1), state=state)
    assert not list(tmp_path.iterdir())


def test_a_class_that_the_file_names_is_never_called(tmp_path, caplog):
    ucx.save(tmp_path / "c", build(1), extra=Best("echo", 1))
    record = statefile.FORMAT.read(path := tmp_path / "c" / "ucx_state_0.json")
    record["objects"]["@extra"]["state"]["class"] = "os:system"
    statefile.FORMAT.write(path, record)
    assert main(["accept", str(tmp_path / "c")]) == 0
    assert_identical(ucx.resume(tmp_path / "c", build(1)), ("echo", 1))
    assert "lacks the saved class os:system" in caplog.text


class Adversarial:
    """Two models with an optimizer each, a learnable temperature, two averages and a free scheduler."""

    def __init__(self, seed):
        self.model, self.critic = build(seed), nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 1))
        self.temperature = paddle.create_parameter([1], "float32")
        self.optimizer = Adam(lr.StepDecay(0.05, 2), parameters=[*self.model.parameters(), self.temperature])
        self.state = {
            "critic": self.critic,
            "second": adamw(self.critic),
            "temperature": {"value": self.temperature},
            "average": Average(dict(self.model.state_dict())),
            "listed": Average(self.critic.parameters()),
            "noise": lr.CosineAnnealingWarmRestarts(0.5, 3, 2),
            "schedule": self.optimizer._learning_rate,
            "scaler": paddle.amp.GradScaler(enable=False),
        }

    def train(self, steps):
        losses = []
        for _ in range(steps):
            inputs = paddle.to_tensor(np.random.randn(6, 4).astype("float32") * self.state["noise"]())
            loss = (self.critic(self.model(inputs)) * self.temperature - 1).square().mean()
            loss.backward()
            for optimizer in self.optimizer, self.state["second"]:
                optimizer.step()
                optimizer.clear_grad()
                optimizer._learning_rate.step()
            self.state["noise"].step()
            losses.append([float(loss), self.state["average"].update(), self.state["listed"].update()])
        return losses

    def save(self, folder, **named):
        ucx.save(folder, self.model, self.optimizer, state=self.state, **named)

    def resume(self, folder, **named):
        return ucx.resume(folder, self.model, self.optimizer, state=self.state, **named)


@runs_on(CPU, MLU)
@pytest.mark.parametrize("saved_at", [0, 4])
def test_a_job_with_many_objects_resumes_and_rolls_back(tmp_path, saved_at):
    job = Adversarial(1)
    job.train(saved_at)
    job.save(tmp_path / "c")
    expected = job.train(5)
    for resumed in Adversarial(2), job:
        resumed.resume(tmp_path / "c")
        assert resumed.train(5) == expected
    assert {key.partition("/")[0] for key in reference(tmp_path / "c", "optimizer")} <= {
        *job.model.state_dict()
    }


@pytest.fixture
def saved(tmp_path):
    job = Adversarial(1)
    job.train(2)
    job.save(tmp_path / "checkpoint-2")
    return tmp_path / "checkpoint-2"


class Refusing(Holder):
    def set_state_dict(self, state):
        raise KeyError("other")


class Checking(Holder):
    def check_state_dict(self, state):
        raise ucx.CheckpointError("data", "it has changed", "Put it back")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"more": Holder()}, r"no state for 'more'.*allow=\['missing_state'\]"),
        ({"average": None}, r"has state for 'average'.*allow=\['unused_state'\]"),
        ({"average": Refusing()}, r"Refusing 'average' has refused its saved state \(KeyError"),
        ({"average": Checking()}, "it has changed"),
        ({"average": nn.Linear(1, 1)}, "is a Average, which does not fit a Linear"),
        (
            {"critic": nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 1))},
            "no weights that fit 'critic/0.weight'",
        ),
        ({"critic": nn.Sequential(nn.Linear(4, 2))}, "the model lacks 'critic/1.bias'"),
    ],
)
def test_objects_that_do_not_fit_change_nothing(saved, changes, cause):
    job, first = Adversarial(2), Holder("before")
    job.state = {
        name: value for name, value in ({"scaler": 0} | job.state | changes).items() if value is not None
    }
    job.state["scaler"] = first  # it takes its state before the others refuse theirs
    before = weights(job.model), weights(job.critic)
    with pytest.raises(ucx.CheckpointError, match=cause):
        job.resume(saved)
    assert_same(job.model.state_dict(), before[0])
    assert_same(job.critic.state_dict(), before[1])
    assert first.state == "before"
    assert not any(job.optimizer._accumulators.values())
    assert not any(job.state["second"]._accumulators.values())


def test_objects_may_come_and_go_if_that_is_allowed(saved):
    job = Adversarial(2)
    job.state["new"] = job.state.pop("average")
    job.resume(saved, allow=["missing_state", "unused_state"])
    assert (job.state["new"].updates, job.state["listed"].updates) == (0, 2)


def test_the_optimizer_must_still_hold_the_other_objects_parameters(saved):
    job = Adversarial(2)
    job.optimizer = Adam(lr.StepDecay(0.05, 2), parameters=job.model.parameters())
    with pytest.raises(ucx.CheckpointError, match=r"'temperature/value'.*unused_optimizer_state"):
        job.resume(saved)


def test_a_resume_of_the_weights_takes_only_the_objects_that_it_is_given(saved):
    model = build(2)
    ucx.resume(saved, model)
    ucx.resume(saved, model, state={"average": (average := Average(dict(model.state_dict())))})
    assert average.updates == 2


def test_an_average_is_read_into_its_memory_unless_that_is_a_weights(tmp_path):
    model, large = build(1), noise(600, 600)
    mirror = {key: weight * 2 for key, weight in model.state_dict().items()}
    state = {"own": Holder(mirror | {"large": paddle.to_tensor(large)}), "alias": Holder(mirror)}
    ucx.save(tmp_path / "c", model, state=state)

    resumed = build(2)
    targets = {key: paddle.zeros_like(tensor) for key, tensor in state["own"].state.items()}
    aliases = {key: weight.detach() for key, weight in resumed.state_dict().items()}
    ucx.resume(tmp_path / "c", resumed, state=(state := {"own": Holder(targets), "alias": Holder(aliases)}))
    assert all(state["own"].state[key] is target for key, target in targets.items())
    assert_same(targets, weights(mirror) | {"large": large})
    assert_same(state["alias"].state, weights(mirror))
    assert_same(resumed.state_dict(), weights(model))


def test_an_average_by_generated_names_gets_those_of_this_job(tmp_path):
    model, resumed = build(1), build(2)
    averages = [Average({weight.name: weight for weight in held.parameters()}) for held in (model, resumed)]
    ucx.save(tmp_path / "c", model, state={"average": averages[0]})
    ucx.resume(tmp_path / "c", resumed, state={"average": averages[1]})
    assert averages[1].update() == averages[0].update()


def test_weights_that_an_object_shares_with_the_model_are_not_written_again(tmp_path):
    model, resumed = build(1), build(2)
    ucx.save(tmp_path / "c", model, state={"all": nn.LayerList([model]), "held": Holder([model[0].bias] * 2)})
    assert not (tmp_path / "c" / "ucx_state").exists()
    ucx.resume(tmp_path / "c", resumed, state={"all": nn.LayerList([resumed]), "held": (held := Holder())})
    assert list(map(id, held.state)) == [id(resumed[0].bias)] * 2


def test_the_objects_tensors_are_part_of_the_checkpoint(saved):
    output, job = saved.parent, Adversarial(2)
    job.save(output / "checkpoint-3")
    assert main(["verify", str(output / "checkpoint-3")]) == 0
    path = output / "checkpoint-3" / "ucx_state" / "rank00000.safetensors"
    flip_bit(path, 8 * os.path.getsize(path) - 1)
    assert main(["verify", str(output / "checkpoint-3")]) == 1
    assert ucx.latest(output) == saved
    with pytest.raises(ucx.CheckpointError, match="rank00000"):
        job.resume(output / "checkpoint-3")
    ucx.save(output / "checkpoint-3", build(1))
    assert not path.exists()


def test_the_generators_are_restored_after_the_objects(tmp_path):
    class Drawing(Holder):
        def check_state_dict(self, state):
            pass

        def set_state_dict(self, state):
            np.random.rand()

    ucx.save(tmp_path / "c", build(1), state={"a": Drawing()})
    expected = np.random.rand()
    ucx.resume(tmp_path / "c", build(2), state={"a": Drawing()})
    assert np.random.rand() == expected


def test_an_older_checkpoint_has_no_objects():
    folder, model = DATA / "training" / "v1" / "checkpoint-3", build(2)
    with pytest.raises(ucx.CheckpointError, match="missing_state"):
        ucx.resume(folder, model, adamw(model), state={"a": Holder()})
    assert ucx.resume(folder, model, adamw(model), state={"a": Holder()}, allow="missing_state") == {
        "step": 3
    }


def test_version_2_of_the_training_state_still_resumes(tmp_path):
    folder, job = shutil.copytree(DATA / "training" / "v2", tmp_path / "v2"), Adversarial(2)
    assert_identical(job.resume(folder / "checkpoint-4"), every_type())
    np.testing.assert_allclose(job.train(3), json.loads((folder / "next_losses.json").read_text()), 1e-5)


@pytest.mark.parametrize("start", [paddle.Tensor.detach, lambda weight: weight], ids=["an alias", "itself"])
def test_an_average_that_begins_as_the_weights_does_not_overwrite_them(tmp_path, start):
    def job(seed):
        return (model := build(seed)), {key: start(weight) for key, weight in model.state_dict().items()}

    model, average = job(1)
    ucx.save(tmp_path / "first", model, state={"average": average})
    average |= {key: weight.detach() + 1 for key, weight in average.items()}
    ucx.save(tmp_path / "later", model, state={"average": average})
    resumed, other = job(2)
    ucx.resume(tmp_path / "first", resumed, state={"average": other})
    assert other["0.weight"].data_ptr() == resumed[0].weight.data_ptr()
    ucx.resume(tmp_path / "later", resumed, state={"average": other})
    assert_same(weights(resumed), weights(model))
    assert_same(weights(other), weights(average))


def test_a_layer_whose_buffer_is_an_alias_only_now_is_refused(tmp_path):
    def holder(tensor):
        (layer := nn.Layer()).register_buffer("average", tensor)
        return {"holder": layer}

    model = build(1)
    ucx.save(tmp_path / "c", model, state=holder(model[0].weight.detach() + 1))
    with pytest.raises(ucx.CheckpointError, match="'average' shares memory"):
        ucx.resume(tmp_path / "c", model, state=holder(model[0].weight.detach()))


def test_an_object_may_clear_its_tensors_before_it_copies_its_state(tmp_path):
    class Resetting(Holder):
        def set_state_dict(self, state):
            for key, tensor in self.state.items():
                tensor.zero_()
                tensor.set_value(state[key])

    model = build(1)
    saved, resumed = (Resetting({"0.weight": paddle.full([4, 8], value)}) for value in (3.0, 0.0))
    ucx.save(tmp_path / "c", model, state={"sums": saved})
    ucx.resume(tmp_path / "c", model, state={"sums": resumed})
    assert_same(weights(resumed.state), weights(saved.state))

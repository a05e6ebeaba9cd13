"""An Engine that loads a checkpoint goes on exactly as the one that saved it."""

import random
import warnings

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed.fleet import auto
from paddle.optimizer import lr

from legacy_migration import LegacyWarning
from legacy_migration.runtime import Engine
from tests.launching import runs_on
from tests.legacy_migration.runtime.launches import TWO_RANKS
from tests.legacy_migration.runtime.old_models import Mlp, Rows, points, strategy
from tests.legacy_migration.runtime.recordings import DATA

EXPECTED_V3 = [
    (0.04, 1.531873),
    (0.032, 1.710142),
]  # the rates and losses with which the sample's job went on


class Augmented(Rows):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + np.float32(np.random.rand() + random.random()), y


class Noisy(nn.Layer):
    def __init__(self):
        super().__init__()
        self.norm, self.plain, self.recomputed = nn.BatchNorm1D(12), nn.Dropout(), nn.Dropout()

    def forward(self, x):
        return auto.recompute(self.recomputed)(self.plain(self.norm(x)) + paddle.rand([12])) * x


def warm_up(rate=0.05, **position):
    return lr.LinearWarmup(lr.ExponentialDecay(rate, 0.8), 2, 0.01, rate, **position)


def new_engine(schedule=None, between=None, **fields):
    """As in a new process."""
    with paddle.utils.unique_name.guard():
        model = Mlp(between and between())
    optimizer = paddle.optimizer.Adam(schedule or warm_up(), parameters=model.parameters())
    return Engine(model, nn.MSELoss(), optimizer, strategy=strategy(**fields), new_executor=False)


def train(engine, runs=3, rows=Augmented(*points(64).columns)):  # noqa: B008
    seen = []
    for _ in engine.dataloader_from_generator(rows, batch_size=16, steps_per_epoch=runs, mode="train"):
        loss = float(engine.run(mode="train")["loss"])
        seen.append((engine.optimizer.get_lr(), loss))
        engine.optimizer._learning_rate.step()
    return seen


def evaluation(engine):
    return float(engine.evaluate(points(16), batch_size=16, verbose=0)["loss"])


def assert_resumes_exactly(folder, **fields):
    def engine():
        return new_engine(between=Noisy, recompute={}, **fields)

    first = engine()
    train(first)
    evaluation(first)
    first.save(folder / "step")
    expected = [evaluation(first), *train(first), evaluation(first)]
    if dist.get_world_size() > 1:
        dist.barrier()
    for is_prepared in False, True:
        paddle.seed(5)
        second = engine()
        if is_prepared:
            train(second, 1)
        second.load(folder / "step")
        second.dataloader(Augmented(*points(16).columns), 16, mode="train")  # first, as in the saving job
        assert [evaluation(second), *train(second), evaluation(second)] == expected


@pytest.mark.parametrize(
    "fields", [{}, {"seed": 3, "gradient_merge": {"k_steps": 2}}], ids=["plain", "seeded"]
)
def test_the_schedule_and_all_generators_continue(tmp_path, fields):
    assert_resumes_exactly(tmp_path, **fields)


@runs_on(TWO_RANKS)
def test_each_replica_continues_with_its_own_statistics_gradients_and_generators(tmp_path):
    assert_resumes_exactly(tmp_path, seed=3, gradient_merge={"k_steps": 2})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A checkpoint after three steps, and the rates of the next three."""
    engine, path = new_engine(), tmp_path_factory.mktemp("saved") / "step"
    train(engine)
    engine.save(path)
    return path, [rate for rate, _ in train(engine)]


def step_through(engine):
    for _ in range(3):
        engine.optimizer._learning_rate.step()


@pytest.mark.parametrize("way", ["last_epoch", "steps_before", "steps_after", "absolute"])
def test_a_script_may_still_position_the_scheduler_itself(saved, way):
    path, expected = saved
    engine = new_engine(warm_up(last_epoch=2) if way == "last_epoch" else None)
    if way == "steps_before":
        step_through(engine)
    engine.load(path)
    if way == "steps_after":
        step_through(engine)
    if way == "absolute":
        engine.optimizer._learning_rate.step(3)
    assert [rate for rate, _ in train(engine)] == pytest.approx(expected)


def test_a_changed_rate_applies_at_the_saved_step(saved):
    path, expected = saved
    engine = new_engine(warm_up(0.1))
    engine.load(path)
    assert [rate / 2 for rate, _ in train(engine)] == pytest.approx(expected)


def test_weights_alone_leave_the_schedule_and_the_generators(saved):
    engine, before = new_engine(), random.getstate()
    engine.load(saved[0], load_optimizer=False)
    assert (engine.optimizer.get_lr(), random.getstate()) == (0.01, before)


def test_a_schedule_that_follows_a_tensor_continues(tmp_path):
    engines = [new_engine(lr.ReduceOnPlateau(0.1, patience=1)) for _ in range(2)]
    engines[0].dataloader(points(4), 4, mode="train")
    for loss in 1.0, 2.0:
        engines[0].optimizer._learning_rate.step(paddle.to_tensor(loss))
    engines[0].save(tmp_path / "step")
    engines[1].load(tmp_path / "step")
    engines[1].optimizer._learning_rate.step(paddle.to_tensor(2.0))
    assert engines[1].optimizer.get_lr() == pytest.approx(0.01)


def test_the_sample_of_version_3_continues_exactly():
    engine = new_engine(between=Noisy, recompute={})
    with warnings.catch_warnings():
        warnings.simplefilter("error", LegacyWarning)
        engine.load(DATA / "v3" / "noisy" / "step")
    np.testing.assert_allclose(train(engine, 2), EXPECTED_V3, 1e-5)


@runs_on(TWO_RANKS)
def test_on_other_ranks_the_schedule_continues_and_the_generators_are_named():
    engine = new_engine(between=Noisy)
    with pytest.warns(LegacyWarning, match="random generators are not restored"):
        engine.load(DATA / "v3" / "noisy" / "step")
    assert engine.optimizer.get_lr() == pytest.approx(EXPECTED_V3[0][0])

"""Annotated jobs on several ranks, against one rank: 2.6.2 cannot run them on a CPU."""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed.auto_parallel.static.process_group import ProcessGroup
from paddle.distributed.fleet import auto

from legacy_migration import LegacyWarning, MigrationError
from legacy_migration.runtime import checkpoints, communication
from tests.launching import runs_on
from tests.legacy_migration.runtime import annotated_gpt, annotated_mlp
from tests.legacy_migration.runtime.cpu_collectives import gradients_in_two_dtypes, through_files
from tests.legacy_migration.runtime.launches import FOUR_RANKS, TWO_RANKS
from tests.legacy_migration.runtime.old_models import (
    Mlp,
    float16,
    linear,
    mlp_engine,
    points,
    strategy,
)
from tests.legacy_migration.runtime.recordings import assert_same
from tests.processes import python

pytestmark = runs_on(TWO_RANKS)

CASES = "tensor", "shard_op", "eager_and_descending", "sharding3", "sharding1-mixed-amp"
SLOW_CASES = "stages", "pipeline", "short_1F1B", "data", "sharding1", "sharding2"
SLOW_CASES += "tensor-amp", "1F1B-amp", "sharding1-amp", "tensor-mixed-amp", "1F1B-mixed-amp"
HYBRID_CASES = "1-2-2-model_first-sharding2-amp", "2-2-1-sharding1-amp-recompute", "2-1-2-bare_input"
HYBRID_CASES += ("1-4-1-sharding3",)


class Reference(NamedTuple):
    """A case's checkpoints and losses on one rank."""

    folder: Path
    losses: list[float]


def train_on_one_rank(script, folder, *cases):
    if dist.get_rank() == 0:
        python("-m", script.__name__, folder, *cases)
    dist.barrier()
    return [
        Reference(folder / case, json.loads((folder / case / "losses.json").read_text())) for case in cases
    ]


@pytest.fixture(scope="module")
def mlp_references(job_path):
    """Without and with AMP."""
    return train_on_one_rank(annotated_mlp, job_path, "data", "data-amp")


@pytest.fixture(scope="module")
def gpt_reference(job_path):
    return train_on_one_rank(annotated_gpt, job_path, "1-1-1")[0]


def gathered(value, folder):
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(value))
    dist.barrier()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(dist.get_world_size())]


def assert_same_weights(path, expected_path):
    weights = checkpoints.load(path, with_optimizer=False).tensors
    for name, expected in checkpoints.load(expected_path, with_optimizer=False).tensors.items():
        np.testing.assert_allclose(weights[name], expected, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    "case", [*CASES, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW_CASES)]
)
def test_two_ranks_train_save_and_continue_like_one(tmp_path, mlp_references, case):
    layout, has_amp = case.split("-")[0], case.endswith("-amp")
    reference, expected = mlp_references[has_amp]
    with through_files(tmp_path, several_groups=False):
        by_rank = gathered(annotated_mlp.train_save_and_continue(case, tmp_path), tmp_path)
    assert_same(np.mean([losses for losses in by_rank if None not in losses], axis=0).tolist(), expected)
    assert_same_weights(tmp_path / "second", reference / "second")

    shards = checkpoints.load(tmp_path / "second").shards
    sizes = [shard.size for shard in shards["linear_0.w_0"]]
    is_replicated = layout in ("shard_op", "data", "sharding1", "sharding2")
    assert sizes == ([48, 48] if layout in ("tensor", "sharding3") else [96] * (1 + is_replicated))
    moment = next(shards[name][0] for name in shards if "0.w_0_moment1" in name)
    assert (moment.size == 48) == (layout == "tensor" or layout.startswith("sharding"))
    if has_amp:  # one rank saw the overflow, and both lowered their scales
        assert np.concatenate(shards["loss_scaling_0"]).tolist() == pytest.approx([0.8 * 2**15] * 2)


@runs_on(slow=[FOUR_RANKS])
@pytest.mark.parametrize("case", HYBRID_CASES)
def test_kinds_of_parallelism_together_train_like_one_rank(tmp_path, gpt_reference, case):
    reference, expected = gpt_reference
    with through_files(tmp_path, several_groups=True):
        by_rank = gathered(annotated_gpt.train_and_save(case, tmp_path), tmp_path)
    assert_same(np.mean([np.mean(losses) for losses in by_rank if losses]), np.mean(expected))
    assert_same_weights(tmp_path / "step", reference / "step")


@pytest.fixture
def _manual_seed_undone(monkeypatch):
    for name in "_basic_seed", "_basic_name", "_enable_random_control":
        monkeypatch.setattr(dist.auto_parallel.random, name, getattr(dist.auto_parallel.random, name))


@runs_on(slow=[FOUR_RANKS])
@pytest.mark.usefixtures("_manual_seed_undone")
def test_recompute_changes_nothing_about_seeded_dropout_on_two_axes(tmp_path, gpt_reference):
    reference, _ = gpt_reference
    with through_files(tmp_path, several_groups=True):
        annotated_gpt.train_and_save("2-1-2-dropout", tmp_path / "plain")
        annotated_gpt.train_and_save("2-1-2-dropout-recompute", tmp_path / "recomputed")
    dist.barrier()
    assert_same_weights(tmp_path / "recomputed" / "step", tmp_path / "plain" / "step")
    first, second = checkpoints.load(tmp_path / "plain" / "step").shards["linear_7.b_0"]  # replicated
    assert (first == second).all()
    assert not np.allclose(first, checkpoints.load(reference / "step").tensors["linear_7.b_0"])


@pytest.mark.usefixtures("_manual_seed_undone")
def test_after_a_manual_seed_ranks_that_hold_the_same_tensor_draw_the_same_mask(tmp_path):
    paddle.seed(dist.get_rank())
    auto.parallel_manual_seed(1)
    model = Mlp(nn.Dropout())
    auto.shard_tensor(model.first.weight, auto.ProcessMesh([0, 1], dim_names=["model"]), [None, None])
    engine = mlp_engine(model)
    without_dropout = engine.evaluate(points(8), batch_size=8, verbose=0)["loss"]
    (loss,) = engine.fit(points(8), batch_size=8, verbose=0).history["loss"]
    first, second = gathered(float(loss), tmp_path)
    assert first == second != pytest.approx(without_dropout)


@pytest.mark.parametrize("layout", ["tensor", "pipeline"])
def test_evaluation_takes_other_sizes_than_it_was_built_for(layout):
    model, fields = annotated_mlp.LAYOUTS[layout]()
    x, y = map(paddle.to_tensor, points(12).columns)
    errors = (Mlp.forward(model, x) - y).square().numpy()
    engine = mlp_engine(model, **fields)
    runs = [engine.run(batch) for batch in engine.dataloader(points(12), 8, drop_last=False, mode="eval")]
    if layout == "tensor" or dist.get_rank() == 1:
        assert_same(
            [float(logs["loss"]) for logs in runs], [float(errors[:8].mean()), float(errors[8:].mean())]
        )


def test_each_replica_weights_the_classes_of_its_own_samples():
    """2.6.2 took the wrong weights on all but the first."""

    def loss(outputs, targets):
        return nn.functional.cross_entropy(outputs, targets.argmax(1), weight=paddle.to_tensor([1.0, 3.0]))

    model = Mlp()
    x, y = (paddle.to_tensor(field).chunk(2)[dist.get_rank()] for field in points(8).columns)
    expected = float(loss(model(x), y))
    (got,) = mlp_engine(model, loss).fit(points(8), batch_size=8, verbose=0).history["loss"]
    assert float(got) == pytest.approx(expected)


def on_ranks(*ranks):
    model = Mlp(linear(3, 12, 12))
    for layer, rank in zip((model.first, model.between, model.second), ranks, strict=True):
        auto.shard_tensor(layer.weight, auto.ProcessMesh([rank]), [None, None])
    return model


def sharded_momentum():
    model, sharded = Mlp(), strategy(sharding={"degree": 2})
    optimizer = paddle.optimizer.Momentum(parameters=model.parameters())
    return auto.Engine(model, nn.MSELoss(), optimizer, strategy=sharded)


REFUSED = {
    "loop_over_samples": (
        lambda: mlp_engine(Mlp(lambda x: paddle.stack([x[row] * 2 for row in range(x.shape[0])]))),
        "other operators for one replica's batch",
    ),
    "1F1B_that_returns": (
        lambda: mlp_engine(on_ranks(0, 1, 0), pipeline={"accumulate_steps": 4}),
        "comes back",
    ),
    "sharded_momentum": (sharded_momentum, "in place of Momentum"),
    "unused_rank": (lambda: mlp_engine(on_ranks(0, 0, 0)), "Launch as many ranks"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_would_go_wrong_on_two_ranks_is_refused(case):
    make_engine, message = REFUSED[case]
    with pytest.raises(MigrationError, match=message):
        make_engine().fit(points(8), batch_size=8, verbose=0)


def test_float32_weights_on_only_some_stages_are_refused_at_o2():
    engine = mlp_engine(on_ranks(0, 0, 1), amp=float16(level="o2"))
    with gradients_in_two_dtypes(slice(2), slice(2, None)), pytest.raises(MigrationError, match="only some"):
        engine.fit(points(8), batch_size=8, verbose=0)


@runs_on(slow=[FOUR_RANKS])
@pytest.mark.ends_job
def test_a_mesh_with_two_axes_is_refused_on_the_cpu(tmp_path):
    with pytest.raises(MigrationError, match="on the CPU Paddle would use one of them for all"):
        annotated_mlp.train_save_and_continue("tensor", tmp_path)


def test_a_rank_in_two_groups_is_refused_on_the_cpu(monkeypatch):
    groups = [
        SimpleNamespace(id=other, nranks=2, ranks=[dist.get_rank(), other], _group_type=None)
        for other in (2, 3)
    ]
    monkeypatch.setattr(communication, "get_all_process_groups", lambda: groups)
    with communication.gloo_communicators(), pytest.raises(MigrationError, match="one of them for all"):
        ProcessGroup.instantiate(groups[0])


def weights_in(path):
    return checkpoints.load(path).tensors["linear_0.w_0"].tolist()


def test_rank_0_alone_can_save_replicas(tmp_path):
    engine = mlp_engine(model := Mlp())
    engine.fit(points(8), batch_size=8, verbose=0)
    engine.save(tmp_path / "step")
    engine.fit(points(8), batch_size=8, verbose=0)
    if dist.get_rank() == 0:
        engine.save(tmp_path / "step")
    dist.barrier()
    (weight,) = engine.load(tmp_path / "step")[0]["linear_0.w_0"]
    assert weight.tolist() == model.first.weight._local_value().tolist()
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("layout", ["tensor", "stages"])
def test_a_save_counts_once_all_ranks_with_shards_have_made_it(tmp_path, layout):
    def train_and_save(*paths):
        engine.fit(points(8), batch_size=8, verbose=0)
        for path in paths:
            engine.save(tmp_path / path)
        dist.barrier()

    engine, path = mlp_engine(annotated_mlp.LAYOUTS[layout]()[0]), tmp_path / "saved" / "step"
    other_engine = mlp_engine(annotated_mlp.LAYOUTS[layout]()[0])
    with through_files(tmp_path, several_groups=False):
        train_and_save("first", path)
        train_and_save("second", *[path] * (dist.get_rank() == 0))
    with pytest.warns(LegacyWarning, match="the one before it is loaded"):
        assert weights_in(path) == weights_in(tmp_path / "first") != weights_in(tmp_path / "second")
    dist.barrier()
    if dist.get_rank() == 0:
        with (
            mock.patch("legacy_migration.runtime.checkpoints._PAUSES", [0]),
            pytest.raises(MigrationError, match="other ranks have not finished"),
        ):
            other_engine.load(path)
    dist.barrier()
    if dist.get_rank() == 1:
        engine.save(path)
    dist.barrier()
    assert weights_in(path) == weights_in(tmp_path / "second")
    assert not list(path.parent.glob(".*"))

"""Annotated jobs on several ranks, against one rank: 2.6.2 cannot run them on a CPU."""

import json

import numpy as np
import pytest

from legacy_migration.runtime import checkpoints
from tests.legacy.test_recorded import COMMAND, HERE, assert_same
from tests.processes import launch, python

PAIRED = "tensor", "shard_op", "stages", "pipeline", "eager_and_descending", "short_1F1B", "data"
PAIRED += "sharding1", "sharding2", "sharding3", "tensor-amp", "1F1B-amp", "sharding1-amp"
PAIRED += "tensor-mixed-amp", "1F1B-mixed-amp", "sharding1-mixed-amp"
HYBRID = "1-2-2-model_first-sharding2-amp", "2-2-1-sharding1-amp-recompute", "2-1-2-bare_input"
HYBRID += ("1-4-1-sharding3",)
DROPPING = "2-1-2-dropout", "2-1-2-dropout-recompute"


def run(job, factory, alone, together, ranks):
    first, second = factory.mktemp("alone"), factory.mktemp("together")
    python("-m", "legacy_migration", "run", HERE / job, first, *alone)
    launch(COMMAND, "run", HERE / job, second, *together, logs=second / "logs", ranks=ranks)
    return first, second


def assert_same_weights(saved, expected):
    got = checkpoints.read(saved, False)[2]
    for name, weight in checkpoints.read(expected, False)[2].items():
        np.testing.assert_allclose(got[name], weight, atol=1e-6, err_msg=name)


@pytest.fixture(scope="module")
def paired(tmp_path_factory):
    return run("parallel_job.py", tmp_path_factory, ("data", "data-amp"), PAIRED, 2)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return run("hybrid_job.py", tmp_path_factory, ["1-1-1"], HYBRID + DROPPING, 4)


@pytest.mark.parametrize("case", PAIRED)
def test_two_ranks_train_save_and_continue_like_one(paired, case):
    (alone, together), kind = paired, case.split("-")[0]
    reference = "data" if kind == case else "data-amp"
    seen = [json.loads((together / f"{case}.{rank}.json").read_text()) for rank in (0, 1)]
    losses = np.mean([one for one in seen if None not in one], axis=0)
    assert_same(losses.tolist(), json.loads((alone / f"{reference}.0.json").read_text()))
    assert_same_weights(together / f"{case}-second", alone / f"{reference}-second")

    parts = checkpoints.read(together / f"{case}-second", True)[0]
    sizes = [one.size for one in parts["linear_0.w_0"]]
    is_whole_on_both = kind in ("shard_op", "data", "sharding1", "sharding2")
    assert sizes == ([48, 48] if kind in ("tensor", "sharding3") else [96] * (1 + is_whole_on_both))
    moment = next(own[0] for name, own in parts.items() if "0.w_0_moment1" in name)
    assert (moment.size == 48) == (kind == "tensor" or kind.startswith("sharding"))
    if kind != case:  # one rank saw the overflow, and both lowered their scales
        assert np.concatenate(parts["loss_scaling_0"]).tolist() == pytest.approx([0.8 * 2**15] * 2)


@pytest.mark.parametrize("case", HYBRID)
def test_kinds_of_parallelism_together_train_like_one_rank(hybrid, case):
    alone, together = hybrid
    losses = [
        np.mean(own) for path in (together / case).glob("*.json") if (own := json.loads(path.read_text()))
    ]
    assert_same(np.mean(losses), np.mean(json.loads((alone / "1-1-1" / "0.json").read_text())))
    assert_same_weights(together / case / "step", alone / "1-1-1" / "step")


def test_a_manual_seed_keeps_the_ranks_dropout_together_and_recompute_changes_nothing(hybrid):
    alone, together = hybrid
    plain, recomputed = (together / case / "step" for case in DROPPING)
    assert_same_weights(recomputed, plain)
    first, second = checkpoints.read(plain, False)[0]["linear_7.b_0"]  # whole on both ranks of its stage
    assert (first == second).all()
    assert not np.allclose(first, checkpoints.read(alone / "1-1-1" / "step", False)[2]["linear_7.b_0"])


def test_what_would_go_wrong_on_two_ranks_is_refused(tmp_path):
    launch(COMMAND, "run", HERE / "refused_job.py", logs=tmp_path)


def test_two_axes_are_refused_on_the_cpu(tmp_path):
    with pytest.raises(AssertionError, match="on the CPU Paddle would use one of them for all"):
        launch(COMMAND, "run", HERE / "parallel_job.py", tmp_path, "tensor", logs=tmp_path, ranks=4)

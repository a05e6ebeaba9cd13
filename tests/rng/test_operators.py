"""The operators that no saved state reaches: served, or named at the save, and found by `doctor`."""

import json

import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx._util.patching import around
from paddle_ucx.backend import random_calls, random_kernels
from paddle_ucx.cli import random_operators
from tests.processes import ROOT, python
from tests.rng.drawing import draws

UNSERVED = {random_kernels.SERVE_VARIABLE: "0"}
CHECK_AS_A_RANK = """
import json, os
os.environ.update(PADDLE_TRAINER_ID="1", PADDLE_TRAINERS_NUM="2")
from paddle_ucx.cli import random_operators
print(json.dumps(random_operators.check("mlu:1")))
"""


def train(action, folder, first_import, env):
    process = python(ROOT / "tests/rng/noisy_job.py", action, folder, first_import, env=env)
    return json.loads(process.stdout), process.stderr


def test_a_resume_on_an_mlu_is_exact_whichever_is_imported_first(plugin_env, tmp_path):
    unbroken, _ = train("run", tmp_path / "saved", "paddle_ucx", plugin_env)
    saving, log = train("save", tmp_path / "saved", "paddle", plugin_env)
    resumed, _ = train("resume", tmp_path / "saved", "paddle_ucx", plugin_env)
    assert saving == unbroken
    assert resumed == unbroken[2:]
    assert "cannot be exact" not in log


@pytest.mark.slow
def test_with_the_mlus_own_kernels_a_resume_is_not_exact_and_the_save_says_so(plugin_env, tmp_path):
    saving, log = train("save", tmp_path / "saved", "paddle", plugin_env | UNSERVED)
    resumed, _ = train("resume", tmp_path / "saved", "paddle", plugin_env | UNSERVED)
    assert resumed != saving[2:]
    assert "cannot be exact: the job has used gaussian (randn, normal), multinomial," in log


def star():
    """A graph in which node 0 has 50 neighbors."""
    return paddle.arange(1, 51), paddle.to_tensor([0, *[50] * 51]), paddle.to_tensor([0])


def weighted_neighbors(size):
    rows, columns, nodes = star()
    return paddle.geometric.weighted_sample_neighbors(rows, columns, paddle.ones([50]), nodes, size)[0]


SAMPLERS = {
    "sample_neighbors": lambda size: paddle.geometric.sample_neighbors(*star(), size)[0],
    "weighted_sample_neighbors": weighted_neighbors,
    "graph_khop_sampler": lambda size: paddle.incubate.graph_khop_sampler(*star(), [size])[2],
    "class_center_sample": lambda size: paddle.nn.functional.class_center_sample(star()[2], 1000, size)[1],
}


@pytest.mark.parametrize("operator", SAMPLERS)
def test_an_operator_that_the_system_seeds_is_named_at_the_save_and_the_load(tmp_path, caplog, operator):
    with ucx.rng.fork():
        first = SAMPLERS[operator](20).tolist()
    assert SAMPLERS[operator](20).tolist() != first
    ucx.rng.save(tmp_path)
    ucx.rng.load(tmp_path)
    assert caplog.text.count(f"cannot be exact: the job has used {operator},") == 2


def test_other_operators_leave_no_notice(tmp_path, caplog):
    draws()
    assert "unrepeatable" not in ucx.rng.save(tmp_path).read_text()
    assert not caplog.text


def test_a_resume_warns_too_and_refuses_if_it_must_be_exact(tmp_path, caplog):
    model = paddle.nn.Linear(2, 2)
    with random_kernels.unrecorded():
        SAMPLERS["sample_neighbors"](3)
        ucx.save(tmp_path / "saved", model)
    expected = paddle.rand([4]).tolist()
    with pytest.raises(ucx.RngError, match=r"has used sample_neighbors.*Leave out reseed=False"):
        ucx.resume(tmp_path / "saved", model, reseed=False)
    ucx.resume(tmp_path / "saved", model)
    assert paddle.rand([4]).tolist() == expected
    assert caplog.text.count("has used sample_neighbors") == 2


@pytest.mark.parametrize(
    ("is_static", "dropout", "is_noted"), [(True, 0.5, True), (True, 0.0, False), (False, 0.5, False)]
)
def test_cudnns_dropout_is_noted_in_a_graph(monkeypatch, is_static, dropout, is_noted):
    # The CPU's kernel stands in for the GPU's, which this build lacks.
    monkeypatch.setattr(paddle._C_ops, "rnn", around(paddle._C_ops.rnn, random_kernels._rnn))
    monkeypatch.setattr(random_kernels, "_kind_of_tensor", lambda _: "gpu")
    layer = paddle.nn.LSTM(4, 4, 2, dropout=dropout)
    forward = paddle.jit.to_static(layer, full_graph=True) if is_static else layer
    for _ in range(2):
        forward(paddle.ones([2, 3, 4]))
    assert any("LSTM" in operator for operator in ucx.rng.capture().unrepeatable) == is_noted


def failed(results):
    return {operator for operator, result in results.items() if not result["ok"]}


def test_doctor_passes_on_the_cpu_and_leaves_no_trace():
    before = ucx.rng.capture()
    results = random_operators.check("cpu")
    assert ucx.rng.capture() == before
    assert results.keys() == random_calls.CALLS.keys()
    assert not failed(results)
    details = {name: result["detail"] for name, result in results.items()}
    assert "lacks" in details.pop("top_p_sampling")
    assert "known not to repeat" in details.pop("class_center_sample")
    assert set(details.values()) == {"a new process repeats its draws"}


def test_doctor_reports_a_second_process_that_fails(monkeypatch):
    monkeypatch.setattr("sys.executable", "false")
    results = random_operators.check("cpu")
    assert failed(results) == results.keys()
    assert "a second process on cpu ended with status 1" in results["uniform"]["detail"]


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        pytest.param({}, set(), marks=pytest.mark.slow, id="served"),
        pytest.param(UNSERVED, {"gaussian", "multinomial", "multinomial of several"}, id="unserved"),
    ],
)
def test_doctor_finds_the_mlus_hidden_generator_unless_it_is_served(plugin_env, env, expected):
    assert failed(json.loads(python("-c", CHECK_AS_A_RANK, env=plugin_env | env).stdout)) == expected

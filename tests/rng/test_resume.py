"""Resuming in new processes: on the CPU, on the emulated MLU, and under launch."""

import json
import shutil
from functools import cache
from pathlib import Path

import paddle
import pytest

import paddle_ucx as ucx
from tests import plugin_device
from tests.processes import launch, python

JOB = Path(__file__).with_name("job.py")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    def run(action, folder, *options, env=None):
        out = tmp_path_factory.mktemp("job")
        if "--axis" in options:
            devices = "0,1" if env else None
            launch(JOB, action, folder, out, *options, logs=out / "logs", devices=devices, env=env)
            return [json.loads((out / f"{rank}.json").read_text()) for rank in (0, 1)]
        python(JOB, action, folder, out, *options, env=env)
        return json.loads((out / "0.json").read_text())

    return run


def assert_resumed(resumed, uninterrupted):
    assert (resumed.get("error"), resumed["warnings"]) == (None, [])
    assert resumed["draws"] == uninterrupted["draws"]


def hardware(device, present):
    return pytest.param(device, marks=pytest.mark.skipif(not present, reason=f"no {device} here"))


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        hardware("gpu:0", paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count()),
        hardware("xpu:0", paddle.is_compiled_with_xpu() and paddle.device.xpu.device_count()),
    ],
)
def test_a_new_process_draws_what_the_old_one_would_have(job, tmp_path, device):
    uninterrupted = job("save", tmp_path, "--device", device)
    assert_resumed(job("load", tmp_path, "--device", device), uninterrupted)
    if device != "cpu":  # where tests/cli runs it
        assert json.loads(python("-m", "paddle_ucx", "doctor", "--json", "--device", device).stdout)["ok"]


@pytest.fixture(scope="module")
def saved_on_mlu(job, tmp_path_factory):
    """By the device, of two: the folder, and what the job drew afterwards."""

    @cache
    def save(device_id):
        folder = tmp_path_factory.mktemp("saved")
        return folder, job("save", folder, "--device", f"mlu:{device_id}", env=plugin_device.with_devices(2))

    return save


@pytest.mark.parametrize(
    ("saved_on", "resumed_on", "visible"),
    [
        (1, 0, 1),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(0, 0, 2), (0, 1, 2), (1, 1, 2), (1, 3, 4)]
        ),
    ],
)
def test_the_stream_follows_the_rank_to_any_device(job, saved_on_mlu, saved_on, resumed_on, visible):
    folder, uninterrupted = saved_on_mlu(saved_on)
    resumed = job("load", folder, "--device", f"mlu:{resumed_on}", env=plugin_device.with_devices(visible))
    assert_resumed(resumed, uninterrupted)


def test_a_state_from_an_mlu_is_refused_on_the_cpu(saved_on_mlu):
    with pytest.raises(ucx.RngError, match="another device kind: mlu, and the current one is cpu"):
        ucx.rng.load(saved_on_mlu(1)[0])


@pytest.mark.slow
def test_a_cpu_job_does_not_need_the_devices_that_its_old_host_had(job, tmp_path, plugin_env):
    uninterrupted = job("save", tmp_path, "--device", "cpu", env=plugin_env)
    assert_resumed(job("load", tmp_path), uninterrupted)


@pytest.fixture(scope="module")
def two_ranks(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, job("save", folder, "--axis", "mp")


def test_two_tensor_parallel_ranks_resume(job, two_ranks):
    folder, uninterrupted = two_ranks
    first, second = (rank["draws"][0] for rank in uninterrupted)
    assert first["model_parallel_rng"] != second["model_parallel_rng"]
    for resumed, expected in zip(
        job("load", folder, "--axis", "mp", "--reseed", 1), uninterrupted, strict=True
    ):
        assert_resumed(resumed, expected)


@pytest.mark.slow
def test_two_ranks_on_the_emulated_mlu_resume(job, tmp_path, plugin_env):
    env = plugin_env | plugin_device.COLLECTIVES
    uninterrupted = job("save", tmp_path, "--axis", "mp", env=env)
    resumed = job("load", tmp_path, "--axis", "mp", "--reseed", 1, env=env)
    assert [rank["device"] for rank in resumed] == ["mlu:0", "mlu:1"]
    for rank in 0, 1:
        assert_resumed(resumed[rank], uninterrupted[rank])


def test_another_world_size_is_refused(two_ranks):
    with pytest.raises(ucx.RngError, match="the world size changed from 2 to 1"):
        ucx.rng.load(two_ranks[0])


@pytest.mark.slow
def test_another_topology_is_refused(job, two_ranks):
    for rank in job("load", two_ranks[0], "--axis", "dp"):
        assert "the topology changed from model 2 to data 2" in rank["error"]


def test_one_ranks_loss_reseeds_all_and_tensor_parallel_ranks_keep_what_they_share(job, two_ranks, tmp_path):
    folder = shutil.copytree(two_ranks[0], tmp_path / "copy")
    (folder / "ucx_rng_1.json").unlink()
    first, second = job("load", folder, "--axis", "mp", "--reseed", 7)
    assert (first["restored"], second["restored"]) == (False, False)
    assert "Another rank could not restore" in first["warnings"][0]
    assert "ucx_rng_1.json: this rank's RNG file is missing" in second["warnings"][0]
    assert first["draws"][0].keys() == second["draws"][0].keys()
    shared = {name for name, drawn in first["draws"][0].items() if drawn == second["draws"][0][name]}
    assert shared == {"python", "numpy", "paddle", "global_seed"}


@pytest.fixture(scope="module")
def reseeded_replicas(job, two_ranks):
    return job("load", two_ranks[0], "--axis", "dp", "--reseed", 7)


def test_replicas_reseed_after_a_change_of_topology_and_share_nothing(reseeded_replicas):
    for rank in reseeded_replicas:
        assert "the topology changed from model 2 to data 2" in rank["warnings"][0]
    first, second = (rank["draws"][0] for rank in reseeded_replicas)
    assert len({str(drawn) for drawn in [*first.values(), *second.values()]}) == 10


@pytest.mark.slow
def test_reseeded_replicas_repeat_in_another_run(job, two_ranks, reseeded_replicas):
    assert job("load", two_ranks[0], "--axis", "dp", "--reseed", 7) == reseeded_replicas


def test_static_graph_fleet_can_capture_and_restore():
    python(
        "-c",
        "import paddle, paddle_ucx as ucx; from paddle.distributed import fleet;"
        "paddle.enable_static(); fleet.init(is_collective=True);"
        "assert ucx.rng.restore(ucx.rng.capture())",
    )

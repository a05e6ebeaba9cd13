import json
import sys
from contextlib import closing
from importlib.metadata import version

import pytest

from paddle_ucx import rng, storage
from paddle_ucx.cli import (
    check_process,
    doctor_ranks,
    installation,
    job_report,
    main,
    outcomes,
    pipeline_checks,
    roundtrips,
)
from tests import plugin_device
from tests.launching import MLU, runs_on
from tests.processes import ROOT, environment, launch, python

DOCTOR = sys.executable, "-m", "paddle_ucx", "doctor"
FAULTY = ROOT / "tests" / "cli" / "faulty_doctor.py"


def only(*checks):
    return [f"--check={check}" for check in checks]


def under_launch(tmp_path, *command, env=None, **options):
    """Run doctor on ranks, and return its report, which the exit status must agree with."""
    scratch, output = tmp_path / "scratch", tmp_path / "report.json"
    scratch.mkdir()
    env = {"TMPDIR": str(scratch), **(env or {})}
    try:
        launch(*command, "--output", output, logs=tmp_path, env=env, **options)
        succeeded = True
    except AssertionError:
        if not output.exists():
            raise
        succeeded = False
    assert not list(scratch.rglob("ucx-doctor*"))
    report = json.loads(output.read_text())
    assert report["ok"] == succeeded
    return report


def details(report, check):
    return {group["ranks"]: group["detail"] for group in report["checks"][check]["groups"]}


@runs_on(MLU)
def test_every_device_makes_the_round_trips(capsys):
    assert main(["doctor", "--json", *only("rng", "load", "save")]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["versions"]["paddle"] == version("paddlepaddle")
    assert list(report["devices"]) == ["cpu", "mlu:0", "mlu:1"]
    for checks in report["devices"].values():
        assert {name: check["ok"] for name, check in checks.items()} == {
            "rng": True,
            "load": True,
            "save": True,
        }
        assert "its own generator" in checks["rng"]["detail"]


def test_a_restore_that_does_nothing_is_found(monkeypatch, capsys):
    monkeypatch.setattr(rng, "load", lambda folder: True)
    assert main(["doctor", *only("rng", "load")]) == 1
    printed = capsys.readouterr().out
    assert "FAILED: AssertionError: the draws after a restore differ" in printed
    assert "load             ok" in printed


@pytest.mark.parametrize(
    ("check", "function", "detail"),
    [("load", "load_into", "load_into left other values"), ("save", "resume", "a resumed tensor differs")],
)
def test_tensors_that_are_not_filled_are_found(monkeypatch, capsys, check, function, detail):
    monkeypatch.setattr(roundtrips, function, lambda *arguments, **options: 0)
    assert main(["doctor", *only(check)]) == 1
    assert detail in capsys.readouterr().out


def test_an_all_reduce_that_adds_nothing_is_found(monkeypatch):
    monkeypatch.setattr(pipeline_checks, "_start", lambda: None)
    monkeypatch.setattr(pipeline_checks.ranks, "world_size", lambda: 2)
    monkeypatch.setattr(pipeline_checks.doctor_workloads, "begin_all_reduce", lambda tensor: lambda: None)
    assert "wrong sum" in outcomes.attempt(pipeline_checks.check_all_reduce)["detail"]


def test_without_paddle_or_the_device_it_cannot_do_its_job(capsys):
    assert "pip install paddlepaddle" in python("-S", "-m", "paddle_ucx", "doctor", status=2).stderr
    assert main(["doctor", "--device", "gpu:99"]) == 2
    assert "Paddle sees no 'gpu:99'" in capsys.readouterr().err
    assert main(["doctor", *only("pipeline")]) == 2
    assert "it needs several ranks" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("checks", "launcher"),
    [
        pytest.param(["rng", "shared_save", "all_reduce", "pipeline", "overlap"], False, id="some"),
        pytest.param([], True, id="all", marks=pytest.mark.slow),
    ],
)
def test_two_ranks_on_the_emulated_mlu(tmp_path, plugin_env, checks, launcher):
    command, env = [*DOCTOR, *only(*checks)], plugin_env | {"CNCL_LOG_LEVEL": "ERROR"}
    report = under_launch(tmp_path, *command, devices="0,1", env=env, launcher=launcher)
    assert report["ok"], report
    assert (len(report["checks"]), report["world_size"], report["backend"]) == (len(checks) or 8, 2, "xccl")
    [system] = report["systems"]["groups"]
    assert (system["ranks"], system["settings"]["CNCL_LOG_LEVEL"]) == ("0-1", "ERROR")
    assert checks or len(report["checks"]["random_operators"]["groups"][0]["operators"]) > 10
    assert {"hidden_percent", "step_ms_early_send"} < report["checks"]["overlap"]["figures"].keys()
    logs = [(tmp_path / f"workerlog.{rank}").read_text() for rank in (0, 1)]
    assert [log.count("pipeline         ranks 0-1 ok") for log in logs] == [1, 0]


@pytest.mark.slow
def test_four_ranks_are_also_tensor_parallel(tmp_path):
    env = plugin_device.with_devices(4)
    report = under_launch(tmp_path, *DOCTOR, *only("pipeline"), devices="0,1,2,3", env=env)
    assert report["ok"], report
    assert "pipe 2 x model 2" in details(report, "pipeline")["0-3"]


@pytest.mark.slow
def test_an_odd_rank_has_no_link_to_measure(tmp_path):
    report = under_launch(tmp_path, *DOCTOR, *only("overlap"), ranks=3)
    assert report["ok"], report
    assert report["checks"]["overlap"]["figures"]["transfer_ms"]["min_rank"] != 2


def test_a_check_that_hangs_with_the_gil_is_reported_with_its_stack(monkeypatch):
    monkeypatch.setattr(check_process, "COMMAND", [sys.executable, FAULTY])
    with closing(check_process.CheckProcess(environment({"IS_FAULTY": "hang"}))) as process:
        assert process.wait_until_ready()["ok"]
        outcome = process.run("rng", ["cpu"], 2)
    assert (outcome["ok"], outcome["detail"]) == (False, "it did not end in 2 s")
    assert outcome["stack"][0].endswith(" hang")


@pytest.mark.slow
def test_faults_are_reported_and_hide_no_other_check(tmp_path):
    checks = only("rng", "save", "shared_save", "all_reduce", "pipeline")
    report = under_launch(tmp_path, FAULTY, "doctor", "--timeout", 15, *checks, launcher=True)
    assert "ended with status -11" in details(report, "rng")["1"]
    assert report["checks"]["rng"]["failed_ranks"] == "1"
    assert report["checks"]["save"]["ok"]
    hang = next(group for group in report["checks"]["shared_save"]["groups"] if group["ranks"] == "1")
    assert hang["detail"] == "it did not end in 15 s"
    assert hang["stack"][0].endswith(" hang")
    assert report["checks"]["all_reduce"]["ok"]
    assert "the losses are" in details(report, "pipeline")["0"]
    assert next(iter(report["failed_on"])) == "1"


@pytest.mark.parametrize("is_given", [False, True])
def test_hosts_may_share_no_folder(tmp_path, monkeypatch, is_given):
    monkeypatch.setattr(storage, "wait_until_visible", lambda path: False)
    monkeypatch.setattr(doctor_ranks, "_check_device", lambda *_: {"device_name": {"ok": False}})
    report = job_report.merge(
        [doctor_ranks.examine([], ["shared_save"], str(tmp_path) if is_given else None, 1)]
    )
    assert (
        report["ok"] == report["checks"]["shared_save"]["groups"][0].get("skipped", False) == (not is_given)
    )
    assert not list(tmp_path.iterdir())


def test_a_report_of_4096_ranks_stays_short_and_keeps_the_odd_one():
    by_rank = [
        {"ok": rank % 2 == 0, "detail": f"fault {rank % 50}" if rank % 2 else "", "figures": {"ms": rank}}
        for rank in range(4096)
    ]
    by_rank[77]["detail"] = "the cause"
    summary = job_report.summarize(by_rank)
    assert len(json.dumps(summary)) < 3000
    assert summary["groups"][0] == {"ranks": "77", "ok": False, "detail": "the cause"}
    assert summary["failed_ranks"].endswith("31 and 2032 more")
    assert summary["figures"]["ms"]["max_rank"] == 4095


def test_settings_hold_no_secrets(monkeypatch):
    secrets = {"NCCL_AUTH_TOKEN": "hush", "FLAGS_dump": "s3://a:hush@b", "HCCL_OPTIONS": "a=1,password=hush"}
    for name, value in (secrets | {"HF_HOME": "hush", "BKCL_TIMEOUT": "9"}).items():
        monkeypatch.setenv(name, value)
    settings = installation.settings()
    assert "hush" not in json.dumps(settings)
    assert (settings["BKCL_TIMEOUT"], settings["NCCL_AUTH_TOKEN"]) == ("9", "(hidden)")

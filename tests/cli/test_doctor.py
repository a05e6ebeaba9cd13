import json
from importlib.metadata import version

from paddle_ucx import rng
from paddle_ucx.cli import main
from tests.processes import python


def test_every_device_makes_both_round_trips(plugin_env):
    report = json.loads(python("-m", "paddle_ucx", "doctor", "--json", env=plugin_env).stdout)
    assert report["versions"]["paddle"] == version("paddlepaddle")
    assert list(report["devices"]) == ["cpu", "mlu:0", "mlu:1"]
    for checks in report["devices"].values():
        assert (checks["rng"]["ok"], checks["load"]["ok"]) == (True, True)
        assert "its own generator" in checks["rng"]["detail"]


def test_a_restore_that_does_nothing_is_found(monkeypatch, capsys):
    monkeypatch.setattr(rng, "load", lambda folder: True)
    assert main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert "FAILED: AssertionError: the draws after a restore differ" in printed
    assert "load  ok" in printed


def test_without_paddle_or_the_device_it_cannot_do_its_job(capsys):
    assert "pip install paddlepaddle" in python("-S", "-m", "paddle_ucx", "doctor", status=2).stderr
    assert main(["doctor", "--device", "gpu:99"]) == 2
    assert "Paddle sees no 'gpu:99'" in capsys.readouterr().err

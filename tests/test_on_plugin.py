"""Runs test files again in a process that has the emulated MLU: Paddle loads plugins only on import."""

import pytest

from tests import plugin_device
from tests.processes import ROOT, launch, python

PYTEST_ON_MLU = """
import sys, paddle, pytest
assert paddle.get_device() == "mlu:0"
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.parametrize(
    "file",
    [
        "checkpoint/test_targets.py",
        "checkpoint/staging_cases.py",
        "training/test_resume.py",
        "training/test_failed_loads.py",
        "training/test_frozen.py",
        "training/card_cases.py",
        "rng/test_snapshot.py",
        "rng/card_cases.py",
        "plugin_device/stream_cases.py",
    ],
)
def test_on_the_emulated_mlu(plugin_env, file):
    done = python("-c", PYTEST_ON_MLU, "-q", "-p", "no:cacheprovider", ROOT / "tests" / file, env=plugin_env)
    assert "skipped" not in done.stdout


def test_collectives_between_two_ranks(plugin_env, tmp_path):
    script = ROOT / "tests" / "plugin_device" / "collectives_rank.py"
    launch(script, logs=tmp_path, devices="0,1", env=plugin_env | plugin_device.COLLECTIVES)
    assert all("all collectives agree" in (tmp_path / f"workerlog.{rank}").read_text() for rank in (0, 1))

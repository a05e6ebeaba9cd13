"""Runs test files again in a process that has the emulated MLU: Paddle loads plugins only on import."""

import pytest

from tests.processes import ROOT, python

PYTEST_ON_MLU = """
import sys, paddle, pytest
assert paddle.get_device() == "mlu:0"
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.parametrize("file", ["checkpoint/test_targets.py", "checkpoint/staging_cases.py"])
def test_on_the_emulated_mlu(plugin_env, file):
    done = python("-c", PYTEST_ON_MLU, "-q", "-p", "no:cacheprovider", ROOT / "tests" / file, env=plugin_env)
    assert "skipped" not in done.stdout

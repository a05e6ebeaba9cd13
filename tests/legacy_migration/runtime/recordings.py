"""What old jobs gave on Paddle 2.6.2, and how to compare with it."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.processes import ROOT

DATA = ROOT / "tests" / "data" / "legacy"
COMMAND = Path(sys.executable).with_name("legacy-migration")
RECORDED = {path.stem: json.loads(path.read_text()) for path in sorted((DATA / "recorded").glob("*.json"))}
SCRIPTS = [path.name.split(".")[0] for path in sorted((DATA / "jobs").glob("*.losses.json"))]


def assert_same(got, expected, where="", tolerance=1e-6):
    if isinstance(expected, float):
        assert got == pytest.approx(expected, abs=tolerance), where
    elif isinstance(expected, dict):
        assert list(got) == list(expected), where
        for key, member in expected.items():
            assert_same(got[key], member, f"{where}.{key}", tolerance)
    elif isinstance(expected, list):
        assert len(got) == len(expected), where
        for index, member in enumerate(expected):
            assert_same(got[index], member, f"{where}[{index}]", tolerance)
    else:
        assert got == expected, where


def printed_losses(output):
    return json.loads(re.findall(r"^\[[-\d].*\]$", output, re.MULTILINE)[-1])


def losses_of(name):
    return json.loads((DATA / "jobs" / f"{name}.losses.json").read_text())

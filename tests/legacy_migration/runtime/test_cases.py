"""Scripts in the style of real repositories, under `run` and after `fix`, against their losses on 2.6.2."""

import json
import runpy
import shutil

import pytest

from tests.launching import runs_on
from tests.legacy_migration.runtime.launches import ONE_RANK
from tests.legacy_migration.runtime.recordings import COMMAND, DATA, assert_same, printed_losses
from tests.processes import launch, python

CASES = DATA / "cases"
ON_ONE_RANK = "attributes", "fresh_program", "hessian", "loose_parameter", "state_dict"
slow = pytest.mark.slow


def expected(name):
    return json.loads((CASES / f"{name}.losses.json").read_text())


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    folder = shutil.copytree(CASES, tmp_path_factory.mktemp("fixed") / "cases")
    python(
        "-m",
        "legacy_migration",
        "fix",
        "--isolated",
        "--select",
        "auto-engine,auto-annotation,static-mode",
        folder,
    )
    return folder


@runs_on(ONE_RANK)
@pytest.mark.parametrize("name", ON_ONE_RANK)
def test_after_install(name, capsys, monkeypatch):
    monkeypatch.syspath_prepend(CASES)
    runpy.run_path(str(CASES / f"{name}_legacy.py"), run_name="__main__")
    assert_same(printed_losses(capsys.readouterr().out), expected(name), tolerance=1e-5)


@pytest.mark.parametrize(
    "name", [name if name == "fresh_program" else pytest.param(name, marks=slow) for name in ON_ONE_RANK]
)
def test_after_fix(fixed, name):
    assert_same(printed_losses(python(fixed / f"{name}_legacy.py").stdout), expected(name), tolerance=1e-5)


@pytest.mark.parametrize("way", ["run", pytest.param("fix", marks=slow)])
@pytest.mark.parametrize("name", ["dp2_own_loss", "pp2_mask"])
def test_on_two_ranks(request, tmp_path, name, way):
    script = f"{name}_legacy.py"
    command = (
        [COMMAND, "run", CASES / script] if way == "run" else [request.getfixturevalue("fixed") / script]
    )
    launch(*command, logs=tmp_path)
    by_rank = [printed_losses((tmp_path / f"workerlog.{rank}").read_text()) for rank in (0, 1)]
    assert_same(by_rank, expected(name) if name == "dp2_own_loss" else [expected(name)] * 2, tolerance=1e-5)

"""PaddleNLP 2.7.2's own auto-parallel Llama, unedited, against its losses on Paddle 2.6.2."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.legacy_migration.runtime.recordings import DATA, assert_same
from tests.processes import ROOT, launch, python

ENVIRONMENT, SCRIPT = ROOT / ".venv" / "paddlenlp2", Path(__file__).with_name("paddlenlp_llama.py")
RECORDED = json.loads((DATA / "llama.json").read_text())


@pytest.fixture(scope="module")
def fixed_script(tmp_path_factory):
    """In a repository that holds the library and the script, as PaddleNLP's does."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(next(ENVIRONMENT.glob("lib/*/site-packages/paddlenlp")), folder / "paddlenlp")
    script = Path(shutil.copy(SCRIPT, folder))
    python("-m", "legacy_migration", "fix", folder, status=1)  # the library has findings that need a person
    assert "auto.shard_tensor" not in (folder / "paddlenlp/transformers/llama/modeling_auto.py").read_text()
    return script


@pytest.fixture(params=["run", pytest.param("fix", marks=pytest.mark.slow)])
def command(request):
    if request.param == "run":
        return ENVIRONMENT / "bin" / "legacy-migration", "run", SCRIPT
    return ENVIRONMENT / "bin" / "python", request.getfixturevalue("fixed_script")


def losses(folder, layout, rank):
    return json.loads((folder / f"{layout}.{rank}.json").read_text())


@pytest.mark.slow
def test_one_rank(tmp_path, command):
    launch(*command, tmp_path, "data", logs=tmp_path, ranks=1)
    assert_same(losses(tmp_path, "data", 0), RECORDED["one_rank"], tolerance=1e-5)


def test_two_ranks_in_each_layout(tmp_path, command):
    launch(*command, tmp_path, "data", "tensor", "pipeline", "sharding", logs=tmp_path)
    for layout in "data", "sharding":
        np.testing.assert_allclose(
            [losses(tmp_path, layout, rank) for rank in (0, 1)], RECORDED["replicas"], atol=1e-5
        )
    # 2.6.2 cannot run these on a CPU.
    for layout, rank in ("tensor", 0), ("tensor", 1), ("pipeline", 1):
        assert_same(losses(tmp_path, layout, rank), RECORDED["one_rank"], tolerance=1e-5)

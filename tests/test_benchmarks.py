"""The loading benchmark's contenders still work. Nothing is timed here."""

import pytest

from tests.benchmarks import contenders
from tests.benchmarks.checkpoints import COLUMN_PARALLEL, ROW_PARALLEL, Checkpoint

SHAPES = {f"{name}.weight": (8, 16) for name in (*COLUMN_PARALLEL, *ROW_PARALLEL, "norm")}


@pytest.mark.parametrize(
    ("name", "options"),
    [("ucx", {}), ("ucx_rank", {}), ("bare_preadv", {"threads": 2, "chunk_mb": 1}), ("safetensors_mmap", {})],
)
def test_a_contender_loads_every_byte(tmp_path, name, options):
    checkpoint = Checkpoint(tmp_path / "checkpoint", SHAPES).write(2)
    contenders.measure(name, options, checkpoint, into=True, cold=True, check=True)


def test_a_contender_that_loads_nothing_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(contenders, "ucx", lambda checkpoint, target: lambda: None)
    checkpoint = Checkpoint(tmp_path / "checkpoint", SHAPES).write(2)
    with pytest.raises(AssertionError, match="q_proj"):
        contenders.measure("ucx", {}, checkpoint, into=True, cold=False, check=True)

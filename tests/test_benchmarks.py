"""The loading benchmark's contenders still work. Nothing is timed here."""

import pytest

from tests.benchmarks import contenders
from tests.benchmarks.checkpoints import COLUMN_PARALLEL, ROW_PARALLEL, Checkpoint
from tests.benchmarks.flex_loading import WEIGHTS, PaddleCheckpoint

SHAPES = {f"{name}.weight": (8, 16) for name in (*COLUMN_PARALLEL, *ROW_PARALLEL, "norm")}


@pytest.mark.parametrize(
    ("name", "options"),
    [("ucx", {}), ("ucx_rank", {}), ("bare_preadv", {"threads": 2, "chunk_mb": 1}), ("safetensors_mmap", {})],
)
def test_a_contender_loads_every_byte(tmp_path, name, options):
    checkpoint = Checkpoint(tmp_path / "checkpoint", SHAPES).write(2)
    contenders.measure(name, options, checkpoint, into=True, cold=True, check=True)


@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [
        ("flex", "dist_load_state_dict", {"safetensors": False, "sharded": True}),
        ("flex_safetensors", "dist_load_state_dict", {"safetensors": True, "sharded": False}),
        ("pdparams", "paddle_load", {"name": WEIGHTS, "return_numpy": True}),
    ],
)
def test_paddles_loader_and_ours_load_every_byte(tmp_path, kind, name, options):
    checkpoint = PaddleCheckpoint(tmp_path / "checkpoint", SHAPES).save(kind)
    for contender in (name, options), ("ucx", {}):
        contenders.measure(*contender, checkpoint, into=True, cold=True, check=True)


def test_a_contender_that_loads_nothing_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(contenders, "ucx", lambda checkpoint, target: lambda: None)
    checkpoint = Checkpoint(tmp_path / "checkpoint", SHAPES).write(2)
    with pytest.raises(AssertionError, match="q_proj"):
        contenders.measure("ucx", {}, checkpoint, into=True, cold=False, check=True)

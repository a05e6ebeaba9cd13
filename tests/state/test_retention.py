"""Which checkpoints rotation may delete."""

import errno
import shutil
from contextlib import closing

import pytest

from paddle_ucx.checkpoint.commit import PendingCheckpoint
from paddle_ucx.state import retention
from tests import faults
from tests.checkpoint.test_history import WEIGHTS, newest, run


def plan(output, step, best=None, has_rolled_back=False):
    lists = retention.plan(
        output / f"checkpoint-{step}", best and output / f"checkpoint-{best}", has_rolled_back
    )
    return [[int(folder.name.removeprefix("checkpoint-")) for folder in folders] for folders in lists[:2]]


def test_rotation_keeps_the_newest_and_the_best_and_takes_incomplete_ones_first(tmp_path):
    run(tmp_path, 1, 2, 3, 4, 5)
    (tmp_path / "checkpoint-4" / WEIGHTS).unlink()
    assert plan(tmp_path, 5, best=1) == [[1, 5], [3, 2, 4]]


def test_rotation_leaves_what_is_not_its_own_or_cannot_be_examined(tmp_path):
    run(tmp_path, 1, 2, 3, 4, 5)
    for name in "checkpoint-best", "checkpoint-1-old", "checkpoint-01", "elsewhere":
        shutil.copytree(tmp_path / "checkpoint-1", tmp_path / name)
    (tmp_path / "checkpoint-0").symlink_to("elsewhere")
    (tmp_path / "checkpoint-2").chmod(0o555)
    (tmp_path / "checkpoint-3" / WEIGHTS).chmod(0o444)
    with faults.failing("open", tmp_path / "checkpoint-4", errno.EIO):
        run(tmp_path, 6)
        assert plan(tmp_path, 6) == [[6], [5, 1]]
    assert newest(tmp_path) == 6


def test_later_checkpoints_are_rotated_only_after_a_rollback(tmp_path):
    run(tmp_path, 1, 5000)
    run(tmp_path, 2)
    assert plan(tmp_path, 2) == [[2], [1]]
    assert plan(tmp_path, 2, has_rolled_back=True) == [[2], [1, 5000]]


@pytest.mark.parametrize(
    ("finite", "kept"),
    [
        ([True, True, False, False], [2, 4]),
        ([True, None, None, False], [1, 2, 3, 4]),
        ([True, False, True, True], [4]),
    ],
)
def test_the_last_finite_checkpoint_stays(tmp_path, finite, kept):
    for step, is_finite in enumerate(finite, 1):
        with closing(PendingCheckpoint(tmp_path / f"checkpoint-{step}")) as transaction:
            (transaction.stage(overwrite=False) / "model_state.pdparams").write_bytes(b".")
            transaction.commit({}, finite=is_finite)
    assert plan(tmp_path, 4)[0] == kept

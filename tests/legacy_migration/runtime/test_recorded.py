"""Old jobs on today's Paddle, against what they gave on 2.6.2."""

import json
import re
import runpy

import paddle
import pytest

from tests.launching import runs_on
from tests.legacy_migration.runtime import old_jobs, running
from tests.legacy_migration.runtime.launches import ONE_RANK, TWO_RANKS
from tests.legacy_migration.runtime.recordings import (
    COMMAND,
    DATA,
    RECORDED,
    SCRIPTS,
    assert_same,
    losses_of,
    printed_losses,
)
from tests.processes import launch, python

ONE_RANK_SCRIPTS = [name for name in SCRIPTS if name != "dp2"]
SAVE_AND_CONTINUE = {
    "at a step's end": ("saving-fleet", "continuing-fleet"),
    "within a step": ("saving_within_a_merged_step-fleet", "continuing_within_a_merged_step-fleet"),
}


def recorded_on(ranks):
    return [name for name, by_rank in RECORDED.items() if len(by_rank) == ranks]


def assert_as_recorded(name, save_to, load_from=DATA / "checkpoints", tolerance=1e-6):
    seen = json.loads(running.run(name, old_jobs.Folders(save_to, load_from)))
    assert_same(seen, RECORDED[name][paddle.distributed.get_rank()], tolerance=tolerance)


@runs_on(ONE_RANK)
@pytest.mark.parametrize("name", ONE_RANK_SCRIPTS)
def test_an_old_script_runs_after_install(name, capsys):
    runpy.run_path(str(DATA / "jobs" / f"{name}_legacy.py"), run_name="__main__")
    assert_same(printed_losses(capsys.readouterr().out), losses_of(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_RANK_SCRIPTS)
def test_an_old_script_runs_under_the_command(name):
    done = python("-m", "legacy_migration", "run", DATA / "jobs" / f"{name}_legacy.py")
    assert_same(printed_losses(done.stdout), losses_of(name))


def test_an_old_script_runs_under_launch(tmp_path):
    workaround = r"# CPU-only workaround for 2 ranks.*?paddle.enable_static\(\)\n"
    text, count = re.subn(workaround, "", (DATA / "jobs" / "dp2_legacy.py").read_text(), flags=re.DOTALL)
    assert count == 1
    (tmp_path / "dp2.py").write_text(text)
    launch(COMMAND, "run", tmp_path / "dp2.py", logs=tmp_path, launcher=True)
    losses = [printed_losses((tmp_path / f"workerlog.{rank}").read_text()) for rank in (0, 1)]
    assert_same(losses, losses_of("dp2"))


@runs_on(ONE_RANK)
@pytest.mark.parametrize("name", recorded_on(1))
def test_a_job_sees_what_it_saw_on_paddle26(tmp_path, name):
    assert_as_recorded(name, tmp_path)


@runs_on(TWO_RANKS)
@pytest.mark.parametrize("name", recorded_on(2))
def test_replicas_see_what_they_saw_on_paddle26(tmp_path, name):
    assert_as_recorded(name, tmp_path)


@runs_on(ONE_RANK)
@pytest.mark.parametrize("moment", SAVE_AND_CONTINUE)
@pytest.mark.parametrize("sample", ["v1", "v2", "v3", pytest.param("new", marks=pytest.mark.slow)])
def test_a_job_continues_from_our_files_as_from_those_of_paddle26(tmp_path, sample, moment):
    saving, continuing = SAVE_AND_CONTINUE[moment]
    if sample == "new":
        assert_as_recorded(saving, tmp_path)
    assert_as_recorded(continuing, tmp_path, tmp_path if sample == "new" else DATA / sample)

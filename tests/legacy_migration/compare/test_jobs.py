"""Jobs on the real Paddle 2.6.2 and on today's."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from legacy_migration.cli import main
from tests.legacy_migration.compare.comparing import (
    JOBS,
    OLD_PYTHON,
    compare,
    compare_text,
    contents,
    run_one_side,
)
from tests.processes import ROOT

ENGINE, DYNAMIC, STATIC = (JOBS / f"{name}_job.py" for name in ("engine", "dynamic", "static"))
slow = pytest.mark.slow


def first_difference(report):
    return tuple(report["difference"][name] for name in ("step", "kind", "field"))


def test_an_engine_job_without_seeds_is_equal_in_all_modes():
    report = compare(ENGINE, "static", "evaluate", status=0)
    assert (report["result"], report["modes"]) == ("equal", {"train": 10, "eval": 2, "predict": 2})
    assert report["whole_job"]
    assert report["notes"] == ["Dropout was off in both runs, since its masks depend on the version."]


@slow
@pytest.mark.parametrize(
    ("features", "steps"),
    [("generator merge", 8), ("merge", 20), ("pipeline", 10), ("own-loop lazy", 6), ("generator static", 8)],
)
def test_each_kind_of_engine_job_is_equal(features, steps):
    assert compare(ENGINE, *features.split(), status=0)["steps"] == steps


def test_the_weights_that_forward_creates_are_copied():
    assert compare(ENGINE, "static", "inner-weights", "evaluate", status=0)["steps"] == 14


def test_another_sample_in_the_generator_loader_is_found_at_its_step():
    report = compare(ENGINE, "generator", "other-sample", status=1)
    assert first_difference(report) == (3, "batch", "input0")
    difference = report["difference"]
    assert difference["where"] == "from [1, 2] on"
    assert difference["new"][0] - difference["old"][0] == pytest.approx(1)
    assert difference["place"].startswith(f"{ENGINE}:")


def test_another_update_on_two_ranks_is_found_in_the_next_loss():
    text = compare_text("--nproc-per-node", 2, ENGINE, "static", "other-rate", status=1)
    assert text.startswith(f"Different at step 2 (train, rank 0, {ENGINE}:")
    assert "loss differs.\n  old: " in text
    assert "Step 1 agrees." in text


@slow
@pytest.mark.parametrize("job", [(ENGINE, "static", "generator"), (DYNAMIC, "endless")])
def test_two_ranks_stop_together_at_the_limit(job):
    report = compare("--nproc-per-node", 2, "--steps", 3, *job, status=0)
    assert (report["steps"], report["whole_job"]) == (3, False)
    assert [rank["end"] for run in report["runs"].values() for rank in run["ranks"]] == ["stopped"] * 4


@slow
def test_the_old_engines_reset_of_the_weights_is_explained_and_can_be_undone():
    report = compare(ENGINE, "evaluate", status=1)
    assert first_difference(report) == (11, "loss", "loss")
    assert "--keep-trained-weights" in report["possible_causes"][0]
    assert compare("--keep-trained-weights", ENGINE, "evaluate", status=0)["steps"] == 14


@slow
def test_a_second_engine_gets_its_own_initial_weights_and_never_the_first_ones_trained_weights():
    assert compare(ENGINE, "static", "second-engine", status=0)["steps"] == 16
    report = compare(ENGINE, "static", "second-engine", "same-names", status=1)
    assert first_difference(report) == (11, "loss", "loss")
    assert "two Engines' models shared the weights" in report["possible_causes"][0]


@slow
def test_a_job_with_dist_to_static_is_equal():
    assert compare(JOBS / "dist_model_job.py", status=0)["modes"] == {"train": 3}


def test_both_runs_resume_from_the_users_checkpoint_and_neither_changes_it(project, tmp_path):
    run_one_side(tmp_path / "earlier", ENGINE, "resume", python=OLD_PYTHON, writable=[str(project)])
    before = contents(project)
    compare("--output", tmp_path / "kept", ENGINE, "resume", status=0)
    assert contents(project) == before
    for side in "old", "new":
        written = Path(f"{tmp_path}/kept/{side}/files/written{project}/output/last_dist0.pdparams")
        assert written.read_bytes() != (project / "output" / written.name).read_bytes()


def test_a_dynamic_job_is_equal_with_its_random_buffer_copies_and_workers():
    report = compare(DYNAMIC, "workers", "uniform-weight", status=0)
    assert report["modes"] == {"train": 6, "eval": 3}
    assert "would initialize 'linear_0.w_0' from another distribution" in report["notes"][0]
    assert "'Net.features' were copied" in report["notes"][1]


def test_a_changed_call_in_a_dynamic_job_is_found_at_its_step():
    assert first_difference(compare(DYNAMIC, "uniform", status=1)) == (4, "batch", "model input[0]")


@slow
def test_a_buffer_from_a_changed_call_is_not_copied():
    report = compare(DYNAMIC, "uniform-buffer", status=1)
    assert first_difference(report) == (1, "loss", "loss")
    assert report["possible_causes"][0] == "The job computes other values for the buffers 'Net.features'."


@slow
def test_a_model_under_to_static_is_equal():
    assert compare(DYNAMIC, "to-static", status=0)["steps"] == 9


def test_a_crash_is_inconclusive_and_its_message_stays_in_the_log():
    text = compare_text(DYNAMIC, "crash", "extra-weight", status=2)
    assert text.startswith("Inconclusive. No difference was found in 3 steps (3 train), but:")
    assert re.search(r"The new run failed at .*dynamic_job.py:\d+ after 3 steps, with ValueError\.", text)
    assert "'embedding_0.w_0' could not be matched" in text
    assert "hunter2" not in text
    assert "hunter2" in Path(text.split()[-1]).read_text()


@slow
def test_a_run_that_ends_early_differs():
    assert first_difference(compare(DYNAMIC, "quit", status=1))[:2] == (4, "steps")


@slow
def test_nan_in_both_runs_proves_nothing():
    assert compare(DYNAMIC, "nan", status=2)["problems"][0].startswith("From step 5 on both runs give NaN")


def test_the_loss_of_a_static_job_is_compared_although_it_is_not_fetched(project):
    report = compare(STATIC, "other-rate", status=1)
    assert first_difference(report) == (2, "loss", "loss")
    assert report["problems"] == []
    assert contents(project) == {}


@slow
def test_a_static_job_is_equal():
    assert compare(STATIC, status=0)["steps"] == 3


def test_a_fixed_job_is_compared_with_its_old_folder(project, tmp_path):
    shutil.copy(ROOT / "docs" / "examples" / "old_job.py", "job.py")
    shutil.copytree(project, tmp_path / "before")
    main(["fix", "job.py"])
    assert "--old-script or --old-folder" in compare("job.py", status=2)["error"]["remedy"]
    report = compare("--old-folder", tmp_path / "before", "--plain", "--steps", 5, "job.py", status=0)
    assert (report["steps"], report["whole_job"]) == (5, False)


@slow
def test_the_shards_of_the_old_ranks_become_one_weight():
    def weight(rank):
        return json.loads(re.findall(r"^weight (.*)", Path(rank["log"]).read_text(), re.MULTILINE)[0])

    runs = compare("--nproc-per-node", 2, JOBS / "sharded_job.py", status=2)["runs"]
    whole = np.concatenate([weight(rank) for rank in reversed(runs["old"]["ranks"])], axis=1)
    assert [weight(rank) for rank in runs["new"]["ranks"]] == [whole.tolist()] * 2

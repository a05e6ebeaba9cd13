"""Old jobs on the emulated MLU, whose streams are late."""

import json

import pytest

from tests.legacy.test_recorded import DATA, HERE, RECORDED, assert_same, losses_of, printed_losses
from tests.processes import python

LATE = "import paddle; from tests import plugin_device; plugin_device.set_delay(1)"
RUN = "-c", f"{LATE}; from legacy_migration.cli import main; main()", "run"
JOBS = """transformer-new continuing_within_a_merged_step-fleet pipeline_of_one_stage-new recomputed-fleet
    prediction_alone-fleet fixed_loss_scale-fleet overflows_at_o1-fleet overflows_at_o2-fleet"""
CASES = """transformer-o1-float16 transformer-o2-float16 transformer-o2-bfloat16
    master_gradients o2_continues_exactly o2_trains_on_loaded_weights o2_continues_from_float32
    o2_continues_from_two_six operators_on_the_cpu_are_named updates_on_the_cpu_are_refused"""


def test_an_old_script(plugin_env):
    done = python(*RUN, DATA / "jobs" / "gen_run_tanh_legacy.py", env=plugin_env)
    assert "CustomDevice: mlu" in done.stderr
    assert_same(printed_losses(done.stdout), losses_of("gen_run_tanh"))


@pytest.fixture(scope="module")
def results(tmp_path_factory, plugin_env):
    folder = tmp_path_factory.mktemp("results")
    python(*RUN, HERE / "old_jobs.py", folder, DATA / "checkpoints", *JOBS.split(), env=plugin_env)
    return folder


@pytest.mark.parametrize("name", JOBS.split())
def test_a_job_sees_what_it_saw_on_two_six(results, name):
    # The recording's CPU only scaled the loss, and the card has its weights in float16.
    tolerance = 1e-3 if "o2" in name else 1e-6
    assert_same([json.loads((results / f"{name}.0.json").read_text())], RECORDED[name], tolerance=tolerance)


def test_half_precision_and_operators_that_the_card_lacks(tmp_path, plugin_env):
    env = plugin_env | {"FLAGS_new_executor_micro_batching": "False"}
    python(*RUN, HERE / "card_job.py", tmp_path, *CASES.split(), env=env)
    assert {path.name for path in tmp_path.iterdir()} >= set(CASES.split())

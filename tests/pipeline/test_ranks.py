"""Runs the cases on ranks that launch starts, on gloo and on the emulated MLU."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

from tests import plugin_device
from tests.pipeline import resizing_job
from tests.processes import launch, python

ANYWHERE = """transformer transformer_without_early_send head_of_another_class weight_tied_across_ranks
    awkward_values frozen_first_stages hooks main_grad delayed_loss_scaling stock_split_linears
    overlapped_protocol recompute_with_dropout evaluation whole_batches_and_each_loss fleet_hooks_and_files
    order_of_send_and_weight_gradients"""
ON_CARDS = """recompute_interval amp_with_a_scaler half_precision_gradients half_precision_updates
    half_precision_in_overlapped_passes amp_casts_only_what_the_model_computes scaler_without_float16
    saving_for_one_process delayed_streams"""
FAILURES = "refusals_on_all_ranks bad_data_stops_all_ranks failing_stage different_calls absent_rank"


class Job(NamedTuple):
    ranks: int
    cases: str
    degrees: dict[str, int] = {}  # noqa: RUF012
    on_cards: bool = False


JOBS = {
    "2x2-data": Job(
        4,
        "transformer slow_stages evaluation data_parallel_overlap dead_rank",
        {"pp_degree": 2, "dp_degree": 2},
    ),
    "2-mlu": Job(2, f"{ANYWHERE} {ON_CARDS} dead_rank", on_cards=True),
    "2": Job(2, f"{ANYWHERE} layers_keep_their_modes nothing_outlives_its_micro_batch failure_in_a_transfer"),
    "3": Job(3, f"transformer overlapped_protocol evaluation layers_keep_their_modes {FAILURES}"),
    "4": Job(4, "transformer weight_tied_across_ranks order_of_send_and_weight_gradients dead_rank"),
    "3-mlu": Job(3, "delayed_streams", on_cards=True),
    "2x2-tensor": Job(4, "tensor_parallel", {"pp_degree": 2, "mp_degree": 2}),
    "2x2-tensor-mlu": Job(4, "tensor_parallel sequence_parallel", {"pp_degree": 2, "mp_degree": 2}, True),
    "2x2-sharding": Job(4, "sharding", {"pp_degree": 2, "sharding_degree": 2}),
}


@pytest.fixture(scope="module")
def started(request, tmp_path_factory, plugin_env):
    """Two jobs at a time, since the first one mostly sleeps."""

    def run(job, folder):
        cards = {"EMULATED_CARDS": str(job.ranks)} | plugin_env | plugin_device.COLLECTIVES
        where = {"devices": ",".join(map(str, range(job.ranks))), "env": cards} if job.on_cards else {}
        arguments = folder, json.dumps(job.degrees), *job.cases.split()
        launch(Path(__file__).with_name("job.py"), *arguments, logs=folder / "logs", ranks=job.ranks, **where)

    selected = {
        item.callspec.params["job"] for item in request.session.items if item.module is request.module
    }
    folders = {name: tmp_path_factory.mktemp("job") for name in JOBS if name in selected}
    with ThreadPoolExecutor(2) as pool:
        yield {name: (folder, pool.submit(run, JOBS[name], folder)) for name, folder in folders.items()}


@pytest.mark.parametrize(
    ("job", "case"), [(name, case) for name, job in JOBS.items() for case in job.cases.split()]
)
def test_case(started, job, case):
    folder, ended = started[job]
    failure = ended.exception()
    assert all((folder / f"{case}.{rank}").exists() for rank in range(JOBS[job].ranks)), failure
    if case == JOBS[job].cases.split()[-1]:
        assert failure is None


@pytest.mark.parametrize("job", ["2-mlu"])
def test_what_two_cards_saved_resumes_on_one(started, job, plugin_env):
    folder, ended = started[job]
    ended.result()
    python(resizing_job.__file__, folder, "resume", "tied_across_ranks", env=plugin_env)
    resizing_job.assert_resumed_alike(folder, "tied_across_ranks", 1)

"""What two ranks of DualPipeV saved, on four ranks and in one process."""

from pathlib import Path

import paddle
import pytest

from tests.launching import runs_on
from tests.pipeline import resizing_job
from tests.pipeline.jobs import TWO_MLUS
from tests.pipeline.resizing_job import MODELS, adamw, clear_and_resume, recorded, state_of
from tests.processes import launch, python
from tests.samples import assert_same

SCRIPT = Path(resizing_job.__file__)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("resizing")
    launch(SCRIPT, path, "save", logs=path / "logs2", launcher=True)
    return path


@pytest.fixture(scope="module", params=[pytest.param(4, marks=pytest.mark.slow), 1])
def ranks(request, folder):
    if request.param == 1:
        python(SCRIPT, folder, "resume")
    else:
        launch(SCRIPT, folder, "resume", logs=folder / "logs4", ranks=request.param)
    return request.param


@pytest.mark.parametrize("model", MODELS)
def test_it_resumes_with_equal_state_and_continues_alike(folder, ranks, model):
    resizing_job.assert_resumed_alike(folder, model, ranks)


def test_it_resumes_in_a_model_that_is_no_pipeline(folder):
    model = paddle.nn.Sequential(*(description.build_layer() for description in MODELS["untied"]))
    clear_and_resume(folder / "untied", model, optimizer := adamw(model))
    assert_same(state_of(dict(enumerate(model)), optimizer), recorded(folder, "untied.saved", 2))


@pytest.mark.slow
@runs_on(TWO_MLUS)
def test_what_two_devices_saved_resumes_on_one(tmp_path):
    resizing_job.run(tmp_path, "save", "tied_across_ranks")
    paddle.distributed.barrier()
    if paddle.distributed.get_rank() == 0:
        python(SCRIPT, tmp_path, "resume", "tied_across_ranks")
        resizing_job.assert_resumed_alike(tmp_path, "tied_across_ranks", 1)

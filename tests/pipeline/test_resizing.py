"""What two ranks of DualPipeV saved, on four ranks and in one process."""

from pathlib import Path

import paddle
import pytest

from tests.pipeline import resizing_job
from tests.pipeline.resizing_job import MODELS, adamw, noted, resume_anew, state_of
from tests.processes import launch, python
from tests.samples import assert_same

SCRIPT = Path(resizing_job.__file__)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("resizing")
    launch(SCRIPT, made, "save", logs=made / "logs2")
    return made


@pytest.fixture(scope="module", params=[4, 1])
def ranks(request, folder):
    if request.param == 1:
        python(SCRIPT, folder, "resume")
    else:
        launch(SCRIPT, folder, "resume", logs=folder / "logs4", ranks=request.param)
    return request.param


@pytest.mark.parametrize("model", MODELS)
def test_it_resumes_with_equal_state_and_trains_on_alike(folder, ranks, model):
    resizing_job.assert_resumed_alike(folder, model, ranks)


def test_it_resumes_in_a_model_that_is_no_pipeline(folder):
    model = paddle.nn.Sequential(*(one.build_layer() for one in MODELS["untied"]))
    resume_anew(folder / "untied", model, optimizer := adamw(model))
    assert_same(state_of(dict(enumerate(model)), optimizer), noted(folder, "untied.saved", 2))

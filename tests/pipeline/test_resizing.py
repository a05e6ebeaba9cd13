"""What two ranks of DualPipeV saved, on four ranks and in one process."""

from pathlib import Path

import numpy as np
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
    saved = noted(folder, f"{model}.saved", 2)
    slots = {key.partition("/")[2] for key in saved}
    assert slots == {"", "moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc"}
    assert_same(noted(folder, f"{model}.saved", ranks), saved)

    later, expected = (noted(folder, f"{model}.later", size) for size in (ranks, 2))
    assert later.keys() == expected.keys()
    for key, array in expected.items():  # the sums are in another order
        np.testing.assert_allclose(later[key], array, 0, 1e-5 * abs(array).max() + 1e-9, err_msg=key)


def test_it_resumes_in_a_model_that_is_no_pipeline(folder):
    model = paddle.nn.Sequential(*(one.build_layer() for one in MODELS["untied"]))
    resume_anew(folder / "untied", model, optimizer := adamw(model))
    assert_same(state_of(dict(enumerate(model)), optimizer), noted(folder, "untied.saved", 2))

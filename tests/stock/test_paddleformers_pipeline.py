"""PaddleFormers' Llama in its Trainer on our DualPipeV, on gloo."""

from pathlib import Path

import pytest
from paddleformers.transformers import LlamaForCausalLM

from tests.processes import launch
from tests.stock import llama_job, pipelines
from tests.stock.pipelines import result
from tests.trainers.runs import Samples

CASES = ["resumes_with_dropout", "refuses_a_model_that_is_not_folded"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("llama")
    launch(Path(llama_job.__file__), made, "without_dropout", *CASES, logs=made / "logs")
    return made


def test_it_trains_and_evaluates_as_one_process_does(folder, tmp_path):
    model = pipelines.with_known_weights(LlamaForCausalLM(llama_job.config(0.0)))
    alone = pipelines.trainer(model, pipelines.arguments(tmp_path), Samples(16), pipelines.InOrder)
    alone.evaluate()
    alone.train()
    pipelines.assert_trained_alike(result(folder, "without_dropout"), folder / "without_dropout", alone)


@pytest.mark.parametrize("case", CASES)
def test_case(folder, case):
    assert result(folder, case) is None

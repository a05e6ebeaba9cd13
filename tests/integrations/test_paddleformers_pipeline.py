"""PaddleFormers' Llama in its Trainer on our DualPipeV, on gloo."""

import pytest
from paddleformers.transformers import LlamaForCausalLM

import paddle_ucx as ucx
from tests.integrations import llama_job, pipelines
from tests.integrations.runs import Samples
from tests.launching import Job, runs_on
from tests.processes import launch

GLOO = Job(2, pipelines.start_fleet, llama_job.PIPELINE, name="gloo")


@runs_on(GLOO)
def test_it_resumes_with_its_pending_microbatches(tmp_path):
    pipelines.assert_resumes(llama_job.build, tmp_path, [2])


@runs_on(GLOO)
def test_a_model_that_is_not_v_shaped_is_refused(tmp_path):
    with pytest.raises(ucx.PipelineError, match="not V-shaped"):
        pipelines.train(llama_job.build(tmp_path, v_shaped=False))


@pytest.mark.slow
def test_it_trains_and_evaluates_as_one_process_does(tmp_path):
    launch(llama_job.__file__, tmp_path, case := "without_dropout", logs=tmp_path / "logs")
    model = pipelines.with_known_weights(LlamaForCausalLM(llama_job.config(0.0)))
    one_process = pipelines.trainer(
        model, pipelines.arguments(tmp_path / "one"), Samples(16), pipelines.InOrder
    )
    one_process.evaluate()
    one_process.train()
    pipelines.assert_trained_alike(pipelines.result(tmp_path, case), tmp_path / case, one_process)

"""One of two ranks on which PaddleFormers' Llama trains as a pipeline.

Usage: llama_job.py FOLDER CASE...
"""

import sys
from functools import partial, partialmethod
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddleformers.trainer import Trainer, set_seed
from paddleformers.transformers import LlamaConfig, LlamaForCausalLMPipe

import paddle_ucx as ucx
from paddle_ucx.pipeline.runtime import DualPipeV
from tests.stock import pipelines
from tests.stock.pipelines import InOrder, assert_resumes, train
from tests.trainers.runs import SHAPE, Samples

PIPELINE = {"pipeline_model_parallel_size": 2, "use_dualpipev": True}


class Causal(Samples):
    """The plain model makes this mask itself, and the pipeline model does not."""

    def __getitem__(self, index):
        return super().__getitem__(index) | {"attention_mask": np.tri(8, dtype="float32")[None]}


# A step and three odd batches an epoch, which wait in the trainer for the next epoch's.
UNEVEN = partial(Causal, 14, "global")


def config(dropout):
    return LlamaConfig(**SHAPE | {"num_hidden_layers": 4}, attention_dropout=dropout, use_cache=False)


def build(name, *, dropout=0.2, folded=True, data=UNEVEN, kind=Trainer, seed=7, **more):
    ucx.rng.restore(fresh_state)
    paddle.utils.unique_name.switch()
    args = pipelines.arguments(folder / name, **PIPELINE | more)
    set_seed(seed)
    # Of PaddleFormers' models only DeepSeek-V3, which needs CUDA, passes the option on by itself.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PipelineLayer, "__init__", partialmethod(PipelineLayer.__init__, use_dualpipev=folded))
        model = LlamaForCausalLMPipe(config(dropout))
    return pipelines.trainer(model, args, data(), kind)


def without_dropout():
    trainer = build("without_dropout", dropout=0.0, data=partial(Causal, 16), kind=InOrder)
    pipelines.with_known_weights(trainer.model)
    ucx.attach(trainer).evaluate()
    assert type(trainer.model_wrapped) is DualPipeV
    return train(trainer).logged


def resumes_with_dropout():
    assert_resumes(build, "dropout", [2])


def refuses_a_model_that_is_not_folded():
    with pytest.raises(ucx.PipelineError, match="not cut for it"):
        train(build("refused", folded=False))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    ucx.pipeline.prepare()
    pipelines.arguments(folder, **PIPELINE)  # it starts fleet
    set_seed(7)
    fresh_state = ucx.rng.capture()
    pipelines.run_cases(globals(), folder, sys.argv[2:])

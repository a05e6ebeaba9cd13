"""One of two ranks on which PaddleFormers' Llama trains as a pipeline.

Usage: llama_job.py FOLDER CASE...
"""

from functools import partial, partialmethod

import pytest
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddleformers.trainer import Trainer, set_seed
from paddleformers.transformers import LlamaConfig, LlamaForCausalLMPipe

import paddle_ucx as ucx
from paddle_ucx.pipeline.runtime.model import DualPipeV
from tests.integrations import pipelines
from tests.integrations.pipelines import InOrder, train
from tests.integrations.runs import SHAPE, Causal

PIPELINE = {"pipeline_model_parallel_size": 2, "use_dualpipev": True}


# An epoch has a step and three more micro-batches, which carry over to the next.
UNEVEN = partial(Causal, 14, "global")


def config(dropout):
    return LlamaConfig(**SHAPE | {"num_hidden_layers": 4}, attention_dropout=dropout, use_cache=False)


def build(output, *, dropout=0.2, v_shaped=True, data=UNEVEN, kind=Trainer, seed=7, **more):
    pipelines.as_in_a_new_process()
    args = pipelines.arguments(output, **PIPELINE | more)
    set_seed(seed)
    # Of PaddleFormers' models only DeepSeek-V3, which needs CUDA, passes the option on by itself.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            PipelineLayer, "__init__", partialmethod(PipelineLayer.__init__, use_dualpipev=v_shaped)
        )
        model = LlamaForCausalLMPipe(config(dropout))
    return pipelines.trainer(model, args, data(), kind)


def without_dropout(output):
    trainer = build(output, dropout=0.0, data=partial(Causal, 16), kind=InOrder)
    pipelines.with_known_weights(trainer.model)
    ucx.attach(trainer).evaluate()
    assert type(trainer.model_wrapped) is DualPipeV
    return train(trainer).logged


if __name__ == "__main__":
    pipelines.start_fleet(**PIPELINE)
    pipelines.run_cases(globals())

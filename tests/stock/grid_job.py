"""One of four emulated cards on which PaddleNLP's GPT trains, beside a second kind of parallelism.

Usage: grid_job.py FOLDER CASE...
"""

import sys
from functools import partial
from pathlib import Path

import paddle
import pytest
from paddle.distributed.fleet.base import topology
from paddle.distributed.parallel import parallel_helper
from paddlenlp.trainer import Trainer, set_seed
from paddlenlp.transformers import GPTForCausalLMPipe

import paddle_ucx as ucx
from paddle_ucx.pipeline import step
from tests.pipeline import card_gaps
from tests.samples import assert_same
from tests.stock import gpt_job, pipelines
from tests.stock.pipelines import Padded, after, train
from tests.training.jobs import weights

HALF = {"fp16_opt_level": "O2", "amp_master_grad": True, "amp_custom_black_list": card_gaps.IN_FLOAT32}
REPLICAS = {"gradient_accumulation_steps": 2, "per_device_eval_batch_size": 4}
TENSOR = {"tensor_parallel_degree": 2, "sequence_parallel": True}
CASES = {
    # Clipping would hide a wrong mean over the replicas.
    "data_parallel": REPLICAS | {"max_grad_norm": 0},
    "sharding_in_bfloat16": REPLICAS | HALF | {"sharding": "stage1", "bf16": True},
    "sequence_parallel_in_float16": TENSOR | HALF | {"fp16": True, "scale_loss": 256},
}


class InOrder(Trainer):
    """The replicas share out the batches of one process's step."""

    def _get_train_sampler(self):
        place = {"num_replicas": self.args.dataset_world_size, "rank": self.args.dataset_rank}
        return paddle.io.DistributedBatchSampler(self.train_dataset, 2, **place)


def start_anew(options):
    """As a new job would. Starting four ranks takes longer than a case."""
    topology._HYBRID_PARALLEL_GROUP = None
    step._runner.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parallel_helper, "_is_parallel_ctx_initialized", lambda: False)
        pipelines.arguments(folder, **options)
    set_seed(7)
    return ucx.rng.capture()


def trains_and_resumes(name):
    def build(output):
        ucx.rng.restore(fresh_state)
        paddle.utils.unique_name.switch()
        args = pipelines.arguments(folder / output, **options)
        split = {name: getattr(args, name) for name in TENSOR}
        split |= {"seq_length": 8, "tensor_parallel_output": False}
        model = GPTForCausalLMPipe(gpt_job.config(0.0, use_dualpipev=True, **split))
        return pipelines.trainer(model, args, Padded(16), InOrder)

    # The emulated card's fallback for zeroing a gradient leaves it on the host.
    options = gpt_job.PIPELINE | CASES[name] | {"release_grads": True}
    fresh_state = start_anew(options)
    whole = build(name)
    pipelines.with_known_weights(whole.model)
    train(whole)
    again = train(build(f"{name}-again"), folder / name / "checkpoint-2")
    assert again.logged == after(2, whole.logged)
    assert_same(again.model.state_dict(), weights(whole.model))
    return whole.logged


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    card_gaps.fill()
    cases = {name: partial(trains_and_resumes, name) for name in CASES}
    pipelines.run_cases(cases, folder, sys.argv[2:])

"""One of four emulated MLUs on which PaddleNLP's GPT trains, beside a second kind of parallelism.

Usage: grid_job.py FOLDER CASE...
"""

from functools import partial

import paddle
import pytest
from paddle.distributed.fleet.base import topology
from paddle.distributed.parallel import parallel_helper
from paddlenlp.trainer import Trainer
from paddlenlp.transformers import GPTForCausalLMPipe

from paddle_ucx.pipeline.runtime.executor import forget_shared_executor
from tests.integrations import gpt_job, pipelines
from tests.integrations.pipelines import Padded, after, train
from tests.pipeline import emulator_support
from tests.samples import assert_same
from tests.state.jobs import weights

HALF = {"fp16_opt_level": "O2", "amp_master_grad": True}
REPLICAS = {"gradient_accumulation_steps": 2, "per_device_eval_batch_size": 4}
TENSOR = {"tensor_parallel_degree": 2, "sequence_parallel": True}
CASES = {
    # Clipping would hide a wrong mean over the replicas.
    "data_parallel": REPLICAS | {"max_grad_norm": 0},
    "sharding_in_bfloat16": REPLICAS | HALF | {"sharding": "stage1", "bf16": True},
    "sequence_parallel_in_float16": TENSOR | HALF | {"fp16": True, "scale_loss": 256},
}


class InOrder(Trainer):
    """A trainer whose replicas split the batches of one process's step."""

    def _get_train_sampler(self):
        replica = {"num_replicas": self.args.dataset_world_size, "rank": self.args.dataset_rank}
        return paddle.io.DistributedBatchSampler(self.train_dataset, 2, **replica)


def start_anew(options):
    """As a new job would. Starting four ranks takes longer than a case."""
    topology._HYBRID_PARALLEL_GROUP = None
    forget_shared_executor()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parallel_helper, "_is_parallel_ctx_initialized", lambda: False)
        pipelines.start_fleet(**options)


def trains_and_resumes(name, folder):
    def build(output):
        pipelines.as_in_a_new_process()
        args = pipelines.arguments(output, **options)
        split = {name: getattr(args, name) for name in TENSOR}
        split |= {"seq_length": 8, "tensor_parallel_output": False}
        model = GPTForCausalLMPipe(gpt_job.config(0.0, use_dualpipev=True, **split))
        return pipelines.trainer(model, args, Padded(16), InOrder)

    options = gpt_job.PIPELINE | CASES[name]
    start_anew(options)
    uninterrupted = build(folder)
    pipelines.with_known_weights(uninterrupted.model)
    train(uninterrupted)
    again = train(build(folder / "again"), folder / "checkpoint-2")
    assert again.logged == after(2, uninterrupted.logged)
    assert_same(again.model.state_dict(), weights(uninterrupted.model))
    return uninterrupted.logged


if __name__ == "__main__":
    emulator_support.enable_device_features()
    pipelines.run_cases({name: partial(trains_and_resumes, name) for name in CASES})

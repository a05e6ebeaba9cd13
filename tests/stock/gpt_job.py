"""One of two ranks on which PaddleNLP's GPT trains. Starting takes longer than a run, so a launch has many.

Usage: gpt_job.py FOLDER CASE...
"""

import json
import logging.handlers
import os
import signal
import sys
from functools import partial
from pathlib import Path

import paddle
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LocalSharedLayerDesc, PipelineParallel
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import Trainer, set_seed
from paddlenlp.transformers import GPTConfig, GPTForCausalLMPipe

import paddle_ucx as ucx
from paddle_ucx.pipeline.runtime import DualPipeV
from tests import gloo_gaps
from tests.pipeline import comparing, models
from tests.stock import pipelines
from tests.stock.pipelines import InOrder, Padded, assert_resumes, train
from tests.training.jobs import flip_bit

SHAPE = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4}
SHAPE |= {"num_attention_heads": 2, "max_position_embeddings": 16}
PIPELINE = {"pipeline_parallel_degree": 2, "pipeline_parallel_config": "use_dualpipev"}
# A step and three odd batches an epoch, which wait in the trainer for the next epoch's.
UNEVEN = partial(Padded, 14, "global")
KILLED_IN_STEP = 4


def config(dropout, **more):
    return GPTConfig(**SHAPE, hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout, **more)


def build(name, *, dropout=0.2, folded=True, data=UNEVEN, kind=Trainer, seed=7, lora=False, **arguments):
    ucx.rng.restore(fresh_state)  # the tracker's streams, as a new process has them
    paddle.utils.unique_name.switch()
    args = pipelines.arguments(folder / name, **PIPELINE | arguments)
    set_seed(7 if lora else seed)  # an adapter's checkpoint has no base weights
    model = GPTForCausalLMPipe(config(dropout, use_dualpipev=folded))
    if lora:
        paddle.seed(seed)
        model = with_lora(model)
    return pipelines.trainer(model, args, data(), kind)


def with_lora(model):
    return LoRAModel(model, LoRAConfig(target_modules=[".*linear1"], r=2, lora_dropout=0.2, dtype="float32"))


def without_dropout(name="without_dropout", **arguments):
    trainer = build(name, dropout=0.0, data=partial(Padded, 16), kind=InOrder, **arguments)
    pipelines.with_known_weights(trainer.model)
    ucx.attach(trainer).evaluate()
    assert type(trainer.model_wrapped) is DualPipeV
    assert train(trainer).model_wrapped.processed_steps == trainer.args.max_steps
    ucx.save(folder / name / "saved", trainer.model_wrapped, trainer.optimizer)
    return trainer.logged


def delayed_scaling_and_recompute():
    options = {"pipeline_parallel_config": "use_dualpipev enable_delay_scale_loss", "recompute": True}
    with comparing.with_setting("delay_scale_loss", True):
        return without_dropout("delayed_scaling_and_recompute", **options)


def uninterrupted():
    trainer = train(build("uninterrupted"))
    trainer.model_wrapped.accumulate_steps, batch = 1, paddle.to_tensor(UNEVEN().tokens[:2])
    first, second = (trainer.model_wrapped.forward_backward_pipeline([batch, batch]) for _ in range(2))
    assert first != second, "dropout is off"
    return trainer.logged


def killed():
    paddle.distributed.all_gather_object(processes := [], os.getpid())
    trainer = build("interrupted")

    def kill_both(*_):
        if trainer.state.global_step + 1 == KILLED_IN_STEP and trainer.model.training:
            for process in processes:
                os.kill(process, signal.SIGKILL)

    if rank == 1:  # in its second stage, with messages under way
        trainer.model._model_chunks[1].run_function[0].register_forward_post_hook(kill_both)
    train(trainer)


def resumed():
    return train(build("interrupted", seed=8), True).logged


def resumes_within_an_epoch():
    assert_resumes(build, "steps", [3], save_steps=3, max_steps=5, data=partial(Padded, 22, "global"))


def resumes_after_an_epoch():
    assert_resumes(build, "epochs", [1, 2], save_strategy="epoch", evaluation_strategy="no", max_steps=3)


def resumes_from_pickles():
    assert_resumes(build, "pickles", [2], unified_checkpoint=False, max_steps=3)


def resumes_with_lora():
    assert_resumes(build, "lora", [2], lora=True, max_steps=3)


def delivers_its_adapter():
    trainer = build("adapter", max_steps=2)
    pipelines.with_known_weights(trainer.model)
    trainer = train(pipelines.trainer(with_lora(trainer.model), trainer.args, UNEVEN(), Trainer))
    trainer.save_model(str(folder / "adapter" / "final"))
    for key, weight in trainer.model.model.state_dict().items():
        if key.endswith("norm1.bias"):  # frozen, and on both ranks
            weight.set_value(paddle.ones_like(weight))
    trainer.save_model(str(folder / "adapter" / "changed"))
    ucx.save(folder / "adapter" / "saved", trainer.model_wrapped)


def resumes_under_1f1b():
    gloo_gaps.fill()
    with comparing.with_setting("use_dualpipev", False):
        assert_resumes(build, "1f1b", [2], PipelineParallel, folded=False, pipeline_parallel_config="")


def frozen_layer_stays_in_eval_mode():
    """The trainer calls `train` before each step, so a model overrides it to keep a layer frozen."""
    trainer, seen = build("frozen", max_steps=3), set()
    model = trainer.model
    frozen, other = (chunk.run_function[0] for chunk in model._model_chunks)

    def train_but_frozen():
        type(model).train(model)
        frozen.eval()

    def note(layer, _):
        seen.add((layer is frozen, paddle.is_grad_enabled(), layer.training))

    model.train = train_but_frozen
    for layer in frozen, other:
        layer.register_forward_pre_hook(note)
    train(trainer)
    assert seen == {(True, True, False), (False, True, True), (True, False, False), (False, False, False)}


def unusable_waiting_batches():
    logging.getLogger("paddle_ucx").addHandler(log := logging.handlers.BufferingHandler(100))
    checkpoint = folder / "unusable" / "checkpoint-2"
    train(build("unusable", max_steps=2))
    train(build("smaller", max_steps=3, per_device_train_batch_size=1, evaluation_strategy="no"), checkpoint)
    assert any("cannot be used, and are dropped" in record.getMessage() for record in log.buffer)
    paddle.distributed.barrier()
    if rank == 0:
        file = checkpoint / "ucx_batches_0.safetensors"
        flip_bit(file, 8 * file.stat().st_size - 64)
    with pytest.raises(ucx.CheckpointError, match=r"ucx_batches_0\.safetensors.*checksum"):
        train(build("damaged"), checkpoint)


def options():
    trace = folder / "trace.json"
    with comparing.with_setting("use_dualpipev", False):  # the model's config is enough
        ucx.attach(build("options", max_steps=1), dualpipev={"trace": trace}).train()
    assert rank or json.loads(trace.read_text())
    trainer = ucx.attach(build("options"), dualpipev=False)
    trainer.create_optimizer_and_scheduler(1)
    assert type(trainer._wrap_model(trainer.model)).__name__ == "DualPipeVParallel"


class OwnWrapping(Trainer):
    def _wrap_model(self, model, training=True):
        return PipelineParallel(model, comparing.grid(), fleet.fleet._user_defined_strategy)


def refusals():
    with pytest.raises(ucx.PipelineError, match=r"not cut for it.*Set use_dualpipev in the model's config"):
        train(build("refused", folded=False))
    with pytest.raises(ucx.PipelineError, match="dualpipev: rank 0 has True and rank 1 has False"):
        ucx.attach(build("refused"), dualpipev=rank == 0).evaluate()
    with pytest.raises(
        ucx.PipelineError, match="OwnWrapping: it has wrapped the model as a PipelineParallel"
    ):
        train(build("refused", kind=OwnWrapping))


class OwnHead(paddle.nn.Layer):
    def __init__(self, table):
        super().__init__()
        self.table, self.bias = table, self.create_parameter([models.WORDS])


def unprepared_shared_layer():
    """GPT needs no preparing on a card. A shared layer with a forward_func does."""
    tied = partial(LocalSharedLayerDesc, "words", shared_weight_attr="table")
    descriptions = [tied(models.Embedding), *models.transformer(4)[1:-1], tied(OwnHead, models.logits)]
    with pytest.raises(ucx.PipelineError, match=r"optimizer may not see it.*Call ucx\.pipeline\.prepare"):
        ucx.pipeline.distributed_model(comparing.folded(descriptions, models.word_loss))


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), paddle.distributed.get_rank()
    if paddle.get_device() == "cpu":
        ucx.pipeline.prepare()
    pipelines.arguments(folder, **PIPELINE)  # it starts fleet
    set_seed(7)
    fresh_state = ucx.rng.capture()
    pipelines.run_cases(globals(), folder, sys.argv[2:])

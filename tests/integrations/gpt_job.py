"""One of two ranks on which PaddleNLP's GPT trains, for the tests that compare it with another process.

Usage: gpt_job.py FOLDER CASE...
"""

import os
import signal
from functools import partial

import paddle
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import Trainer, set_seed
from paddlenlp.transformers import GPTConfig, GPTForCausalLMPipe

import paddle_ucx as ucx
from paddle_ucx.pipeline.runtime.model import DualPipeV
from tests.integrations import pipelines
from tests.integrations.pipelines import InOrder, Padded, train
from tests.pipeline import comparing

SHAPE = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4}
SHAPE |= {"num_attention_heads": 2, "max_position_embeddings": 16}
PIPELINE = {"pipeline_parallel_degree": 2, "pipeline_parallel_config": "use_dualpipev"}
# An epoch has a step and three more micro-batches, which carry over to the next.
UNEVEN = partial(Padded, 14, "global")
KILLED_IN_STEP = 4


def config(dropout, **more):
    return GPTConfig(**SHAPE, hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout, **more)


def build(output, *, dropout=0.2, v_shaped=True, data=UNEVEN, kind=Trainer, seed=7, lora=False, **arguments):
    pipelines.as_in_a_new_process()
    args = pipelines.arguments(output, **PIPELINE | arguments)
    set_seed(7 if lora else seed)  # an adapter's checkpoint has no base weights
    model = GPTForCausalLMPipe(config(dropout, use_dualpipev=v_shaped))
    if lora:
        paddle.seed(seed)
        model = with_lora(model)
    return pipelines.trainer(model, args, data(), kind)


def with_lora(model):
    return LoRAModel(model, LoRAConfig(target_modules=[".*linear1"], r=2, lora_dropout=0.2, dtype="float32"))


def without_dropout(output, **arguments):
    trainer = build(output, dropout=0.0, data=partial(Padded, 16), kind=InOrder, **arguments)
    pipelines.with_known_weights(trainer.model)
    ucx.attach(trainer).evaluate()
    assert type(trainer.model_wrapped) is DualPipeV
    assert train(trainer).model_wrapped.processed_steps == trainer.args.max_steps
    ucx.save(output / "saved", trainer.model_wrapped, trainer.optimizer)
    return trainer.logged


def delayed_scaling_and_recompute(output):
    options = {"pipeline_parallel_config": "use_dualpipev enable_delay_scale_loss", "recompute": True}
    with comparing.pp_config("delay_scale_loss", True):
        return without_dropout(output, **options)


def adapter(output):
    trainer = build(output, max_steps=2, evaluation_strategy="no")
    pipelines.with_known_weights(trainer.model)
    trainer = train(pipelines.trainer(with_lora(trainer.model), trainer.args, UNEVEN(), Trainer))
    trainer.save_model(str(output / "final"))
    for key, weight in trainer.model.model.state_dict().items():
        if key.endswith("norm1.bias"):  # frozen, and on both ranks
            weight.set_value(paddle.ones_like(weight))
    trainer.save_model(str(output / "changed"))
    ucx.save(output / "saved", trainer.model_wrapped)


def uninterrupted(output):
    trainer = train(build(output))
    trainer.model_wrapped.accumulate_steps, batch = 1, paddle.to_tensor(UNEVEN().tokens[:2])
    first, second = (trainer.model_wrapped.forward_backward_pipeline([batch, batch]) for _ in range(2))
    assert first != second, "dropout is off"
    return trainer.logged


def killed(output):
    paddle.distributed.all_gather_object(processes := [], os.getpid())
    trainer = build(output)

    def kill_both(*_):
        if trainer.state.global_step + 1 == KILLED_IN_STEP and trainer.model.training:
            for process in processes:
                os.kill(process, signal.SIGKILL)

    if paddle.distributed.get_rank() == 1:  # in its second stage, with messages under way
        trainer.model._model_chunks[1].run_function[0].register_forward_post_hook(kill_both)
    train(trainer)


def resumed(output):
    return train(build(output.with_name("killed"), seed=8), True).logged


if __name__ == "__main__":
    pipelines.start_fleet(**PIPELINE)
    pipelines.run_cases(globals())

"""PaddleNLP 2.7.2's auto-parallel Llama, tiny, driven as that release's users drove it.

It runs on Paddle 2.6.2 too. Its arguments are a folder for each rank's losses, and keys of LAYOUTS.
"""

import json
import sys
import zlib  # noqa: F401 (loaded after Paddle 2.6.2, it crashes)
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle
from paddle.distributed.fleet import auto
from paddlenlp.trainer import PdArgumentParser, TrainingArguments
from paddlenlp.transformers import LlamaConfig
from paddlenlp.transformers.llama.modeling_auto import LlamaForCausalLMAuto

from tests.legacy_migration.runtime.old_models import cluster
from tests.legacy_migration.runtime.running import enable_paddle26_on_cpu

WORDS, LENGTH, BATCH, STEPS = 32, 6, 4, 4
LAYOUTS = {
    "data": "",
    "tensor": "--tensor_parallel_degree 2",
    "pipeline": "--pipeline_parallel_degree 2 --gradient_accumulation_steps 2 --recompute 1",
    "sharding": "--sharding stage1 --gradient_accumulation_steps 2 --recompute 1",
}


@dataclass
class Options(TrainingArguments):
    parallel_mode: str = "auto"
    pipeline_schedule_mode: str = "1F1B"
    sr: int = 0
    refined_ops_patterns: str = None


class Texts(paddle.io.Dataset):
    def __len__(self):
        return BATCH * STEPS

    def __getitem__(self, index):
        return {"text": np.random.RandomState(index).randint(WORDS, size=LENGTH + 1)}


def collate(samples):
    tokens = np.stack([sample["text"] for sample in samples])
    return {"tokens": tokens[:, :-1].copy(), "labels": tokens[:, 1:].copy()}


def build_model(options):
    config = LlamaConfig(
        vocab_size=WORDS,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        seq_length=LENGTH,
        max_position_embeddings=LENGTH,
        tensor_parallel_degree=options.tensor_parallel_degree,
    )
    model = LlamaForCausalLMAuto(config)
    for layer in model.sublayers():
        if hasattr(layer, "enable_recompute"):
            layer.enable_recompute = options.recompute
    return model


def set_weights(engine, model):
    """The same on both versions and in every layout."""
    held = engine.main_program.state_dict("param")
    for seed, parameter in enumerate(model.parameters()):
        if parameter.name in held:
            values = np.random.RandomState(seed).randn(*parameter.shape).astype("float32") * 0.3
            for axis, size in enumerate(held[parameter.name].shape()):
                if size < values.shape[axis]:
                    values = np.split(values, 2, axis)[paddle.distributed.get_rank() % 2]
            engine.main_program.set_state_dict({parameter.name: values})


def train(folder, layout):
    (options,) = PdArgumentParser(Options).parse_args_into_dataclasses(
        ["--output_dir", folder, "--device", "cpu", *LAYOUTS[layout].split()]
    )
    if paddle.__version__ == "2.6.2":
        enable_paddle26_on_cpu(paddle.distributed.get_world_size())
    model = build_model(options)
    schedule = paddle.optimizer.lr.LinearWarmup(0.02, 2, 0.01, 0.02)
    optimizer = paddle.optimizer.AdamW(
        schedule, epsilon=1e-4, parameters=model.parameters(), grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0)
    )
    engine = auto.Engine(
        model, lambda loss, logits: loss, optimizer, cluster=cluster(), strategy=options.strategy
    )
    specs = [paddle.static.InputSpec([BATCH, LENGTH], "int64", name) for name in ("input_ids", "labels")]
    engine.prepare(specs, mode="train")
    set_weights(engine, model)
    losses = []
    for batch in engine.dataloader(Texts(), BATCH, collate_fn=collate, mode="train"):
        engine.enable_job_schedule_profiler = False
        runs = [engine.run(micro_batch, mode="train") for micro_batch in engine._validate_batch(batch)]
        engine.optimizer._learning_rate.step()
        losses += [float(np.mean([logs["loss"] for logs in runs]))] if "loss" in runs[0] else []
    engine.save(f"{folder}/{layout}")
    Path(folder, f"{layout}.{paddle.distributed.get_rank()}.json").write_text(json.dumps(losses))


if __name__ == "__main__":
    for name in sys.argv[2:]:
        with paddle.utils.unique_name.guard():
            train(sys.argv[1], name)

"""A language model with tied embeddings, annotated as PaddleFleetX's GPT was, on meshes with several axes.

A case is `STAGES-REPLICAS-SHARDS-OPTION...`. As a script, with FOLDER and CASE, it trains the reference.
"""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet import auto

import legacy_migration
from tests.legacy_migration.runtime.cpu_collectives import gradients_in_two_dtypes
from tests.legacy_migration.runtime.old_models import (
    LENGTH,
    WIDTH,
    Rows,
    adamw,
    fixed,
    float16,
    linear,
    strategy,
)

WORDS, BATCH = 12, 8


class Block(nn.Layer):
    def __init__(self, seed, mesh, dropout):
        super().__init__()
        self.mesh, self.norm, self.dropout = mesh, nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.mixed, self.out = linear(seed, WIDTH, 3 * WIDTH), linear(seed + 1, WIDTH, WIDTH)
        self.up, self.down = linear(seed + 2, WIDTH, 16), linear(seed + 3, 16, WIDTH)

    def forward(self, x):
        for layer in self.mixed, self.up:
            auto.shard_tensor(layer.weight, self.mesh, [None, "model"])
        for layer in self.out, self.down:
            auto.shard_tensor(layer.weight, self.mesh, ["model", None])
        heads = self.mixed(self.norm(x)).reshape([0, 0, 2, 3 * WIDTH // 2]).transpose([0, 2, 1, 3])
        query, key, value = heads.split(3, axis=-1)
        weights = nn.functional.softmax(paddle.matmul(query, key, transpose_y=True))
        attended = paddle.matmul(self.dropout(weights), value)
        x = x + self.out(attended.transpose([0, 2, 1, 3]).reshape([0, 0, WIDTH]))
        return x + self.dropout(self.down(nn.functional.gelu(self.up(x))))


class Gpt(nn.Layer):
    def __init__(self, meshes, options):
        super().__init__()
        self.first, self.last = meshes[0], meshes[-1]
        self.words = nn.Embedding(WORDS, WIDTH, weight_attr=fixed(0, WORDS, WIDTH))
        self.annotates_input, dropout = "bare_input" not in options, 0.3 * ("dropout" in options)
        self.blocks = nn.LayerList([Block(1, self.first, dropout), Block(5, self.last, dropout)])

    def forward(self, words):
        if self.annotates_input:
            auto.shard_tensor(words, self.first, ["data", None])
        auto.shard_tensor(self.words.weight, self.first, ["model", None])
        x = self.words(words)
        for block in self.blocks:
            x = auto.shard_op(auto.recompute(block), block.mesh)(x)
        head = auto.shard_op(paddle.matmul, self.last, [["data", None, None], ["model", None], None])
        return head(x, self.words.weight, transpose_y=True)


def engine_of(stages, replicas, shards, options):
    grid = np.arange(stages * replicas * shards).reshape(stages, replicas, shards)
    if "model_first" in options:
        meshes = [auto.ProcessMesh(stage.T.tolist(), dim_names=["model", "data"]) for stage in grid]
    else:
        meshes = [auto.ProcessMesh(stage.tolist(), dim_names=["data", "model"]) for stage in grid]
    fields = {"pipeline": {"accumulate_steps": 2}} if stages > 1 else {"gradient_merge": {"k_steps": 2}}
    sections = {
        "amp": {"amp": float16(level="o2")},
        "recompute": {"recompute": {}},
        **{f"sharding{n}": {"sharding": {"stage": n, "degree": replicas}} for n in (1, 2, 3)},
    }
    for option in options:
        fields |= sections.get(option, {})
    if "dropout" in options:
        paddle.seed(paddle.distributed.get_rank())
        auto.parallel_manual_seed(1)
    model = Gpt(meshes, options)
    return auto.Engine(
        model, nn.CrossEntropyLoss(), adamw(model), strategy=strategy(**fields), new_executor=False
    )


def train_and_save(case, folder):
    """Returns the evaluation losses, which only the last stage has."""
    parts = case.split("-")
    with paddle.utils.unique_name.guard():
        engine = engine_of(*map(int, parts[:3]), parts[3:])
    words = np.random.RandomState(0).randint(WORDS, size=(3 * BATCH, LENGTH + 1))
    rows = Rows(words[:, :-1], words[:, 1:, None])
    loader = engine.dataloader_from_generator(rows, batch_size=BATCH, mode="eval")
    with gradients_in_two_dtypes():
        engine.fit(rows, batch_size=BATCH, verbose=0)
    losses = [np.mean(logs["loss"]).item() for _ in loader if "loss" in (logs := engine.run(mode="eval"))]
    engine.save(folder / "step")
    return losses


if __name__ == "__main__":
    legacy_migration.install()
    folder, case = Path(*sys.argv[1:]), sys.argv[2]
    (folder / "losses.json").write_text(json.dumps(train_and_save(case, folder)))

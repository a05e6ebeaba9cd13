"""A step of the Engine against a step of the same job ported by hand to dist.to_static."""

import argparse
import time
from statistics import median

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

from legacy_migration.runtime import Engine
from paddle_ucx.console import print_table
from tests.legacy.old_models import WIDTH, Mlp, Rows, strategy

BATCH, STEPS = 16, 60


def encoder():
    return nn.Sequential(nn.Linear(WIDTH, 128), nn.TransformerEncoderLayer(128, 4, 512, 0), nn.Linear(128, 2))


MODELS = {"tiny MLP": (Mlp, []), "transformer layer": (encoder, [32])}


def parts(build):
    paddle.seed(0)
    model = build()
    return model, nn.MSELoss(), paddle.optimizer.AdamW(1e-3, parameters=model.parameters())


def port(build, data, merged):
    model, loss, _ = parts(build)
    model = dist.shard_layer(model, dist.ProcessMesh([0], dim_names=["x"]))
    optimizer = paddle.optimizer.AdamW(1e-3, parameters=model.parameters())
    merging = dist.Strategy({"gradient_merge": {"enable": merged > 1, "k_steps": merged}})
    loader = paddle.io.DataLoader(data, batch_size=BATCH, drop_last=True)
    step = dist.to_static(model, loader, loss, optimizer, merging)
    step.train()
    return lambda: [np.ravel(step(x, y))[-1] for x, y in loader][-1]


def engine(build, merged, new_executor):
    merging = strategy(gradient_merge={"k_steps": merged})
    return Engine(*parts(build), strategy=merging, new_executor=new_executor)


def run_loop(build, data, merged):
    made = engine(build, merged, False)
    loader = made.dataloader_from_generator(data, batch_size=BATCH, mode="train")
    return lambda: [made.run(batch)["loss"] for batch in loader][-1]


def fit(build, data, merged):
    made = engine(build, merged, True)
    return lambda: made.fit(data, batch_size=BATCH, verbose=0).history["loss"][-1]


def compare(*setting):
    with paddle.static.scope_guard(paddle.static.Scope()):  # for the port
        return timed(*setting)


def timed(build, positions, merged, repeats):
    random = np.random.default_rng(0)
    data = Rows(
        *(random.standard_normal((BATCH * STEPS, *positions, size), "float32") for size in (WIDTH, 2))
    )
    epochs, times = [make(build, data, merged) for make in (port, run_loop, fit)], [[], [], []]
    first = [float(epoch()) for epoch in epochs]
    assert np.allclose(first, first[0], rtol=1e-2), f"the losses differ: {first}"
    for _ in range(repeats):
        for epoch, own in zip(epochs, times, strict=True):
            started = time.perf_counter()
            epoch()
            own.append(1000 * (time.perf_counter() - started) / STEPS)
    by_hand, *ours = map(median, times)
    return f"{by_hand:.2f} ms", *(f"{one / by_hand:.2f}x" for one in ours)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args().repeats
    rows = [
        (name, str(merged), *compare(*model, merged, repeats))
        for name, model in MODELS.items()
        for merged in (1, 4)
    ]
    print_table([("model", "merged steps", "the port's step", "generator and run", "fit"), *rows])

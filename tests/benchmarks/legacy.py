"""A step of the Engine against a step of the same job ported by hand to dist.to_static."""

import argparse
import time
from statistics import median

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

from legacy_migration.runtime import Engine
from paddle_ucx._util.console import print_table
from tests.legacy_migration.runtime.old_models import WIDTH, Mlp, Rows, strategy

BATCH, STEPS = 16, 60


def encoder():
    return nn.Sequential(nn.Linear(WIDTH, 128), nn.TransformerEncoderLayer(128, 4, 512, 0), nn.Linear(128, 2))


MODELS = {"tiny MLP": (Mlp, []), "transformer layer": (encoder, [32])}


def parts(build):
    paddle.seed(0)
    model = build()
    return model, nn.MSELoss(), paddle.optimizer.AdamW(1e-3, parameters=model.parameters())


def port(build, data, k_steps):
    model, loss, _ = parts(build)
    model = dist.shard_layer(model, dist.ProcessMesh([0], dim_names=["x"]))
    optimizer = paddle.optimizer.AdamW(1e-3, parameters=model.parameters())
    merging = dist.Strategy({"gradient_merge": {"enable": k_steps > 1, "k_steps": k_steps}})
    loader = paddle.io.DataLoader(data, batch_size=BATCH, drop_last=True)
    step = dist.to_static(model, loader, loss, optimizer, merging)
    step.train()
    return lambda: [np.ravel(step(x, y))[-1] for x, y in loader][-1]


def engine(build, k_steps, new_executor):
    merging = strategy(gradient_merge={"k_steps": k_steps})
    return Engine(*parts(build), strategy=merging, new_executor=new_executor)


def run_loop(build, data, k_steps):
    stand_in = engine(build, k_steps, False)
    loader = stand_in.dataloader_from_generator(data, batch_size=BATCH, mode="train")
    return lambda: [stand_in.run(batch)["loss"] for batch in loader][-1]


def fit(build, data, k_steps):
    stand_in = engine(build, k_steps, True)
    return lambda: stand_in.fit(data, batch_size=BATCH, verbose=0).history["loss"][-1]


def compare(*setting):
    with paddle.static.scope_guard(paddle.static.Scope()):  # for the port
        return timed(*setting)


def timed(build, positions, k_steps, repeats):
    random = np.random.default_rng(0)
    data = Rows(
        *(random.standard_normal((BATCH * STEPS, *positions, size), "float32") for size in (WIDTH, 2))
    )
    epochs, times = [make(build, data, k_steps) for make in (port, run_loop, fit)], [[], [], []]
    first = [float(epoch()) for epoch in epochs]
    assert np.allclose(first, first[0], rtol=1e-2), f"the losses differ: {first}"
    for _ in range(repeats):
        for epoch, samples in zip(epochs, times, strict=True):
            started = time.perf_counter()
            epoch()
            samples.append(1000 * (time.perf_counter() - started) / STEPS)
    by_hand, *ours = map(median, times)
    return f"{by_hand:.2f} ms", *(f"{step_ms / by_hand:.2f}x" for step_ms in ours)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args().repeats
    rows = [
        (name, str(k_steps), *compare(*model, k_steps, repeats))
        for name, model in MODELS.items()
        for k_steps in (1, 4)
    ]
    print_table([("model", "accumulation steps", "the port's step", "generator and run", "fit"), *rows])

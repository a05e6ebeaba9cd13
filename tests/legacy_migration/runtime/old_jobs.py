"""Jobs as they were written for Paddle 2.6.2, on which record.py runs them. Each returns what it saw.

A job's name is that of its recording in tests/data.
"""

import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet import auto

from tests.legacy_migration.runtime.old_models import (
    WIDTH,
    Mlp,
    Rows,
    Stream,
    adamw,
    cluster,
    fixed,
    float16,
    half_engine,
    mlp_engine,
    overflowing,
    points,
    sentences,
    strategy,
    transformer_engine,
)

FLAG = "FLAGS_new_executor_micro_batching"
JOBS = {}


class OldJob(NamedTuple):
    function: Callable
    executor: str
    ranks: int


class Folders(NamedTuple):
    """The argument of the jobs that save or load."""

    save_to: Path
    load_from: Path


def job(executors=("fleet", "new"), ranks=1):
    def register(function):
        for executor in executors:
            JOBS[f"{function.__name__}-{executor}"] = OldJob(function, executor, ranks)
        return function

    return register


class Record(paddle.callbacks.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, step, logs=None):
        self.seen.append({"index": step, **logs})

    def on_eval_end(self, logs=None):
        self.seen.append(dict(logs))


def fitted(engine, data, **options):
    record = Record()
    history = engine.fit(data, callbacks=[record], verbose=0, **options)
    return {"batches": record.seen, "history": history.history}


def losses(engine, loader, mode="train"):
    return [engine.run(batch, mode=mode)["loss"] for batch in loader]


def generator(engine, data, mode="train", **options):
    return engine.dataloader_from_generator(data, mode=mode, **{"batch_size": 4, **options})


def trained(model, optimizer):
    engine = auto.Engine(model, nn.MSELoss(), optimizer, cluster=cluster())
    return losses(engine, generator(engine, points(16)))


@job()
def transformer():
    engine = transformer_engine()
    # On 2.6.2, preparing a mode after training resets the weights.
    engine.dataloader(sentences(8), batch_size=4, sample_split=2, mode="train")
    engine.dataloader(sentences(8), batch_size=4, sample_split=2, mode="eval")
    seen = fitted(engine, sentences(18), train_sample_split=2, batch_size=4, epochs=2)
    return seen, engine.evaluate(sentences(12), 2, batch_size=4, steps=2, verbose=0)


@job()
def validation():
    engine = mlp_engine()
    for mode in "train", "eval":
        engine.dataloader(points(8), batch_size=4, mode=mode)
    return fitted(engine, points(8), batch_size=4, epochs=4, valid_data=points(12), valid_freq=2)


@job()
def merged_transformer():
    """With the fleet executor, an epoch ends in the middle of gradient accumulation."""
    engine = transformer_engine(gradient_merge={"k_steps": 3})
    return fitted(engine, sentences(16), train_sample_split=2, batch_size=6, epochs=3)


@job(["fleet"])
def merged_sums_with_momentum_and_a_scheduler_stepped_at_each_run():
    model, schedule = Mlp(), paddle.optimizer.lr.ExponentialDecay(0.05, 0.8)
    optimizer = paddle.optimizer.Momentum(schedule, parameters=model.parameters())
    merging = strategy(gradient_merge={"k_steps": 2, "avg": False})
    engine = auto.Engine(model, nn.MSELoss(), optimizer, cluster=cluster(), strategy=merging)
    return [(engine.run(batch)["loss"], schedule.step())[0] for batch in generator(engine, points(16))]


@job(["fleet"])
def evaluation_within_a_merged_step():
    engine = mlp_engine(gradient_merge={"k_steps": 2})
    loaders = {mode: generator(engine, points(6), mode) for mode in ("train", "eval")}
    return [
        losses(engine, loaders[mode], mode) for mode in ("eval", "train", "eval", "eval", "train", "eval")
    ]


@job()
def evaluation_alone():
    return mlp_engine(Mlp(nn.Dropout(0.5))).evaluate(points(14), batch_size=4, verbose=0)


@job()
def prediction_alone():
    engine = auto.Engine(Mlp(lambda x: nn.functional.dropout(x, 0.5)), cluster=cluster())
    return engine.predict(points(14), batch_size=4, steps=2, verbose=0)


@job(["fleet"])
def batch_norm():
    engine = mlp_engine(Mlp(nn.BatchNorm1D(12)))
    loaders = {mode: generator(engine, points(12), mode) for mode in ("train", "eval")}
    return [losses(engine, loaders[mode], mode) for mode in ("train", "eval", "train")]


@job()
def steps_per_epoch():
    engine = mlp_engine()
    seen = fitted(engine, points(24), batch_size=4, epochs=2, steps_per_epoch=2)
    return seen, len(engine.dataloader(points(24), batch_size=4, steps_per_epoch=2))


@job(["fleet"])
def end_of_the_data():
    seen, engine = [], mlp_engine()
    for data, epochs in (points(10), 1), (Stream(points(10)), 2):
        loader = generator(engine, data, steps_per_epoch=5)
        for _ in range(epochs):
            try:
                seen += ([batch, engine.run(batch)["loss"]] for batch in loader)
            except paddle.base.core.EOFException:
                seen.append(f"ended after {loader._cur_step} of {loader._steps}")
                loader._inner_dataloader.reset()
    return seen


@job(["fleet"])
def own_collate_function():
    engine = mlp_engine()
    loader = generator(
        engine, points(16), collate_fn=lambda rows: [2 * np.stack(field) for field in zip(*rows, strict=True)]
    )
    return [losses(engine, loader), losses(engine, loader)]


@job(["new"])
def prepared_and_fed_by_hand():
    def noted(hidden):
        auto.fetch(hidden.mean(), "activity")
        return hidden

    model = Mlp(noted)
    engine, data = mlp_engine(model), points(3, 4)
    specs = [paddle.static.InputSpec([4, size], "float32", name) for size, name in ((WIDTH, "x"), (2, "y"))]
    engine.prepare(*specs, mode="train")
    fetched = [model.second.bias.name]
    return [engine.run({"x": x}, feed={"y": y}, fetch_list=fetched) for x, y in Stream(data)]


@job(["new"])
def seed():
    engine = mlp_engine(seed=7)
    loader = engine.dataloader(points(16), batch_size=4, shuffle=True, mode="train")
    return np.random.rand(), random.random(), losses(engine, loader), losses(engine, loader)


@job(["fleet"])
def removed_flags():
    paddle.set_flags({"FLAGS_fleet_executor_with_standalone": True, "FLAGS_check_nan_inf_level": 1})
    return paddle.get_flags("FLAGS_check_nan_inf_level")


@job(["fleet"])
def recomputed():
    engine = mlp_engine(Mlp(lambda x: auto.recompute(nn.functional.silu)(x * 2)), recompute={})
    return losses(engine, generator(engine, points(12)))


@job(["new"])
def pipeline_of_one_stage():
    model = Mlp()
    staged = strategy(pipeline={"accumulate_steps": 2, "schedule_mode": "FThenB"})
    engine = auto.Engine(model, nn.MSELoss(), adamw(model), cluster=cluster(), strategy=staged)
    return fitted(engine, points(16), batch_size=4)


@job(["fleet"])
def own_regularizers():
    model = Mlp()
    model.first.weight.regularizer, model.second.weight.regularizer = map(
        paddle.regularizer.L2Decay, (0.5, 0.0)
    )
    return trained(model, paddle.optimizer.Momentum(0.05, parameters=model.parameters(), weight_decay=0.2))


@job(["fleet"])
def rmsprop_with_clipping_by_value():
    model, clip = Mlp(), nn.ClipGradByValue(0.05)
    return trained(model, paddle.optimizer.RMSProp(0.01, parameters=model.parameters(), grad_clip=clip))


@job(["fleet"])
def static_mode_and_an_optimizer_without_parameters():
    paddle.enable_static()
    return trained(Mlp(), paddle.optimizer.Adam(0.01))


@job(["fleet"])
def loss_with_a_parameter():
    class Weighted(nn.Layer):
        def __init__(self):
            super().__init__()
            self.weight = self.create_parameter([2], fixed(3, 2))

        def forward(self, outputs, targets):
            return nn.functional.mse_loss(outputs * self.weight, targets)

    engine = mlp_engine(loss=Weighted())
    return losses(engine, generator(engine, points(16)))


@job(["fleet"])
def tensors_as_results():
    engine = mlp_engine(return_numpy=False)
    return list(map(np.array, losses(engine, generator(engine, points(12)))))


@job(["new"])
def batches_of_other_sizes():
    engine = mlp_engine()
    loaders = [engine.dataloader(points(11), size, drop_last=False, mode="train") for size in (4, 5)]
    return [losses(engine, loader) for loader in loaders]


@job(["new"])
def scheduler_stepped_by_epoch():
    model, record = Mlp(), Record()
    optimizer = paddle.optimizer.SGD(
        paddle.optimizer.lr.ExponentialDecay(0.05, 0.5), parameters=model.parameters()
    )
    callbacks = [paddle.callbacks.LRScheduler(by_step=False, by_epoch=True), record]
    engine = auto.Engine(model, nn.MSELoss(), optimizer, cluster=cluster())
    engine.fit(points(8), batch_size=4, epochs=3, callbacks=callbacks, verbose=0)
    return record.seen


def _with_overflows(level, **fields):
    """The losses, and the scale after each run."""
    model, scaling = Mlp(), float16(level=level, incr_every_n_steps=2, decr_every_n_nan_or_inf=1)
    engine = auto.Engine(
        model, nn.MSELoss(), adamw(model), cluster=cluster(), strategy=strategy(amp=scaling, **fields)
    )
    loader = generator(engine, overflowing(32, 5, 22))
    return [engine.run(batch, fetch_list=["loss_scaling_0"]) for batch in loader]


@job(["fleet"])
def overflows_at_o1():
    return _with_overflows("o1")


@job(["fleet"])
def overflows_at_o2():
    return _with_overflows("o2")


@job(["fleet"])
def overflows_within_merged_steps():
    return _with_overflows("o2", gradient_merge={"k_steps": 2})


@job(["fleet"], ranks=2)
def overflows_on_one_replica():
    return _with_overflows("o2")


@job(["fleet"])
def fixed_loss_scale():
    engine = mlp_engine(amp=float16(use_dynamic_loss_scaling=False, init_loss_scaling=128.0))
    return losses(engine, generator(engine, points(16)))


def _five_runs(folders, name, load, save, **fields):
    """With gradient accumulation, the saving job stops in the middle of a step."""
    merged = fields.get("gradient_merge", {}).get("k_steps", 1)
    engine = transformer_engine(last_epoch=5 // merged - 1 if load else -1, **fields)
    if load:
        engine.load(str(folders.load_from / name / "step"))
    seen = []
    for run, batch in enumerate(
        generator(engine, sentences(24), sample_split=2, steps_per_epoch=5), 1 + 5 * load
    ):
        seen.append(engine.run(batch)["loss"])
        if run % merged == 0:
            engine.optimizer._learning_rate.step()
    if save:
        engine.save(str(folders.save_to / name / "step"))
    return seen


@job(["fleet"])
def saving(folders):
    return _five_runs(folders, "alone", False, True)


@job(["fleet"])
def continuing(folders):
    return _five_runs(folders, "alone", True, False)


@job(["fleet"])
def saving_within_a_merged_step(folders):
    return _five_runs(folders, "merging", False, True, gradient_merge={"k_steps": 2})


@job(["fleet"])
def continuing_within_a_merged_step(folders):
    return _five_runs(folders, "merging", True, False, gradient_merge={"k_steps": 2})


@job(["fleet"])
def saving_master_weights(folders):
    """2.6.2 cannot run a step in half precision on the CPU."""
    engine, path = half_engine(Mlp(), level="o2", dtype="bfloat16"), str(folders.save_to / "masters" / "step")
    generator(engine, points(4))
    engine.save(path)
    return sorted(engine.load(path, load_optimizer=False)[0])


@job(ranks=2)
def uneven_samples():
    return fitted(mlp_engine(), points(11), batch_size=4, epochs=2)


@job(ranks=2)
def merged_replicas():
    return fitted(mlp_engine(gradient_merge={"k_steps": 2}), points(24), batch_size=8)


@job(["fleet"], ranks=2)
def ready_made_batches():
    engine = mlp_engine()
    return losses(engine, generator(engine, points(3, 4), batch_size=None))


@job(ranks=2)
def meanings_of_batch_size():
    engine = mlp_engine()
    sizes = [
        np.array(batch[0]["input0"]).shape[0] for batch in engine.dataloader(points(32), 8, mode="train")
    ]
    return sizes, generator(engine, points(32), batch_size=8)._steps


@job(["fleet"], ranks=2)
def loss_that_is_no_plain_mean():
    def masked(outputs, targets, mask):
        return ((outputs - targets) ** 2 * mask).sum() / mask.sum()

    mask = np.random.RandomState(2).rand(16, 2).astype("float32") ** 3
    engine = mlp_engine(loss=masked)
    return losses(engine, generator(engine, Rows(*points(16).columns, mask)))


@job(["fleet"], ranks=2)
def unscaled_gradients():
    engine = mlp_engine(gradient_scale=False)
    return losses(engine, generator(engine, points(16)))


@job(["fleet"], ranks=2)
def replicated_transformer(folders):
    return _five_runs(folders, "replicas", False, True)


@job(["fleet"], ranks=2)
def replicas_that_start_apart():
    model = nn.Linear(WIDTH, 2, weight_attr=fixed(paddle.distributed.get_rank(), WIDTH, 2))
    return trained(model, paddle.optimizer.SGD(0.05, parameters=model.parameters()))

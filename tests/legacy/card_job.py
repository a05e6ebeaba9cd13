"""Old jobs on the emulated MLU, which has half precision, and leaves many operators to the CPU.

Usage: card_job.py FOLDER CASE...  Each case that passes leaves FOLDER/CASE.
"""

import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from old_jobs import generator, losses
from old_models import (
    Branching,
    Mlp,
    adamw,
    cluster,
    fixed,
    half_engine,
    mlp_engine,
    points,
    sentences,
    transformer_engine,
)
from paddle import nn
from paddle.base import libpaddle
from paddle.distributed.fleet import auto

from legacy_migration import LegacyWarning, MigrationError
from tests.pipeline import card_gaps

STORED = Path(__file__).parents[1] / "data" / "legacy" / "checkpoints"
ROUNDING = {"float16": 2e-3, "bfloat16": 2e-2}


def anew(make, *models, **named):
    """Checkpoints go by the names that layers get."""
    paddle.utils.unique_name.switch()
    return make(*(build() for build in models), **named)


def full_engine(model):
    return auto.Engine(model, nn.MSELoss(), adamw(model), cluster=cluster())


def trained(engine):
    return losses(engine, generator(engine, points(16)))


def other_start():
    model = Mlp()
    model.first.weight.set_value(paddle.create_parameter([8, 12], "float32", attr=fixed(9, 8, 12)))
    return model


def assert_rounded(got, expected, dtype):
    np.testing.assert_allclose(got, expected, ROUNDING[dtype])
    assert not np.allclose(got, expected, 1e-6, 0)


def keep_half_on_the_card():
    """Paddle runs an operator where its inputs lie, and the CPU lacks most kernels for half precision."""
    to_dense = libpaddle.pir.apply_dist2dense_pass

    def with_copies(program):
        to_dense(program)
        for op in program.global_block().ops:
            if op.name() == "pd_op.cast" and op.operand_source(0).dtype == paddle.float32:
                with paddle.static.program_guard(program):
                    paddle.pir.set_insertion_point(op)
                    op.operand(0).set_source(op.operand_source(0) + paddle.zeros([]))

    libpaddle.pir.apply_dist2dense_pass = with_copies


def transformer(level, dtype):
    def seen(**fields):
        engine = anew(transformer_engine, **fields)
        training = losses(engine, generator(engine, sentences(16), sample_split=2))
        return [*training, engine.evaluate(sentences(4), 2, batch_size=4, verbose=0)["loss"]]

    black = [*card_gaps.IN_FLOAT32, "reshape", "transpose", "mean", "scale"]
    amp = {"level": level, "dtype": dtype, "init_loss_scaling": 256.0, "custom_black_list": black}
    assert_rounded(seen(amp=amp), seen(), dtype)


def master_gradients():
    engine = half_engine(Mlp(), level="o2", use_master_grad=True)
    assert_rounded(trained(engine), trained(full_engine(Mlp())), "float16")


def o2_continues_exactly():
    first = anew(half_engine, Mlp, level="o2")
    trained(first)
    first.save(folder / "o2" / "step")
    second = anew(half_engine, Mlp, level="o2")
    second.load(folder / "o2" / "step")
    assert trained(second) == trained(first)


def o2_trains_on_loaded_weights():
    first = anew(full_engine, other_start)
    generator(first, points(4))
    first.save(folder / "weights" / "step")
    second = anew(half_engine, Mlp, level="o2")
    second.load(folder / "weights" / "step", load_optimizer=False)
    assert_rounded(trained(second), trained(first), "float16")


def o2_continues_from_float32():
    first = anew(full_engine, Mlp)
    trained(first)
    first.save(folder / "float32" / "step")
    second = anew(half_engine, Mlp, level="o2", dtype="bfloat16")
    second.load(folder / "float32" / "step")
    assert_rounded(trained(second), trained(first), "bfloat16")


def o2_continues_from_two_six():
    engine = anew(half_engine, other_start, level="o2", dtype="bfloat16")
    trained(engine)
    engine.load(STORED / "masters" / "step")
    assert_rounded(trained(engine), trained(full_engine(Mlp())), "bfloat16")


def operators_on_the_cpu_are_named():
    with pytest.warns(LegacyWarning, match="mlu:0 has no kernels for .*mean"):
        trained(mlp_engine())
    assert not paddle.get_flags("FLAGS_benchmark")["FLAGS_benchmark"]


def updates_on_the_cpu_are_refused():
    with pytest.raises(MigrationError, match="batch_norm: mlu:0 has no kernel"):
        trained(mlp_engine(Mlp(nn.BatchNorm1D(12))))
    with pytest.raises(MigrationError, match="batch_norm: mlu:0 has no kernel"):
        mlp_engine(Mlp(Branching())).evaluate(points(4), batch_size=4, verbose=0)
    model = Mlp()
    optimizer = paddle.optimizer.Momentum(parameters=model.parameters())
    with pytest.raises(MigrationError, match="momentum: mlu:0 has no kernel"):
        trained(auto.Engine(model, nn.MSELoss(), optimizer))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    card_gaps.fill()
    keep_half_on_the_card()
    for case in sys.argv[2:]:
        function, *arguments = case.split("-")
        globals()[function](*arguments)
        (folder / case).touch()

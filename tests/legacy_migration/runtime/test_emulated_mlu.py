"""Old jobs on the emulated MLU, which has half precision and late streams, and here only a few kernels."""

import runpy

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.base import libpaddle
from paddle.distributed.fleet import auto

import legacy_migration
from legacy_migration import LegacyWarning, MigrationError
from legacy_migration.runtime import fallbacks
from paddle_ucx._util.patching import wrapped
from tests import plugin_device
from tests.launching import Job, runs_on
from tests.legacy_migration.runtime.old_jobs import FLAG, generator, losses
from tests.legacy_migration.runtime.old_models import (
    Branching,
    Mlp,
    adamw,
    fixed,
    half_engine,
    mlp_engine,
    points,
    sentences,
    transformer_engine,
)
from tests.legacy_migration.runtime.recordings import DATA, assert_same, losses_of, printed_losses
from tests.legacy_migration.runtime.test_recorded import assert_as_recorded
from tests.pipeline import emulator_support
from tests.plugin_device import rules


def start():
    assert paddle.get_device() == "mlu:0"
    plugin_device.set_delay(1)
    emulator_support.enable_device_features()
    legacy_migration.install()


# The Engine has most to fix where operators fall back to the CPU.
FEW_KERNELS = Job(
    setup=start, mlu=True, env=rules.environment(few_kernels=True) | {FLAG: "False"}, name="mlu"
)
pytestmark = runs_on(FEW_KERNELS)

slow = pytest.mark.slow
JOBS = "pipeline_of_one_stage-new", "fixed_loss_scale-fleet", "overflows_at_o2-fleet"
SLOW_JOBS = "transformer-new", "continuing_within_a_merged_step-fleet", "recomputed-fleet"
SLOW_JOBS += "prediction_alone-fleet", "overflows_at_o1-fleet"
ROUNDING = {"float16": 2e-3, "bfloat16": 2e-2}


@pytest.fixture
def _half_stays_on_the_device():
    """Paddle runs an operator where its inputs are, and the CPU lacks most kernels for half precision."""

    def add_copies(dist2dense, program):
        dist2dense(program)
        for op in program.global_block().ops:
            if op.name() == "pd_op.cast" and op.operand_source(0).dtype == paddle.float32:
                with paddle.static.program_guard(program):
                    paddle.pir.set_insertion_point(op)
                    op.operand(0).set_source(op.operand_source(0) + paddle.zeros([]))

    with wrapped(libpaddle.pir, apply_dist2dense_pass=add_copies):
        yield


in_half_precision = pytest.mark.usefixtures("_half_stays_on_the_device")


def new_engine(make_engine, *make_model, **options):
    """As in a new process, since checkpoints go by the numbers that layers get."""
    with paddle.utils.unique_name.guard():
        return make_engine(*(make() for make in make_model), **options)


def float32_engine(model):
    return auto.Engine(model, nn.MSELoss(), adamw(model))


def trained(engine):
    return losses(engine, generator(engine, points(16)))


def mlp_with_other_weights():
    model = Mlp()
    model.first.weight.set_value(paddle.create_parameter([8, 12], "float32", attr=fixed(9, 8, 12)))
    return model


def assert_rounded(got, expected, dtype):
    np.testing.assert_allclose(got, expected, ROUNDING[dtype])
    assert not np.allclose(got, expected, 1e-6, 0)


def test_an_old_script(capsys):
    runpy.run_path(str(DATA / "jobs" / "gen_run_tanh_legacy.py"), run_name="__main__")
    assert_same(printed_losses(capsys.readouterr().out), losses_of("gen_run_tanh"))


@pytest.mark.parametrize("name", [*JOBS, *(pytest.param(name, marks=slow) for name in SLOW_JOBS)])
def test_a_job_sees_what_it_saw_on_paddle26(tmp_path, name):
    # The recording's CPU only scaled the loss, while the device holds the weights in float16.
    assert_as_recorded(name, tmp_path, tolerance=1e-3 if "o2" in name else 1e-6)


@slow
@in_half_precision
@pytest.mark.parametrize(("level", "dtype"), [("o1", "float16"), ("o2", "float16"), ("o2", "bfloat16")])
def test_a_transformer_gives_the_losses_of_float32(level, dtype):
    def all_losses(**fields):
        engine = new_engine(transformer_engine, **fields)
        training = losses(engine, generator(engine, sentences(16), sample_split=2))
        return [*training, engine.evaluate(sentences(4), 2, batch_size=4, verbose=0)["loss"]]

    black_list = [*emulator_support.IN_FLOAT32, "reshape", "transpose", "mean", "scale"]
    amp = {"level": level, "dtype": dtype, "init_loss_scaling": 256.0, "custom_black_list": black_list}
    assert_rounded(all_losses(amp=amp), all_losses(), dtype)


@in_half_precision
@pytest.mark.parametrize(
    "amp", [{"level": "o1"}, {"level": "o2", "use_master_grad": True}], ids=["o1", "master_grad"]
)
def test_an_mlp_gives_the_losses_of_float32(amp):
    assert_rounded(trained(half_engine(Mlp(), **amp)), trained(float32_engine(Mlp())), "float16")


@in_half_precision
def test_o2_continues_exactly(tmp_path):
    first = new_engine(half_engine, Mlp, level="o2")
    trained(first)
    first.save(tmp_path / "step")
    second = new_engine(half_engine, Mlp, level="o2")
    second.load(tmp_path / "step")
    assert trained(second) == trained(first)


@in_half_precision
def test_o2_trains_on_loaded_weights(tmp_path):
    first = new_engine(float32_engine, mlp_with_other_weights)
    generator(first, points(4))
    first.save(tmp_path / "step")
    second = new_engine(half_engine, Mlp, level="o2")
    second.load(tmp_path / "step", load_optimizer=False)
    assert_rounded(trained(second), trained(first), "float16")


@slow
@in_half_precision
def test_o2_continues_from_float32(tmp_path):
    first = new_engine(float32_engine, Mlp)
    trained(first)
    first.save(tmp_path / "step")
    second = new_engine(half_engine, Mlp, level="o2", dtype="bfloat16")
    second.load(tmp_path / "step")
    assert_rounded(trained(second), trained(first), "bfloat16")


@in_half_precision
def test_o2_continues_from_paddle26():
    engine = new_engine(half_engine, mlp_with_other_weights, level="o2", dtype="bfloat16")
    trained(engine)
    engine.load(DATA / "checkpoints" / "masters" / "step")
    assert_rounded(trained(engine), trained(float32_engine(Mlp())), "bfloat16")


def test_operators_on_the_cpu_are_named():
    with pytest.warns(LegacyWarning, match="mlu:0 has no kernels for .*mean"):
        trained(mlp_engine())
    assert not paddle.get_flags("FLAGS_benchmark")["FLAGS_benchmark"]


def test_an_operator_that_the_device_has_only_for_other_dtypes_is_waited_for(monkeypatch):
    def between(hidden):
        wide = hidden.astype("float64")
        return nn.functional.dropout(wide + wide, 1e-12).astype("float32") / 2

    expected, registered = trained(mlp_engine()), fallbacks._cpu_only_operators

    def only_other_dtypes(programs):
        """So that no other missing kernel makes the Engine wait."""
        return {op: name for op, name in registered(programs).items() if " in " in name}

    monkeypatch.setattr(fallbacks, "_cpu_only_operators", only_other_dtypes)
    with pytest.warns(LegacyWarning, match="no kernels for .*dropout in float64"):
        assert_same(list(map(float, trained(mlp_engine(Mlp(between))))), list(map(float, expected)))


def test_statistics_that_the_cpu_would_update_are_refused():
    with pytest.raises(MigrationError, match="batch_norm: mlu:0 has no kernel"):
        trained(mlp_engine(Mlp(nn.BatchNorm1D(12))))
    with pytest.raises(MigrationError, match="batch_norm: mlu:0 has no kernel"):
        mlp_engine(Mlp(Branching())).evaluate(points(4), batch_size=4, verbose=0)


def test_weights_that_the_cpu_would_update_are_refused():
    model = Mlp()
    optimizer = paddle.optimizer.Momentum(parameters=model.parameters())
    with pytest.raises(MigrationError, match="momentum: mlu:0 has no kernel"):
        trained(auto.Engine(model, nn.MSELoss(), optimizer))

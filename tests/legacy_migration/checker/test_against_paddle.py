"""The tables and the fixes, on the installed Paddle."""

import importlib
import inspect
import re
import shutil
from contextlib import suppress

import paddle
import pytest
from paddle.distributed.auto_parallel import Engine as PaddleEngine
from paddle.distributed.auto_parallel import Strategy
from paddle.distributed.passes import new_pass

from legacy_migration import removed
from legacy_migration.checker.rules import dtype_comparison, engine_internals, strategy
from legacy_migration.runtime import Engine
from tests.legacy_migration.runtime.old_models import Mlp
from tests.legacy_migration.runtime.recordings import DATA, SCRIPTS, assert_same, losses_of, printed_losses
from tests.processes import python


def resolve(path):
    """A module comes first: a package may have a function of the same name."""
    with suppress(ModuleNotFoundError):
        return importlib.import_module(path)
    owner, _, name = path.rpartition(".")
    member = getattr(resolve(owner), name.removesuffix("()"))
    return member() if name.endswith("()") else member


GONE = [*removed.FLEET_EXECUTOR, *removed.EXECUTION_STRATEGY, *removed.OTHER_NAMES]
GONE += [*removed.DISTRIBUTED_INFERENCE, removed.USE_NEW_EXECUTOR, removed.FROM_GENERATOR, removed.FLUID]


@pytest.mark.parametrize("path", GONE)
def test_a_removed_name_is_gone_from_a_place_that_exists(path):
    owner, _, name = path.rpartition(".")
    resolve(owner)
    with pytest.raises(AttributeError, match=name):
        resolve(path)
    if successor := removed.OTHER_NAMES.get(path):
        assert resolve(successor)


@pytest.mark.parametrize("path", removed.KEYWORDS)
def test_a_keyword_has_its_new_name(path):
    parameters = inspect.signature(resolve(path)).parameters
    assert [name in parameters for name in removed.KEYWORDS[path]] == [False, True]


def test_a_dtype_equals_no_vartype():
    for old, new in dtype_comparison.DTYPES.items():
        dtype = paddle.to_tensor([1]).astype(resolve(new)).dtype
        assert (dtype == resolve(old), dtype == resolve(new)) == (False, True)


@pytest.mark.parametrize("flag", sorted(removed.FLAGS))
def test_a_removed_flag_raises(flag):
    with pytest.raises(ValueError, match=flag):
        paddle.get_flags(flag)


def test_the_flags_that_we_name_as_live_are():
    live = ["FLAGS_tracer_onednn_ops_on", "FLAGS_tracer_onednn_ops_off", "FLAGS_new_executor_sequential_run"]
    assert paddle.get_flags(live).keys() == set(live)
    assert all(paddle.get_flags(sorted(removed.PIR_FLAGS)).values())
    assert callable(paddle.base.core._set_prim_all_enabled)


def test_the_passes_and_the_generator_are_gone():
    assert not {"dataloader_from_generator", "_prepare_dataloader_from_generator"} & set(dir(PaddleEngine))
    for name in removed.FLEET_EXECUTOR_PASS, "pipeline_scheduler_stream":
        with pytest.raises(AssertionError, match=r"not registered|only support"):
            new_pass(name)


def test_the_members_are_those_of_our_engine():
    members = set(dir(Engine(Mlp())))
    assert members >= engine_internals.MEMBERS
    paddles = set(re.findall(r"(?:self\.|def )((?!__)\w+)", inspect.getsource(PaddleEngine)))
    assert members & paddles - {"_build"} <= engine_internals.MEMBERS  # ours takes another argument


def test_the_defaults_are_paddles():
    for section, fields in removed.STRATEGY_FIELDS.items():
        for field in fields:
            value = getattr(getattr(Strategy(), section) if section else Strategy(), field)
            assert (value or None) == strategy.DEFAULTS.get(field), field


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name != "gen_merge"))
        for name in SCRIPTS
        if name != "dp2"
    ],
)
def test_an_old_job_runs_under_plain_python_once_it_is_fixed(repo, name):
    shutil.copy(DATA / "jobs" / f"{name}_legacy.py", "job.py")
    assert "error" in {finding["severity"] for finding in repo.findings()}
    assert repo.fix().status == 0
    assert_same(printed_losses(python("job.py").stdout), losses_of(name), name)

"""The tables and the fixes, on the installed Paddle."""

import importlib
import inspect
import pkgutil
import re
import shutil
import sys
from contextlib import suppress

import paddle
import pytest
from paddle.distributed.auto_parallel import Engine as PaddleEngine
from paddle.distributed.auto_parallel import Strategy
from paddle.distributed.passes import new_pass

from legacy_migration import api_changes, removed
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


def test_the_removed_names_are_gone_from_the_loaded_modules():
    entries = {path: entry for path, entry in api_changes.table("names").items() if path in sys.modules}
    entries = {path: entry for path, entry in entries.items() if "is_class" not in entry}
    names = [(path, name) for path, entry in entries.items() for name in entry.get("removed", ())]
    # Other tests in this process may have installed the runtime's stand-ins.
    stand_ins = {*removed.FLEET_EXECUTOR, "use_new_executor"}
    assert len(names) > 500
    assert [
        (path, name) for path, name in names if hasattr(sys.modules[path], name) and name not in stand_ins
    ] == []


def test_the_generated_successors_exist():
    successors = {
        path for entry in api_changes.table("names").values() for path in entry.get("successors", {}).values()
    }
    assert len(successors) > 100
    assert all(pkgutil.resolve_name(path) or resolve(path) for path in successors if path.count(".") < 4)


def test_the_names_with_a_rule_or_a_successor_are_in_the_table():
    in_table = {name for entry in api_changes.table("names").values() for name in entry.get("removed", ())}
    groups = (
        removed.FLEET_EXECUTOR,
        removed.DISTRIBUTED_INFERENCE,
        removed.EXECUTION_STRATEGY,
        removed.SUCCESSORS,
    )
    assert set().union(*groups) <= in_table


@pytest.mark.parametrize("path", [removed.FROM_GENERATOR, removed.FLUID])
def test_what_2_6_already_lacked_is_gone(path):
    with pytest.raises(AttributeError, match=path.rpartition(".")[2]):
        resolve(path)


def test_a_dtype_equals_no_vartype():
    for old, new in dtype_comparison.DTYPES.items():
        dtype = paddle.to_tensor([1]).astype(resolve(new)).dtype
        assert (dtype == resolve(old), dtype == resolve(new)) == (False, True)
        name = old.rpartition(".")[2]
        assert dtype.name == dtype_comparison.RENAMED.get(name, name)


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

"""The shipped tables are what the comparison gives."""

import socket

import pytest

from legacy_migration import api_changes
from tests.legacy_migration.api import calls
from tests.legacy_migration.api.__main__ import TABLES, as_text, judge_calls, tables
from tests.processes import python


def signature(*parameters):
    described = [
        [name, "POSITIONAL_OR_KEYWORD", default or None]
        for name, _, default in (p.partition("=") for p in parameters)
    ]
    return {"parameters": described, "is_opaque": False}


def test_some_calls_are_run_again_on_both_versions():
    dropout = "self", "p=0.5", "axis=None", "mode='upscale_in_train'", "name=None"
    uniform = "shape", "dtype=None", "min=-1.0", "max=1.0", "seed=0", "name=None"
    results = judge_calls(
        {
            "paddle.nn.Dropout.__init__": calls.candidate(
                signature(*dropout), signature(*dropout[:2], "inplace=False", *dropout[2:])
            ),
            "paddle.uniform": calls.candidate(
                signature(*uniform), signature(*uniform[:2], "min=0", *uniform[3:])
            ),
            "paddle.without_samples": calls.candidate(signature("a", "b"), signature("b", "a")),
        }
    )
    table = api_changes.table("calls")
    assert results["paddle.nn.Dropout.__init__"] == table["paddle.nn.Dropout.__init__"]
    assert results["paddle.uniform"]["defaults"] == table["paddle.uniform"]["defaults"]
    assert results["paddle.without_samples"]["moved"] == {"first": 0, "run": "not run"}


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_all_tables_are_generated_again():
    for name, table in tables().items():
        assert as_text(table) == (TABLES / f"{name}.json").read_text(), name


def test_the_comparison_connects_to_nothing():
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; socket.create_connection({server.getsockname()}, 5)"
        script = f"from tests.legacy_migration.api.offline import stay_offline; stay_offline(); {connect}"
        assert "is refused while Paddle is compared" in python("-c", script, status=1).stderr

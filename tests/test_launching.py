"""The plugin that runs tests on ranks: if it lost a failure, most of the suite could not fail."""

from xml.etree import ElementTree

import pytest

from tests.processes import ROOT, python


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("launching")
    options = "-m", "not slow", "-p", "no:cacheprovider", f"--basetemp={folder}/tmp"
    python("-m", "pytest", ROOT / "tests/sample_tests.py", *options, f"--junitxml={folder}/xml", status=1)
    return {
        case.get("name"): "".join(f"{child.tag}: {child.text}" for child in case)
        for case in ElementTree.parse(folder / "xml").iter("testcase")
    }


def test_only_the_tests_at_fault_fail(outcomes):
    assert sorted(name for name, problem in outcomes.items() if not problem) == [
        "test_after_failures[pair]",
        "test_here[cpu]",
        "test_leaves[pair]",
        "test_shares[pair-0]",
        "test_shares[pair-1]",
    ]
    assert len(outcomes) == 11


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("test_skips[pair]", ["skipped: ", "not here"]),
        ("test_fails[pair]", ["failure: rank 1: ", "wrong on one rank", "assert 1 == 0"]),
        ("test_exits[pair]", ["failure: rank 1: exit status 0"]),
        ("test_hangs[pair]", ["failure: rank 0: timeout after 1 s", "rank 1: timeout"]),
        ("test_crashes_at_exit[single]", ["failure: ", "failed at exit", "exit status 7"]),
        ("test_never_starts[broken]", ["error: ", "no such layout"]),
    ],
)
def test_a_report_tells_the_cause(outcomes, name, texts):
    assert [text for text in texts if text not in outcomes[name]] == []

"""Samples that say what is found: a line that ends in `<- rule` has that error, and `<- rule?` a warning."""

from textwrap import dedent

import pytest
from hypothesis import given, settings

FLAG = "FLAGS_new_executor_micro_batching"
INERT = "FLAGS_USE_STANDALONE_EXECUTOR"
OLD_ENGINE = "from paddle.distributed.fleet import auto\nengine = auto.Engine(model, loss, optimizer)\n"


def tidy(text):
    return dedent(text).removeprefix("\n").replace("@FLAG", FLAG).replace("@INERT", INERT)


def assert_marks(repo, files):
    expected, plain = [], {}
    for name, text in files.items():
        lines = [line.partition("  <- ") for line in tidy(text).split("\n")]
        plain[name] = "\n".join(line for line, _, _ in lines).encode()
        expected += [(name, at, mark) for at, (_, _, marks) in enumerate(lines, 1) for mark in marks.split()]
    findings = repo.write(plain).findings()
    got = [
        (finding["path"], finding["line"], finding["rule"] + "?" * (finding["severity"] == "warning"))
        for finding in findings
    ]
    assert sorted(got) == sorted(expected)
    assert repo.run("check").status == bool(expected)
    assert repo.findings_without_prefilter() == findings


def for_examples(count, *strategies):
    """Hypothesis's `given` as two items: a quarter of the examples, and all of them as a slow test."""

    def decorate(test):
        @pytest.mark.parametrize("examples", [count // 4, pytest.param(count, marks=pytest.mark.slow)])
        def run(tmp_path_factory, examples):
            settings(max_examples=examples)(given(*strategies)(test))(tmp_path_factory)

        return run

    return decorate


def sides(text):
    """Before and after, from lines that begin as a diff's do."""
    lines = tidy(text).splitlines(keepends=True)
    return (
        "".join(line[1:] or "" if line != "\n" else line for line in lines if line[0] != other)
        for other in "+-"
    )

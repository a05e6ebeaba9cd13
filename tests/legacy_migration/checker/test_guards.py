"""A removed name is only a warning where Paddle 3 does not get to it, or the code catches its error."""

import pytest

GONE = "paddle.static.ExecutionStrategy()"
HEADER = """
import importlib.metadata, paddle, sys
from contextlib import suppress
from packaging.version import parse
OLD = paddle.__version__ < "3"
major, minor = map(int, paddle.__version__.split(".")[:2])
"""
# Each condition, with the branches that Paddle 3 may avoid.
CONDITIONS = {
    "args.model_version == 2": "",
    "args.do_conversion": "",
    "sys.version_info >= (3, 8)": "",
    "numpy.__version__ < '2'": "",
    "hasattr(args, 'threads')": "",
    "mode == 'hasattr'": "",
    "hasattr(paddle.static, 'ExecutionStrategy')": "if",
    "not hasattr(paddle.static, 'ExecutionStrategy')": "else",
    "getattr(paddle.static, 'ExecutionStrategy', None) is None": "else",
    "'ExecutionStrategy' in dir(paddle.static)": "if",
    "hasattr(paddle, 'pir')": "if else",
    "paddle.__version__ < '3.0.0'": "if",
    "paddle.__version__ >= '2.5'": "else",
    "'2.5' <= paddle.version.full_version": "else",
    "paddle.__version__ != '0.0.0'": "else",
    "paddle.__version__.startswith('2.')": "if",
    "int(paddle.version.major) == 2": "if",
    "int(paddle.version.minor) > 4": "if else",
    "parse(paddle.__version__) > parse('2.6.2')": "else",
    "importlib.metadata.version('paddlepaddle') < '3'": "if",
    "is_paddle_version('<', '3')": "if else",
    "OLD": "if",
    "major == 2": "if",
    "minor > 4": "if else",
    "OLD and args.fast": "if",
    "OLD or args.fast": "",
    "not OLD or args.fast": "else",
}
STATEMENTS = {
    f"OLD and {GONE}": "warning",
    f"OLD or {GONE}": "error",
    f"{GONE} if OLD else None": "warning",
    f"None if OLD else {GONE}": "error",
    f"if {GONE}.version: pass": "error",
    f"with suppress(AttributeError): {GONE}": "warning",
    f"with suppress(KeyError): {GONE}": "error",
    f"with open('Exception.log'): {GONE}": "error",
    f"try: {GONE}\nexcept (KeyError, AttributeError): pass": "warning",
    f"try: {GONE}\nexcept AttributeError: sys.exit(1)": "error",
    f"try: train()\nexcept Exception: {GONE}": "error",
    f"try: paddle.static.Other()\nexcept Exception: {GONE}": "warning",
    f"try: pass\nexcept Exception: pass\nelse: {GONE}": "error",
    f"try:\n    def later(): {GONE}\nexcept Exception: pass": "error",
}


def severities(repo, text):
    findings = repo.write({"a.py": HEADER + text}).findings("--select", "execution-strategy")
    assert all(("fallback" in item["message"]) == (item["severity"] == "warning") for item in findings)
    return [finding["severity"] for finding in findings]


@pytest.mark.parametrize("condition", CONDITIONS)
def test_a_condition(repo, condition):
    expected = ["warning" if branch in CONDITIONS[condition] else "error" for branch in ("if", "else")]
    assert severities(repo, f"if {condition}:\n    {GONE}\nelse:\n    {GONE}\n") == expected


@pytest.mark.parametrize("statement", STATEMENTS)
def test_a_statement(repo, statement):
    assert severities(repo, statement) == [STATEMENTS[statement]]

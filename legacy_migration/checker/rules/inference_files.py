"""The names of the files that an export wrote on Paddle 2.6."""

import ast
import re
from collections.abc import Iterator
from functools import cache

from legacy_migration.checker.analysis.exports import exports
from legacy_migration.checker.analysis.project import Project
from legacy_migration.checker.parsers.parsed import ParsedFile
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_files import is_message
from legacy_migration.checker.parsers.python_names import text_of
from legacy_migration.checker.parsers.text import Source
from legacy_migration.checker.rules.base import Rule, Violation

_OLD_SUFFIX = re.compile(r"\.pdmodel\b(?!\.\w)|\.pdiparams\.info\b")
# In Python the dot may come from elsewhere, as in `name.split(".")[-1] == "pdmodel"`.
_OLD_NAME = re.compile(rf"{_OLD_SUFFIX.pattern}|\Apdmodel\Z")
_NEW_NAME = re.compile(r"(?:|.*[/.}*]|\w*(?:model|inference))\.json|json")
_PROSE = re.compile(r"://|\w+ \w+ \w+ ")


def _find_in_python(code: PythonCode, project: Project) -> Iterator[Violation]:
    if "pdmodel" not in code.source.text and ".pdiparams.info" not in code.source.text:
        return
    new_names = (node for node in code.strings if _NEW_NAME.fullmatch(str(node.value)))
    taking_both, has_url = {code.scope[code.statement_of(node)] for node in new_names}, cache(_has_url)
    for node in code.strings:
        text = str(node.value)
        if not (match := _OLD_NAME.search(text)) or _PROSE.search(text) or is_message(code, node):
            continue
        statement = code.statement_of(node)
        if code.scope[statement] in taking_both or has_url(statement) or code.is_avoided(node):
            continue
        if exports(code) or project.exports:
            start, end = code.span(node)
            yield _violation(code.source, max(start, code.source.text.find(match[0], start, end)), match[0])


def _find_in_file(parsed: ParsedFile, project: Project) -> Iterator[Violation]:
    """Commands and configs, and a notebook's magics."""
    source = parsed.source
    if not _OLD_SUFFIX.search(source.text) or (parsed.failure and not parsed.code):
        return
    spans = source.not_python if parsed.code else [(0, len(source.text))]
    wanted = {match.start() for span in spans for match in _OLD_SUFFIX.finditer(source.text, *span)}
    wanted -= {match.start() for span in parsed.prose for match in _OLD_SUFFIX.finditer(source.text, *span)}
    for match in source.outside_comments(_OLD_SUFFIX):
        before = source.text[max(source.line_around(match.start())[0], match.start() - 300) : match.start()]
        if match.start() in wanted and "://" not in before and project.exports:
            yield _violation(source, match.start(), match[0])


def _violation(source: Source, offset: int, suffix: str) -> Violation:
    if suffix.endswith("info"):
        return Violation(source, offset, "An export no longer writes .pdiparams.info", "Do without it")
    return Violation(source, offset, "An export now writes its program as .json, not as .pdmodel")


def _has_url(statement: ast.stmt) -> bool:
    """What is downloaded keeps its name, and Paddle 3 still loads it."""
    return not hasattr(statement, "body") and any(
        "://" in (text_of(node) or "") for node in ast.walk(statement)
    )


RULES = (
    Rule(
        id="pdmodel-suffix",
        severity="warning",
        summary="A `.pdmodel` or `.pdiparams.info` file is named, in a project that exports models",
        reason="`paddle.jit.save`, `save_inference_model` and `paddle.static.save` now write the program as "
        "`.json`. Code that looks for the old name fails, or silently finds an older export. Messages, URLs "
        "and functions that name both suffixes are not reported",
        replacement="Take the `.json` file where there is one. A `.pdmodel` from Paddle 2.6 still loads",
        identifiers=[{"pdmodel"}, {"pdiparams", "info"}],
        in_python=_find_in_python,
        in_file=_find_in_file,
    ),
)

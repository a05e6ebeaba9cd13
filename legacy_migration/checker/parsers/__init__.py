"""Parsers for each kind of file. None imports Paddle or runs what it reads."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from legacy_migration.checker.parsers import (
    cmake,
    dockerfile,
    envfile,
    flags,
    json_files,
    notebooks,
    python_files,
    python_syntax,
    shell,
    yaml_files,
)
from legacy_migration.checker.parsers.edits import TreeChange
from legacy_migration.checker.parsers.notebook_source import Notebook
from legacy_migration.checker.parsers.parsed import ParsedFile
from legacy_migration.checker.parsers.text import Source, SourceError

TOO_DEEP = "it is nested too deeply"


class _Kind(NamedTuple):
    """A kind of file: how it is recognized, and its parser."""

    names: str
    parse: Callable[[Source], ParsedFile]
    syntax: Callable[[Source, Collection[TreeChange]], list[object]] | None = None  # if `fix` edits it
    require_valid: Callable[[Source], object] | None = None  # a quicker or more exact way, if there is one
    interpreters: str = "$^"


def _without_grammar(source: Source) -> ParsedFile:
    """Such a file is only searched for the flags."""
    comments = re.finditer(r"(?im)^[ \t]*(?:;|//|::|@?rem\b|@?echo\b).*", source.text)
    return ParsedFile(source, prose=[match.span() for match in comments])


_NOTEBOOK = _Kind(r".*\.ipynb", notebooks.parse, notebooks.syntax)
_KINDS = (
    _Kind(r".*\.pyw?", python_files.parse, python_syntax.syntax, python_files.require_valid, r"python[\d.]*"),
    _Kind(
        r".*\.(sh|bash|zsh|ksh|slurm|sbatch|pbs)|\.envrc|\.bashrc",
        shell.parse,
        shell.syntax,
        shell.require_valid,
        "(ba|da|k|z)?sh",
    ),
    _Kind(r".*\.ya?ml", yaml_files.parse, yaml_files.syntax),
    _Kind(r".*\.jsonc?", json_files.parse, json_files.syntax, json_files.require_valid),
    _Kind(r".*\.cmake|cmakelists\.txt", cmake.parse, cmake.syntax),
    _Kind(
        r"(docker|container)file([._-](?!.*(ignore|\.(md|rst|html|vim|go|[jt]s|py.))$).*)?|.*\.(docker|container)file",
        dockerfile.parse,
        dockerfile.syntax,
    ),
    _Kind(r".*\.env|\.env\..*", envfile.parse, envfile.syntax),
    _Kind(r"(gnu)?makefile|jenkinsfile|.*\.(mk|toml|ini|service|csh|bat|ps1)", _without_grammar),
    _NOTEBOOK,
)
_TEMPLATE_SUFFIX = re.compile(r"\.(j2|jinja2?|tpl|tmpl|template|in|example|sample)$")
_SHEBANG_BYTES = 200


def is_known(path: Path) -> bool:
    """Whether its kind is known by its name, or by the first line of a file without a suffix."""
    if _by_name(path):
        return True
    if path.suffix or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return bool(_by_shebang(file.read(_SHEBANG_BYTES).decode("utf-8-sig", "replace")))
    except OSError:
        return True  # so that it is reported


def read(path: Path) -> Source:
    source = Source.read(path)
    if _by_name(path) is _NOTEBOOK:
        with suppress(SourceError):  # `parse` reports it, and the text can still be searched
            return Notebook(source)
    return source


def is_python(source: Source) -> bool:
    return isinstance(source, Notebook) or _kind_of(source) is _KINDS[0]


def parse(source: Source, only_validate: bool = False) -> ParsedFile:
    """`only_validate` is for a file in which no rule can find anything."""
    kind = _kind_of(source)
    try:
        if kind is None:
            raise SourceError("its kind is not known")
        if "\0" in source.text:
            raise SourceError("it is not text", source.text.index("\0"))
        if only_validate and kind.require_valid:
            kind.require_valid(source)
            return ParsedFile(source)
        parsed = kind.parse(source)
        if not parsed.code and "FLAGS_" in source.text:
            parsed.search_remaining_flags()
        return parsed
    except SourceError as failure:
        return unparsed(source, str(failure), failure.offset)
    except RecursionError:
        return unparsed(source, TOO_DEEP)


def syntax(source: Source, changes: Collection[TreeChange] = ()) -> list[object]:
    """The file's tree with these changes made, in a form that does not depend on its layout."""
    kind = _kind_of(source)
    assert kind
    assert kind.syntax
    return kind.syntax(source, changes)


def unparsed(source: Source, cause: str, offset: int = 0) -> ParsedFile:
    return ParsedFile(source, flags.search_flags(source), failure=SourceError(cause, offset))


def _kind_of(source: Source) -> _Kind | None:
    return _by_name(source.path) or _by_shebang(source.text)


def _by_name(path: Path) -> _Kind | None:
    return _kind_named(path.name)


@cache
def _kind_named(name: str) -> _Kind | None:
    name = _TEMPLATE_SUFFIX.sub("", name.lower())
    return next((kind for kind in _KINDS if re.fullmatch(kind.names, name, re.DOTALL)), None)


def _by_shebang(text: str) -> _Kind | None:
    line = text[:_SHEBANG_BYTES]
    return next((kind for kind in _KINDS if re.match(rf"#!.*[/ ]({kind.interpreters})\s", line)), None)

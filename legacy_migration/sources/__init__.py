"""Parsers for each kind of file. None imports Paddle or runs what it reads."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from legacy_migration.sources import (
    cmake,
    dockerfile,
    envfile,
    flags,
    json_files,
    python_files,
    python_syntax,
    shell,
    yaml_files,
)
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.removal import Intent
from legacy_migration.sources.text import Source, Unparsed

TOO_DEEP = "it is nested too deeply"


class _Kind(NamedTuple):
    names: str
    parse: Callable[[Source], Parsed]
    syntax: Callable[[Source, Collection[Intent]], list[object]] | None = None  # if `fix` edits such files
    require_valid: Callable[[Source], object] | None = None  # a quicker or more exact way, if there is one
    interpreters: str = "$^"


def _without_grammar(source: Source) -> Parsed:
    """It is only searched for the flags."""
    comments = re.finditer(r"(?im)^[ \t]*(?:;|//|::|@?rem\b|@?echo\b).*", source.text)
    return Parsed(source, prose=[found.span() for found in comments])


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
)
_TEMPLATE_SUFFIX = re.compile(r"\.(j2|jinja2?|tpl|tmpl|template|in|example|sample)$")
_SHEBANG_BYTES = 200


def is_known(path: Path) -> bool:
    """By its name, or by the first line of a file without a suffix."""
    if _by_name(path):
        return True
    if path.suffix or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return bool(_by_shebang(file.read(_SHEBANG_BYTES).decode("utf-8-sig", "replace")))
    except OSError:
        return True  # so that it is reported


def is_python(source: Source) -> bool:
    return _kind_of(source) is _KINDS[0]


def parse(source: Source, only_validate: bool = False) -> Parsed:
    """`only_validate` is for a file in which no rule can find anything."""
    kind = _kind_of(source)
    try:
        if kind is None:
            raise Unparsed("its kind is not known")
        if "\0" in source.text:
            raise Unparsed("it is not text", source.text.index("\0"))
        if only_validate and kind.require_valid:
            kind.require_valid(source)
            return Parsed(source)
        parsed = kind.parse(source)
        if not parsed.code and "FLAGS_" in source.text:
            parsed.search_rest()
        return parsed
    except Unparsed as failure:
        return unparsed(source, str(failure), failure.offset)
    except RecursionError:
        return unparsed(source, TOO_DEEP)


def syntax(source: Source, intents: Collection[Intent] = ()) -> list[object]:
    """Its tree with these changes made, in a form that is equal for files which differ only in layout."""
    kind = _kind_of(source)
    assert kind
    assert kind.syntax
    return kind.syntax(source, intents)


def unparsed(source: Source, cause: str, offset: int = 0) -> Parsed:
    return Parsed(source, flags.searched(source), failure=Unparsed(cause, offset))


def _kind_of(source: Source) -> _Kind | None:
    return _by_name(source.path) or _by_shebang(source.text)


def _by_name(path: Path) -> _Kind | None:
    name = _TEMPLATE_SUFFIX.sub("", path.name.lower())
    return next((kind for kind in _KINDS if re.fullmatch(kind.names, name, re.DOTALL)), None)


def _by_shebang(text: str) -> _Kind | None:
    return next(
        (kind for kind in _KINDS if re.match(rf"#!.*[/ ]({kind.interpreters})\s", text[:_SHEBANG_BYTES])),
        None,
    )

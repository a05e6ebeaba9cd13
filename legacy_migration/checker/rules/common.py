"""What several rules ask."""

import ast
from collections.abc import Iterator

from legacy_migration import api_changes, removed
from legacy_migration.checker.analysis.project import Project
from legacy_migration.checker.parsers import python_edits
from legacy_migration.checker.parsers.documents import Config
from legacy_migration.checker.parsers.edits import Fix
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_names import is_within
from legacy_migration.checker.rules.base import Violation

_MAX_ALTERNATIVES = 20
_FLEETX_KEYS = ("Global", "micro_batch_size"), ("Global", "local_batch_size"), ("Engine", "max_steps")


def through_auto(*names: str) -> list[set[str]]:
    """The identifiers of a file that takes these from Paddle's auto parallel, also through its modules."""
    return [{package, *names} for package in ("auto", "auto_parallel")]


def in_paddle(*paths: str) -> list[set[str]]:
    """The identifiers of a file that uses one of these qualified names."""
    return [{"paddle", path.rpartition(".")[2]} for path in paths]


def absent(
    code: PythonCode, node: ast.AST, message: str, remedy: str | None = None, fix: Fix | str | None = None
) -> Iterator[Violation]:
    """Report a name that is gone. A fallback makes it a warning, or nothing if that is in Paddle too."""
    if not code.is_guarded(node):
        yield Violation.at_node(code, node, message, remedy)._replace(fix=fix)
    elif not _has_alternative(code, node):
        message += ", so the code's fallback is taken"
        yield Violation.at_node(code, node, message, remedy).as_warning()


def _has_alternative(code: PythonCode, node: ast.AST) -> bool:
    if not isinstance(node, ast.alias):
        return False
    bindings = code.bound_to(code.scope[node], node.asname or node.name)[:_MAX_ALTERNATIVES]
    paths = {code.imported(alias) for alias in bindings if isinstance(alias, ast.alias)}
    paths.discard(code.imported(node))
    in_paddle_3 = (path for path in paths if is_within(path, "paddle") and not api_changes.find_removal(path))
    return any(not is_within(path, removed.FLUID) for path in in_paddle_3)


def removal_if_unused(code: PythonCode, node: ast.AST, project: Project) -> Fix | str | None:
    """The removal of an import that its file never names, or else why it may still be needed."""
    if not isinstance(node, ast.alias) or node.name == "*":
        return None
    if (name := node.asname or node.name.partition(".")[0]) in code.used_names:
        return None
    return project.names.reason_to_keep(code, node, name) or python_edits.alias_removal(code, node)


def move_to_runtime(code: PythonCode, node: ast.AST, name: str, project: Project) -> Fix | None:
    return python_edits.move_to_runtime(code, node, name, project.names.free_name)


def is_fleetx(config: Config) -> bool:
    """Whether it is PaddleFleetX's. PaddleOCR and PaddleClas have a Global section too."""
    sections = sum(config.get(name) is not None for name in ("Global", "Engine", "Distributed"))
    return sections > 1 or any(config.get(*keys) for keys in _FLEETX_KEYS)

"""What several rules ask."""

import ast
from collections.abc import Iterator

from legacy_migration import removed
from legacy_migration.findings import Hit
from legacy_migration.name_reach import NameReach
from legacy_migration.project import Project
from legacy_migration.sources import python_edits, settings
from legacy_migration.sources.documents import Config
from legacy_migration.sources.flags import WATCHED, FlagUse
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.python_code import Code
from legacy_migration.sources.python_names import AUTO, is_within, text_of
from legacy_migration.sources.removal import Fix

ENGINE_RULE = "auto-engine"
_STRATEGY = f"{AUTO}.Strategy"
_MAX_ALTERNATIVES = 20
_FLEETX_KEYS = ("Global", "micro_batch_size"), ("Global", "local_batch_size"), ("Engine", "max_steps")


def with_auto(*names: str) -> tuple[str, ...]:
    """The words of a file that reaches one of these in Paddle's auto parallel, or through a module."""
    ways = (
        "paddle auto_parallel ",
        "paddle fleet auto ",
        "auto. auto.",
        "auto_parallel auto_parallel.",
        "'auto as' ",
    )
    return tuple(way + name for way in ways for name in names)


def shown(path: str) -> str:
    return path.replace("()", "")


def hit_on_absent(
    code: Code, node: ast.AST, message: str, remedy: str | None = None, fix: Fix | str | None = None
) -> Iterator[Hit]:
    """Code that is ready for the absence gets a warning, or nothing if it takes another path into Paddle."""
    if not code.is_guarded(node):
        yield Hit(code.source, code.place(node), message, remedy, fix=fix)
    elif not _has_alternative(code, node):
        yield Hit(
            code.source, code.place(node), f"{message}, so the code's fallback is taken", remedy, "warning"
        )


def _has_alternative(code: Code, node: ast.AST) -> bool:
    if not isinstance(node, ast.alias):
        return False
    others = code.bound_to(code.scope[node], node.asname or node.name)[:_MAX_ALTERNATIVES]
    paths = {code.imported(one) for one in others if isinstance(one, ast.alias)} - {code.imported(node)}
    return any(is_within(path, "paddle") and not is_within(path, removed.FLUID) for path in paths)


def removal_if_unused(code: Code, node: ast.AST, project: Project) -> Fix | str | None:
    """Of an import that its file never names, or else why it may still be needed."""
    if not isinstance(node, ast.alias) or node.name == "*":
        return None
    if (name := node.asname or node.name.partition(".")[0]) in code.loaded:
        return None
    return project.once(NameReach).hidden_use(code, node, name) or python_edits.alias_removal(code, node)


def move_to_runtime(code: Code, node: ast.AST, name: str, project: Project) -> Fix | None:
    return python_edits.move_to_runtime(code, node, name, project.once(NameReach).free_name)


def strategy_settings(code: Code) -> Iterator[tuple[ast.AST, str, ast.AST | None]]:
    """Each field of an auto.Strategy, such as "amp.enable", that is assigned or given in its dict."""
    for node, meaning in code.references:
        if meaning.startswith(f"{_STRATEGY}().") and isinstance(getattr(node, "ctx", None), ast.Store):
            yield node, meaning.removeprefix(f"{_STRATEGY}()."), code.assigned(node)
    given = [one for call in code.calls(_STRATEGY) for one in (*call.args, *(k.value for k in call.keywords))]
    names = {tuple(code.bindings(one)[:1]): one for one in given if isinstance(one, ast.Name)}
    values = [*given, *(code.assigned(one) for name in names.values() for one in code.bindings(name))]
    waiting = [("", one) for one in values]
    for section, mapping in waiting:
        for key, value in (
            zip(mapping.keys, mapping.values, strict=True) if isinstance(mapping, ast.Dict) else ()
        ):
            if key and (name := text_of(key)):
                yield key, section + name, value
                waiting.append((f"{section}{name}.", value))


def flag_uses(parsed: Parsed, project: Project) -> Iterator[FlagUse]:
    """With those that a config inherits."""
    yield from parsed.flags
    for config in project.configs(parsed):
        for name in WATCHED if len(config.layers) > 1 else ():
            inherited = (one for one in config.named(name) if one.source is not parsed.source)
            yield from filter(None, (settings.flag_use(one, can_edit=False) for one in inherited))


def is_fleetx(config: Config) -> bool:
    """PaddleOCR and PaddleClas have a Global section too."""
    sections = sum(config.get(name) is not None for name in ("Global", "Engine", "Distributed"))
    return sections > 1 or any(config.get(*keys) for keys in _FLEETX_KEYS)

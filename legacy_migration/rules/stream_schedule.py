"""The stream schedule."""

import ast
from collections.abc import Iterator

from legacy_migration.findings import Hit, Rule
from legacy_migration.project import Project
from legacy_migration.rules.common import is_fleetx
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.python_code import Code
from legacy_migration.sources.python_edits import position_among
from legacy_migration.sources.python_names import text_of

_KEYS = ("schedule_mode", "pipeline_schedule_mode")
_MESSAGE = "The stream schedule is gone"


def find(parsed: Parsed, project: Project) -> Iterator[Hit]:
    if (code := parsed.code) and (code.imports_paddle or "pipeline" in code.source.text):
        for node in code.strings:
            if node.value == "stream" and _is_chosen(code, node):
                yield Hit(code.source, code.place(node), _MESSAGE)
    for config in project.configs(parsed):
        for key in _KEYS:
            for setting in config.named(key):
                is_paddles = "pipeline" in "".join(setting.keys).lower() or "Distributed" in setting.keys
                if setting.text == "stream" and (
                    is_paddles or is_fleetx(config) or parsed.source.names_paddle
                ):
                    yield Hit(setting.source, setting.entry.start, _MESSAGE)


def _is_chosen(code: Code, node: ast.expr) -> bool:
    """A comparison with it chooses nothing."""
    while isinstance(user := code.parent[node], ast.IfExp):
        node = user
    if isinstance(user, ast.Dict):
        at = position_among(user.values, node)
        return at is not None and text_of(user.keys[at]) in _KEYS
    if isinstance(user, ast.keyword):
        call = code.parent[user]
        option = text_of(next(iter(getattr(call, "args", ())), None)) or ""
        return (option.lstrip("-").replace("-", "_") if user.arg == "default" else user.arg) in _KEYS
    if isinstance(user, ast.Call):  # get, setdefault or setattr
        return len(user.args) > 1 and user.args[-1] is node and text_of(user.args[-2]) in _KEYS
    targets = (
        user.targets
        if isinstance(user, ast.Assign)
        else [user.target]
        if isinstance(user, ast.AnnAssign)
        else []
    )
    names = (
        getattr(one, "attr", None) or getattr(one, "id", None) or text_of(getattr(one, "slice", None))
        for one in targets
    )
    return any(name in _KEYS for name in names)


RULE = Rule(
    "stream-schedule",
    "error",
    'A pipeline\'s `schedule_mode` is `"stream"`',
    "Only the fleet executor ran it. Paddle 3 accepts the value, and fails when it builds the program",
    "Train with `1F1B` or `FThenB`. For generation, write a loop of your own around `predict`",
    find,
    ("schedule_mode stream", "schedule-mode stream"),
)

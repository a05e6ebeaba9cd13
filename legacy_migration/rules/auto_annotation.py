"""auto.shard_tensor, auto.shard_op and auto.fetch."""

from collections.abc import Iterator

from legacy_migration.findings import Hit, Rule
from legacy_migration.project import ENGINES, TO_STATIC, Project
from legacy_migration.rules.common import move_to_runtime, with_auto
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.python_names import AUTO, RUNTIME

_NAMES = {f"{AUTO}.{name}": name for name in ("shard_tensor", "shard_op", "fetch")}
_BY_HAND = (
    f"Under an Engine, use the one in {RUNTIME}. Under dist.to_static, use dist.shard_tensor and dist.reshard"
)


def find(parsed: Parsed, project: Project) -> Iterator[Hit]:
    if not (code := parsed.code):
        return
    is_own = any(code.uses(*ENGINES)) and not any(code.uses(*TO_STATIC))
    for node, path in code.uses(*_NAMES):
        hit = Hit(code.source, code.place(node), f"auto.{_NAMES[path]} does not work in PIR mode")
        # Without the runtime's Engine, its annotations would do nothing.
        if is_own or (project.has_engine and not project.has_to_static):
            yield hit._replace(fix=move_to_runtime(code, node, _NAMES[path], project))
        else:
            yield hit._replace(remedy=_BY_HAND)


RULE = Rule(
    "auto-annotation",
    "error",
    "A use of `auto.shard_tensor`, `auto.shard_op` or `auto.fetch`",
    "They mark the variables of 2.6's programs, and PIR has none",
    f"Use those of `{RUNTIME}`, with its Engine",
    find,
    ("paddle distributed shard_op", *with_auto("shard_tensor", "fetch")),
    fixes="moves to them if the file, or else the project, has an Engine and no `dist.to_static`",
    is_supplied=True,
)

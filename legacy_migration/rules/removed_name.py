"""Other removed names."""

from collections.abc import Iterator

from legacy_migration import removed
from legacy_migration.findings import Hit, Rule
from legacy_migration.project import Project
from legacy_migration.rules.common import hit_on_absent, removal_if_unused
from legacy_migration.sources.parsed import Parsed

_STEMS = "LoDTensor", "_lod_tensor"  # one search rules out several names
# Names that most training code has in another sense, with the words that narrow them down.
_COMMON = {
    "checkpoint": (
        *("distributed.checkpoint", "dist.checkpoint", "'paddle.distributed import' ', checkpoint'"),
        *("'distributed import checkpoint'", "'distributed import (' ' checkpoint'"),
        *(f"checkpoint.{name}" for name in ("save_state_dict", "load_state_dict", "metadata", "utils")),
    ),
    "not_to_static": ("jit.api not_to_static", "api.not_to_static"),
    "topology": ("topology auto_parallel static", "static.topology"),
}


def find(parsed: Parsed, project: Project) -> Iterator[Hit]:
    if not (code := parsed.code):
        return
    for node, path in code.uses(*removed.OTHER_NAMES):
        successor = removed.OTHER_NAMES[path]
        remedy = f"Use {successor}" if successor else "It has no successor: remove what needs it"
        fix = removal_if_unused(code, node, project)
        yield from hit_on_absent(code, node, f"{path} is gone", remedy, fix)


def _words(name: str) -> list[str]:
    stem = next((one for one in _STEMS if one in name), name)
    return [f"paddle {stem} {one}" for one in _COMMON.get(name, [name])]


RULE = Rule(
    "removed-name",
    "error",
    "Another name that Paddle 3 has removed",
    "These internals are gone, among others: " + ", ".join(f"`{path}`" for path in removed.OTHER_NAMES),
    "Use the successor that the finding names",
    find,
    tuple(one for path in removed.OTHER_NAMES for one in _words(path.rpartition(".")[2])),
    fixes="removes imports that are not used",
)

"""The generator dataloader."""

import ast
from collections.abc import Iterator

from legacy_migration import removed
from legacy_migration.findings import Hit, Rule
from legacy_migration.project import OUR_ENGINE, STOCK_ENGINE, Project
from legacy_migration.rules.common import ENGINE_RULE, hit_on_absent, removal_if_unused
from legacy_migration.sources.parsed import Parsed
from legacy_migration.sources.python_code import Code
from legacy_migration.sources.python_names import AUTO

_MAKERS = ("dataloader_from_generator", "_prepare_dataloader_from_generator")
_PRIVATE = ("_inner_dataloader", "_steps", "_cur_step")
_CLASS = "DistributedDataLoaderFromGenerator"
_CLASSES = f"{AUTO}.static.dist_loader.{_CLASS}", f"{AUTO}.dist_loader.{_CLASS}"
_FROM_GENERATOR = [f"paddle.base.{module}.DataLoader.from_generator" for module in ("io", "reader")]
_DATASET = "Write a paddle.io.IterableDataset, and feed the batches of a paddle.io.DataLoader"


def find(parsed: Parsed, project: Project) -> Iterator[Hit]:
    if not (code := parsed.code):
        return
    yield from _members(code, project)
    for node, _ in code.uses(*_CLASSES):
        remedy = f"Call dataloader_from_generator on {OUR_ENGINE}"
        yield from hit_on_absent(
            code, node, f"{_CLASS} fails in PIR mode", remedy, removal_if_unused(code, node, project)
        )
    for node, path in code.uses(removed.FROM_GENERATOR):
        yield from hit_on_absent(code, node, f"{path} is gone", _DATASET)
    for call in code.calls(*_FROM_GENERATOR):
        if any(one.arg == "iterable" and getattr(one.value, "value", None) is False for one in call.keywords):
            yield Hit(
                code.source, code.place(call), "from_generator(iterable=False) fails in PIR mode", _DATASET
            )


def _members(code: Code, project: Project) -> Iterator[Hit]:
    """Where the owner is not known the name must tell, and `_steps` alone does not."""
    attributes = [node for node in code.of(ast.Attribute) if node.attr in (*_MAKERS, *_PRIVATE)]
    own = {one.name for one in code.of(ast.FunctionDef)}
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    has_maker = any(node.attr in _MAKERS and node.attr not in own for node in attributes)
    for node in attributes:
        owners = code.meanings(node.value)
        if any(one.startswith(STOCK_ENGINE) for one in owners):
            is_old = node.attr in _MAKERS or any(one.endswith("_from_generator()") for one in owners)
            if is_old:
                yield from _hits(code, node)
        elif not any(owners) and node.attr not in own:
            is_telling = node.attr in _MAKERS or (node.attr == "_inner_dataloader" and code.imports_paddle)
            is_loader = has_maker and "loader" in code.written(node.value)[-40:].lower()
            if (is_telling or is_loader) and not project.has_moved:
                yield from _hits(code, node)


def _hits(code: Code, node: ast.Attribute) -> Iterator[Hit]:
    what = f"Engine.{node.attr}" if node.attr in _MAKERS else f"The generator loader with its {node.attr}"
    for hit in hit_on_absent(code, node, f"{what} is gone"):
        yield hit._replace(offset=code.span(node)[1] - len(node.attr), follows=ENGINE_RULE)


RULE = Rule(
    "generator-dataloader",
    "error",
    "The generator dataloader, or one of its private attributes",
    "Paddle 3 has removed `dataloader_from_generator`, and with it `_inner_dataloader` and `_steps`. "
    "`dataloader` differs from it in what `batch_size` means, in each rank's samples and at the data's end",
    f"Make the Engine a `{OUR_ENGINE}`, which has them",
    find,
    ("from_generator", "_inner_dataloader", _CLASS),
    fixes="cures it by moving the Engine",
    is_supplied=True,
)

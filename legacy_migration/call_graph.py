"""The calls between some files of a project, as far as their names tell."""

import ast
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from legacy_migration.modules import Modules
from legacy_migration.sources.python_imports import Import
from legacy_migration.sources.python_outline import ANY, AS_SCRIPT, HERE, ON_IMPORT, Outline, Reference, Step

_MAX_FORWARDS = 12  # of a name, from one module to the next


class Block(NamedTuple):
    path: Path
    name: str


Node = Block | ast.Call


class Edge(NamedTuple):
    target: Node
    at: int
    runs: bool
    branch_end: int | None


def call_graph(outlines: Mapping[Path, Outline], modules: Modules) -> dict[Node, list[Edge]]:
    """Each block's edges, in the order of its text."""
    resolver = _Resolver(outlines, modules)
    graph: dict[Node, list[Edge]] = {
        Block(path, name): [edge for step in steps for edge in resolver.edges(path, step)]
        for path, outline in outlines.items()
        for name, steps in outline.blocks.items()
    }
    for path in outlines:  # `python -m` imports a script's packages first
        packages = [Edge(Block(one, ON_IMPORT), 0, False, None) for one in modules.packages_of(path)]
        graph[Block(path, AS_SCRIPT)][:0] = packages
    return graph


class _Resolver:
    def __init__(self, outlines: Mapping[Path, Outline], modules: Modules) -> None:
        self._outlines, self._modules = outlines, modules
        self._blocks = cache(self._find_blocks)

    def edges(self, path: Path, step: Step) -> Iterator[Edge]:
        target, at, runs, branch_end = step
        if not isinstance(target, Reference):
            yield Edge(target, at, runs, branch_end)
        elif target.names[-1:] == (ON_IMPORT,):
            is_sure = runs and len(self._modules.likely(target.module, path)) < 2
            # A star loads only those of a package's modules that it lists.
            wanted = Import(target.module, *(one for one in target.names[:-1] if one != "*"))
            for file in self._modules.loaded_by(wanted, path):
                if file != path:
                    yield Edge(Block(file, ON_IMPORT), at, is_sure, branch_end)
        else:
            found = self._blocks(path, target, 0)
            for block, is_exact in found.items():
                yield Edge(block, at, runs and is_exact and len(found) == 1, branch_end)

    def _find_blocks(self, path: Path, reference: Reference, depth: int) -> dict[Block, bool]:
        """Each with whether it is what was named, and not just what holds that."""
        module, names = reference
        if depth > _MAX_FORWARDS:
            return {}
        if module == HERE:
            return dict(self._in_file(path, names, depth))
        return dict(one for at in self._modules.likely(module, path) for one in self._at(at, names, depth))

    def _at(self, place: Path, names: tuple[str, ...], depth: int) -> Iterator[tuple[Block, bool]]:
        file = self._modules.file_at(place)
        if file and (found := self._blocks(file, Reference(HERE, names), depth + 1)):
            yield from found.items()
        elif names and self._modules.exists(place / names[0]):
            yield from self._at(place / names[0], names[1:], depth)

    def _in_file(self, path: Path, names: tuple[str, ...], depth: int) -> Iterator[tuple[Block, bool]]:
        if not (outline := self._outlines.get(path)):
            return
        if not names:  # the module is passed on, as to getattr
            yield Block(path, ANY), False
            return
        for size in range(len(names), 0, -1):
            if (name := ".".join(names[:size])) in outline.blocks:
                yield Block(path, name), size == len(names)
                return
        origins = outline.variables.get(names[0]) or [Reference(one, names[:1]) for one in outline.stars]
        for module, first in origins:
            yield from self._blocks(path, Reference(module, first + names[1:]), depth + 1).items()

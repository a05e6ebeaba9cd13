"""Which calls of `paddle.enable_static` run in a job that makes an Engine, in whichever of its files."""

import ast
from collections.abc import Iterator, Mapping
from itertools import takewhile
from pathlib import Path

from legacy_migration.checker.analysis.call_graph import (
    AS_SCRIPT,
    ON_IMPORT,
    CallGraphBuilder,
    CallSite,
    Edge,
    Node,
)
from legacy_migration.checker.analysis.engines import ENGINES
from legacy_migration.checker.analysis.graphs import ancestors, descendants
from legacy_migration.checker.analysis.index import ProjectIndex
from legacy_migration.checker.analysis.symbols import ANY, Definition
from legacy_migration.checker.parsers.python_names import INSTALL

ENABLE, DISABLE = "paddle.enable_static", "paddle.disable_static"


def find_enable_static_calls(index: ProjectIndex, engine_files: set[Path]) -> dict[tuple[Path, int], bool]:
    """The calls that may run with an Engine, by real path and offset. True if one surely runs before it."""
    calls: dict[str, set[Node]] = {name: set() for name in (ENABLE, DISABLE, INSTALL, *ENGINES)}
    builder, locations = CallGraphBuilder(index.files.finder), {}
    in_generators: set[Node] = set()  # a context manager's call holds for whatever its user runs
    for path in _relevant_files(index, engine_files):
        if code := index.parse_file(path).code:
            for name in calls:
                calls[name].update(code.calls(name))
            locations.update({call: (path, code.offset_of(call)) for call in code.calls(ENABLE)})
            generators = {code.scope[node] for node in code.of(ast.Yield)}
            in_generators.update(call for call in code.calls(ENABLE) if code.scope[call] in generators)
            builder.add(path, code, set(code.calls(*calls)))
    engines = set[Node]().union(*(calls[name] for name in ENGINES))
    order = _CallOrder(builder.build(), engines, calls[DISABLE], calls[INSTALL])
    sure = order.surely_before_engine()
    possible = sure | (order.possibly_with_engine() - (order.undone_at_once() - in_generators))
    return {location: call in sure for call, location in locations.items() if call in possible}


def _relevant_files(index: ProjectIndex, engine_files: set[Path]) -> set[Path]:
    """The files that lie, by their imports, between a job and its Engine or a change of the mode."""
    graph = index.import_graph
    to_engine = ancestors(engine_files, graph)
    to_enable = ancestors(index.files_with("enable_static"), graph)
    to_disable = ancestors(index.files_with("disable_static"), graph)
    return descendants(to_engine & to_enable, graph.get) & (to_engine | to_enable | to_disable)


class _CallOrder:
    """A call graph, with what in it runs before, with or after the making of an Engine."""

    def __init__(
        self, graph: Mapping[Node, list[Edge]], engines: set[Node], disables: set[Node], installs: set[Node]
    ) -> None:
        self._graph, self._disables, self._installs = graph, disables, installs
        self._named = {node: [edge.target for edge in edges] for node, edges in graph.items()}
        called = {node: [edge.target for edge in edges if edge.site.runs] for node, edges in graph.items()}
        self._callees = {callee for callees in called.values() for callee in callees}
        self._makes_engine = ancestors(engines, called)
        self._may_make_engine = ancestors(engines, self._named)
        self._may_undo = ancestors(disables | installs, self._named)

    def possibly_with_engine(self) -> set[Node]:
        makers = [node for node in self._may_make_engine if isinstance(node, Definition) and node.name != ANY]
        starts: list[Node] = [*makers, *(Definition(maker.path, ON_IMPORT) for maker in makers)]
        return descendants(starts, self._named_before_install)

    def surely_before_engine(self) -> set[Node]:
        makers = (node for node in self._makes_engine if isinstance(node, Definition))
        starts = [node for maker in makers for node in self._before_engine(maker)]
        return descendants(starts, self._not_undone)

    def undone_at_once(self) -> set[Node]:
        """What its caller follows with `disable_static`, before anything that may make an Engine."""
        undone = set()
        for edges in self._graph.values():
            disable: CallSite | None = None
            for target, site in reversed(edges):
                if target in self._disables:
                    disable = site
                elif target in self._may_make_engine:
                    disable = None
                elif disable and disable.branch_end in (None, site.branch_end):
                    undone.add(target)
        return undone

    def _named_before_install(self, node: Node) -> Iterator[Node]:
        """After `install()`, `enable_static` has no effect."""
        return takewhile(lambda target: target not in self._installs, self._named.get(node, ()))

    def _before_engine(self, maker: Definition) -> Iterator[Node]:
        """What `maker` always runs before something that makes an Engine, with nothing to undo it between."""
        earlier: list[Edge] = []
        is_entry = maker not in self._callees and maker.name not in (ON_IMPORT, AS_SCRIPT)
        if is_entry and Definition(maker.path, AS_SCRIPT) not in self._may_undo:
            earlier.append(Edge(Definition(maker.path, ON_IMPORT), CallSite(0)))
        for target, site in self._graph[maker]:
            if target in self._installs:
                return
            if target in self._may_undo:
                earlier.clear()
            elif site.runs and target in self._makes_engine:
                yield from (node for node, at in earlier if site.offset <= (at.branch_end or site.offset))
                earlier.clear()
            if site.runs:
                earlier.append(Edge(target, site))

    def _not_undone(self, node: Node) -> Iterator[Node]:
        """What `node` always runs, from its last call that may undo static mode."""
        for target, site in reversed(self._graph.get(node, ())):
            if site.runs and site.branch_end is None:
                yield target
            if target in self._may_undo:
                return

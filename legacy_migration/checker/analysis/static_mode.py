"""Which calls of `paddle.enable_static` run in a job that makes an Engine, in whichever of its files."""

import ast
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from legacy_migration.checker.analysis.call_graph import (
    AS_SCRIPT,
    ON_IMPORT,
    CallGraphBuilder,
    CallSite,
    Edge,
    Node,
    called,
    named,
)
from legacy_migration.checker.analysis.engines import ENGINES
from legacy_migration.checker.analysis.graphs import ancestors, descendants, origins, reverse
from legacy_migration.checker.analysis.index import ProjectIndex
from legacy_migration.checker.analysis.static_graphs import graph_calls, may_build_graph
from legacy_migration.checker.analysis.symbols import ANY, Definition
from legacy_migration.checker.parsers.python_names import INSTALL

ENABLE, DISABLE = "paddle.enable_static", "paddle.disable_static"


class EnableStaticCall(NamedTuple):
    """How a call of `enable_static` stands to the project's Engines."""

    is_possible: bool = False  # it may run in a job with an Engine
    is_called: bool = False  # and by calls that can be followed, not as a callback or the like
    is_sure: bool = False  # it always runs before an Engine is made
    other_need: str | None = None  # what needs the real static mode that it gives


def find_enable_static_calls(
    index: ProjectIndex, engine_files: Collection[Path]
) -> dict[tuple[Path, int], EnableStaticCall]:
    """The calls in the files of jobs, by real path and offset."""
    calls = _Calls(index)
    calls.add(_relevant_files(index, engine_files, calls.to_graph))
    order = calls.order()
    sure = order.surely_before_engine()
    possible = sure | (order.possibly_with_engine() - (order.undone_at_once() - calls.in_generators))
    with_engine = sure | (possible & order.called_with_engine())
    locations = dict(calls.enables)
    movable = {path for call, (path, _) in locations.items() if call in with_engine or path in engine_files}
    needs = calls.other_needs(movable) if movable else {}
    return {
        location: EnableStaticCall(call in possible, call in with_engine, call in sure, needs.get(call))
        for call, location in locations.items()
    }


class _Calls:
    """The calls that concern static mode, in more and more of a project's files."""

    def __init__(self, index: ProjectIndex) -> None:
        self._index, self._builder, self._added = index, CallGraphBuilder(index.files.finder), set[Path]()
        self._by_name: dict[str, set[Node]] = {name: set() for name in (DISABLE, INSTALL, *ENGINES)}
        self._graphs: dict[Node, tuple[Path, str]] = {}  # each call that builds one, and how to describe it
        self.enables: dict[Node, tuple[Path, int]] = {}
        self.in_generators: set[Node] = set()  # a context manager's call holds for whatever its user runs
        self._order: _CallOrder | None = None
        builders = (path for path, text in index.python_texts.items() if may_build_graph(text))
        self.to_graph = ancestors(builders, index.import_graph)  # the files that may lead to a graph

    def add(self, paths: Iterable[Path]) -> None:
        for path in sorted(set(paths) - self._added):
            self._added.add(path)
            self._order = None
            if not (code := self._index.parse_file(path).code):
                continue
            for name, calls in self._by_name.items():
                calls.update(code.calls(name))
            enables, graphs = code.calls(ENABLE), graph_calls(code)
            self.enables.update({call: (path, code.offset_of(call)) for call in enables})
            for call in graphs:
                self._graphs[call] = (
                    path,
                    f"{code.source.describe(code.offset_of(call))} builds a graph by hand",
                )
            generators = {code.scope[node] for node in code.of(ast.Yield)}
            self.in_generators.update(call for call in enables if code.scope[call] in generators)
            self._builder.add(path, code, {*code.calls(*self._by_name), *enables, *graphs})

    def order(self) -> "_CallOrder":
        engines = set[Node]().union(*(self._by_name[name] for name in ENGINES))
        disables, installs = self._by_name[DISABLE], self._by_name[INSTALL]
        self._order = self._order or _CallOrder(self._builder.build(), engines, disables, installs)
        return self._order

    def other_needs(self, paths: set[Path]) -> dict[Node, str]:
        """For the calls in these files: a graph that needs their mode, or a script without an Engine."""
        index, imports = self._index, self._index.import_graph
        users = ancestors(paths, imports)
        self.add(users | (descendants(users, imports.get) & self.to_graph))
        order = self.order()
        callers = reverse(order.called)
        enabling = descendants(self.enables, callers.get)
        # A graph gets its mode from the nearest caller that also leads to enable_static.
        graphs: dict[Node, Node] = {call: call for call in self._graphs}
        builders = origins(graphs, lambda node: () if node in enabling else callers.get(node))
        needs = {node: self._graphs[call][1] for node, call in builders.items() if node in enabling}
        # With no such caller, as in a test's method, it is taken to be the graph's own file.
        served, in_file = descendants(needs, order.called.get), defaultdict(list)
        for call, (path, _) in self.enables.items():
            in_file[path].append(call)
        for call, (path, need) in self._graphs.items():
            if call not in served:
                needs |= dict.fromkeys(in_file.pop(path, ()), need)
        making = {
            node.path for node in order.may_make_engine if isinstance(node, Definition) and node.name != ANY
        }
        for path in sorted(users - set[Path]().union(*imports.values())):
            is_script = "__main__" in index.python_texts[path] or not any(
                index.files.finder.packages_of(path)
            )
            if is_script and path not in making:
                needs.setdefault(
                    Definition(path, AS_SCRIPT), f"{os.path.relpath(path)} runs it too, and makes no Engine"
                )
        return origins(needs, order.called.get)


def _relevant_files(index: ProjectIndex, engine_files: Collection[Path], to_graph: set[Path]) -> set[Path]:
    """The files that lie, by their imports, between a job and its Engine, a graph or a change of the mode."""
    graph = index.import_graph
    to_engine = ancestors(engine_files, graph)
    to_enable = ancestors(index.files_with("enable_static"), graph)
    to_disable = ancestors(index.files_with("disable_static"), graph)
    return descendants(to_engine & to_enable, graph.get) & (to_engine | to_enable | to_disable | to_graph)


class _CallOrder:
    """A call graph, with what in it runs before, with or after the making of an Engine."""

    def __init__(
        self, graph: Mapping[Node, list[Edge]], engines: set[Node], disables: set[Node], installs: set[Node]
    ) -> None:
        self._graph, self._disables, self._installs = graph, disables, installs
        self._named, self.called = named(graph), called(graph)
        self._callees = {callee for callees in self.called.values() for callee in callees}
        self._makes_engine = ancestors(engines, self.called)
        self.may_make_engine = ancestors(engines, self._named)
        self._may_undo = ancestors(disables | installs, self._named)

    def possibly_with_engine(self) -> set[Node]:
        return descendants(self._job_starts(), lambda node: self._before_install(self._named.get(node, ())))

    def called_with_engine(self) -> set[Node]:
        return descendants(self._job_starts(), lambda node: self._before_install(self.called.get(node, ())))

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
                elif target in self.may_make_engine:
                    disable = None
                elif disable and disable.branch_end in (None, site.branch_end):
                    undone.add(target)
        return undone

    def _job_starts(self) -> list[Node]:
        makers = [node for node in self.may_make_engine if isinstance(node, Definition) and node.name != ANY]
        return [*makers, *(Definition(maker.path, ON_IMPORT) for maker in makers)]

    def _before_install(self, targets: Iterable[Node]) -> Iterator[Node]:
        """After `install()`, `enable_static` has no effect."""
        return takewhile(lambda target: target not in self._installs, targets)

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

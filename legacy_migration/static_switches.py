"""Which calls of `paddle.enable_static` run in a job that makes an Engine, in whichever of its files."""

import ast
from collections.abc import Iterator, Mapping
from pathlib import Path

from legacy_migration.call_graph import Block, Edge, Node, call_graph
from legacy_migration.graphs import reached, reaching
from legacy_migration.project import ENGINES, Project
from legacy_migration.sources.python_outline import ANY, AS_SCRIPT, ON_IMPORT, Outline

ENABLE, DISABLE, INSTALL = "paddle.enable_static", "paddle.disable_static", "legacy_migration.install"


def verdicts(project: Project) -> dict[tuple[Path, int], bool]:
    """By real path and offset: whether the call surely comes before an Engine, or only may."""
    calls: dict[str, set[Node]] = {name: set() for name in (ENABLE, DISABLE, INSTALL, *ENGINES)}
    places, outlines = {}, {}
    lent: set[Node] = set()  # a context manager's switch holds for whatever its user runs
    for path in _concerned(project):
        # Not by project.parse, which would keep each tree.
        if code := project.parsed(project.read(path)).code:
            own = {name: code.calls(name) for name in calls}
            for name, found in own.items():
                calls[name].update(found)
            places.update({call: (path, code.place(call)) for call in own[ENABLE]})
            suspending = {code.scope[one] for one in code.of(ast.Yield)}
            lent.update(call for call in own[ENABLE] if code.scope[call] in suspending)
            outlines[path] = Outline(code, {call for found in own.values() for call in found})
    engines = set[Node]().union(*(calls[name] for name in ENGINES))
    jobs = _Jobs(call_graph(outlines, project.modules), engines, calls[DISABLE], calls[INSTALL])
    sure = jobs.before_an_engine()
    concerned = sure | (jobs.possible() - (jobs.undone() - lent))
    return {place: call in sure for call, place in places.items() if call in concerned}


def _concerned(project: Project) -> set[Path]:
    """The files that lie, by their imports, between a job and its Engine or its switches."""
    imports = project.imports
    with_engine = reaching(project.engine_files, imports)
    with_switch = reaching(project.files_with("enable_static"), imports)
    in_jobs = reached(with_engine & with_switch, lambda path: imports.get(path, ()))
    with_undoing = reaching(project.files_with("disable_static"), imports)
    return in_jobs & (with_engine | with_switch | with_undoing)


class _Jobs:
    def __init__(
        self, edges: Mapping[Node, list[Edge]], engines: set[Node], disables: set[Node], installs: set[Node]
    ) -> None:
        self._edges, self._disables, self._installs = edges, disables, installs
        self._named = {node: [one.target for one in own] for node, own in edges.items()}
        run = {node: [one.target for one in own if one.runs] for node, own in edges.items()}
        self._called = {one for own in run.values() for one in own}
        self._makers, self._possible_makers = reaching(engines, run), reaching(engines, self._named)
        self._undoing = reaching(disables | installs, self._named)

    def possible(self) -> set[Node]:
        blocks = [one for one in self._possible_makers if isinstance(one, Block) and one.name != ANY]
        starts = [*blocks, *(Block(one.path, ON_IMPORT) for one in blocks)]
        return reached(starts, self._until_install)

    def before_an_engine(self) -> set[Node]:
        starts = [one for block in self._makers if isinstance(block, Block) for one in self._preceding(block)]
        return reached(starts, self._left_on)

    def undone(self) -> set[Node]:
        """What its own block follows with `disable_static`, before anything that may make an Engine."""
        undone = set()
        for edges in self._edges.values():
            undoing: Edge | None = None
            for edge in reversed(edges):
                if edge.target in self._disables:
                    undoing = edge
                elif edge.target in self._possible_makers:
                    undoing = None
                elif undoing and undoing.branch_end in (None, edge.branch_end):
                    undone.add(edge.target)
        return undone

    def _until_install(self, node: Node) -> Iterator[Node]:
        """From there on the call is ignored."""
        for target in self._named.get(node, ()):
            if target in self._installs:
                return
            yield target

    def _preceding(self, block: Block) -> Iterator[Node]:
        """What it always runs before something that makes an Engine, with nothing to undo it in between."""
        waiting: list[Edge] = []
        is_entry = block not in self._called and block.name not in (ON_IMPORT, AS_SCRIPT)
        if is_entry and Block(block.path, AS_SCRIPT) not in self._undoing:
            waiting.append(Edge(Block(block.path, ON_IMPORT), 0, True, None))
        for edge in self._edges[block]:
            if edge.target in self._installs:
                return
            if edge.target in self._undoing:
                waiting.clear()
            elif edge.runs and edge.target in self._makers:
                yield from (one.target for one in waiting if edge.at <= (one.branch_end or edge.at))
                waiting.clear()
            if edge.runs:
                waiting.append(edge)

    def _left_on(self, node: Node) -> Iterator[Node]:
        """What it always runs, from the last thing that may undo a switch."""
        for edge in reversed(self._edges.get(node, ())):
            if edge.runs and edge.branch_end is None:
                yield edge.target
            if edge.target in self._undoing:
                return

"""Which files form a job: those that make an Engine, those that import them, and all that these import."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path

from legacy_migration.checker.analysis.dynamic_imports import DynamicImports
from legacy_migration.checker.analysis.engines import RUNTIME_ENGINE, EngineUsage
from legacy_migration.checker.analysis.graphs import descendants, origins, reverse
from legacy_migration.checker.analysis.index import ProjectIndex


class Jobs:
    """A project's jobs with an Engine. All paths are real."""

    def __init__(self, index: ProjectIndex, engines: EngineUsage, dynamic_imports: DynamicImports) -> None:
        self._index, self._engines, self._dynamic_imports = index, engines, dynamic_imports

    @cached_property
    def files(self) -> set[Path]:
        """The files of all jobs, with the annotated modules that a job may load by a computed name."""
        return descendants(self.importers(self._engines.files), self._graph.get)

    def importers(self, paths: Iterable[Path]) -> set[Path]:
        """The files themselves, and all that import them, directly or not."""
        return descendants(paths, self._imported_by.get)

    def groups(self, linking: Collection[Path]) -> dict[Path, Path]:
        """Join the jobs that share one of these files. Each file that leads to one gets its group's name."""
        graph, ends = self._graph, sorted(self.files.intersection([*linking, *self._engines.files]))
        imported_by = reverse({path: graph.get(path, ()) for path in self.files})
        between = descendants(ends, imported_by.get)
        groups: dict[Path, Path] = {}
        for end in ends:
            if end not in groups:
                group = descendants([end], lambda path: between & {*graph[path], *imported_by.get(path, ())})
                groups.update(dict.fromkeys(group, end))
        return groups

    def is_migrated(self, path: Path) -> bool:
        """Whether all Engines that run with the file are the runtime's. Outside a job, all count."""
        classes = self._engines.classes
        if len(classes) > 1 and path in self.files:
            return path not in self._with_paddles_engine
        return classes == {RUNTIME_ENGINE}

    def to_static_user(self, path: Path) -> str | None:
        """A file whose `dist.to_static` may run this module. Outside a job, any may."""
        users = self._engines.to_static_files
        if users and path in self.files:
            loaders = [path, *self._dynamic_imports.loaders_of(path)]
            users = [self._with_to_static[loader] for loader in loaders if loader in self._with_to_static]
        return os.path.relpath(users[0]) if users else None

    @cached_property
    def _with_paddles_engine(self) -> set[Path]:
        makers = (path for path, classes in self._engines.files.items() if classes != {RUNTIME_ENGINE})
        return descendants(self.importers(makers), self._graph.get)

    @cached_property
    def _with_to_static(self) -> dict[Path, Path]:
        scripts = origins({path: path for path in self._engines.to_static_files}, self._imported_by.get)
        return origins(scripts, self._index.import_graph.get)

    @cached_property
    def _imported_by(self) -> dict[Path, list[Path]]:
        return reverse(self._index.import_graph)

    @cached_property
    def _graph(self) -> dict[Path, set[Path]]:
        graph = self._index.import_graph
        imported = descendants(self.importers(self._engines.files), graph.get)
        loaded = defaultdict(set)
        for path, text in self._index.python_texts.items():
            if path not in imported and may_have_annotations(text):
                for loader in self._dynamic_imports.loaders_of(path):
                    loaded[loader].add(path)
        return {path: imports | loaded[path] for path, imports in graph.items()}


def may_have_annotations(text: str) -> bool:
    return "shard_op" in text or ("auto" in text and ("shard_tensor" in text or "fetch" in text))

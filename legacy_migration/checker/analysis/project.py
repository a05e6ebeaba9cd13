"""What a rule can ask about the other files."""

from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path

from legacy_migration.checker.analysis.config_usage import ConfigUsage
from legacy_migration.checker.analysis.dynamic_imports import DynamicImports
from legacy_migration.checker.analysis.engines import EngineUsage
from legacy_migration.checker.analysis.exports import project_exports
from legacy_migration.checker.analysis.flag_scope import FlagScope
from legacy_migration.checker.analysis.index import ProjectIndex
from legacy_migration.checker.analysis.jobs import Jobs
from legacy_migration.checker.analysis.name_usage import NameUsage
from legacy_migration.checker.analysis.static_mode import EnableStaticCall, find_enable_static_calls
from legacy_migration.checker.parsers.documents import Config
from legacy_migration.checker.parsers.inheritance import config_of
from legacy_migration.checker.parsers.parsed import ParsedFile


class Project:
    """The analyses of one index. Each runs once, and only if a rule asks for it."""

    def __init__(self, index: ProjectIndex) -> None:
        self.index = index
        self._parse_base = cache(index.parse_file)

    def configs(self, parsed: ParsedFile) -> Iterator[Config]:
        return (config_of(document, self._parse_base) for document in parsed.documents)

    @cached_property
    def engines(self) -> EngineUsage:
        return EngineUsage(self.index)

    @cached_property
    def jobs(self) -> Jobs:
        return Jobs(self.index, self.engines, self._dynamic_imports)

    @cached_property
    def config_usage(self) -> ConfigUsage:
        return ConfigUsage(self.index, self.engines, self._dynamic_imports)

    @cached_property
    def exports(self) -> bool:
        return project_exports(self.index)

    @cached_property
    def names(self) -> NameUsage:
        return NameUsage(self.index, self._dynamic_imports)

    @cached_property
    def flag_scope(self) -> FlagScope:
        return FlagScope(self.index, self.engines, self._dynamic_imports)

    @cached_property
    def enable_static_calls(self) -> dict[tuple[Path, int], EnableStaticCall]:
        return find_enable_static_calls(self.index, self.engines.files)

    @cached_property
    def _dynamic_imports(self) -> DynamicImports:
        return DynamicImports(self.index)

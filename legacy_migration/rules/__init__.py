"""The table of rules. An id never changes its meaning."""

from legacy_migration.rules import (
    auto_annotation,
    auto_engine,
    changed_meaning,
    dtype_comparison,
    engine_internals,
    execution_strategy,
    executor_flag,
    fleet_executor,
    fluid,
    generator_dataloader,
    pir_disabled,
    removed_flag,
    removed_name,
    renamed_keyword,
    static_mode,
    stream_schedule,
    unchecked_file,
    unsupported_option,
    use_new_executor,
)

_MODULES = (
    *(auto_engine, auto_annotation, generator_dataloader, engine_internals, static_mode),
    *(executor_flag, use_new_executor, removed_flag, pir_disabled),
    *(fleet_executor, stream_schedule, execution_strategy, fluid, removed_name, renamed_keyword),
    *(unsupported_option, changed_meaning, dtype_comparison, unchecked_file),
)
RULES = {module.RULE.id: module.RULE for module in _MODULES}

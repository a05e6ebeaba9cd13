"""The table of rules, and the prefilter that their identifiers make. An id never changes its meaning."""

from legacy_migration.checker.parsers.python_reach import reach_by_paths, reach_by_words
from legacy_migration.checker.parsers.python_search import is_outside_prose, words_of
from legacy_migration.checker.rules import (
    call_matching,
    changed_calls,
    dtype_comparison,
    engine,
    engine_internals,
    flags,
    fleet_executor,
    fluid,
    inference_files,
    removed_api,
    static_mode,
    static_programs,
    strategy,
    unchecked_file,
)

_MODULES = (
    engine,
    engine_internals,
    static_mode,
    flags,
    fleet_executor,
    fluid,
    removed_api,
    strategy,
    changed_calls,
    dtype_comparison,
    inference_files,
    static_programs,
)
RULES = {rule.id: rule for module in (*_MODULES, unchecked_file) for rule in module.RULES}

# These rules look for thousands of names, so their identifiers say little, and a search takes their place.
_SEARCHES = {
    removed_api.may_find: [RULES["removed-name"]],
    static_programs.may_find: [*static_programs.RULES],
    call_matching.may_find: [*changed_calls.RULES],
}
_SEARCHED = {rule for rules in _SEARCHES.values() for rule in rules}
# Each set of identifiers, with whether only Python's own syntax can hold them.
_GROUPS = [
    (group, not (rule.in_config or rule.in_flag or rule.in_file))
    for rule in RULES.values()
    if rule not in _SEARCHED
    for group in rule.identifiers
]


def matches_prefilter(text: str) -> bool:
    """Whether any rule can find something in the text. Most files then need no syntax tree."""
    words = words_of(text)
    for group, is_python in _GROUPS:
        if words >= group and all(is_outside_prose(text, word, is_python) for word in group):
            return True
    reaches = (reach(text) for reach in (reach_by_words, reach_by_paths))  # the second is slower, and exact
    return all(any(may_find(text, reach) for may_find in _SEARCHES) for reach in reaches)

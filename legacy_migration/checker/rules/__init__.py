"""The table of rules, and the prefilter that their identifiers make. An id never changes its meaning."""

import re

from legacy_migration.checker.rules import (
    changed_calls,
    dtype_comparison,
    engine,
    engine_internals,
    flags,
    fleet_executor,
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
    removed_api,
    strategy,
    changed_calls,
    dtype_comparison,
    inference_files,
    static_programs,
)
RULES = {rule.id: rule for module in (*_MODULES, unchecked_file) for rule in module.RULES}

_GROUPS = [set(map(str.encode, group)) for rule in RULES.values() for group in rule.identifiers]
_IDENTIFIERS = frozenset[bytes]().union(*_GROUPS)
_ONLY_WORDS = re.sub(rb"\W", b" ", bytes(range(256)))  # a table for bytes.translate
_OPTION = re.compile(r"-[-o]([\w.-]+)")


def matches_prefilter(text: str) -> bool:
    """Whether any rule can find something in the text. Most files then need no syntax tree."""
    # In `--schedule-mode`, `-oGlobal.seed` and "a\nFLAGS_b" an identifier is no word by itself.
    words = " ".join([text.replace("\\n", " "), " ".join(_OPTION.findall(text)).replace("-", "_")])
    present = _IDENTIFIERS.intersection(words.encode("ascii", "replace").translate(_ONLY_WORDS).split())
    return any(map(present.issuperset, _GROUPS))

"""Choosing the fixes of one file that provably do what they intend, and nothing else."""

from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from legacy_migration.checker import parsers
from legacy_migration.checker.parsers.edits import Fix, directives
from legacy_migration.checker.parsers.text import Edit, Source, SourceError

# The search for a faulty fix parses the file at each try, so it ends after this many characters or tries.
_SEARCHED_CHARACTERS, _MIN_TRIES = 3_000_000, 48
_UNPROVEN = "the edit could not be proven to change nothing else"


class Selection(NamedTuple):
    """The outcome for a file's fixes. A fix that is in neither field waits for the next round."""

    edits: list[Edit]  # in the order of the text
    rejected: dict[int, str]  # the cause, by the fix's key


def select(source: Source, fixes: Mapping[int, Fix]) -> Selection:
    """Verify all fixes at once, and bisect a group that fails."""
    accepted: list[Fix] = []
    rejected: dict[int, str] = {}
    groups = deque([list(fixes)] if fixes else [])
    for _ in range(max(_MIN_TRIES, _SEARCHED_CHARACTERS // (len(source.text) + 1))):
        if not groups:
            break
        group = groups.popleft()
        trial = _compatible([*accepted, *(fixes[key] for key in group)], len(source.text))
        if not (cause := _fault(source, trial)):
            accepted = trial
        elif len(group) > 1:
            groups += group[: len(group) // 2], group[len(group) // 2 :]
        elif not accepted or _fault(source, [fixes[group[0]]]):
            rejected[group[0]] = cause
    if not accepted:
        rejected.update((key, _UNPROVEN) for group in groups for key in group)
    return Selection(_edits(accepted), rejected)


def _fault(before: Source, fixes: Sequence[Fix]) -> str | None:
    """None if the new bytes, decoded and parsed afresh, give the old tree but for what the fixes intend."""
    try:
        after = before.edited(_edits(fixes))
    except SourceError as failure:
        return str(failure)
    if directives(after.text) != directives(before.text):
        return "the edit would turn a comment into a directive"
    try:
        expected = parsers.syntax(before, {change for fix in fixes for change in fix.changes})
        return None if parsers.syntax(after) == expected else _UNPROVEN
    except (SourceError, RecursionError):
        return _UNPROVEN


def _edits(fixes: Iterable[Fix]) -> list[Edit]:
    return sorted({edit for fix in fixes for edit in fix.edits})


def _compatible(fixes: Iterable[Fix], length: int) -> list[Fix]:
    """The fixes that can be made together: none overlap, and they empty no block or list."""
    chosen: list[Fix] = []
    edits: set[Edit] = set()
    removed: Counter[int] = Counter()
    taken = bytearray(2 * length + 1)  # characters at odd places, and the gaps between them at even ones
    for fix in fixes:
        new = [edit for edit in fix.edits if edit not in edits]
        spans = [
            (2 * start + 1, 2 * end) if end > start else (2 * start, 2 * start + 1) for start, end, _ in new
        ]
        block, size = fix.siblings or (-1, 1)
        if removed[block] == size - 1 > 0 or any(1 in taken[start:end] for start, end in spans):
            continue
        removed[block] += 1
        chosen.append(fix)
        edits.update(new)
        for start, end in spans:
            taken[start:end] = b"\1" * (end - start)
    return chosen

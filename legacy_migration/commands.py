"""`check`, `fix` and `rules`."""

import sys
import textwrap
from argparse import Namespace
from collections.abc import Iterable

from legacy_migration import fix as fixing
from legacy_migration import report, sources
from legacy_migration.check import Report
from legacy_migration.check import check as run_rules
from legacy_migration.diffs import Diff
from legacy_migration.discovery import Found, discover
from legacy_migration.errors import MigrationError
from legacy_migration.findings import Rule
from legacy_migration.project import Project
from legacy_migration.rules import RULES, unchecked_file
from legacy_migration.sarif import as_sarif
from paddle_ucx.console import FAILED, FINE, FOUND, counted, print_json, print_line, print_table


def check(arguments: Namespace) -> int:
    chosen = _chosen(arguments)
    return _show(run_rules(_files(arguments), chosen, Project(arguments.paths)), arguments.format)


def fix(arguments: Namespace) -> int:
    chosen, files = _chosen(arguments), _files(arguments)
    fixing.recover(arguments.paths, files)
    planned = fixing.plan(arguments.paths, files, chosen)
    if arguments.diff:
        for change in planned.changes.values():
            _show_diff(fixing.diff(change, redact=not arguments.show_values))
    else:
        fixing.write(planned)
        for change in planned.changes.values():
            print_line(f"Fixed {change.before.path}", sys.stderr)
    for path, cause in planned.refusals.items():
        print_line(f"{path} was left as it is: {cause}. Change it by hand.", sys.stderr)
    left = run_rules(files, chosen, planned.project(arguments.paths))
    if arguments.diff:
        changed, remaining = len(planned.changes), len(left.findings)
        print_line(
            f"{counted(changed, 'file')} would change, leaving {counted(remaining, 'finding')}.", sys.stderr
        )
        status = FOUND if changed else _status(left)
    else:
        status = _show(left, arguments.format)
    return FAILED if planned.refusals else status


def rules(arguments: Namespace) -> int:
    if arguments.markdown:
        print(report.rules_page())
    elif arguments.ids:
        for rule in _named(arguments.ids):
            print(rule.id, *map(textwrap.fill, report.explanation(rule)), sep="\n\n", end="\n\n")
    else:
        print_table(
            [(one.id, one.severity, "fix" if one.fixes else "", one.summary) for one in RULES.values()]
        )
    return FINE


def _files(arguments: Namespace) -> list[Found]:
    files = discover(arguments.paths, arguments.exclude, gitignore=not arguments.no_gitignore)
    return [one for one in files if not arguments.known_only or one.obstacle or sources.is_known(one.path)]


def _chosen(arguments: Namespace) -> list[Rule]:
    """To select some rules is not to accept files in which they could not look."""
    selected = [*_named(arguments.select), unchecked_file.RULE] if arguments.select else RULES.values()
    ignored = _named(arguments.ignore)
    return [rule for rule in RULES.values() if rule in selected and rule not in ignored]


def _named(lists: Iterable[str]) -> list[Rule]:
    ids = [name.strip() for one in lists for name in one.split(",")]
    if (unknown := next((name for name in ids if name not in RULES), None)) is not None:
        raise MigrationError(repr(unknown), "there is no such rule", "`legacy-migration rules` lists them")
    return [RULES[name] for name in ids]


def _show(found: Report, form: str) -> int:
    if form == "text":
        for line in report.as_text(found):
            print_line(line)
    else:
        print_json(report.as_json(found) if form == "json" else as_sarif(found))
    return _status(found)


def _show_diff(diff: Diff) -> None:
    sys.stdout.buffer.writelines(diff)
    if diff.hides_changes:
        consequence = "so its diff does not apply. For one that does, add --show-values"
    elif diff.lacks_context:
        consequence = "so git apply needs --unidiff-zero. For the full context, add --show-values"
    else:
        return
    print_line(f"{diff.path}: what may be secret is left out, {consequence}.", sys.stderr)


def _status(found: Report) -> int:
    return FOUND if found.findings else FINE

"""`check`, `fix` and `rules`."""

import sys
import textwrap
from argparse import Namespace
from collections.abc import Iterable

from legacy_migration.checker import parsers
from legacy_migration.checker.analysis.index import ProjectIndex
from legacy_migration.checker.check import Report
from legacy_migration.checker.check import check as run_rules
from legacy_migration.checker.discovery import DiscoveredFile, discover
from legacy_migration.checker.fix import plan_fixes, recover
from legacy_migration.checker.output import json_formats, text
from legacy_migration.checker.output.diffs import Diff
from legacy_migration.checker.rules import RULES
from legacy_migration.checker.rules.base import Rule
from legacy_migration.checker.rules.unchecked_file import UNCHECKED_FILE
from legacy_migration.errors import MigrationError
from paddle_ucx._util.console import FAILED, FINE, FOUND, counted, print_json, print_line, print_table


def check(arguments: Namespace) -> int:
    selected = _selected_rules(arguments)
    return _show(run_rules(_files(arguments), selected, ProjectIndex(arguments.paths)), arguments.format)


def fix(arguments: Namespace) -> int:
    selected, files = _selected_rules(arguments), _files(arguments)
    recover(arguments.paths, files)
    plan = plan_fixes(arguments.paths, files, selected)
    if arguments.diff:
        for change in plan.changes.values():
            _show_diff(Diff(change, redact=not arguments.show_values))
    else:
        plan.write()
        for change in plan.changes.values():
            print_line(f"Fixed {change.before.path}", sys.stderr)
    for path, cause in plan.refusals.items():
        print_line(f"{path} was left as it is: {cause}. Change it by hand.", sys.stderr)
    left = run_rules(files, selected, plan.edited_index())
    if arguments.diff:
        changed, remaining = counted(len(plan.changes), "file"), counted(len(left.findings), "finding")
        print_line(f"{changed} would change, leaving {remaining}.", sys.stderr)
        status = FOUND if plan.changes or left.findings else FINE
    else:
        status = _show(left, arguments.format)
    return FAILED if plan.refusals else status


def rules(arguments: Namespace) -> int:
    if arguments.markdown:
        print(text.rules_page())
    elif arguments.ids:
        for rule in _rules_named(arguments.ids):
            print(rule.id, *map(textwrap.fill, text.explanation(rule)), sep="\n\n", end="\n\n")
    else:
        print_table(
            [(rule.id, rule.severity, "fix" if rule.fixes else "", rule.summary) for rule in RULES.values()]
        )
    return FINE


def _files(arguments: Namespace) -> list[DiscoveredFile]:
    files = discover(arguments.paths, arguments.exclude, gitignore=not arguments.no_gitignore)
    return [
        file for file in files if not arguments.known_only or file.obstacle or parsers.is_known(file.path)
    ]


def _selected_rules(arguments: Namespace) -> list[Rule]:
    """`--select` keeps unchecked-file, or a file that the selected rules could not read would pass."""
    selected = [*_rules_named(arguments.select), UNCHECKED_FILE] if arguments.select else RULES.values()
    ignored = _rules_named(arguments.ignore)
    return [rule for rule in RULES.values() if rule in selected and rule not in ignored]


def _rules_named(lists: Iterable[str]) -> list[Rule]:
    try:
        return [RULES[name.strip()] for names in lists for name in names.split(",")]
    except KeyError as unknown:
        remedy = "`legacy-migration rules` lists them"
        raise MigrationError(str(unknown), "there is no such rule", remedy) from None


def _show(report: Report, output_format: str) -> int:
    if output_format == "text":
        for line in text.as_text(report):
            print_line(line)
    else:
        print_json(json_formats.as_json(report) if output_format == "json" else json_formats.as_sarif(report))
    return FOUND if report.findings else FINE


def _show_diff(diff: Diff) -> None:
    sys.stdout.buffer.writelines(diff)
    if diff.hides_changes:
        consequence = "so its diff does not apply. For one that does, add --show-values"
    elif diff.lacks_context:
        consequence = "so git apply needs --unidiff-zero. For the full context, add --show-values"
    else:
        return
    print_line(f"{diff.path}: what may be secret is left out, {consequence}.", sys.stderr)

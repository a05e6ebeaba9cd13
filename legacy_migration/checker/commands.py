"""`check`, `fix` and `rules`."""

import atexit
import gc
import sys
import textwrap
from argparse import Namespace

from legacy_migration.checker import parsers
from legacy_migration.checker.analysis.index import ProjectIndex
from legacy_migration.checker.check import Report
from legacy_migration.checker.check import check as run_rules
from legacy_migration.checker.configuration import Configurations, rule_ids
from legacy_migration.checker.discovery import DiscoveredFile, discover
from legacy_migration.checker.output import json_formats, sarif, text
from legacy_migration.checker.output.diffs import Diff
from legacy_migration.checker.rules import RULES
from legacy_migration.errors import MigrationError
from paddle_ucx._util.console import FAILED, FINE, FOUND, counted, print_json, print_line, print_table

atexit.register(gc.freeze)  # or Python would search all syntax trees for garbage before it exits


def check(arguments: Namespace) -> int:
    files = _prepare(arguments)
    index, is_text = ProjectIndex(arguments.paths), arguments.format == "text"
    return _show(run_rules(files, RULES.values(), index, with_excerpts=is_text), arguments)


def fix(arguments: Namespace) -> int:
    from legacy_migration.checker.fix import plan_fixes, recover  # `check` starts sooner without it

    files = _prepare(arguments)
    recover(arguments.paths, files)
    plan = plan_fixes(arguments.paths, files, RULES.values())
    if arguments.diff:
        for change in plan.changes.values():
            _show_diff(Diff(change, redact=not arguments.show_values))
    else:
        plan.write()
        for change in plan.changes.values():
            print_line(f"Fixed {change.before.path}", sys.stderr)
    for path, cause in plan.refusals.items():
        print_line(f"{path} was left as it is: {cause}. Change it by hand.", sys.stderr)
    for path in plan.stranded:
        print_line(f"{path} was fixed without its job, and could not be put back. Run fix again.", sys.stderr)
    left = run_rules(files, RULES.values(), plan.edited_index(), plan.refusals, with_excerpts=True)
    if arguments.diff:
        for obstacle in dict.fromkeys(role.obstacle for role in left.roles.values() if role.obstacle):
            print_line(f"A job is left as it is: {obstacle}.", sys.stderr)
        changed, remaining = counted(len(plan.changes), "file"), counted(len(left.findings), "finding")
        print_line(f"{changed} would change, leaving {remaining}.", sys.stderr)
        status = FOUND if plan.changes or left.findings else FINE
    else:
        status = _show(left, arguments)
    return FAILED if plan.refusals else status


def rules(arguments: Namespace) -> int:
    if arguments.markdown:
        print(text.rules_page())
    elif arguments.ids:
        for rule in map(RULES.__getitem__, rule_ids(arguments.ids)):
            print(rule.id, *map(textwrap.fill, text.explanation(rule)), sep="\n\n", end="\n\n")
    else:
        print_table(
            [(rule.id, rule.severity, "fix" if rule.fixes else "", rule.summary) for rule in RULES.values()]
        )
    return FINE


def _prepare(arguments: Namespace) -> list[DiscoveredFile]:
    """The files, each with the rules that it ignores. It also settles the format."""
    configurations = Configurations(arguments)
    arguments.format = configurations.of_run.format
    if arguments.statistics and arguments.format == "sarif":
        raise MigrationError("--statistics", "SARIF has no form for it", "Add --format text or --format json")
    excluded, gitignore = (
        arguments.exclude + arguments.extend_exclude,
        configurations.of_run.respects_gitignore,
    )
    return [
        file._replace(ignored_rules=configurations.ignored_rules(file.path))
        for file in discover(arguments.paths, excluded, gitignore, configurations.excludes)
        if not arguments.known_only or file.obstacle or parsers.is_known(file.path)
    ]


def _show(report: Report, arguments: Namespace) -> int:
    if arguments.format == "text":
        for line in text.as_text(report, arguments.statistics):
            print_line(line)
    elif arguments.format == "json":
        print_json(
            json_formats.as_statistics(report) if arguments.statistics else json_formats.as_json(report)
        )
    else:
        log, notice = sarif.as_sarif(report)
        print_json(log)
        if notice:
            print_line(notice, sys.stderr)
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

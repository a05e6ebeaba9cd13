"""The flag that chose the executor, the function that read it, and the other flags."""

import ast
import re
from collections.abc import Iterator
from functools import partial

from legacy_migration import removed
from legacy_migration.checker.analysis.engines import ENGINES, PADDLE_ENGINE, RUNTIME_ENGINE
from legacy_migration.checker.analysis.project import Project
from legacy_migration.checker.parsers import python_edits
from legacy_migration.checker.parsers.documents import Config
from legacy_migration.checker.parsers.edits import Fix
from legacy_migration.checker.parsers.flags import FlagUse, FlagUseKind
from legacy_migration.checker.parsers.parsed import ParsedFile
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_names import RUNTIME, keywords_of
from legacy_migration.checker.rules.base import ENGINE_RULE, Rule, Violation
from legacy_migration.checker.rules.common import absent, is_fleetx, move_to_runtime, removal_if_unused

_FLAG, _FUNCTION = removed.EXECUTOR_FLAG, "use_new_executor"
# To a shell that sources it, or a launcher that splits it, `1 A=2` and `1,A=2` are two settings.
_SINGLE_VALUE = re.compile(r"[\w./:~+-]*")


def _check_executor_flag(use: FlagUse, parsed: ParsedFile, project: Project) -> Iterator[Violation]:
    if use.name != _FLAG:
        return
    violation, code = _describe_executor_flag(use, parsed, project), parsed.code
    if use.kind is FlagUseKind.ENVIRONMENT and use.removal and use.value is not None:
        if use.selects_new_executor and project.engines.flag_is_removable(_FLAG):
            violation = violation._replace(fix=use.removal)
        elif code and (fix := _flag_to_argument(parsed, use, project)):
            if code.calls(PADDLE_ENGINE):  # which takes no such argument
                violation = violation._replace(fixed_with=ENGINE_RULE)
            else:
                violation = violation._replace(fix=fix)
    yield violation


def _describe_executor_flag(use: FlagUse, parsed: ParsedFile, project: Project) -> Violation:
    at_use = partial(Violation, use.source, use.offset)
    if use.kind is FlagUseKind.MENTION:
        message = f"Paddle 3 does not read {_FLAG}, so this no longer tells which executor runs"
        return at_use(message).as_warning()
    if use.kind is FlagUseKind.CALL and not parsed.calls_install:
        return at_use(f"Paddle has no flag {_FLAG} to set or get, and raises")
    if use.selects_new_executor:
        remedy = "It says what is now the default: delete it once nothing reads it or sets it otherwise"
        return at_use(f"{_FLAG} has no effect on Paddle 3", remedy).as_warning()
    choice = "its choice as new_executor" if use.value is None else "new_executor=False"
    remedy = f"Pass {choice} to each {RUNTIME_ENGINE} that this setting reaches, and only then delete it"
    if project.engines.all_engines_migrated:
        return at_use(f"Only the runtime's Engine still reads {_FLAG}", remedy).as_warning()
    return at_use(f"Paddle 3 ignores {_FLAG}, which decided what batch_size means", remedy)


def _flag_to_argument(parsed: ParsedFile, use: FlagUse, project: Project) -> Fix | None:
    """Turn the setting into `new_executor=`, if it reaches all Engines of this file and nothing else."""
    code = parsed.code
    if not code or not use.removal or any(other.name == _FLAG and other is not use for other in parsed.flags):
        return None
    settings = (node for node in code.of(ast.Assign) if use.offset in range(*code.span(node)))
    calls, setting = code.calls(*ENGINES), next(settings, None)
    if not setting or not calls or not project.flag_scope.is_confined_to(code):
        return None
    reach = range(code.span(setting)[1], code.span(python_edits.block_of(code, setting)[-1])[1])
    additions = []
    for call in calls:
        is_reached = code.span(call)[0] in reach and code.qualified_names(call.func) <= set(ENGINES)
        addition = python_edits.keyword_addition(code, call, f"new_executor={use.selects_new_executor}")
        if not is_reached or not addition or keywords_of(call).keys() & {None, "new_executor"}:
            return None
        additions.append(addition)
    return python_edits.joined(use.removal, *additions)


def _find_function(code: PythonCode, project: Project) -> Iterator[Violation]:
    for node, _ in code.uses(removed.USE_NEW_EXECUTOR):
        removal = removal_if_unused(code, node, project)
        fix = removal if isinstance(removal, Fix) else move_to_runtime(code, node, _FUNCTION, project)
        yield from absent(code, node, f"Paddle 3 has no {_FUNCTION}", fix=fix)


def _find_setting(config: Config, _: Project) -> Iterator[Violation]:
    for setting in config.find_reportable(_FUNCTION):
        if is_fleetx(config) or config.source.names_paddle:
            message = f"Paddle 3 has one executor, so {_FUNCTION} chooses none"
            remedy = f"Pass its value to {RUNTIME_ENGINE} as new_executor"
            yield Violation.at_setting(setting, message, remedy).as_warning()


def _check_removed_flag(use: FlagUse, parsed: ParsedFile, project: Project) -> Iterator[Violation]:
    if use.name not in removed.OTHER_FLAGS:
        return
    remedy = removed.OTHER_FLAGS[use.name]
    fix: Fix | str | None = None
    if use.removal and not remedy and not use.is_guarded and project.engines.flag_is_removable(use.name):
        is_single = _SINGLE_VALUE.fullmatch(use.value or "")
        fix = use.removal if is_single else "its value may hold more than the flag's"
    raises = use.kind is FlagUseKind.CALL and not parsed.calls_install
    message = f"Paddle 3 has no flag {use.name}, and raises" if raises else f"Paddle 3 ignores {use.name}"
    violation = Violation(use.source, use.offset, message, remedy, fix=fix)
    yield violation if raises and not use.is_guarded else violation.as_warning()


def _check_pir_flag(use: FlagUse, *_: object) -> Iterator[Violation]:
    if use.name in removed.PIR_FLAGS and (use.value or "").lower() in ("0", "false"):
        yield Violation(use.source, use.offset, f"{use.name}={use.value} does not bring 2.6's programs back")


RULES = (
    Rule(
        id="executor-flag",
        severity="error",
        summary=f"`{_FLAG}`",
        reason="It chose between the fleet executor and the new one, and so decided which loader `fit` used "
        "and what `batch_size` meant. Paddle 3 ignores it in silence, so a job can train on other batches "
        "than before",
        replacement=f"Give the choice to `{RUNTIME_ENGINE}` as `new_executor`, and only then delete the flag",
        fixes="does so where a script sets it for its own Engines alone, and deletes a `True` that "
        "nothing needs",
        identifiers=[{_FLAG}],
        in_flag=_check_executor_flag,
    ),
    Rule(
        id="use-new-executor",
        severity="error",
        summary=f"Paddle's `{_FUNCTION}`, or a setting of that name in a Paddle job",
        reason="There is one executor now, and the function is gone",
        replacement=f"Use `{RUNTIME}.{_FUNCTION}`, which reads the flag as 2.6 did",
        fixes="moves to it, or removes an import that is not used",
        fixed_by_install=True,
        identifiers=[{_FUNCTION}],
        in_python=_find_function,
        in_config=_find_setting,
    ),
    Rule(
        id="removed-flag",
        severity="error",
        summary="Another flag that Paddle 3 has removed",
        reason="`set_flags` and `get_flags` raise for it, and PaddleFleetX gives them its `Global.flags`. In "
        "the environment it is ignored, which is a warning. The flags are "
        + ", ".join(f"`{name}`" for name in removed.OTHER_FLAGS),
        replacement="Delete it",
        fixes="deletes those that have no successor, unless the project reads them",
        identifiers=[{name} for name in removed.OTHER_FLAGS],
        in_flag=_check_removed_flag,
    ),
    Rule(
        id="pir-disabled",
        severity="warning",
        summary="PIR is switched off",
        reason="Off was 2.6's default. On 3.3.1 `FLAGS_enable_pir_api=0` breaks `matmul`, `gelu`, attention "
        "and gradient merge in static programs, and `FLAGS_enable_pir_in_executor=0` crashes the executor",
        replacement="Delete it. The runtime's Engine needs PIR",
        identifiers=[{name} for name in removed.PIR_FLAGS],
        in_flag=_check_pir_flag,
    ),
)

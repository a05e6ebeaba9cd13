"""Options of auto.Strategy and of PaddleFleetX's configs that have no equivalent, or another meaning."""

import ast
import re
from collections.abc import Iterator

from legacy_migration import removed
from legacy_migration.checker.analysis.engines import PADDLE_ENGINE, RUNTIME_ENGINE
from legacy_migration.checker.analysis.project import Project
from legacy_migration.checker.parsers.documents import Config, Setting
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_names import AUTO, keywords_of, text_of
from legacy_migration.checker.parsers.text import real_path
from legacy_migration.checker.rules.base import ENGINE_RULE, Rule, Violation
from legacy_migration.checker.rules.common import is_fleetx, through_auto

_STRATEGY = f"{AUTO}.Strategy"
_REMEDIES = {
    f"{section}.{field}".lstrip("."): remedy
    for section, fields in removed.STRATEGY_FIELDS.items()
    for field, remedy in fields.items()
}
# The other fields' defaults are empty, zero or False. A test compares them with Paddle's.
DEFAULTS = {
    "auto_mode": "semi",
    "partition_algor": "greedy_even",
    **dict.fromkeys(("param_comm_stream_num", "grad_comm_stream_num", "generation_batch_size"), 1),
    **dict.fromkeys(("param_bucket_size_numel", "grad_bucket_size_numel"), 1),
}
_FLEETX_SWITCHES = {
    ("Quantization", "enable"): "qat.enable",
    ("Tuning", "enable"): "tuning.enable",
    ("FusedPasses", "fused_linear"): "fused_passes.enable",
    ("FusedPasses", "fused_adamw"): "fused_passes.enable",
    ("Engine", "mix_precision", "use_fp16_guard"): "amp.use_fp16_guard",
    ("Engine", "mix_precision", "use_bf16_guard"): "amp.use_bf16_guard",
}
_NO_RECOMPUTE = "Model", "no_recompute_layers"
_SEED, _MAX_STEPS = ("Global", "seed"), ("Engine", "max_steps")
_BATCH_SIZES = [("Global", f"{scope}_batch_size") for scope in ("micro", "local", "global")]
_SEED_IS_SKIPPED = "is not applied by Paddle 3's auto parallel"


def _strategy_fields(code: PythonCode) -> Iterator[tuple[ast.AST, str, ast.AST | None]]:
    """Each field of a Strategy, such as "amp.enable", that is assigned or in its dict, and its value."""
    for node, name in code.references:
        if name.startswith(f"{_STRATEGY}().") and isinstance(getattr(node, "ctx", None), ast.Store):
            yield node, name.removeprefix(f"{_STRATEGY}()."), code.assigned(node)
    calls = code.calls(_STRATEGY)
    arguments = [value for call in calls for value in (*call.args, *keywords_of(call).values())]
    queue = [("", value) for value in code.with_assigned_values(arguments)]
    for section, mapping in queue:
        for key, value in (
            zip(mapping.keys, mapping.values, strict=True) if isinstance(mapping, ast.Dict) else ()
        ):
            if key and (field := text_of(key)):
                yield key, section + field, value
                queue.append((f"{section}{field}.", value))


def _find_unsupported_fields(code: PythonCode, project: Project) -> Iterator[Violation]:
    for node, field, value in _strategy_fields(code):
        given = getattr(value, "elts", None) or (value.value if isinstance(value, ast.Constant) else None)
        is_changed = field in _REMEDIES and given and given != DEFAULTS.get(field.rpartition(".")[2])
        # dist.to_static supports some of these, but it too skips quantization.
        if is_changed and (field == "qat.enable" or project.engines.has_engine):
            yield Violation.at_node(code, node, f"strategy.{field} is not carried over", _REMEDIES[field])


def _find_unsupported_settings(config: Config, project: Project) -> Iterator[Violation]:
    for violation, needs_engine in _unsupported_settings(config) if is_fleetx(config) else ():
        engines = project.config_usage.engines_of(config)
        if engines or (engines is None and (not needs_engine or project.engines.has_engine)):
            yield violation


def _unsupported_settings(config: Config) -> Iterator[tuple[Violation, bool]]:
    """Each with whether, in a config whose job is unknown, it counts only if the project has an Engine."""
    for keys, field in _FLEETX_SWITCHES.items():
        if (setting := config.get_reportable(*keys)) and setting.is_on:
            message = f"{'.'.join(keys)} is not carried over"
            yield Violation.at_setting(setting, message, _REMEDIES[field]), False
    layers, recompute = config.get_reportable(*_NO_RECOMPUTE), config.get("Model", "use_recompute")
    if layers and recompute and recompute.is_on:
        # A command gives its list as text.
        has_items = layers.entry.value.entries or any(map(str.isdigit, layers.text or ""))
        if has_items:
            message = f"{'.'.join(_NO_RECOMPUTE)} is not carried over"
            yield Violation.at_setting(layers, message, _REMEDIES["recompute.no_recompute_segments"]), True


def _find_seed(code: PythonCode, project: Project) -> Iterator[Violation]:
    for node, field, _ in _strategy_fields(code):
        if field == "seed" and not project.jobs.is_migrated(real_path(code.source.path)):
            message = f"strategy.seed {_SEED_IS_SKIPPED}"
            yield Violation.at_node(code, node, message)._replace(fixed_with=ENGINE_RULE)


def _find_changed_settings(config: Config, project: Project) -> Iterator[Violation]:
    for setting, message in _changed_settings(config) if is_fleetx(config) else ():
        engines = project.config_usage.engines_of(config)
        if PADDLE_ENGINE in (engines or ()) or (engines is None and not project.engines.all_engines_migrated):
            yield Violation.at_setting(setting, message)


def _changed_settings(config: Config) -> Iterator[tuple[Setting, str]]:
    if seed := config.get_reportable(*_SEED):
        yield seed, f"Global.seed, as the strategy's seed, {_SEED_IS_SKIPPED}"
    if (steps := config.get_reportable(*_MAX_STEPS)) and (steps.text is None or _number(steps) > 0):
        yield steps, "Engine.max_steps becomes steps_per_epoch, for which fit now runs one step more"
    micro, local, total = (_number(config.get(*keys)) for keys in _BATCH_SIZES)
    if not local and (replicas := _number(config.get("Distributed", "dp_degree"))):
        local = total // replicas
    sizes = [size for keys in _BATCH_SIZES if (size := config.get_reportable(*keys)) and _number(size)]
    if local > micro > 0 and sizes:
        sources = [layer.source for layer in config.layers]
        message = (
            "A local batch above micro_batch_size merges gradients, and then Paddle 3 gives the ranks "
            "other samples and continues to update during evaluation"
        )
        # The size that was set last made them differ.
        yield min(sizes, key=lambda size: sources.index(size.source)), message


def _number(setting: Setting | None) -> int:
    match = re.fullmatch(r"([0-9]{1,18})(\.0*)?", (setting and setting.text) or "")
    return int(match[1]) if match else 0


RULES = (
    Rule(
        id="unsupported-option",
        severity="warning",
        summary="An option of `auto.Strategy`, or of a PaddleFleetX config, that has no equivalent",
        reason="Paddle 3 skips some in silence, quantization among them. The runtime's Engine ignores "
        "those that change only speed or memory, and refuses the others",
        replacement="Follow the finding's remedy, which depends on the option",
        identifiers=[*through_auto("Strategy"), *map(set, (*_FLEETX_SWITCHES, _NO_RECOMPUTE))],
        in_python=_find_unsupported_fields,
        in_config=_find_unsupported_settings,
    ),
    Rule(
        id="changed-meaning",
        severity="warning",
        summary="A value that means something else to Paddle 3's auto parallel",
        reason="`strategy.seed` is skipped. In a PaddleFleetX config, after `_base_` and `-o`: `Global.seed` "
        "with it, `Engine.max_steps` gives one step more, and a `local_batch_size` above `micro_batch_size` "
        "turns on gradient merge, which now orders samples in another way and trains during evaluation",
        replacement=f"Keep the value, and run the job with `{RUNTIME_ENGINE}`. A config is not reported if "
        "all the scripts that the project starts with it make no Engine",
        identifiers=[*through_auto("Strategy", "seed"), *map(set, (_SEED, _MAX_STEPS, *_BATCH_SIZES))],
        in_python=_find_seed,
        in_config=_find_changed_settings,
    ),
)

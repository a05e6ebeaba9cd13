"""Fields of auto.Strategy that have no equivalent."""

import ast
from collections.abc import Iterator

from legacy_migration import removed
from legacy_migration.findings import Hit, Rule
from legacy_migration.project import Project
from legacy_migration.rules.common import is_fleetx, strategy_settings, with_auto
from legacy_migration.sources.documents import Setting
from legacy_migration.sources.parsed import Parsed

_FIELDS = {
    f"{section}.{field}".lstrip("."): remedy
    for section, fields in removed.STRATEGY_FIELDS.items()
    for field, remedy in fields.items()
}
# The others' are empty, zero or False. A test holds them against Paddle.
DEFAULTS = {
    "auto_mode": "semi",
    "partition_algor": "greedy_even",
    **dict.fromkeys(("param_comm_stream_num", "grad_comm_stream_num", "generation_batch_size"), 1),
    **dict.fromkeys(("param_bucket_size_numel", "grad_bucket_size_numel"), 1),
}
_IN_FLEETX = {
    ("Quantization", "enable"): ("qat", "enable"),
    ("Tuning", "enable"): ("tuning", "enable"),
    ("FusedPasses", "fused_linear"): ("fused_passes", "enable"),
    ("FusedPasses", "fused_adamw"): ("fused_passes", "enable"),
    ("Engine", "mix_precision", "use_fp16_guard"): ("amp", "use_fp16_guard"),
    ("Engine", "mix_precision", "use_bf16_guard"): ("amp", "use_bf16_guard"),
}
_SPARED_LAYERS = "Model", "no_recompute_layers"


def find(parsed: Parsed, project: Project) -> Iterator[Hit]:
    if code := parsed.code:
        for node, path, value in strategy_settings(code):
            given = getattr(value, "elts", None) or (value.value if isinstance(value, ast.Constant) else None)
            is_changed = path in _FIELDS and given and given != DEFAULTS.get(path.rpartition(".")[2])
            # dist.to_static takes some of these, but skips quantisation too.
            if is_changed and (path == "qat.enable" or project.has_engine):
                message = f"strategy.{path} is not carried over"
                yield Hit(code.source, code.place(node), message, _FIELDS[path])
    for config in filter(is_fleetx, project.configs(parsed)):
        for keys, (section, field) in _IN_FLEETX.items():
            if (setting := config.own(*keys)) and setting.is_on:
                message = f"{'.'.join(keys)} is not carried over"
                yield Hit(
                    setting.source, setting.entry.start, message, removed.STRATEGY_FIELDS[section][field]
                )
        layers, recompute = config.own(*_SPARED_LAYERS), config.get("Model", "use_recompute")
        if layers and recompute and recompute.is_on and _is_filled(layers) and project.has_engine:
            message = f"{'.'.join(_SPARED_LAYERS)} is not carried over"
            yield Hit(layers.source, layers.entry.start, message, _FIELDS["recompute.no_recompute_segments"])


def _is_filled(setting: Setting) -> bool:
    """A command gives its list as text."""
    return bool(setting.entry.value.entries) or any(map(str.isdigit, setting.text or ""))


RULE = Rule(
    "unsupported-option",
    "warning",
    "An option of `auto.Strategy`, or of a PaddleFleetX config, that has no equivalent",
    "Paddle 3 skips some in silence, quantisation among them. The runtime's Engine refuses them all",
    "Follow the finding's remedy, which depends on the option",
    find,
    (*with_auto("Strategy"), *(f"{keys[0]}. {'.'.join(keys)}" for keys in (*_IN_FLEETX, _SPARED_LAYERS))),
    tuple(" ".join(keys) for keys in (*_IN_FLEETX, _SPARED_LAYERS)),
)

"""Values that Paddle 3 accepts, and reads in another way."""

import re
from collections.abc import Iterator

from legacy_migration.findings import Hit, Rule
from legacy_migration.project import OUR_ENGINE, Project
from legacy_migration.rules.common import ENGINE_RULE, is_fleetx, strategy_settings, with_auto
from legacy_migration.sources.documents import Config, Setting
from legacy_migration.sources.parsed import Parsed

_SEED = "is not applied by Paddle 3's auto parallel"


def find(parsed: Parsed, project: Project) -> Iterator[Hit]:
    hits = [hit for config in filter(is_fleetx, project.configs(parsed)) for hit in _in_config(config)]
    if code := parsed.code:
        for node, field, _ in strategy_settings(code):
            if field == "seed":
                hits.append(Hit(code.source, code.place(node), f"strategy.seed {_SEED}", follows=ENGINE_RULE))
    if hits and not project.has_moved:
        yield from hits


def _in_config(config: Config) -> Iterator[Hit]:
    if seed := config.own("Global", "seed"):
        yield Hit(seed.source, seed.entry.start, f"Global.seed, as the strategy's seed, {_SEED}")
    if (steps := config.own("Engine", "max_steps")) and (steps.text is None or _number(steps) > 0):
        message = "Engine.max_steps becomes steps_per_epoch, for which fit now runs one step more"
        yield Hit(steps.source, steps.entry.start, message)
    names = "micro_batch_size", "local_batch_size", "global_batch_size"
    micro, local, whole = (_number(config.get("Global", name)) for name in names)
    if not local and (replicas := _number(config.get("Distributed", "dp_degree"))):
        local = whole // replicas
    if local > micro > 0:
        # At the size that was set last, since that made them differ.
        sources = [layer.source for layer in config.layers]
        sizes = [one for name in names if (one := config.own("Global", name)) and _number(one)]
        if last := min(sizes, key=lambda one: sources.index(one.source), default=None):
            message = (
                "A local batch above micro_batch_size merges gradients, and then Paddle 3 gives the ranks "
                "other samples and goes on updating during evaluation"
            )
            yield Hit(last.source, last.entry.start, message)


def _number(setting: Setting | None) -> int:
    text = (setting and setting.text) or ""
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else 0


RULE = Rule(
    "changed-meaning",
    "warning",
    "A value that means something else to Paddle 3's auto parallel",
    "`strategy.seed` is skipped. In a PaddleFleetX config, after `_base_` and `-o`: `Global.seed` with it, "
    "`Engine.max_steps` gives one step more, and a `local_batch_size` above `micro_batch_size` turns on "
    "gradient merge, which now orders samples in another way and trains during evaluation",
    f"Keep the value, and run the job with `{OUR_ENGINE}`. A job that uses no Engine is not concerned",
    find,
    (*with_auto("Strategy seed"), "Global.seed", "Global. _batch_size", "Engine.max_steps"),
    ("Global seed", "Global _batch_size", "Engine max_steps"),
)

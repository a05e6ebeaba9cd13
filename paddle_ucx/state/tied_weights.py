"""Finding a tied weight, and its optimizer state, under the key that another stage or layout gave it."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from paddle_ucx.backend import layers, ranks, shared_layers
from paddle_ucx.checkpoint.tied_keys import Groups, joined
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.state import state_dict

_TASK = "matching keys"


def on_this_rank(model: Any) -> Groups:
    return shared_layers.names_of_shared(layers.unwrapped(model), state_dict.all_weights(model))


def of_job(model: Any, saved: Iterable[Collection[str]]) -> Groups:
    """A collective call: the job's tied weights, with the names that the saved job had for them."""
    coordinator, saved_names = current_coordinator(), {name for group in saved for name in group}

    def describe() -> Groups:
        return on_this_rank(model) + [[key] for key in state_dict.all_weights(model) if key in saved_names]

    def combine(by_rank: Mapping[int, Groups]) -> Groups:
        live = joined(group for groups in by_rank.values() for group in groups)
        # What this job holds apart stays apart.
        kept = [group for group in saved if sum(not set(group).isdisjoint(names) for names in live) == 1]
        return joined([*live, *kept])

    local = coordinator.run(_TASK, describe)
    return coordinator.gather_unique(_TASK, local, combine)[0] if ranks.is_pipeline() else combine({0: local})


def aliases(groups: Groups, held: Collection[str], stored: Collection[str]) -> dict[str, str]:
    """For each stored key that names a weight of this rank under another name, its key here."""
    others: dict[str, str] = {}
    for group in groups:
        keys = [name for name in group if name in held]
        # Of a layer that stages share, only the tied weights are equal. The rest counts where it is trained.
        is_tied = any(name.startswith(shared_layers.TIE) for name in group)
        if keys and (is_tied or not any(key in stored for key in keys)):
            others |= {name: keys[0] for name in group if name in stored and name not in held}
    return others

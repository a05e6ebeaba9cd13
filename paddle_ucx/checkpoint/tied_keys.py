"""The keys of a tied or shared weight, which differ between a model's pipeline layouts."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from paddle_ucx.backend import shared_layers
from paddle_ucx.backend.protocols import Tensor
from paddle_ucx.checkpoint.metadata import CheckpointMetadata

Groups = list[list[str]]  # for each tied weight, all of its names


def joined(groups: Iterable[Iterable[str]]) -> Groups:
    """With those that have a name in common made one."""
    group_of: dict[str, frozenset[str]] = {}
    for group in map(frozenset, groups):
        union = group.union(*(group_of.get(name, ()) for name in group))
        group_of |= dict.fromkeys(union, union)
    return sorted(map(sorted, set(group_of.values())))


def under_own_keys(
    part: CheckpointMetadata, model: object, state: Mapping[str, Tensor]
) -> CheckpointMetadata:
    """For a rank that loads by itself: with each such weight under the keys that it has here."""
    if state.keys() <= part.tensors.keys():
        return part
    tensors = dict(part.tensors)
    for group in joined([*shared_layers.names_of_shared(model, state), *part.ties]):
        held = [name for name in group if name in state]
        stored = [name for name in group if name in part.tensors]
        # What this model holds apart stays apart.
        if stored and len({id(state[name]) for name in held}) == 1 and set(held).isdisjoint(stored):
            tensors[held[0]] = replace(part.tensors[stored[0]], key=held[0])
            for name in stored:
                del tensors[name]
    return replace(part, tensors=tensors)

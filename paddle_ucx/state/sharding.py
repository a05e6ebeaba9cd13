"""Which slice of each weight a rank holds: as the model's library declares, or as fleet's layers cut it."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from paddle_ucx.backend import experts, layers, ranks, tensor_parallel
from paddle_ucx.backend.protocols import Tensor
from paddle_ucx.checkpoint.planning.keys import Slice, matching_any, slices_by_key
from paddle_ucx.errors import CheckpointError, UnknownSplitError

_UPSTREAM_SPLIT = "get_tensor_parallel_split_func.<locals>.fn"
_LORA_FACTOR = re.compile(r"\.lora_B$")

SplitAction = Callable[..., Any]  # a library's function that takes a rank's shard out of a whole array


def slices_for(
    model: Any, weights: Mapping[str, Tensor], given: Mapping[str, Slice] | None
) -> dict[str, Slice]:
    """Those that the user has given, by key or pattern, and those that are known of the other weights."""
    if isinstance(given, Mapping) and ranks.is_pipeline():
        given = matching_any(given, weights)
    return known_slices(model, weights) | slices_by_key(given, "model", weights)


def known_slices(model: Any, weights: Mapping[str, Tensor], as_upstream: bool = False) -> dict[str, Slice]:
    """It leaves out what it cannot tell, since a save must not be lost over the model's own code.

    `as_upstream` is for a checkpoint whose shards the library has joined, by its mappings as they are.
    """
    marked = {
        key: weight
        for key, weight in weights.items()
        if layers.is_distributed(weight) or layers.is_unsynchronized(weight)
    }
    if not marked:
        return {}
    numbered = experts.numbered_tensors(layers.without_parallelism(model))
    slices = {
        key: Slice(0, 0, 1)
        for key, weight in marked.items()
        if id(weight) in numbered and not layers.is_tensor_parallel(weight)
    }
    split = {
        key: weight for key, weight in marked.items() if key not in slices and layers.is_distributed(weight)
    }
    # Of an expert that has no number, the slice says only half.
    split = {
        key: weight
        for key, weight in split.items()
        if id(weight) in numbered or not layers.is_unsynchronized(weight)
    }
    with suppress(Exception):
        actions = (_split_actions(model, split, as_upstream) if split else None) or {}
        slices |= _slices_of_layers(model, {key: split[key] for key in split if key not in actions})
        for key, action in actions.items():
            with suppress(UnknownSplitError):
                slices |= _at_this_rank(slices_of({key: action}))
    return slices


def slices_of(actions: Mapping[str, SplitAction]) -> dict[str, Slice]:
    slices = {}
    for key, action in actions.items():
        try:
            slices[key] = _slice_of(action)
        except (CheckpointError, AssertionError, KeyError, TypeError, ValueError):
            raise UnknownSplitError(
                key, "the model splits it by a function of its own", "Describe the split in slices="
            ) from None
    return slices


def _at_this_rank(slices: Mapping[str, Slice]) -> dict[str, Slice]:
    """The mappings take the rank from the model's config, where it is 0 unless the program has set it."""
    group = ranks.tensor_parallel_group()
    position = group.index(ranks.rank())
    return {
        key: replace(shard, rank=position) if shard.ranks == len(group) else shard
        for key, shard in slices.items()
    }


def _slices_of_layers(model: Any, weights: Mapping[str, Tensor]) -> dict[str, Slice]:
    splits = tensor_parallel.splits_of(model) if weights and layers.is_layer(model) else {}
    return {key: Slice(*splits[id(weight)]) for key, weight in weights.items() if id(weight) in splits}


def _split_actions(model: Any, keys: Collection[str], as_upstream: bool) -> dict[str, SplitAction] | None:
    """The tensor-parallel mappings of a PaddleNLP or PaddleFormers model. None for a model that has none."""
    model = layers.without_parallelism(model)
    if hasattr(type(model), "_get_tensor_parallel_convert_actions"):
        declare = model._get_tensor_parallel_convert_actions
    elif hasattr(type(model), "get_tensor_parallel_convert_actions"):
        declare = partial(model.get_tensor_parallel_convert_actions, model.config)
    else:
        return None
    try:
        actions = declare(set(layers.state_of(layers.unwrapped(model))), is_split=True, ignore_error=True)
    except NotImplementedError:
        return None
    # LoRA's mappings never say that a factor is fused, though it is whenever its layer's weight is.
    cut_like = {key: key if as_upstream else _LORA_FACTOR.sub(".weight", key) for key in keys}
    return {key: actions[like] for key, like in cut_like.items() if key in actions and like in actions}


def _slice_of(action: Any) -> Slice:
    function, options = (action.func, action.keywords) if isinstance(action, partial) else (action, {})
    if getattr(function, "__qualname__", None) != _UPSTREAM_SPLIT:
        raise ValueError(action)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    degree = (cells.get("tensor_parallel_degree") or cells["tensor_model_parallel_size"]).cell_contents
    fused: tuple[int, ...] = (1,)
    if options.get("is_naive_2fuse"):
        fused = (1, 1)
    elif options.get("is_naive_3fuse"):
        fused = (options.get("num_kv_groups", 1), 1, 1)
    axis = -1 if options.get("is_column", True) else 0
    shard = Slice(axis, cells["tensor_parallel_rank"].cell_contents, degree, fused)
    # The options only suggest what the function does, so try it on a small matrix.
    side = 2 * degree * sum(fused)
    probe = np.arange(side * side).reshape(side, side)
    expected = np.concatenate(
        [probe[spec.box.slices] for spec in shard.geometry("", probe.shape).specs], axis
    )
    if options.get("is_old_qkv") or not np.array_equal(action(probe), expected):
        raise ValueError(action)
    return shard

"""The tensor-parallel mappings of PaddleNLP's and PaddleFormers' models, as slices that can be read."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np

from paddle_ucx.backend import layers
from paddle_ucx.checkpoint.selection import Slice
from paddle_ucx.errors import CheckpointError, UnavailableError

_STOCK_SPLIT = "get_tensor_parallel_split_func.<locals>.fn"


class UnknownSplitError(UnavailableError):
    """The model shares a tensor out by a function that only the stock loader can run."""


def declared_slices(model: Any, keys: Collection[str]) -> dict[str, Slice]:
    """Those that the model itself declares for the keys; none for a model of another library."""
    model = layers.without_parallelism(model)
    if hasattr(type(model), "_get_tensor_parallel_convert_actions"):
        declare = model._get_tensor_parallel_convert_actions
    elif hasattr(type(model), "get_tensor_parallel_convert_actions"):
        declare = partial(model.get_tensor_parallel_convert_actions, model.config)
    else:
        return {}
    try:
        actions = declare(set(layers.state_of(layers.unwrapped(model))), is_split=True, ignore_error=True)
    except NotImplementedError:
        return {}
    return slices_of({key: actions[key] for key in keys if key in actions})


def slices_of(actions: Mapping[str, Callable[..., Any]]) -> dict[str, Slice]:
    found = {}
    for key, action in actions.items():
        try:
            found[key] = _slice_of(action)
        except (CheckpointError, AssertionError, KeyError, TypeError, ValueError):
            raise UnknownSplitError(
                key, "the model splits it by a function of its own", "Describe the split in slices="
            ) from None
    return found


def _slice_of(action: Any) -> Slice:
    function, options = (action.func, action.keywords) if isinstance(action, partial) else (action, {})
    if getattr(function, "__qualname__", None) != _STOCK_SPLIT:
        raise ValueError(action)
    given = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    ranks = (given.get("tensor_parallel_degree") or given["tensor_model_parallel_size"]).cell_contents
    fused: tuple[int, ...] = (1,)
    if options.get("is_naive_2fuse"):
        fused = (1, 1)
    elif options.get("is_naive_3fuse"):
        fused = (options.get("num_kv_groups", 1), 1, 1)
    axis = -1 if options.get("is_column", True) else 0
    share = Slice(axis, given["tensor_parallel_rank"].cell_contents, ranks, fused)
    # The options are only a reading of the function, so hold the two against each other.
    side = 2 * ranks * sum(fused)
    probe = np.arange(side * side).reshape(side, side)
    taken = [index for stretch in share.ranges("", probe.shape) for index in stretch]
    if options.get("is_old_qkv") or not np.array_equal(action(probe), probe.take(taken, axis)):
        raise ValueError(action)
    return share

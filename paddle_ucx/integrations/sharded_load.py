"""The work of `paddle.distributed.load_state_dict`, by our reader: each rank reads its boxes in place."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from paddle_ucx.backend import flex
from paddle_ucx.backend.flex import Extent, Statements, Target
from paddle_ucx.backend.tensors import Memory
from paddle_ucx.checkpoint.formats.converted import Block
from paddle_ucx.checkpoint.io.threads import thread_count
from paddle_ucx.checkpoint.load import gc_paused, write_matched
from paddle_ucx.checkpoint.matching import Match
from paddle_ucx.checkpoint.metadata import (
    Box,
    CheckpointMetadata,
    Shape,
    boxes_of_range,
    covers,
)
from paddle_ucx.distributed.coordinator import Coordinator, current_coordinator
from paddle_ucx.errors import CheckpointError, UnknownSplitError, some_of
from paddle_ucx.integrations.stored_views import StoredView, have_one_shape, match_views, memory_of

AoaConfig = Mapping[str, Any]

_TASK = "load_state_dict"
_BY_PADDLE = "Load it with paddle.distributed.load_state_dict"


def load_sharded(
    state_dict: Mapping[str, Any], source: CheckpointMetadata, aoa_config: AoaConfig | None = None
) -> None:
    """Fill tensors or ShardedWeights from the tensors of a checkpoint, under their stored keys.

    A collective call. Each target keeps its dtype. One that the checkpoint lacks, or has in another shape, is
    an error. UnknownSplitError, on all ranks and before any write, means that only Paddle's loader can do it.
    """
    write_sharded(plan_sharded(state_dict, source, aoa_config), source)


@gc_paused()
def plan_sharded(
    state_dict: Mapping[str, Any], source: CheckpointMetadata, aoa_config: AoaConfig | None
) -> Match:
    """The first half of `load_sharded`, which changes nothing."""
    coordinator = current_coordinator()
    targets = coordinator.run(_TASK, lambda: _targets_of(state_dict, source, aoa_config or {}))
    extents = None if aoa_config is None else _extents_on_all_ranks(coordinator, targets)

    def plan() -> Match:
        memories = {key: memory_of(key, target.tensor) for key, target in targets.items()}
        if not (aoa_config and aoa_config.get("aoa_statements") and extents):
            views = _views_by_key(source, targets)
        else:
            views = _views_by_statements(source, targets, memories, aoa_config, extents)
        parts = (
            part for key, view in views.items() for part in _parts(key, view, targets[key], memories[key])
        )
        return match_views(source, dict(parts))

    return coordinator.run(_TASK, plan)


@gc_paused()
def write_sharded(matched: Match, source: CheckpointMetadata) -> None:
    current_coordinator().run(_TASK, lambda: write_matched(matched, source, thread_count(None), None))


def _targets_of(
    state_dict: Mapping[str, Any], source: CheckpointMetadata, aoa_config: AoaConfig
) -> dict[str, Target]:
    """Without the second name of a tied weight, if the checkpoint has only the first."""
    try:
        targets = flex.targets_of(state_dict)
    except TypeError as error:
        raise CheckpointError(
            error.args[0], "its target is no tensor", "Pass only tensors, ShardedWeights and dicts of them"
        ) from None
    stored = {id(target.tensor) for key, target in targets.items() if key in source.tensors}
    statements = aoa_config.get("aoa_statements", ())
    return {
        key: target
        for key, target in targets.items()
        if key in source.tensors or id(target.tensor) not in stored or any(key in line for line in statements)
    }


def _extents_on_all_ranks(coordinator: Coordinator, targets: Mapping[str, Target]) -> dict[str, Extent]:
    """A statement may name the tensors of several stages or experts' ranks. Replicas send nothing."""

    def joined(by_rank: Mapping[int, Mapping[str, Any]]) -> dict[str, Any]:
        shapes, offsets = {}, defaultdict(set)
        for held in by_rank.values():
            for key, (shape, offset) in held.items():
                shapes[key] = shape
                offsets[key].add(tuple(offset))
        return {key: (shape, len(offsets[key])) for key, shape in shapes.items()}

    local = {key: (target.global_shape, target.offset) for key, target in targets.items()}
    table, _ = coordinator.gather_unique(_TASK, local, joined)
    return {key: Extent(tuple(shape), shards) for key, (shape, shards) in table.items()}


def _views_by_key(source: CheckpointMetadata, targets: Mapping[str, Target]) -> dict[str, StoredView]:
    source.require_global(targets)
    if missing := [key for key in targets if key not in source.tensors]:
        raise _lacks(source, missing)
    views = {}
    for key, target in targets.items():
        shape = source.tensors[key].shape
        _require_shape(source, key, shape, target)
        whole = StoredView.whole(key, shape)
        views[key] = whole.cut(Box(target.offset, target.shape)) if shape == target.global_shape else whole
    return views


def _views_by_statements(
    source: CheckpointMetadata,
    targets: Mapping[str, Target],
    memories: Mapping[str, Memory],
    aoa_config: AoaConfig,
    extents: Mapping[str, Extent],
) -> dict[str, StoredView]:
    stored = {key: Extent(tensor.shape, tensor.shard_count) for key, tensor in source.tensors.items()}
    try:
        statements = Statements(aoa_config, stored, extents)
    except Statements.ERRORS as error:
        source.require_global(source.per_rank)
        if missing := flex.missing_key(error):
            raise _lacks(source, [missing]) from None
        raise CheckpointError(
            source.path,
            f"the AOA statements do not fit its tensors ({error})",
            "Check that the model's configuration is the saved one",
        ) from None
    views = {}
    for key, target in targets.items():
        if (shape := statements.shape_of(key)) is not None:
            _require_shape(source, key, shape, target)
            if shape != target.global_shape:
                raise UnknownSplitError(key, f"the statements make {key!r} with other axes", _BY_PADDLE)
        blocks = []
        for (stored_key, taken, filled, axes), casts in statements.copies(key, target.offset, target.shape):
            origin = tuple(cut.start - start for cut, start in zip(filled, target.offset, strict=True))
            sizes = tuple(cut.stop - cut.start for cut in filled)
            blocks.append(Block(origin, sizes, stored_key, tuple(cut.start for cut in taken), axes))
            _require_readable(source, key, blocks[-1], casts, memories[key].dtype)
        if blocks and not covers(target.shape, (block.box for block in blocks)):
            raise UnknownSplitError(key, f"the statements fill only a part of {key!r}", _BY_PADDLE)
        if blocks:  # or else they say to leave it alone
            views[key] = StoredView(target.shape, tuple(blocks))
    return views


def _require_readable(
    source: CheckpointMetadata, key: str, block: Block, casts: list[str], dtype: str
) -> None:
    if (tensor := source.tensors.get(block.stored_key)) is None:
        raise _lacks(source, [block.stored_key])
    if not block.stored_box.is_inside(tensor.shape):
        raise _other_shape(source, tensor.key, tensor.shape, block.stored_box.end)
    # The reader casts once, to the target's dtype, so no other cast on the way may round.
    held = tensor.read_as("bfloat16").loaded_dtype
    for cast in casts:
        if cast != held and (cast != "float32" or held == "float64"):
            if cast != dtype:
                cause = f"the statements round {key!r} to {cast} on its way to {dtype}"
                raise UnknownSplitError(key, cause, _BY_PADDLE)
            held = cast


def _require_shape(source: CheckpointMetadata, key: str, shape: Shape, target: Target) -> None:
    if not have_one_shape(shape, target.global_shape):
        raise _other_shape(source, key, shape, target.global_shape)
    if not Box(target.offset, target.shape).is_inside(target.global_shape):
        cause = (
            f"its shard {list(target.shape)} at {list(target.offset)} is outside {list(target.global_shape)}"
        )
        raise CheckpointError(key, cause, "Correct its ShardedWeight")


def _parts(
    key: str, view: StoredView, target: Target, memory: Memory
) -> Iterator[tuple[str, tuple[StoredView, Memory]]]:
    """A flat range of a tensor is several boxes, and each is filled as a tensor of its own."""
    if target.flat_range is None and have_one_shape(memory.shape, view.shape):
        yield key, (view, memory)
        return
    start, stop = target.flat_range or (0, -1)
    if (
        memory.shape != (stop - start,)
        or memory.strides
        or not 0 <= start <= stop <= Box.whole(view.shape).size
    ):
        raise UnknownSplitError(key, f"the tensor of {key!r} has not the shape that it declares", _BY_PADDLE)
    position = 0
    for box in boxes_of_range(view.shape, start, stop):
        name = f"{key}[{position}:]" if position else key
        yield name, (view.cut(box), memory.stretch(position, box.shape))
        position += box.size


def _lacks(source: CheckpointMetadata, keys: list[str]) -> CheckpointError:
    return CheckpointError(
        source.path,
        f"it lacks {some_of(keys)}; it has {some_of(list(source.tensors), 3) or 'no tensors'}",
        "Use the class of model and the configuration that saved it. In a call of load_state_dict, leave out "
        "the tensors that are to keep their values",
    )


def _other_shape(source: CheckpointMetadata, key: str, stored: Shape, wanted: Shape) -> CheckpointError:
    return CheckpointError(
        key,
        f"{source.path} gives it as {list(stored)}, but the target is {list(wanted)}",
        "Check that the model's configuration is the saved one",
    )

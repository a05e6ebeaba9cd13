"""Fused weights whose tensor-parallel shards a library has joined end to end.

Each rank holds its gate and then its up projection. One process holds all of the gate first, so the stored
columns are in an order that fits only the saved number of ranks.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from paddle_ucx.checkpoint import manifest as manifests
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.checkpoint.metadata import Box, CheckpointMetadata, StoredChunk, StoredTensor
from paddle_ucx.checkpoint.planning.keys import MASTER_SUFFIX, Slice, is_step_count, parameter_of
from paddle_ucx.errors import CheckpointError
from paddle_ucx.storage.names import MANIFEST

MAY_BE_FUSED = "nothing declares whether each rank's columns hold several fused projections"
_UNKNOWN = "nothing declares how their shards join"
_GATE_UP = re.compile(r"\b(gate_up|up_gate)\w*\.(weight|bias|lora_B)$")
_QKV = re.compile(r"\bqkv_proj\.(weight|bias|lora_B)$")


def record_of(shard: Slice, global_shape: Sequence[int]) -> list[Any]:
    """For the manifest: the axis, the number of ranks and the width of each projection."""
    size = global_shape[shard.axis]
    return [shard.axis, shard.ranks, [size * width // sum(shard.ratio) for width in shard.ratio]]


def as_recorded(part: CheckpointMetadata, manifest: Manifest | None) -> CheckpointMetadata | None:
    """By what an attached trainer has noted at its save. None if there is no such note."""
    records: Any = manifest.job.get("joined") if manifest and manifest.job else None
    if manifest is None or records is None:
        return None
    changed, unknown = {}, {}
    try:
        for key, tensor in part.tensors.items() if records else ():
            if (weight := weight_of(key, part.name)) not in records or is_step_count(key):
                continue
            if records[weight] is None:
                unknown[key] = tensor
            else:
                axis, ranks, widths = records[weight]
                if tensor.shape[axis] == sum(widths):  # or else it is one rank's file
                    changed[key] = regrouped(tensor, Slice(axis, 0, ranks, widths))
    except (CheckpointError, LookupError, TypeError, ValueError):
        raise manifests.FORMAT.malformed(manifest.folder / MANIFEST) from None
    return _with(part, changed, unknown, _UNKNOWN)


def by_names(part: CheckpointMetadata, is_trainers: bool) -> CheckpointMetadata:
    """For a flex_checkpoint without a note. Only in a trainer's do the keys say which layers they are."""
    weights = {
        key: weight_of(key, part.name) for key, tensor in part.tensors.items() if tensor.column_blocks > 1
    }
    gate_ups = {key: part.tensors[key] for key, weight in weights.items() if _GATE_UP.search(weight)}
    # PaddleFormers groups Q, K and V by head, except in Phi-3, which alone has a `gate_up_proj`.
    is_phi_3 = any(".gate_up_proj." in key for key in gate_ups)
    doubtful = {key: part.tensors[key] for key, weight in weights.items() if is_phi_3 and _QKV.search(weight)}
    changed = {
        key: regrouped(tensor, Slice.column(0, tensor.column_blocks, 2))
        for key, tensor in gate_ups.items()
        if is_trainers and not tensor.shape[-1] % (2 * tensor.column_blocks)
    }
    return _with(part, changed, gate_ups | doubtful, MAY_BE_FUSED)


def as_declared(part: CheckpointMetadata, ratios: Mapping[str, Sequence[int]]) -> CheckpointMetadata:
    """`ratios` has the widths that the reader knows, by the key of a tensor or of its weight."""
    tensors = {}
    for key, tensor in part.undeclared.items():
        ratio = ratios.get(key) or ratios.get(weight_of(key, part.name))
        # The ranks' shards of an unknown kind lie under keys of their own, and make up no tensor.
        if ratio and tensor.shard_count > 1:
            is_fused = len(ratio) > 1 and tensor.column_blocks > 1
            tensors[key] = (
                regrouped(tensor, Slice.column(0, tensor.column_blocks, ratio)) if is_fused else tensor
            )
    per_rank = {key: reason for key, reason in part.per_rank.items() if key not in tensors}
    return replace(part, tensors={**part.tensors, **tensors}, per_rank=per_rank)


def weight_of(key: str, part: str) -> str:
    """The key of the weight that a tensor is, or whose state it is."""
    if part == "optimizer":
        key = parameter_of(key)
    elif part == "master_weights":
        key = key.removesuffix(MASTER_SUFFIX)
    return key.partition("@")[0]


def regrouped(tensor: StoredTensor, cut: Slice) -> StoredTensor:
    """In the order of one process. Nothing is read."""
    index = _Regrouped(tensor, cut)
    is_lazy = not isinstance(tensor.chunks, tuple)
    chunks = index if is_lazy else tuple(index.overlapping(Box.whole(tensor.shape)))
    return replace(tensor, chunks=chunks, is_transposed=False, is_fused=True)


def _with(
    part: CheckpointMetadata,
    changed: Mapping[str, StoredTensor],
    undeclared: Mapping[str, StoredTensor],
    reason: str,
) -> CheckpointMetadata:
    per_rank = {key: reason for key in undeclared if key not in changed}
    tensors = {key: changed.get(key, tensor) for key, tensor in part.tensors.items() if key not in per_rank}
    return replace(part, tensors=tensors, per_rank={**part.per_rank, **per_rank}, undeclared=undeclared)


class _Regrouped:
    """The `ChunkIndex` of a regrouped tensor."""

    def __init__(self, stored: StoredTensor, cut: Slice) -> None:
        self._stored, self._cut = stored, cut
        cut.geometry(stored.key, stored.shape)  # raises unless the widths divide evenly

    def overlapping(self, box: Box) -> list[StoredChunk]:
        return [chunk for rank in range(self._cut.ranks) for chunk in self._of_rank(rank, box)]

    def _of_rank(self, rank: int, box: Box) -> Iterator[StoredChunk]:
        key, shape = self._stored.key, self._stored.shape
        [block] = Slice(self._cut.axis, rank, self._cut.ranks).geometry(key, shape).specs
        for spec in replace(self._cut, rank=rank).geometry(key, shape).specs:
            if wanted := spec.box.intersection(box):
                local = wanted.moved(spec.box.offset, spec.local_offset)
                yield from self._stored.chunks_moved(
                    local.moved(block.local_offset, block.box.offset), wanted.offset
                )

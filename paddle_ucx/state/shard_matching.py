"""Matching a rank's tensors to stored ones: to its own saved shards where those fit, else to global ones."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from paddle_ucx.backend import layers, tensors
from paddle_ucx.backend.flat_shards import FlatRange
from paddle_ucx.backend.protocols import Tensor
from paddle_ucx.checkpoint import geometry as geometries
from paddle_ucx.checkpoint.matching import Match, match
from paddle_ucx.checkpoint.metadata import CheckpointMetadata, SavedShard, StoredTensor
from paddle_ucx.checkpoint.planning.geometry import Geometry
from paddle_ucx.checkpoint.planning.keys import Slice
from paddle_ucx.errors import CheckpointError, UnknownSplitError, some_of

Matched = tuple[Match, CheckpointMetadata]

_UNSPLIT = Slice(0, 0, 1)


class Source(NamedTuple):
    """A stored tensor, and the part of it that a target gets. None means all of it, as it is."""

    tensor: StoredTensor
    geometry: Geometry | None


@dataclass(frozen=True)
class ShardMatcher:
    """For the weights of a job, and for tensors that are cut as one of those is.

    Args:
        slice_of: A weight's slice, by its key.
        given: The keys whose slices the user has declared.
        flat_ranges: Under `split_param`, the range of each weight for which this rank has state.
    """

    weights: Mapping[str, Tensor]
    slice_of: Callable[[str], Slice | None]
    given: Collection[str] = ()
    flat_ranges: Mapping[str, FlatRange] = field(default_factory=dict)

    def match(
        self,
        targets: Mapping[str, Tensor],
        owners: Mapping[str, str],
        part: CheckpointMetadata,
        transposed: Collection[str] = (),
    ) -> Matched:
        """`owners` names the weight that each target is, or whose state it is."""
        part.require_global(targets)
        sources = {
            key: self.source(key, target, owners.get(key), part, key in transposed)
            for key, target in targets.items()
            if key in part.tensors
        }
        return matched(targets, sources, part, transposed)

    def source(
        self, key: str, target: Tensor, owner: str | None, part: CheckpointMetadata, transposed: bool = False
    ) -> Source:
        if not tensors.is_tensor(target):  # which `match` refuses
            return Source(part.tensors[key], None)
        if (saved := part.saved_shards.get(key)) and self._has_not_moved(key, target, owner, saved):
            return Source(saved.tensor, None)
        stored = part.tensors[key]
        shape = stored.shape[:: -1 if transposed else 1]
        geometry = self._geometry(key, target, owner, stored, shape)
        if isinstance(geometry, str):
            raise UnknownSplitError(
                key,
                f"its place in the stored tensor is unknown: of tensors like it, {geometry}",
                "Resume at the saved parallel layout, or declare it with slices=",
            )
        return Source(stored, None if geometry.is_whole else geometry)

    def _has_not_moved(self, key: str, target: Tensor, owner: str | None, saved: SavedShard) -> bool:
        """One topology can be cut in several ways: by another stage of sharding, or other placements."""
        if saved.specs is None:
            return True  # there is nothing else to read
        weight = self.weights[owner] if owner else target
        if owner in self.flat_ranges or any(map(geometries.is_self_describing, (weight, target))):
            geometry = self._declared(key, target, owner, self.slice_of(owner) if owner else None)
            if not isinstance(geometry, str):
                return geometry.specs == saved.specs
        elif any(spec.block for spec in saved.specs) or not saved.specs:
            return False
        return tuple(tensors.local_storage(target).shape) == saved.tensor.shape

    def _geometry(
        self, key: str, target: Tensor, owner: str | None, stored: StoredTensor, shape: tuple[int, ...]
    ) -> Geometry | str:
        if owner is None:
            return geometries.of_weight(key, target, _UNSPLIT)
        weight, shard = self.weights[owner], self.slice_of(owner)
        unsplit = self._declared(key, target, owner, _UNSPLIT)
        if isinstance(unsplit, Geometry) and unsplit.global_shape == shape:
            if (
                shape == tuple(weight.shape)
                and layers.is_tensor_parallel(weight)
                and not _is_counter(key, shape)
            ):
                raise CheckpointError(
                    key,
                    f"{stored.path} holds only one tensor-parallel rank's shard of it",
                    "Use a checkpoint of this model, saved with the tensor in its tensor-parallel mappings",
                )
            if shard or not layers.is_unsynchronized(weight):
                return unsplit
        # The layers alone may take a weight for a plain one that `slices=` declared fused at the save.
        if stored.is_fused and shard and shard.ranks > 1 and shard.ratio == (1,) and owner not in self.given:
            raise CheckpointError(
                stored.path, f"{some_of([key])} were saved as fused weights", "Declare them with slices="
            )
        return self._declared(key, target, owner, shard)

    def _declared(self, key: str, target: Tensor, owner: str | None, shard: Slice | None) -> Geometry | str:
        weight = self.weights[owner] if owner else target
        like = geometries.of_weight(key, weight, shard)
        if target is weight:
            return like
        return geometries.of_state(key, target, weight, like, self.flat_ranges.get(owner or ""))


def matched(
    targets: Mapping[str, Tensor],
    sources: Mapping[str, Source],
    part: CheckpointMetadata,
    transposed: Collection[str] = (),
) -> Matched:
    """Each target must have a source, or be tied to one that has."""
    needed = replace(part, tensors={key: source.tensor for key, source in sources.items()}, per_rank={})
    local = {key: tensors.local_storage(target) for key, target in targets.items()}
    cuts = {key: source.geometry for key, source in sources.items()}
    return match(local, needed, True, None, None, transposed.__contains__, cuts), needed


def _is_counter(key: str, shape: tuple[int, ...]) -> bool:
    return geometries.is_counter(key, shape, shape)

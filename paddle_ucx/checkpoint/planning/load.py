"""Which chunks of a checkpoint fill which boxes of a rank's tensor."""

from collections.abc import Iterable
from dataclasses import dataclass

from paddle_ucx.checkpoint.metadata import Box, FlatBlock, Shape, ShardSpec, StoredChunk


@dataclass(frozen=True, slots=True)
class ReadItem:
    """One copy, of a box of a global tensor, from the chunk that holds it into this rank's tensor."""

    key: str
    chunk: StoredChunk
    box: Box
    local_offset: Shape
    block: FlatBlock | None = None  # as in `ShardSpec`


def plan_load(key: str, spec: ShardSpec, chunks: Iterable[StoredChunk]) -> list[ReadItem]:
    """The copies that fill a shard. This is all of resharding: the chunks may be cut in any other way."""
    items = []
    for chunk in chunks:
        if chunk.box.shape == spec.global_shape:  # the usual case, and a model may have 100,000 tensors
            items.append(ReadItem(key, chunk, spec.box, spec.local_offset, spec.block))
        elif box := chunk.box.intersection(spec.box):
            offset = box.moved(spec.box.offset, spec.local_offset).offset
            items.append(ReadItem(key, chunk, box, offset, spec.block))
    return items

"""Which chunks of a checkpoint fill which boxes of a rank's tensor."""

from collections.abc import Iterable
from dataclasses import dataclass

from paddle_ucx.checkpoint.metadata import Box, Shape, ShardSpec, StoredChunk


@dataclass(frozen=True, slots=True)
class ReadItem:
    """One copy, of a box of a global tensor, from the chunk that holds it into this rank's tensor."""

    key: str
    chunk: StoredChunk
    box: Box
    local_offset: Shape


def plan_load(key: str, spec: ShardSpec, chunks: Iterable[StoredChunk]) -> list[ReadItem]:
    """The copies that fill a shard. This is all of resharding: the chunks may be cut in any other way."""
    items = []
    for chunk in chunks:
        if chunk.box.shape == spec.global_shape:  # the usual case, and a model may have 100,000 tensors
            items.append(ReadItem(key, chunk, spec.box, spec.local_offset))
        elif box := chunk.box.intersection(spec.box):
            items.append(ReadItem(key, chunk, box, box.moved(spec.box.offset, spec.local_offset).offset))
    return items


def local_shape(specs: list[ShardSpec]) -> Shape:
    """The shape of the tensor that holds these shards. The last of them lies at its far corner."""
    return Box(specs[-1].local_offset, specs[-1].box.shape).end

"""Walking a program. Its branches and loops are nested blocks inside an operator."""

from collections.abc import Iterator

from paddle import pir


def operators(block: pir.Block) -> Iterator[pir.Operation]:
    for op in block.ops:
        yield op
        for nested in op.blocks():
            yield from operators(nested)

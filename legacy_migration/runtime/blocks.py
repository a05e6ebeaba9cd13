"""Walking a program. Its branches and loops are blocks of their own, inside an operator."""

from collections.abc import Iterator
from typing import Any


def operators(block: Any) -> Iterator[Any]:
    for op in block.ops:
        yield op
        for inner in op.blocks():
            yield from operators(inner)

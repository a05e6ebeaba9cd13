"""Walking a program. Its branches and loops are nested blocks inside an operator."""

from collections.abc import Iterator

from paddle import pir
from paddle.base import libpaddle


def operators(block: pir.Block) -> Iterator[pir.Operation]:
    for op in block.ops:
        yield op
        for nested in op.blocks():
            yield from operators(nested)


def is_source(op: pir.Operation) -> bool:
    """Whether it gives a weight or fed data, which have names of their own."""
    return op.name() in ("builtin.parameter", "pd_op.data")


def writes(op: pir.Operation, value: pir.Value) -> bool:
    """Whether the operator changes this operand in place."""
    written = libpaddle.pir.get_op_inplace_info(op).values()
    return any(op.operand_source(index).is_same(value) for index in written)


def is_written(value: pir.Value) -> bool:
    return any(writes(user, value) for user in value.all_used_ops())

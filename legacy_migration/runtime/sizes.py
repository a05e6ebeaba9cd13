"""Reshapes that take a batch of any size, as on 2.6. Paddle replaces their 0 and -1 by the traced sizes."""

from collections.abc import Iterator, Mapping

import paddle
from paddle import pir

from legacy_migration.runtime import result_names


def reshape_targets(program: pir.Program) -> dict[str, list[int]]:
    return {result_names.label_of(op): target for op, target in _reshapes(program)}


def reopen_reshapes(program: pir.Program, targets: Mapping[str, list[int]]) -> None:
    """The other sizes stay, since with tensor parallelism they are now those of a rank's shard."""
    for op, fixed in _reshapes(program):
        given = targets.get(result_names.label_of(op), fixed)
        target = [size if size <= 0 else local for size, local in zip(given, fixed, strict=True)]
        if target != fixed:
            with paddle.static.program_guard(program):
                pir.set_insertion_point(op)
                shape = paddle._C_ops.full_int_array(target, paddle.int64, paddle.CPUPlace())
            shape.get_defining_op().op_role = op.op_role
            op.operand(1).set_source(shape)


def _reshapes(program: pir.Program) -> Iterator[tuple[pir.Operation, list[int]]]:
    for op in program.global_block().ops:
        if op.name() == "pd_op.reshape" and result_names.is_labelled(op):
            target = op.operand_source(1).get_defining_op()
            if target is not None and target.name() == "pd_op.full_int_array":
                yield op, list(target.attrs()["value"])

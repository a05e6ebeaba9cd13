"""Copies that exist only so that an annotation can hold for some users of a tensor. They never run."""

import paddle
from paddle import pir

_ALIAS_ATTRIBUTE = "legacy_alias"
MESH_ATTRIBUTE = "legacy_mesh"  # the index of the mesh to which an alias moves its tensor


def alias(tensor: "paddle.Tensor | pir.Value", mesh: int | None = None) -> pir.Value:
    copy = paddle.assign(tensor)
    if isinstance(copy, pir.Value):
        op = copy.get_defining_op()
        op.set_bool_attr(_ALIAS_ATTRIBUTE, True)
        if mesh is not None:
            op.set_int_attr(MESH_ATTRIBUTE, mesh)
    return copy


def is_alias(op: pir.Operation) -> bool:
    """Not if the copy also adds up a partial sum, or if the model has stopped the gradient at it."""
    if not op.has_attr(_ALIAS_ATTRIBUTE):
        return False
    source, copy = op.operand_source(0), op.result(0)
    is_partial = source.is_dist() and bool(source.dist_attr().partial_dims)
    return not is_partial and bool(source.stop_gradient == copy.stop_gradient)


def remove_aliases(program: pir.Program) -> None:
    for op in program.global_block().ops:
        if is_alias(op) and op.operand_source(0).type() == op.result(0).type():
            op.result(0).replace_all_uses_with(op.operand_source(0))
            op.erase()

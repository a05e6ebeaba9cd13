"""Declaring where a program's values lie. Paddle's passes then add the communication that this implies."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import paddle.distributed as dist
from paddle import pir
from paddle.base import libpaddle
from paddle.distributed.auto_parallel.placement_type import to_dim_map
from paddle.distributed.auto_parallel.static.reshard_funcs.base_reshard_func import (
    copy_dist_attr_with_new_member,
)

Attribute: TypeAlias = libpaddle.pir.Attribute
DistAttribute: TypeAlias = libpaddle.pir.TensorDistAttribute


def dist_attr(
    value: pir.Value, mesh: dist.ProcessMesh, placements: Sequence[dist.Placement] = ()
) -> DistAttribute:
    """Without placements it is replicated."""
    return libpaddle.pir.create_tensor_dist_attribute(mesh, *to_dim_map(placements, len(value.shape)))


def with_placement(
    mesh: dist.ProcessMesh, placements: Sequence[dist.Placement], axis: str | None, placement: dist.Placement
) -> list[dist.Placement]:
    """The placements, with another one along this axis of the mesh."""
    return [placement if name == axis else old for name, old in zip(mesh.dim_names, placements, strict=True)]


def declare(value: pir.Value, attribute: DistAttribute) -> None:
    """Make it that of an operator's only result. No data moves, and the operands are taken as they are."""
    op = value.get_defining_op()
    value.set_type(libpaddle.pir.cvt_to_dist_type(value.type(), attribute))
    operands = [operand.dist_attr() for operand in op.operands_source()]
    op.dist_attr = libpaddle.pir.create_op_dist_attribute(attribute.process_mesh, operands, [attribute])


def declare_weights(program: pir.Program, attributes: Mapping[str, DistAttribute]) -> None:
    for op in program.global_block().ops:
        if op.name() == "builtin.parameter" and op.result(0).name in attributes:
            declare(op.result(0), attributes[op.result(0).name])


def on_mesh(attribute: "Attribute | None", mesh: dist.ProcessMesh) -> Attribute:
    """The same placements on another mesh of the same shape, for a tensor or a list of them."""
    if not attribute:
        return Attribute()
    if members := attribute.as_array_attr():
        return libpaddle.pir.create_array_dist_attribute(
            [on_mesh(members[index], mesh) for index in range(len(members))]
        )
    tensor = attribute.as_tensor_dist_attr()
    return copy_dist_attr_with_new_member(tensor, new_process_mesh=mesh) if tensor else attribute


def move_operator(op: pir.Operation, mesh: dist.ProcessMesh) -> None:
    """Put an operator and its results on a mesh. Its operands must be there already."""
    for block in op.blocks():
        for argument in block.args():
            _move_value(argument, mesh)
        for nested in block.ops:
            move_operator(nested, mesh)
    for result in op.results():
        _move_value(result, mesh)
    if op.dist_attr is not None:
        operands, results = op.dist_attr.operands(), op.dist_attr.results()
    elif op.name().startswith("pd_op.") and op.name() != "pd_op.pylayer":
        operands, results = (
            list(map(_attribute_of, op.operands_source())),
            list(map(_attribute_of, op.results())),
        )
    else:
        return
    op.dist_attr = libpaddle.pir.create_op_dist_attribute(
        mesh, [on_mesh(operand, mesh) for operand in operands], [on_mesh(result, mesh) for result in results]
    )


def _move_value(value: pir.Value, mesh: dist.ProcessMesh) -> None:
    if not value.initialized():
        return
    if value.is_combine():
        types = [
            libpaddle.pir.cvt_to_dist_type(member, _attribute_on(member, mesh))
            for member in value.type().as_vec_type().as_list()
        ]
        value.set_type(libpaddle.pir.create_vec_type(types))
    elif value.is_dist() or value.is_dense_tensor_type():
        value.set_type(libpaddle.pir.cvt_to_dist_type(value.type(), _attribute_on(value.type(), mesh)))


def _attribute_on(tensor_type: pir.Type, mesh: dist.ProcessMesh) -> DistAttribute:
    if distributed := tensor_type.as_dist_type():
        return copy_dist_attr_with_new_member(distributed.dist_attr(), new_process_mesh=mesh)
    return libpaddle.pir.create_tensor_dist_attribute(mesh, [-1] * len(tensor_type.shape), {})


def _attribute_of(value: pir.Value) -> "Attribute | None":
    if value.initialized() and value.is_combine():
        members = value.type().as_vec_type().as_list()
        return libpaddle.pir.create_array_dist_attribute(
            [member.as_dist_type().dist_attr() for member in members]
        )
    return value.dist_attr() if value.initialized() else None

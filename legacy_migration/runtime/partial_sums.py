"""Under tensor parallelism, letting a partial sum pass only through operators for which that is right.

Paddle's rules also take a norm or a logsumexp over a sharded axis for a sum of the shards' results, and cast
or divide a partial sum as it is. Such an operator gets entire operands here.
"""

from collections.abc import Iterable, Iterator, Set

import paddle.distributed as dist
from paddle import pir
from paddle.base import libpaddle

from legacy_migration.runtime.dist_attrs import Attribute, DistAttribute

# Their results on shards of the reduced axis combine to the right one, as do those of all gradients.
_REDUCING = {"matmul", "linear", "linear_v2", "fused_gemm_epilogue", "embedding", "c_embedding", "sum"}
_REDUCING |= {"squared_l2_norm", "max", "min", "all", "any"}
_LINEAR = {"add", "add_n", "subtract", "assign", "reshape", "transpose", "squeeze", "unsqueeze", "sum"}


def restrict(ops: Iterable[pir.Operation]) -> None:
    """Paddle then gathers the operands, and shards the results again for users that expect it."""
    for op in ops:
        if op.name().startswith("pd_op.") and op.dist_attr is not None and (axes := _unsafe_axes(op)):
            operands = [_replicated(operand, axes) for operand in op.dist_attr.operands()]
            results = [_replicated(result, axes) for result in op.dist_attr.results()]
            op.dist_attr = libpaddle.pir.create_op_dist_attribute(
                op.dist_attr.process_mesh, operands, results
            )
            for value, attribute in zip(op.results(), results, strict=True):
                if value.initialized() and attribute:
                    value.update_dist_attr(attribute)
        elif op.name() == "builtin.split":
            for value, member in zip(
                op.results(), op.operand_source(0).type().as_vec_type().as_list(), strict=True
            ):
                value.set_type(member)


def _unsafe_axes(op: pir.Operation) -> set[int]:
    """The axes of the mesh along which the operator must see equal copies."""
    name = op.name().removeprefix("pd_op.").removesuffix("_")
    taken = _partial_axes(op.dist_attr.operands())
    made = _partial_axes(op.dist_attr.results()) - taken
    given = _partial_axes(operand.dist_attr() for operand in op.operands_source() if operand.initialized())
    is_linear = name.removesuffix("_grad") in _LINEAR or (name == "scale" and not op.attrs()["bias"])
    is_linear &= all(
        kind == dist.ReduceType.kRedSum
        for attribute in op.dist_attr.operands()
        for tensor in _tensors(attribute)
        for kind in tensor.partial_status.values()
    )
    is_reducing = name in _REDUCING or name.endswith("_grad")
    # An operand that was to be partial is not, if its own operator has just been changed.
    return (taken - given if is_linear else taken) | (set() if is_reducing else made)


def _partial_axes(attributes: Iterable["Attribute | None"]) -> set[int]:
    return {
        axis for attribute in attributes for tensor in _tensors(attribute) for axis in tensor.partial_dims
    }


def _tensors(attribute: "Attribute | None") -> Iterator[DistAttribute]:
    if attribute and (members := attribute.as_array_attr()):
        for index in range(len(members)):
            yield from _tensors(members[index])
    elif attribute and (tensor := attribute.as_tensor_dist_attr()):
        yield tensor


def _replicated(attribute: Attribute, axes: Set[int]) -> Attribute:
    tensors = [
        libpaddle.pir.create_tensor_dist_attribute(
            tensor.process_mesh,
            [-1 if axis in axes else axis for axis in tensor.dims_mapping],
            {axis: kind for axis, kind in tensor.partial_status.items() if axis not in axes},
        )
        for tensor in _tensors(attribute)
    ]
    if attribute and attribute.as_array_attr():
        return libpaddle.pir.create_array_dist_attribute(tensors)
    return tensors[0] if tensors else attribute

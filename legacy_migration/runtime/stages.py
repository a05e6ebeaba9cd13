"""Spreading a traced program over the pipeline's stages.

Paddle refuses an operator whose operands lie on different meshes, where 2.6 moved them. So a model is traced
on one mesh, with marks where it names another. An operator follows the latest mark behind its operands.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import pir
from paddle.autograd.backward_utils import ValueDict
from paddle.distributed.auto_parallel.static.reshard_funcs.same_status_reshard_func import (
    SameStatusReshardFunction,
)

from legacy_migration.errors import MigrationError
from legacy_migration.runtime import dist_attrs, randomness
from legacy_migration.runtime.aliases import MESH_ATTRIBUTE, is_alias
from legacy_migration.runtime.blocks import is_source, is_written, operators, writes
from paddle_ucx._util import patching

_RECOMPUTE = "fwd_recompute_id"
_NARROW_DTYPES = paddle.bool, paddle.int8, paddle.uint8, paddle.int16
_SHAPE_OPERATORS = "pd_op.shape", "pd_op.shape64"


class _Home(NamedTuple):
    """Where a value is computed."""

    mesh: int  # an index
    since: int  # the position of the mark that it follows; a weight's is that of its first use


def place_operators(
    program: pir.Program, meshes: Sequence[dist.ProcessMesh], sources: Mapping[str, dist.ProcessMesh]
) -> bool:
    """`sources` has each weight's and input's mesh. Returns whether a tensor goes to an earlier stage."""
    placer = _Placer(program.global_block(), meshes, sources)
    with paddle.static.program_guard(program):
        placer.place_all()
        pir.reset_insertion_point_to_end()
    return placer.sends_back


def sends_to_any_user() -> AbstractContextManager[None]:
    """Paddle asks each user of a sent tensor for its mesh, and fails if one has none. Only VPP needs it."""

    def reshard(paddles: Callable[..., pir.Value], *arguments: object) -> pir.Value:
        with patching.replaced(pir.Value, all_used_ops=lambda _: []):
            return paddles(*arguments)

    return patching.wrapped(SameStatusReshardFunction, reshard=reshard)


class _Placer:
    def __init__(
        self, block: pir.Block, meshes: Sequence[dist.ProcessMesh], sources: Mapping[str, dist.ProcessMesh]
    ) -> None:
        self._block, self._meshes, self._sources = block, meshes, sources
        self._homes = ValueDict()  # a value without one is a constant, which each stage computes itself
        self._copies = ValueDict()  # of each value, by mesh
        self._unused_weights = ValueDict()
        self._latest = _Home(0, 0)
        self.sends_back = False
        self._segment: list[pir.Operation] = []  # the operators so far of the current recomputed segment

    def place_all(self) -> None:
        for op in self._block.ops:
            if op.name() in _SHAPE_OPERATORS and -1 not in op.operand_source(0).shape:
                _fold_shape(op)
        constants = []
        for position, op in enumerate(self._block.ops):
            self._track_segment(op)
            # A list of tensors is put together again where its user is.
            if op.name() == "builtin.combine" or (home := self._home_of(op, position)) is None:
                constants.append(op)
            else:
                self._place(op, home)
        for op in reversed(constants):
            if all(result.use_empty() for result in op.results()):
                op.erase()

    def _home_of(self, op: pir.Operation, position: int) -> _Home | None:
        if is_source(op) and op.result(0).name in self._sources:
            self._unused_weights[op.result(0)] = op.name() == "builtin.parameter"
            return _Home(self._meshes.index(self._sources[op.result(0).name]), -1)
        homes: list[_Home] = []
        for value in _inputs(op):
            if value in self._homes:
                is_first_use = value in self._unused_weights and self._unused_weights.pop(value)
                homes.append(
                    self._homes[value]._replace(since=position) if is_first_use else self._homes[value]
                )
                if value.persistable and writes(op, value):
                    return homes[-1]._replace(since=position)
        if not homes:
            return None if _is_repeatable(op) else self._latest._replace(since=-1)
        if op.has_attr(MESH_ATTRIBUTE):
            return _Home(op.int_attr(MESH_ATTRIBUTE), position)
        return max(homes, key=lambda home: home.since)

    def _place(self, op: pir.Operation, home: _Home) -> None:
        self._latest = max(self._latest, home, key=lambda candidate: candidate.since)
        self._bring_operands(op, home.mesh)
        dist_attrs.move_operator(op, self._meshes[home.mesh])
        for result in filter(pir.Value.initialized, op.results()):
            self._homes[result] = home
            if is_alias(op):  # so that a later stage gets the nearest copy
                self._copies[result] = self._copies[op.operand_source(0)]

    def _bring_operands(self, op: pir.Operation, mesh: int) -> None:
        for operand in _outer_operands(op):
            operand.set_source(self._copy_on(operand.source(), mesh, op))

    def _copy_on(self, value: pir.Value, mesh: int, user: pir.Operation) -> pir.Value:
        if value not in self._copies:
            self._copies[value] = {self._homes[value].mesh: value} if value in self._homes else {}
        copies = self._copies[value]
        if mesh not in copies:
            # A receiver must know the shape beforehand.
            if value in self._homes and -1 not in value.shape:
                nearest = max(copies, key=lambda other: (other < mesh, -abs(other - mesh)))
                self.sends_back |= nearest > mesh
                copies[mesh] = self._send(copies[nearest], mesh, user)
            else:
                copies[mesh] = self._compute_again(value, mesh, user)
            self._copies[copies[mesh]] = copies
        return copies[mesh]

    def _send(self, value: pir.Value, mesh: int, user: pir.Operation) -> pir.Value:
        # Outside a recomputed segment, or the backward pass would send it again.
        is_before_segment = self._segment and value.get_defining_op() not in self._segment
        pir.set_insertion_point(self._segment[0] if is_before_segment else user)
        # Paddle sends neither a tensor without axes nor one of a narrow dtype.
        message = value.astype("int32") if value.dtype in _NARROW_DTYPES else value
        message = message if value.shape else message.reshape([1])
        received = dist.reshard(message, self._meshes[mesh], message.placements)
        received = received if value.shape else received.reshape([])
        received = received.astype(value.dtype) if value.dtype in _NARROW_DTYPES else received
        if user.num_regions():  # its pipeline passes look for a user outside branches and loops
            received = paddle.assign(received)
        received.stop_gradient = value.stop_gradient
        return received

    def _compute_again(self, value: pir.Value, mesh: int, user: pir.Operation) -> pir.Value:
        op = value.get_defining_op()
        if value in self._homes and not (value.stop_gradient and _is_repeatable(op)):
            cause = f"the result of its {op.name()} goes to another stage, and has no fixed shape"
            raise MigrationError("the model", cause, "Reshape it to sizes that are plain numbers")
        pir.set_insertion_point(user)
        same_operands = pir.IrMapping()
        for operand in filter(pir.Value.initialized, op.operands_source()):
            same_operands.add(operand, operand)
        copy = op.clone(same_operands, pir.CloneOptions(False, True, True))
        if copy.has_attr(_RECOMPUTE):
            copy.erase_attr(_RECOMPUTE)
        self._bring_operands(copy, mesh)
        dist_attrs.move_operator(copy, self._meshes[mesh])
        return next(new for old, new in zip(op.results(), copy.results(), strict=True) if old.is_same(value))

    def _track_segment(self, op: pir.Operation) -> None:
        if not op.has_attr(_RECOMPUTE):
            self._segment = []
        elif self._segment and self._segment[0].int_attr(_RECOMPUTE) == op.int_attr(_RECOMPUTE):
            self._segment.append(op)
        else:
            self._segment = [op]


def _fold_shape(op: pir.Operation) -> None:
    """Masks are often made from an input's shape. From a constant, each stage can make its own."""
    pir.set_insertion_point(op)
    shape = op.result(0)
    shape.replace_all_uses_with(paddle.assign(np.array(op.operand_source(0).shape)).astype(shape.dtype))
    op.erase()


def _outer_operands(op: pir.Operation) -> Iterator[pir.OpOperand]:
    """Those of its branches and loops too."""
    block = op.get_parent_block()
    for user in op, *(nested for inner in op.blocks() for nested in operators(inner)):
        for operand in user.operands():
            source = operand.source()
            producer = source.get_defining_op() if source.initialized() else None
            if producer is not None and producer.get_parent_block() == block:
                yield operand


def _inputs(op: pir.Operation) -> Iterator[pir.Value]:
    for operand in _outer_operands(op):
        producer = operand.source().get_defining_op()
        yield from _inputs(producer) if producer.name() == "builtin.combine" else [operand.source()]


def _is_repeatable(op: pir.Operation) -> bool:
    """Whether a second copy of the operator would give the same, and change nothing."""
    if op.name() == "builtin.parameter":
        return not is_written(op.result(0))
    # Later operators see such a write without reading its result.
    writers = (user for result in op.results() for user in result.all_used_ops() if writes(user, result))
    if any(all(result.use_empty() for result in writer.results()) for writer in writers):
        return False
    return op.num_results() > 0 and not op.num_regions() and not randomness.is_random(op)

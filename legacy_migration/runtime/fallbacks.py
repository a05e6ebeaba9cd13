"""Operators that a device leaves to the CPU. Today's executor loses their writes, and races them."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import paddle
from paddle.autograd.backward_utils import ValueDict
from paddle.base import core, libpaddle
from paddle.base.framework import flag_guard

from legacy_migration.errors import LegacyWarning, MigrationError
from legacy_migration.runtime.blocks import operators
from paddle_ucx.backend import places
from paddle_ucx.errors import some_of

_REWRITE_GRADIENTS = "pd_op.check_finite_and_unscale_", "pd_op.update_loss_scaling_"


def prepare(parts: Sequence[Any], place: Any) -> bool:
    """Make the parts of a step safe to run. Returns whether they must run under `waiting`."""
    if isinstance(place, paddle.CPUPlace):
        return False
    device, left = places.current_device(), _left_to_the_cpu(parts)
    for op in filter(_updates_state, left):
        cause = f"{device} has no kernel for it, and the CPU's would update a copy of the state"
        raise MigrationError(_kernel(op), cause, "Use an optimizer or a layer that the device has")
    if not isinstance(place, paddle.CustomPlace):
        return False
    # The fast collector would free what was copied from the host before a late kernel has read it.
    paddle.set_flags({"FLAGS_fast_eager_deletion_mode": False})
    for value in (one for part in parts for one in part.global_block().kwargs().values()):
        if not value.persistable:  # Paddle declares that all results of earlier parts lie on the device
            value.place_attr = libpaddle.Place()
    if not left:
        return False
    names = some_of(sorted(set(map(_kernel, left))))
    message = f"{device} has no kernels for {names}. Each operator is waited for, which is slower."
    warnings.warn(message, LegacyWarning, stacklevel=2)
    return True


def waiting() -> AbstractContextManager[None]:
    """A copy to the host does not wait for a tensor that has been in a list with one of the CPU's."""
    return flag_guard("FLAGS_benchmark", True)  # type: ignore[no-any-return]


def use_unscaled_gradients(program: Any) -> None:
    """Paddle goes on with the gradients that it gave to these operators. One from the CPU is still scaled."""
    for op in [one for one in program.global_block().ops if one.name() in _REWRITE_GRADIENTS]:
        gradients, rewritten = op.operand_source(0).get_defining_op().operands_source(), ValueDict()
        with paddle.static.program_guard(program):
            paddle.pir.set_insertion_point_after(op)
            results = paddle._C_ops.builtin_split(op.result(0))
        split = results[0].get_defining_op()
        split.op_role = op.op_role
        for gradient, result in zip(gradients, results, strict=True):
            if not gradient.persistable:  # a merged one stays on the device
                rewritten[gradient] = result
        ops = program.global_block().ops
        for later in ops[ops.index(split) :]:
            for operand in later.operands():
                if operand.source() in rewritten:
                    operand.set_source(rewritten[operand.source()])


def _left_to_the_cpu(parts: Sequence[Any]) -> list[Any]:
    kernels = core._get_registered_phi_kernels("all")
    on_cpu = {name for name in kernels if all(key.startswith(("(CPU", "(ONEDNN")) for key in kernels[name])}
    ops = (op for part in parts for op in operators(part.global_block()))
    return [op for op in ops if _kernel(op) in on_cpu and op.num_operands()]


def _updates_state(op: Any) -> bool:
    is_in_place = op.name().endswith("_")
    return is_in_place and any(one.initialized() and one.persistable for one in op.operands_source())


def _kernel(op: Any) -> str:
    return str(op.name().removeprefix("pd_op.").removesuffix("_"))

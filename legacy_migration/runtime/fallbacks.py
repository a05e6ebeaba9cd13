"""Operators that fall back from a device to the CPU. Paddle's executor loses their writes, and races them."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import paddle
from paddle import pir
from paddle.autograd.backward_utils import ValueDict
from paddle.base import core, libpaddle
from paddle.base.framework import flag_guard

from legacy_migration.errors import MigrationError
from legacy_migration.runtime.blocks import operators
from legacy_migration.runtime.warning import warn
from paddle_ucx.backend import places
from paddle_ucx.backend.protocols import Place
from paddle_ucx.errors import some_of

_UNSCALING_OPERATORS = "pd_op.check_finite_and_unscale_", "pd_op.update_loss_scaling_"


def make_safe(programs: Sequence[pir.Program], place: Place) -> bool:
    """Fix or refuse the programs of a step. Returns whether they must run under `synchronized`."""
    if isinstance(place, paddle.CPUPlace):
        return False
    device, fallbacks = places.current_device(), _cpu_only_operators(programs)
    for op in filter(_updates_state, fallbacks):
        cause = f"{device} has no kernel for it, and the CPU's would update a copy of the state"
        raise MigrationError(fallbacks[op], cause, "Use an optimizer or a layer that the device has")
    if not isinstance(place, paddle.CustomPlace):
        return False
    # Fast deletion would free a copy from the host before an asynchronous kernel has read it.
    paddle.set_flags({"FLAGS_fast_eager_deletion_mode": False})
    for program in programs:
        for value in program.global_block().kwargs().values():
            if not value.persistable:  # Paddle assumes that all results of earlier programs are on the device
                value.place_attr = libpaddle.Place()
    if fallbacks:
        names = some_of(sorted(set(fallbacks.values())))
        warn(f"{device} has no kernels for {names}. Each operator is waited for, which is slower.")
    return bool(fallbacks)


def synchronized() -> AbstractContextManager[None]:
    """Wait after each operator. Paddle's copy to the host skips the wait for a list of mixed places."""
    return flag_guard("FLAGS_benchmark", True)  # type: ignore[no-any-return]


def use_unscaled_gradients(program: pir.Program) -> None:
    """Make later operators read the results of unscaling, and not its inputs.

    Paddle relies on unscaling in place. But a gradient on the CPU is copied first, and itself stays scaled.
    """
    for op in [op for op in program.global_block().ops if op.name() in _UNSCALING_OPERATORS]:
        gradients, unscaled = op.operand_source(0).get_defining_op().operands_source(), ValueDict()
        with paddle.static.program_guard(program):
            pir.set_insertion_point_after(op)
            results = paddle._C_ops.builtin_split(op.result(0))
        split = results[0].get_defining_op()
        split.op_role = op.op_role
        for gradient, result in zip(gradients, results, strict=True):
            if not gradient.persistable:  # an accumulated gradient is always on the device
                unscaled[gradient] = result
        ops = program.global_block().ops
        for later_op in ops[ops.index(split) :]:
            for operand in later_op.operands():
                if operand.source() in unscaled:
                    operand.set_source(unscaled[operand.source()])


def _cpu_only_operators(programs: Sequence[pir.Program]) -> dict[pir.Operation, str]:
    """Each with the name of the kernel that the device lacks, and the dtype if it has others."""
    kernels, missing = core._get_registered_phi_kernels("all"), {}
    for op in (op for program in programs for op in operators(program.global_block()) if op.num_operands()):
        name, on_cpu, on_device = _kernel_name(op), set[str](), set[str]()
        for key in kernels.get(name, ()):  # such as "(CPU, NCHW, float32)"
            (on_cpu if key.startswith(("(CPU", "(ONEDNN")) else on_device).add(key.split(", ")[-1][:-1])
        if on_cpu and not on_device:
            missing[op] = name
        elif on_device and (dtype := _kernel_dtype(op)) in on_cpu - on_device:
            is_for_all = any(key.startswith("Undefined") for key in on_device)
            missing |= {} if is_for_all else {op: f"{name} in {dtype}"}
    return missing


def _kernel_dtype(op: pir.Operation) -> str | None:
    """The dtype by which Paddle chooses a kernel: that of the data, not of indexes, masks or options."""
    operands = (
        [] if op.name() == "pd_op.full_like" else list(filter(_is_data, _tensors(op.operands_source())))
    )
    names = [str(value.dtype).rpartition(".")[2].lower() for value in operands or _tensors(op.results())]
    return min(names, key=lambda name: ("float" not in name, name == "bool"), default=None)


def _tensors(values: Sequence[pir.Value]) -> Iterator[pir.Value]:
    for value in filter(pir.Value.initialized, values):
        if not value.is_combine():
            yield from [value] * value.is_dense_tensor_type()
        elif value.get_defining_op().name() == "builtin.combine":
            yield from _tensors(value.get_defining_op().operands_source())


def _is_data(value: pir.Value) -> bool:
    """An option such as an axis or a factor is an operand too: a constant on the CPU."""
    producer = value.get_defining_op()
    is_constant = producer is not None and producer.name() in ("pd_op.full", "pd_op.full_int_array")
    return not (is_constant and "cpu" in str(producer.attrs()["place"]))


def _updates_state(op: pir.Operation) -> bool:
    is_in_place = op.name().endswith("_")
    return is_in_place and any(value.initialized() and value.persistable for value in op.operands_source())


def _kernel_name(op: pir.Operation) -> str:
    return str(op.name().removeprefix("pd_op.").removesuffix("_"))

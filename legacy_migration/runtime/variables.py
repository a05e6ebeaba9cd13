"""What old scripts ask of a program and of its variables: names, and reading and setting their values."""

import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import paddle
from paddle import pir
from paddle.base import core

from legacy_migration.errors import MigrationError
from legacy_migration.runtime import global_scope, result_names, state
from legacy_migration.runtime.blocks import is_source
from legacy_migration.runtime.program import Program
from legacy_migration.runtime.warning import warn
from paddle_ucx._util import patching
from paddle_ucx.errors import some_of

OWNER, RUN = "legacy_program", "legacy_run"  # attributes of the programs that an Engine shows
_KEYS_TO_NAMES = "StructuredToParameterName@@"  # paddle.load(keep_name_table=True) leaves it in the dict


class _LiveTensor(core.DenseTensor):  # type: ignore[misc]
    """A variable's value in a `state_dict`. Unlike Paddle's class, `paddle.save` takes it in dynamic mode."""

    def __init__(self, program: Program, name: str) -> None:
        super().__init__()
        self._share_data_with(state.find_tensor(program, name))
        self._program, self._name = program, name

    def set(self, array: object, place: object = None) -> None:
        _set_state_dict(self._program, {self._name: array})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.array(self).__reduce_ex__(protocol)


def equip(program: Program, run: Callable[[object, object], list[Any]]) -> None:
    """Give `main_program` and `serial_main_program` 2.6's methods, on the Engine's scope."""
    for exposed in program.main, program.serial:
        patching.replace(
            exposed,
            state_dict=partial(_state_dict, program),
            set_state_dict=partial(_set_state_dict, program),
            all_parameters=partial(_all_parameters, exposed),
            **{OWNER: program},
        )
    patching.replace(program.main, **{RUN: run})


@cache
def add_missing_members() -> None:
    """Only where Paddle 3 would raise."""
    patching.replace(pir.Block, vars=property(_variables), var=_variable, has_var=_has_variable)
    patching.replace(pir.Value, get_value=_get_value, set_value=_set_value)
    paddles = pir.Value.name
    patching.replace(pir.Value, name=property(partial(_name, paddles.fget), paddles.fset))


def _state_dict(program: Program, mode: str = "all", scope: object = None) -> dict[str, core.DenseTensor]:
    if mode not in ("param", "opt", "all"):
        raise MigrationError("state_dict", f"its mode is {mode!r}", 'Use "param", "opt" or "all"')
    global_scope.show(program)
    return {
        name: _LiveTensor(program, name)
        for name, variable in state.local_variables(program).items()
        if mode in ("all", "param" if variable.is_parameter else "opt")
    }


def _set_state_dict(program: Program, state_dict: Mapping[str, Any], scope: object = None) -> None:
    """The values are this rank's shards. As on 2.6, names that it lacks give only a warning."""
    names = state_dict.get(_KEYS_TO_NAMES, {})
    arrays = {
        names.get(key, key): np.array(value) for key, value in state_dict.items() if key != _KEYS_TO_NAMES
    }
    with global_scope.showing(program):
        if unknown := state.set_shards(program, arrays):
            warn(f"set_state_dict skips {some_of(unknown)}, which this rank's program does not have.")


def _all_parameters(exposed: pir.Program) -> list[pir.Value]:
    names = getattr(exposed, OWNER).parameter_names
    return [value for value in exposed.global_block().all_parameters() if value.name in names]


def _variables(block: pir.Block) -> dict[str, pir.Value]:
    results = (result for op in block.ops for result in op.results() if result.initialized())
    return {
        **block.kwargs(),
        **{result_names.name_of(result): result for result in results if _is_named(result)},
    }


def _is_named(value: pir.Value) -> bool:
    op = value.get_defining_op()
    return is_source(op) or result_names.is_labelled(op)


def _variable(block: pir.Block, name: str) -> pir.Value:
    if (value := _variables(block).get(name)) is None:
        raise MigrationError(name, "this rank's program has no such variable", "See the keys of `vars`")
    return value


def _has_variable(block: pir.Block, name: str) -> bool:
    return name in _variables(block)


def _get_value(value: pir.Value, scope: object = None) -> core.DenseTensor:
    if state.find_tensor(_owner_of(value), value.name) is None:
        raise MigrationError(value.name, "this rank stores no value for it", "Pass it to `run` in fetch_list")
    return _LiveTensor(_owner_of(value), value.name)


def _set_value(value: pir.Value, array: object, scope: object = None) -> None:
    _get_value(value)
    _set_state_dict(_owner_of(value), {value.name: array})


def _owner_of(value: pir.Value) -> Program:
    owner: Program | None = getattr(value.block.program, OWNER, None)
    if owner is None:
        raise MigrationError(
            "the variable", "it is not of an Engine's program", "Take it from `main_program`"
        )
    return owner


def _name(paddles_name: Callable[[pir.Value], str], value: pir.Value) -> str:
    is_for_paddle = sys._getframe(1).f_code.co_filename.startswith(paddle.__path__[0])
    if is_for_paddle or not value.initialized() or value.has_name or value.get_defining_op() is None:
        return paddles_name(value)
    return result_names.name_of(value)

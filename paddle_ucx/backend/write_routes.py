"""The lowest Python entry points through which Paddle writes into a tensor, and what each call writes.

Giving a tensor other memory, or freeing it, is no write: the old bytes stay for whoever holds an alias.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import paddle
from paddle import _C_ops, _legacy_C_ops
from paddle.base import core
from paddle.jit.dy2static.pir_partial_program import PartialProgramLayer

# From a call's positional and named arguments: a tensor, nested lists of them, EVERYTHING or None.
Written = Callable[[tuple[Any, ...], dict[str, Any]], object]

EVERYTHING = object()

_OPTIMIZER_OPERATORS = (
    "adadelta adagrad adam adamax adamw asgd average_accumulates decayed_adagrad dgc_momentum dpsgd ftrl "
    "fused_adam lamb lars_momentum merged_adam merged_momentum momentum nadam radam rmsprop rprop sgd"
)
_VIEW_OPERATORS = "as_strided flatten reshape share_data slice squeeze transpose unsqueeze view_shape"

_written_by_programs = WeakKeyDictionary[Any, list[int] | None]()


def routes() -> Iterator[tuple[object, dict[str, Written]]]:
    """Modules and classes, each with its functions by name. A version of Paddle may lack some."""
    yield from _fixed_routes()
    for kind in set(_subclasses(paddle.optimizer.Optimizer)):
        yield kind, _each("step _create_optimization_pass", _everything)


def _at(start: int, stop: int | None = None) -> Written:
    """The arguments at these positions. If they are passed by name, any named one may be meant."""
    return lambda arguments, named: arguments[start : stop or start + 1] or [*named.values()]


def _any(arguments: tuple[Any, ...], named: dict[str, Any]) -> object:
    return [*arguments, *named.values()]


def _everything(arguments: tuple[Any, ...], named: dict[str, Any]) -> object:
    return EVERYTHING


def _out(arguments: tuple[Any, ...], named: dict[str, Any]) -> object:
    return named.get("out")


def _each(names: str, written: Written, suffix: str = "") -> dict[str, Written]:
    return {name + suffix: written for name in names.split()}


def _subclasses(kind: Any) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _subclasses(subclass)


@cache
def _fixed_routes() -> list[tuple[object, dict[str, Written]]]:
    return [
        (_C_ops, _operators()),
        (_legacy_C_ops, _legacy_operators()),
        (core.ProcessGroup, collectives()),
        (paddle.Tensor, _each("copy_ set_tensor _setitem_dygraph", _at(0))),
        (core.DenseTensor, _each("set _copy_from _set_float_element _set_double_element", _at(0))),
        (core.eager, {"tensor_copy": _at(1)}),
        (PartialProgramLayer, {"call_run_impl_with_hook": _by_program}),
        (paddle.static.Executor, {"run": _everything}),
    ]


def _in_place_operators(module: object) -> dict[str, Written]:
    names = (name for name in vars(module) if name.endswith("_") and not name.endswith(("__", "_grad_")))
    return dict.fromkeys(names, _at(0)) | _each("assign_out_ embedding_grad_add_to_ where_", _at(1))


@cache
def _operators() -> dict[str, Written]:
    plain = (name for name, value in vars(_C_ops).items() if callable(value) and not name.endswith("_grad"))
    return (
        {name: _out for name in plain if not name.endswith("_")}
        | _in_place_operators(_C_ops)
        | _each(_OPTIMIZER_OPERATORS, _everything, "_")
        | _each("batch_norm batch_norm_ sync_batch_norm_", _at(1, 3))
        | {"_run_custom_op": _by_custom_operator}
    )


def _legacy_operators() -> dict[str, Written]:
    """Some take their outputs as arguments, after the inputs."""
    return (
        _in_place_operators(_legacy_C_ops)
        | _each(_OPTIMIZER_OPERATORS, _everything)
        | _each("assign_value fill_constant gaussian_random truncated_gaussian_random set_value", _any)
        | _each("c_broadcast partial_recv recv_v2 coalesce_tensor run_program", _any)
        | _each("assign concat split stack", _at(1))
    )


def collectives() -> dict[str, Written]:
    """A method's first argument is the group."""
    output_first = (
        "all_gather all_gather_into_tensor all_gather_partial all_reduce all_to_all all_to_all_single "
        "all_to_all_tensor allreduce broadcast recv recv_partial reduce reduce_scatter reduce_scatter_tensor "
        "scatter scatter_tensor"
    )
    return (
        _each(output_first, _at(1))
        | _each(output_first, _at(1), "_on_calc_stream")
        | _each("alltoall alltoall_single gather", _at(2))
        | _each("all_gather scatter", _by_overload)
    )


def _by_overload(arguments: tuple[Any, ...], named: dict[str, Any]) -> object:
    """The form with `sync_op` takes the output first, and the older one second."""
    has_sync_op = "sync_op" in named or isinstance(arguments[-1], bool)
    return _at(1 if has_sync_op else 2)(arguments, named)


def _by_custom_operator(arguments: tuple[Any, ...], named: dict[str, Any]) -> object:
    name, *inputs = arguments
    return [inputs[index] for index in core.eager._get_custom_operator_inplace_map(name).values()]


def _by_program(arguments: tuple[Any, ...], named: dict[str, Any]) -> object:
    """What a `to_static` function writes, among its inputs and parameters."""
    layer, inputs, parameters, _ = arguments
    if layer not in _written_by_programs:
        _written_by_programs[layer] = _written_positions(layer)
    if (positions := _written_by_programs[layer]) is None:
        return EVERYTHING
    tensors = [*inputs, *parameters]
    return [tensors[position] for position in positions]


def _written_positions(layer: Any) -> list[int] | None:
    """None if the program may write any of them."""
    written = list(_written_values(layer._origin_main_program.global_block()))
    if any(value is EVERYTHING for value in written):
        return None
    given = [*layer._inputs.var_list, *layer._param_values]
    return [position for position, value in enumerate(given) if any(map(value.is_same, written))]


def _written_values(block: Any) -> Iterator[Any]:
    for operator in block.ops:
        for inner in operator.blocks():
            yield from _written_values(inner)
        name, operands = operator.name().partition(".")[2], tuple(operator.operands_source())
        if name.endswith("_"):
            written: Any = _operators().get(name, _any)(operands, {})
            if written is EVERYTHING:
                yield written
            else:
                yield from (_origin(value) for value in written if value.initialized())


def _origin(value: Any) -> Any:
    """The value whose memory it may share. That of a loop's variable is not known."""
    operator = value.get_defining_op()
    if operator is None:
        return EVERYTHING
    name = operator.name().partition(".")[2]
    is_alias = name.endswith("_") or name in _VIEW_OPERATORS.split()
    return _origin(operator.operand_source(0)) if is_alias else value

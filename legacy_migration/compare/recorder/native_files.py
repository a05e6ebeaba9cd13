"""Paddle's and safetensors' native readers and writers, led through the overlay."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

from . import hooks
from .file_calls import path_to_read, path_to_write
from .hooks import Function

# The position of the path among the arguments. Each version of Paddle has some of these.
_WRITERS = {
    **dict.fromkeys(
        ["save_lod_tensor", "save_dense_tensor", "save_selected_rows", "serialize_pir_program"], 1
    ),
    **dict.fromkeys(["save_func", "save_combine_func"], 2),
}
_READERS = {
    **dict.fromkeys(["load_lod_tensor", "load_dense_tensor", "load_selected_rows"], 1),
    **dict.fromkeys(["load_func", "load_combine_func", "deserialize_pir_program"], 0),
}
_OPERATORS = {
    **dict.fromkeys(["save", "save_combine"], path_to_write),
    **dict.fromkeys(["load", "load_combine"], path_to_read),
}


def redirect() -> None:
    hooks.after_import("paddle", _redirect_paddle)
    hooks.after_import("safetensors", _redirect_safetensors)


def _redirect_paddle() -> None:
    from paddle import base
    from paddle.base import core

    for positions, translate in (_WRITERS, path_to_write), (_READERS, path_to_read):
        for name, position in positions.items():
            if hasattr(core, name):
                hooks.wrap(core, name, partial(_with_path, translate, position))
    hooks.wrap(base.framework.Block, "append_op", _append_op)
    hooks.wrap(base.dygraph.tracer.Tracer, "trace_op", _trace_op)


def _redirect_safetensors() -> None:
    module = sys.modules["safetensors"]
    hooks.wrap(module, "serialize_file", partial(_with_path, path_to_write, 1))
    hooks.wrap(module, "safe_open", partial(_with_path, path_to_read, 0))


def _with_path(
    translate: Function, position: int, function: Function, /, *arguments: Any, **named: Any
) -> Any:
    if "filename" in named:
        return function(*arguments, **{**named, "filename": translate(named["filename"])})
    return function(
        *arguments[:position], translate(arguments[position]), *arguments[position + 1 :], **named
    )


def _append_op(append_op: Function, /, *arguments: Any, **named: Any) -> Any:
    if named.get("type") in _OPERATORS:
        named["attrs"] = _translated(named["type"], named["attrs"])
    return append_op(*arguments, **named)


def _trace_op(
    trace_op: Function,
    /,
    tracer: Any,
    type: str,
    inputs: Any,
    outputs: Any,
    attrs: Any,
    *rest: Any,
    **named: Any,
) -> Any:
    attrs = _translated(type, attrs) if type in _OPERATORS else attrs
    return trace_op(tracer, type, inputs, outputs, attrs, *rest, **named)


def _translated(operator: str, attributes: dict[str, Any]) -> dict[str, Any]:
    if attributes.get("save_to_memory") or attributes.get("model_from_memory"):
        return attributes
    return {**attributes, "file_path": _OPERATORS[operator](attributes["file_path"])}

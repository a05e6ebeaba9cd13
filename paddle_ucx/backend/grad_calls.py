"""The `paddle.grad` that is running, and which edges of the graph it follows."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import paddle

from paddle_ucx._util import patching
from paddle_ucx.backend.protocols import Tensor, internals

Node: TypeAlias = Any  # of the backward graph

_running: list["_GradCall"] = []


def node_of(tensor: Tensor | None) -> Node | None:
    """Where the tensor's gradient goes, if it needs one."""
    return None if tensor is None or tensor.stop_gradient else internals(tensor).grad_fn


def watched() -> AbstractContextManager[None]:
    return patching.wrapped(paddle.base.core.eager, run_partial_grad=_run)


def is_running() -> bool:
    return bool(_running)


def takes_gradient(node: Node | None) -> bool:
    """Paddle raises if a PyLayer returns a gradient that is not wanted, and does not tell it which are."""
    return node is not None and (not _running or _running[-1].follows(node))


class _GradCall:
    """It follows the edges that lead to one of its inputs."""

    def __init__(self, inputs: Iterable[Tensor], no_grad_vars: Iterable[Tensor]) -> None:
        self._leads_to_input = dict.fromkeys(_addresses(inputs), True)
        self._excluded = _addresses(no_grad_vars)

    def follows(self, start: Node) -> bool:
        known, stack = self._leads_to_input, [start]
        while stack:  # a graph is deeper than Python's recursion
            node = stack.pop()
            if node.node_ptr() in known:
                continue
            successors = [successor for successor in node.next_functions if successor is not None]
            if unknown := [successor for successor in successors if successor.node_ptr() not in known]:
                stack += [node, *unknown]
            else:
                known[node.node_ptr()] = any(known[successor.node_ptr()] for successor in successors)
        return known[start.node_ptr()] and start.node_ptr() not in self._excluded


def _addresses(tensors: Iterable[Tensor]) -> set[int]:
    return {node.node_ptr() for node in map(node_of, tensors) if node is not None}


def _run(grad: Callable[..., object], *arguments: Any) -> object:
    _running.append(_GradCall(inputs=arguments[1], no_grad_vars=arguments[7]))
    try:
        return grad(*arguments)
    finally:
        _running.pop()

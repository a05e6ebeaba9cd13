"""The steps of a job in dynamic mode. Each ends at `backward`, or, in evaluation, at the next batch."""

from __future__ import annotations

import threading
from contextlib import contextmanager
from functools import partial
from typing import Any, Iterator

import paddle
from paddle.io.dataloader import dataloader_iter

from . import hooks
from .hooks import Function
from .recording import DATA, INPUT, LOSS, TRAIN, UPDATES, Recording
from .summaries import Summary, fields, summarize
from .weights import InitialWeights


class DynamicSteps:
    """Collects the current step's batch and results."""

    def __init__(self, recording: Recording, weights: InitialWeights) -> None:
        self._recording, self._weights = recording, weights
        self._is_suspended = False
        self._unscaled: tuple[Any, Any] = None, None  # the latest scaled loss, and the loss
        self._clear()
        self._plain_call = paddle.nn.Layer.__call__
        hooks.wrap(paddle.nn.Layer, "__call__", self._call_layer)
        for iterator in (
            dataloader_iter._DataLoaderIterSingleProcess,
            dataloader_iter._DataLoaderIterMultiProcess,
        ):
            hooks.wrap(iterator, "__next__", self._next_batch)
        hooks.wrap(paddle.Tensor, "backward", self._backward)
        hooks.wrap(paddle.autograd, "backward", self._backward)
        hooks.wrap(paddle.amp.AmpScaler, "scale", self._scale)
        for optimizer in hooks.classes_defining(paddle.optimizer.Optimizer, "step"):
            hooks.before(optimizer, "step", partial(recording.fact, UPDATES))

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Only outermost calls count. Inner ones go straight to Paddle, where `to_static` expects them."""
        state = self._is_suspended, paddle.nn.Layer.__call__
        self._is_suspended, paddle.nn.Layer.__call__ = True, self._plain_call
        try:
            yield
        finally:
            self._is_suspended, paddle.nn.Layer.__call__ = state

    def flush(self, mode: str | None = None) -> None:
        if self._results or self._batch:
            mode = mode or ("eval" if self._results else DATA)
            self._recording.step(mode, {**self._batch, **self._inputs}, self._results, self._place)
        self._clear()

    def _clear(self) -> None:
        self._batch: dict[str, Summary] = {}
        self._inputs: dict[str, Summary] = {}  # what the job has made of its batch
        self._results: dict[str, Summary] = {}
        self._iterators: list[int] = []
        self._evaluated: list[int] = []
        self._place: str | None = None

    @property
    def _is_watching(self) -> bool:
        if self._is_suspended or threading.current_thread() is not threading.main_thread():
            return False
        self._recording.exit_if_all_have_ended()
        return self._recording.is_active and bool(paddle.in_dynamic_mode())

    def _next_batch(self, next_batch: Function, iterator: Any) -> Any:
        batch = next_batch(iterator)
        if self._is_watching and not self._recording.has_engine:  # an Engine's steps have its feeds
            if self._results or id(iterator) in self._iterators:
                self.flush()
            self._iterators.append(id(iterator))
            self._batch.update(_summaries(_numbered("batch", len(self._iterators)), batch))
            self._place = self._recording.place()
        return batch

    def _call_layer(self, call: Function, layer: Any, /, *inputs: Any, **named: Any) -> Any:
        if not self._is_watching:
            return call(layer, *inputs, **named)
        self._weights.share_tensors()
        if id(layer) in self._evaluated:
            self.flush()
        if not self._inputs:
            given = [*fields(INPUT, inputs), *fields(INPUT, named)]
            self._inputs = {
                name: summarize(value) for name, value in given if _is_tensor(value) and value.stop_gradient
            }
        with self.suspended():
            outputs = call(layer, *inputs, **named)
        if not (layer.training and paddle.is_grad_enabled()):
            self._evaluated.append(id(layer))
            name = _numbered("output", len(self._evaluated))
            self._results.update(
                (key, summarize(value)) for key, value in fields(name, outputs) if _is_tensor(value)
            )
            self._place = self._recording.place()
        return outputs

    def _scale(self, scale: Function, /, scaler: Any, var: Any) -> Any:
        self._unscaled = scale(scaler, var), var
        return self._unscaled[0]

    def _backward(self, backward: Function, /, tensors: Any, *arguments: Any, **named: Any) -> Any:
        if not self._is_watching:
            return backward(tensors, *arguments, **named)
        (scaled, unscaled), self._unscaled = self._unscaled, (None, None)
        loss = tensors[0] if isinstance(tensors, (list, tuple)) and len(tensors) == 1 else tensors
        self._results.update(_summaries(LOSS, unscaled if loss is scaled else loss))
        self._place = self._recording.place()
        with self.suspended():
            result = backward(tensors, *arguments, **named)
        self.flush(TRAIN)
        self._recording.exit_if_all_have_ended()
        return result


def _numbered(name: str, number: int) -> str:
    return name if number == 1 else f"{name} {number}"


def _is_tensor(value: object) -> bool:
    return isinstance(value, paddle.Tensor) and bool(value._is_initialized())


def _summaries(name: str, value: object) -> dict[str, Summary]:
    """A pipeline's stage also has tensors without values."""
    leaves = fields(name, value)
    return {
        key: summarize(leaf)
        for key, leaf in leaves
        if _is_tensor(leaf) or not isinstance(leaf, paddle.Tensor)
    }

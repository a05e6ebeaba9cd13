"""Measuring a model's layers on a sample. They are built one at a time, so any model fits one device."""

import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

import paddle

from paddle_ucx.backend import amp, descriptions, places, ranks, tensors
from paddle_ucx.backend.descriptions import BuiltLayer, Description
from paddle_ucx.backend.protocols import Tensor
from paddle_ucx.errors import PipelineError
from paddle_ucx.pipeline.runtime.flat_tensors import FlatTensors, Nest, flatten, requires_gradient
from paddle_ucx.pipeline.runtime.microbatches import Batch
from paddle_ucx.pipeline.runtime.split_backward import SplitBackward
from paddle_ucx.pipeline.runtime.stage import with_new_graph
from paddle_ucx.rng import snapshot

_REPEATS = 5  # after one that warms up. All ranks need the same number, since a layer may hold collectives.


class Measurement(NamedTuple):
    """One layer on one micro-batch. Times are in ms."""

    forward: float
    input_gradient: float
    weight_gradients: float
    output_bytes: int
    activation_bytes: int
    state_bytes: int


def measure_layers(
    layers: Sequence[Description], sample: Batch, loss_fns: Sequence[Description]
) -> list[Measurement]:
    """The loss functions count as part of the last layer."""
    measurements, inputs = [], sample.inputs
    with snapshot.fork(), descriptions.trial_builds([*layers, *loss_fns]) as build:
        for index, description in enumerate(layers):
            try:
                layer = build(description)
                if index == len(layers) - 1 and loss_fns:
                    layer = _with_losses(layer, list(map(build, loss_fns)), sample.labels)
                measurement, inputs = _measure(layer, inputs)
            except Exception as error:
                raise PipelineError(
                    f"layer {index}, {descriptions.name_of(description)}",
                    f"it fails on the sample with {type(error).__name__}: {error}",
                    "Give one micro-batch as the model trains on it: [inputs, labels]",
                ) from error
            measurements.append(measurement)
            del layer
    return measurements


def _with_losses(layer: BuiltLayer, loss_fns: list[BuiltLayer], labels: Nest) -> BuiltLayer:
    def forward(inputs: Nest) -> Nest:
        outputs = layer.forward(inputs)
        trained, *_ = (loss_fn.forward(outputs, labels) for loss_fn in loss_fns)
        return trained

    return layer._replace(forward=forward)


def _measure(layer: BuiltLayer, inputs: Nest) -> tuple[Measurement, Nest]:
    """Also returns the layer's outputs."""
    split, runs = SplitBackward(), []
    with split.applied_to(layer.layers):
        for _ in range(1 + _REPEATS):
            *run, outputs = _run(layer.forward, inputs, split)
            runs.append(run)
    forward, dx, dw, held = map(median, zip(*runs[1:], strict=True))
    sent = sum(tensors.memory_of(tensor).nbytes for tensor in flatten(outputs).tensors)
    state = sum(map(_state_bytes, layer.new_parameters))
    return Measurement(forward, dx, dw, sent, max(0, int(held)), state), outputs


def _run(
    forward: Callable[[Nest], Nest], inputs: Nest, split: SplitBackward
) -> tuple[float, float, float, int, Nest]:
    """The times of the three passes, the bytes that the first leaves behind, and its outputs."""
    treespec, given, _ = flatten(inputs)
    with amp.no_casts():  # the layer may change them in place
        state = with_new_graph(FlatTensors(treespec, [tensor.detach().clone() for tensor in given]))
    start, before = _now(), places.allocated_bytes()
    with split.forward_pass():
        outputs = forward(state.inputs)
    forward_end, held = _now(), places.allocated_bytes() - before
    roots = list(filter(requires_gradient, flatten(outputs).tensors))
    with amp.disabled():
        gradients = list(map(paddle.ones_like, roots))
        backward_start = _now()
        with split.backward_pass(is_split=True, has_forward=False) as deferred:
            if roots:
                paddle.autograd.backward(roots, gradients)
    dx_end = _now()
    deferred.compute()
    return forward_end - start, dx_end - backward_start, _now() - dx_end, held, outputs


def _now() -> float:
    places.finish_computing()
    return 1000 * time.perf_counter()


def _state_bytes(parameter: Tensor) -> int:
    """As with Adam: the weight, a float32 gradient, and on its shard two moments and any master weight."""
    itemsize = tensors.nbytes_of((), tensors.dtype_name(parameter.dtype))
    of_optimizer = (8 if itemsize >= 4 else 12) / dict(ranks.topology()).get("sharding", 1)
    return int(int(parameter.size) * (itemsize + (0 if parameter.stop_gradient else 4 + of_optimizer)))

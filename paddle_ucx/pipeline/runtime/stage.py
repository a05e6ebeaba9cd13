"""The forward and backward passes of a rank's two stages, during one step."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import paddle

from paddle_ucx.backend import amp, autograd, streams, tensors, v_layers
from paddle_ucx.backend.fleet_pipeline import FleetPipeline
from paddle_ucx.backend.overlap import StageNodes
from paddle_ucx.backend.protocols import Tensor
from paddle_ucx.errors import PipelineError
from paddle_ucx.pipeline.runtime.flat_tensors import (
    FlatTensors,
    Nest,
    flatten,
    gradient_flags,
    requires_gradient,
    unflatten,
)
from paddle_ucx.pipeline.runtime.microbatches import Batch
from paddle_ucx.pipeline.runtime.split_backward import DeferredWeightGrads, SplitBackward
from paddle_ucx.pipeline.runtime.stage_isolation import StageIsolation
from paddle_ucx.pipeline.schedule.actions import Compute, Message, input_of, output_of

# One for each output that requires one. It is None if the loss does not depend on that output.
Gradients = tuple[Tensor | None, ...] | list[Tensor]


@dataclass(frozen=True)
class StepOptions:
    """What a step is to do."""

    training: bool
    loss_index: int | None  # None: keep the outputs instead
    scaler: amp.GradScaler | None = None
    updates: bool = False
    outputs_to_host: bool = False


@dataclass
class MicrobatchState:
    """One micro-batch in one stage, from its forward pass to its backward pass."""

    inputs: Nest
    leaves: list[Tensor]  # the inputs that require a gradient
    outputs: Nest = None
    input_gradients: tuple[Tensor | None, ...] = ()
    stream: streams.Stream | None = None  # on which the latest pass's results are ready before the pass ends
    # The backward pass starts from one of these three.
    roots: list[autograd.BackwardRoot] = field(default_factory=list)
    loss: Tensor | None = None
    nodes: StageNodes | None = None


class Stages:
    """A rank's two stages, with all that they hold during one step."""

    def __init__(
        self,
        model: FleetPipeline,
        options: StepOptions,
        data: Iterator[Batch],
        split_backward: SplitBackward,
        isolation: StageIsolation,
    ) -> None:
        self.buffers: dict[Message, FlatTensors] = {}  # produced or received, and not yet used or sent
        self.losses: list[list[Tensor]] = []  # for each micro-batch, of each loss function
        self.outputs: list[Nest] = []
        self._model, self._layers, self._options, self._data = model, model.pipeline_layer, options, data
        self._split_backward, self._isolation = split_backward, isolation
        self._last_stage = 2 * model.num_stages - 1
        self._labels: dict[int, Nest] = {}
        # By stage and micro-batch.
        self._states: dict[tuple[int, int], MicrobatchState] = {}
        self._deferred: dict[tuple[int, int], DeferredWeightGrads] = {}

    def run(self, compute: Compute) -> None:
        if compute.kind == "F":
            with self._forward_pass(compute) as state, self._split_backward.forward_pass():
                self._forward(compute, state)
        elif compute.kind == "dW":
            with self._isolation.backward_pass(self._chunk_of(compute)):
                self._deferred.pop((compute.stage, compute.micro_batch)).compute()
        else:
            gradients = self._take_gradients(compute)
            with amp.disabled(), self._backward_pass(compute, gradients) as state:
                self._backward(state, gradients)

    def _forward(self, compute: Compute, state: MicrobatchState) -> None:
        outputs = state.outputs = self._layers.forward(state.inputs, chunk_id=self._chunk_of(compute))
        if compute.stage < self._last_stage:
            state.roots = [autograd.BackwardRoot(y) for y in flatten(outputs).tensors if requires_gradient(y)]
        elif self._options.loss_index is None:
            self.outputs.append(_on_host(outputs) if self._options.outputs_to_host else outputs)
        else:
            labels = self._labels.pop(compute.micro_batch)
            losses = [require_scalar(loss(outputs, labels)) for loss in v_layers.loss_functions(self._layers)]
            with amp.disabled():
                losses = [loss / self._model.loss_divisor for loss in losses]
            self.losses.append([loss.detach() for loss in losses])
            state.loss = losses[self._options.loss_index]

    def _backward(self, state: MicrobatchState, gradients: Gradients | None) -> None:
        if gradients is None:
            assert state.loss is not None
            scaler = self._options.scaler
            paddle.autograd.backward(scaler.scale(state.loss) if scaler else state.loss)
        else:
            pairs = zip(state.roots, gradients, strict=True)
            autograd.backward_from([(root, dy.detach) for root, dy in pairs if dy is not None])
        state.input_gradients = tuple(leaf.grad for leaf in state.leaves)

    @contextmanager
    def _forward_pass(self, compute: Compute) -> Iterator[MicrobatchState]:
        """Around the computation, which sets the state's outputs."""
        if compute.stage:
            state = with_new_graph(self.buffers.pop(input_of(compute)))
        else:
            inputs, self._labels[compute.micro_batch] = next(self._data)
            state = MicrobatchState(inputs, [])
        hook_kwargs = {"input_tensor": state.inputs, "step_id": compute.micro_batch}
        chunk = self._chunk_of(compute)
        with self._isolation.forward_pass(chunk):
            self._model.begin_pass("FORWARD", chunk, **hook_kwargs)
            yield state
            self._model.end_pass("FORWARD", **hook_kwargs, output_tensor=state.outputs)
        if compute.stage < self._last_stage:
            treespec, outputs, _ = flatten(state.outputs)
            # A tensor without a gradient may be a buffer, which the next pass would change in transit.
            if state.stream or not all(gradient_flags(treespec)):
                with amp.no_casts(), streams.guard_and_join(state.stream):
                    outputs = [tensor if requires_gradient(tensor) else tensor.clone() for tensor in outputs]
            self.buffers[output_of(compute)] = FlatTensors(treespec, outputs, state.stream)
        state.outputs = state.stream = None
        if self._options.training:
            self._states[compute.stage, compute.micro_batch] = state

    @contextmanager
    def _backward_pass(
        self, compute: Compute, gradients: Gradients | None, *, has_forward: bool = False
    ) -> Iterator[MicrobatchState]:
        """Around the computation, which sets the state's input gradients."""
        state = self._states.pop((compute.stage, compute.micro_batch))
        hook_kwargs = {"input_tensor": state.inputs, "output_tensor": None, "step_id": compute.micro_batch}
        hook_kwargs["output_tensor_grad"] = gradients
        is_split, chunk = compute.kind == "dX", self._chunk_of(compute)
        self._model.begin_pass("BACKWARD", chunk, **hook_kwargs)
        with (
            self._isolation.backward_pass(chunk),
            self._split_backward.backward_pass(is_split=is_split, has_forward=has_forward) as deferred,
        ):
            yield state
        self._model.end_pass("BACKWARD", **hook_kwargs, input_tensor_grad=state.input_gradients)
        if compute.stage:
            self.buffers[output_of(compute)] = flatten(state.input_gradients)._replace(stream=state.stream)
        if is_split:
            self._deferred[compute.stage, compute.micro_batch] = deferred
        else:
            with self._isolation.backward_pass(chunk):
                deferred.compute()

    def _take_gradients(self, compute: Compute) -> Gradients | None:
        """The gradients of the stage's outputs. None for the last stage, which starts from its loss."""
        return unflatten(self.buffers.pop(input_of(compute))) if compute.stage < self._last_stage else None

    def _chunk_of(self, compute: Compute) -> int:
        return int(compute.stage >= self._model.num_stages)


def require_scalar(loss: Nest) -> Tensor:
    if not tensors.is_tensor(loss) or any(size != 1 for size in loss.shape):
        actual = f"tensor of shape {list(loss.shape)}" if tensors.is_tensor(loss) else type(loss).__name__
        raise PipelineError(
            "loss_fn", f"it returned a {actual}", "Return one number as a tensor, such as the mean"
        )
    return loss


def with_new_graph(activation: FlatTensors) -> MicrobatchState:
    """The state of a stage whose backward pass ends at that activation."""
    leaves = [tensor.detach() for tensor in activation.tensors]
    for leaf, is_required in zip(leaves, gradient_flags(activation.treespec), strict=True):
        leaf.stop_gradient = not is_required
    # Paddle would not let the stage change a leaf in place.
    inputs = [leaf if leaf.stop_gradient else autograd.identity(leaf) for leaf in leaves]
    return MicrobatchState(
        unflatten(FlatTensors(activation.treespec, inputs)),
        [leaf for leaf in leaves if not leaf.stop_gradient],
    )


def _on_host(outputs: Nest) -> Nest:
    treespec, leaves, _ = flatten(outputs)
    return unflatten(FlatTensors(treespec, [tensor.cpu() for tensor in leaves]))

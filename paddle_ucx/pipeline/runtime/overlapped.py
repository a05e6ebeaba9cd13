"""Stages of a model that runs two passes at once, by Paddle's `overlapped_forward_backward`."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field

import paddle

from paddle_ucx.backend import amp, copies, overlap, streams, tensors
from paddle_ucx.backend.fleet_pipeline import FleetPipeline
from paddle_ucx.backend.overlap import StageNodes
from paddle_ucx.backend.protocols import Tensor
from paddle_ucx.errors import PipelineError
from paddle_ucx.pipeline.runtime.flat_tensors import Nest, flatten, requires_gradient
from paddle_ucx.pipeline.runtime.microbatches import Batch
from paddle_ucx.pipeline.runtime.split_backward import SplitBackward
from paddle_ucx.pipeline.runtime.stage import Gradients, MicrobatchState, Stages, StepOptions, require_scalar
from paddle_ucx.pipeline.runtime.stage_isolation import StageIsolation
from paddle_ucx.pipeline.schedule.actions import Compute, OverlappedFB


@dataclass(frozen=True)
class OverlapPolicy:
    """What a model's `overlapped_forward_backward` is offered, and trusted with. It lasts across steps."""

    early_send: bool
    offers_pp_stream: bool
    # The stages that have been seen to wait for the event. The others get gradients that have arrived.
    stages_that_wait: set[int] = field(default_factory=set)


class OverlappedStages(Stages):
    """Stages that compute through the model's schedule nodes."""

    def __init__(
        self,
        model: FleetPipeline,
        options: StepOptions,
        data: Iterator[Batch],
        split_backward: SplitBackward,
        isolation: StageIsolation,
        policy: OverlapPolicy,
    ) -> None:
        super().__init__(model, options, data, split_backward, isolation)
        self._policy = policy
        self._offers_pp_stream = (
            policy.offers_pp_stream and streams.can_overlap() and streams.have_separate_pools()
        )
        self._returns_one_tensor: dict[int, bool] = {}  # by stage
        self._gradient_counts: dict[tuple[int, int], int] = {}  # by stage and micro-batch

    def run_overlapped(self, action: OverlappedFB, fetch: overlap.FetchGradients | None) -> None:
        """`fetch` gives the backward pass's gradients, if they come from another rank."""
        stays_on_rank = action.forward.stage in (self._model.num_stages - 1, self._last_stage)
        pp_stream = streams.side_stream("pp_stream") if self._offers_pp_stream and not stays_on_rank else None
        with self._forward_pass(action.forward) as forward:
            gradients = (
                self._incoming(action.backward, fetch) if fetch else self._take_gradients(action.backward)
            )
            with self._backward_pass(action.backward, gradients, has_forward=True) as backward:
                nodes = self._build_nodes(action.forward)
                event = overlap.GradientEvent(
                    gradients if isinstance(gradients, overlap.PendingGradients) else None
                )
                call = overlap.OverlapCall(event, pp_stream)
                outputs, loss = self._call(call, nodes, forward.inputs, backward, gradients)
                if event.is_used:
                    self._policy.stages_that_wait.add(action.backward.stage)
                # Paddle wants a list here, and the next stage must get the same as after a lone forward pass.
                if self._returns_one_tensor[action.forward.stage] and isinstance(outputs, list | tuple):
                    (outputs,) = outputs
                self._save_for_backward(action.forward, forward, nodes, outputs, loss)
                if call.output_event and not self._model.has_hooks_after("FORWARD"):
                    forward.stream = streams.side_stream("activations", after=call.output_event)

    def _forward(self, compute: Compute, state: MicrobatchState) -> None:
        nodes = self._build_nodes(compute)
        outputs = nodes.chunk.forward(state.inputs)
        self._returns_one_tensor[compute.stage] = tensors.is_tensor(outputs)
        self._save_for_backward(compute, state, nodes, outputs, nodes.loss and nodes.loss.forward(outputs))

    def _backward(self, state: MicrobatchState, gradients: Gradients | None) -> None:
        self._call(overlap.OverlapCall(None, None), StageNodes.empty(), None, state, gradients)

    def _incoming(self, compute: Compute, fetch: overlap.FetchGradients) -> Gradients:
        if compute.stage not in self._policy.stages_that_wait:
            return tuple(fetch(True))
        return overlap.PendingGradients.of(self._gradient_counts[compute.stage, compute.micro_batch], fetch)

    def _build_nodes(self, compute: Compute) -> StageNodes:
        loss_node = None
        if compute.stage == self._last_stage:
            labels = self._labels.pop(compute.micro_batch)
            loss_node = overlap.build_loss_node(self._layers, labels, self._model.loss_divisor)
        return StageNodes(overlap.build_chunk(self._layers, self._chunk_of(compute)), loss_node)

    def _save_for_backward(
        self, compute: Compute, state: MicrobatchState, nodes: StageNodes, outputs: Nest, loss: Nest
    ) -> None:
        if nodes.loss is None:
            count = sum(map(requires_gradient, flatten(outputs).tensors))
            self._gradient_counts[compute.stage, compute.micro_batch] = count
        else:
            self.losses.append([require_scalar(loss[0] if isinstance(loss, list | tuple) else loss).detach()])
        state.outputs, state.nodes = outputs, nodes

    def _call(
        self,
        call: overlap.OverlapCall,
        nodes: StageNodes,
        inputs: Nest,
        backward: MicrobatchState,
        output_gradients: Gradients | None,
    ) -> tuple[Nest, Nest]:
        """Returns the forward pass's outputs and loss, and sets the backward pass's input gradients."""
        assert backward.nodes is not None
        outputs, loss, returned = call.run(
            self._layers, nodes, inputs, backward.nodes, output_gradients, self._options.scaler
        )
        if backward.leaves:
            gradients = _gradients_of_leaves(backward, returned)
            backward.input_gradients = tuple(map(_like_leaf, gradients, backward.leaves))
            can_send_at_event = (
                self._policy.early_send
                # The event says nothing of what is computed after it.
                and all(map(operator.is_, gradients, backward.input_gradients))
                # One on the host would be copied to new memory, which only the compute stream may take.
                and not any(gradient.place.is_cpu_place() for gradient in gradients)
                and not self._model.has_hooks_after("BACKWARD")
            )
            if call.gradient_event and can_send_at_event:
                backward.stream = streams.side_stream("gradients", after=call.gradient_event)
        return outputs, loss


def _like_leaf(gradient: Tensor | None, leaf: Tensor) -> Tensor:
    """The nodes need every gradient, and the receiver must know their metas without a header."""
    with amp.no_casts():
        if gradient is None:
            zeros: Tensor = paddle.zeros(leaf.shape, leaf.dtype)
            return zeros
        gradient = amp.cast(gradient, leaf.dtype)
        return gradient if gradient.is_contiguous() else copies.contiguous(gradient)


def _gradients_of_leaves(state: MicrobatchState, returned: Nest) -> tuple[Nest, ...]:
    """Nodes return an entry for each input that requires a gradient, or for each input of any kind."""
    gradients = tuple(returned) if isinstance(returned, list | tuple) else (returned,)
    if len(gradients) == len(state.leaves):
        return gradients
    top_level = state.inputs if isinstance(state.inputs, list | tuple) else ()
    for inputs in top_level, flatten(state.inputs).tensors:
        if len(inputs) == len(gradients):
            pairs = zip(inputs, gradients, strict=True)
            return tuple(gradient for x, gradient in pairs if tensors.is_tensor(x) and requires_gradient(x))
    raise PipelineError(
        "overlapped_forward_backward",
        f"it returned {len(gradients)} gradients for {len(state.leaves)} inputs that require one",
        "Return one for each, in their order",
    )

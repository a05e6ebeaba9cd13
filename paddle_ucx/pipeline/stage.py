"""The forward and backward passes of a rank's two stages, during one step."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import paddle

from paddle_ucx.backend import amp, autograd, tensors, v_layers
from paddle_ucx.backend.fleet_pipeline import FleetPipeline
from paddle_ucx.backend.tensors import Tensor
from paddle_ucx.errors import PipelineError
from paddle_ucx.pipeline.actions import Compute, Message, input_of, output_of
from paddle_ucx.pipeline.parcels import Parcel, detached, pack, unpack, wants_gradient
from paddle_ucx.pipeline.weight_grads import Owed, Splitter


@dataclass(frozen=True)
class Task:
    """What a step is to do."""

    training: bool
    loss_index: int | None  # None: keep the outputs instead
    scaler: Any = None
    updates: bool = False
    outputs_to_host: bool = False


@dataclass
class Visit:
    """One micro-batch in one stage, from its forward pass to its backward pass."""

    inputs: Any
    leaves: list[Tensor]  # the inputs that want a gradient
    graph: Any = None
    outputs: Any = None
    output_gradients: Any = None  # one for each output that wants one; None if the loss does not depend on it
    input_gradients: tuple[Tensor, ...] = ()


class Stages:
    def __init__(
        self, model: FleetPipeline, task: Task, data: Iterator[tuple[Any, Any]], splitter: Splitter
    ) -> None:
        self._splitter = splitter
        self.at_hand: dict[Message, Parcel] = {}
        self.losses: list[list[Tensor]] = []  # for each micro-batch, of each loss function
        self.outputs: list[Any] = []
        self._model, self._layers, self._task, self._data = model, model.pipeline_layer, task, data
        self._last = 2 * model.num_stages - 1
        self._labels: dict[int, Any] = {}
        self._visits: dict[tuple[int, int], Visit] = {}
        self._owed: dict[tuple[int, int], Owed] = {}

    def run(self, compute: Compute) -> None:
        if compute.kind == "F":
            with self._forward_pass(compute) as visit:
                self._forward(compute, visit)
        elif compute.kind == "dW":
            self._owed.pop(compute[1:]).settle()
        else:
            with amp.turned_off(), self._backward_pass(compute) as visit:
                self._backward(compute, visit)

    def _forward(self, compute: Compute, visit: Visit) -> None:
        visit.outputs = self._layers.forward(visit.inputs, chunk_id=self._chunk_of(compute))
        if compute.stage < self._last:
            visit.graph = [autograd.Root(one) for one in pack(visit.outputs).tensors if wants_gradient(one)]
        elif self._task.loss_index is None:
            self.outputs.append(_on_host(visit.outputs) if self._task.outputs_to_host else visit.outputs)
        else:
            labels = self._labels.pop(compute.micro_batch)
            losses = [scalar(loss(visit.outputs, labels)) for loss in v_layers.loss_functions(self._layers)]
            with amp.turned_off():
                losses = [loss / self._model.loss_divisor for loss in losses]
            self.losses.append([loss.detach() for loss in losses])
            visit.graph = losses[self._task.loss_index]

    def _backward(self, compute: Compute, visit: Visit) -> None:
        if compute.stage == self._last:
            paddle.autograd.backward(
                self._task.scaler.scale(visit.graph) if self._task.scaler else visit.graph
            )
        else:
            pairs = zip(visit.graph, visit.output_gradients, strict=True)
            autograd.backward_from([(root, one.detach) for root, one in pairs if one is not None])
        visit.input_gradients = tuple(leaf.grad for leaf in visit.leaves)

    @contextmanager
    def _forward_pass(self, compute: Compute) -> Iterator[Visit]:
        if compute.stage:
            nest, leaves = detached(self.at_hand.pop(input_of(compute)))
            # Paddle would not let the stage change a leaf in place.
            given = [one if one.stop_gradient else autograd.passed_on(one) for one in leaves]
            inputs = unpack(Parcel(nest, given))
            visit = Visit(inputs, [one for one in leaves if not one.stop_gradient])
        else:
            inputs, self._labels[compute.micro_batch] = next(self._data)
            visit = Visit(inputs, [])
        facts = {"input_tensor": inputs, "step_id": compute.micro_batch}
        with self._model.micro_step("FORWARD", self._chunk_of(compute), facts):
            yield visit
            facts["output_tensor"] = visit.outputs
        if compute.stage < self._last:
            nest, made = pack(visit.outputs)
            # The others may be the layer's buffers, which its next pass changes while they travel.
            with amp.no_casts():
                fixed = [one if wants_gradient(one) else one.clone() for one in made]
            self.at_hand[output_of(compute)] = Parcel(nest, fixed)
        visit.outputs = None
        if self._task.training:
            self._visits[compute[1:]] = visit

    @contextmanager
    def _backward_pass(self, compute: Compute, *, has_forward: bool = False) -> Iterator[Visit]:
        visit = self._visits.pop(compute[1:])
        if compute.stage < self._last:
            visit.output_gradients = unpack(self.at_hand.pop(input_of(compute)))
        facts = {"input_tensor": visit.inputs, "output_tensor": None, "step_id": compute.micro_batch}
        facts["output_tensor_grad"] = visit.output_gradients
        with (
            self._model.micro_step("BACKWARD", self._chunk_of(compute), facts),
            self._splitter.backward_pass(is_split=compute.kind == "dX", has_forward=has_forward) as owed,
        ):
            yield visit
            facts["input_tensor_grad"] = visit.input_gradients
        if compute.stage:
            self.at_hand[output_of(compute)] = pack(visit.input_gradients)
        if compute.kind == "dX":
            self._owed[compute[1:]] = owed
        else:
            owed.settle()

    def _chunk_of(self, compute: Compute) -> int:
        return int(compute.stage >= self._model.num_stages)


def scalar(loss: Any) -> Tensor:
    if not tensors.is_tensor(loss) or any(size != 1 for size in loss.shape):
        got = (
            f"a tensor of shape {list(loss.shape)}" if tensors.is_tensor(loss) else f"a {type(loss).__name__}"
        )
        raise PipelineError(
            "loss_fn", f"it returned {got}", "Return one number as a tensor, such as the mean"
        )
    return loss


def _on_host(outputs: Any) -> Any:
    nest, found = pack(outputs)
    return unpack(Parcel(nest, [one.cpu() for one in found]))

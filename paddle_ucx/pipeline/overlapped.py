"""Stages of a model that runs two passes at once, by stock's `overlapped_forward_backward`."""

from collections.abc import Iterator
from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel import ScheduleChunk

from paddle_ucx.backend import tensors, v_layers
from paddle_ucx.backend.fleet_pipeline import FleetPipeline
from paddle_ucx.errors import PipelineError
from paddle_ucx.pipeline.actions import Compute, Pair
from paddle_ucx.pipeline.parcels import pack, wants_gradient
from paddle_ucx.pipeline.stage import Stages, Task, Visit, scalar
from paddle_ucx.pipeline.weight_grads import Splitter


class OverlappedStages(Stages):
    """A visit's graph is the stage's schedule nodes, the loss's node, and the shapes of its outputs."""

    def __init__(
        self, model: FleetPipeline, task: Task, data: Iterator[tuple[Any, Any]], splitter: Splitter
    ) -> None:
        super().__init__(model, task, data, splitter)
        self._gives_one_tensor: dict[int, bool] = {}

    def run_pair(self, pair: Pair) -> None:
        with (
            self._forward_pass(pair.forward) as ahead,
            self._backward_pass(pair.backward, has_forward=True) as behind,
        ):
            chunk, loss_node = self._nodes(pair.forward)
            outputs, loss = self._overlap(chunk, ahead.inputs, loss_node, behind)
            # Stock wants a list here. The next stage is to get the same as after a lone forward pass.
            if self._gives_one_tensor[pair.forward.stage] and isinstance(outputs, list | tuple):
                (outputs,) = outputs
            self._keep(ahead, chunk, loss_node, outputs, loss)

    def _forward(self, compute: Compute, visit: Visit) -> None:
        chunk, loss_node = self._nodes(compute)
        outputs = chunk.forward(visit.inputs)
        self._gives_one_tensor[compute.stage] = tensors.is_tensor(outputs)
        self._keep(visit, chunk, loss_node, outputs, loss_node and loss_node.forward(outputs))

    def _backward(self, compute: Compute, visit: Visit) -> None:
        self._overlap(ScheduleChunk([]), None, None, visit)

    def _nodes(self, compute: Compute) -> tuple[Any, Any]:
        loss_node = None
        if compute.stage == self._last:
            loss_node = v_layers.loss_functions(self._layers)[0].build_schedule_node()
            loss_node.labels = self._labels.pop(compute.micro_batch)
            if self._model.loss_divisor > 1:
                loss_node.scale_loss_factor = self._model.loss_divisor
        return self._layers.get_schedule_chunk(chunk_id=self._chunk_of(compute)), loss_node

    def _keep(self, visit: Visit, chunk: Any, loss_node: Any, outputs: Any, loss: Any) -> None:
        visit.outputs, forms = outputs, []
        if loss_node is None:
            forms = [(one.shape, one.dtype) for one in pack(outputs).tensors if wants_gradient(one)]
        else:
            self.losses.append([scalar(loss[0] if isinstance(loss, list | tuple) else loss).detach()])
        visit.graph = chunk, loss_node, forms

    def _overlap(self, chunk: Any, inputs: Any, loss_node: Any, behind: Visit) -> tuple[Any, Any]:
        behind_chunk, behind_loss_node, forms = behind.graph
        gradients = behind.output_gradients
        if gradients is not None:
            # The nodes want every gradient.
            pairs = zip(gradients, forms, strict=True)
            gradients = tuple(paddle.zeros(*form) if one is None else one for one, form in pairs)
        outputs, loss, found = self._layers.overlapped_forward_backward(
            *(chunk, inputs, loss_node, behind_chunk, behind_loss_node, gradients, self._task.scaler),
            combine_bw_event_to_wait=None,
            pp_stream=None,
        )
        if behind.leaves:
            behind.input_gradients = _of_leaves(behind, found)
        return outputs, loss


def _of_leaves(visit: Visit, returned: Any) -> tuple[Any, ...]:
    """Nodes return an entry for each input that wants a gradient, or for each input of any kind."""
    found = tuple(returned) if isinstance(returned, list | tuple) else (returned,)
    if len(found) == len(visit.leaves):
        return found
    given = visit.inputs if isinstance(visit.inputs, list | tuple) else ()
    for inputs in given, pack(visit.inputs).tensors:
        if len(inputs) == len(found):
            pairs = zip(inputs, found, strict=True)
            return tuple(
                gradient for one, gradient in pairs if tensors.is_tensor(one) and wants_gradient(one)
            )
    raise PipelineError(
        "overlapped_forward_backward",
        f"it returned {len(found)} gradients for {len(visit.leaves)} inputs that want one",
        "Return one for each, in their order",
    )

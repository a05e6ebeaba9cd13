"""A model that has `overlapped_forward_backward`, and uses neither its event nor its stream."""

import paddle
from paddle import nn
from paddle.distributed.fleet.meta_parallel import PipelineLayer, ScheduleNode
from paddle.distributed.fleet.meta_parallel.zero_bubble_utils import SplitBWLinear, WeightGradStore

from tests.pipeline.models import Dense, squared_error


class Node(nn.Layer):
    """A layer with a schedule node. `with_mask`, it also hands on a tensor without a gradient."""

    def __init__(self, with_mask):
        super().__init__()
        self.parts, self.with_mask = nn.Sequential(Dense(), Dense(SplitBWLinear)), with_mask

    def forward(self, given):
        if not self.with_mask:
            return self.parts(given)
        mask, x = given if isinstance(given, tuple) else ((given > 0).astype("float32"), given)
        return mask, self.parts(x * mask)

    def build_schedule_node(self):
        return ScheduleNode(self.forward)


class PlainNode(Dense):
    build_schedule_node = Node.build_schedule_node


class LossNode(Node):
    def __init__(self):
        nn.Layer.__init__(self)

    def forward(self, outputs, targets):
        return squared_error(outputs[1] if isinstance(outputs, tuple) else outputs, targets)


class Overlapping(PipelineLayer):
    pairs = 0

    def overlapped_forward_backward(
        self, chunk, inputs, loss_node, backward, backward_loss_node, gradients, scaler, **streams
    ):
        assert WeightGradStore.funcs_queue.empty()
        self.pairs += bool(chunk.nodes)
        if backward_loss_node:
            gradients = backward_loss_node.backward(scaler=scaler)
        gradients, outputs = backward.backward(gradients), chunk.forward(inputs)
        loss = loss_node.forward(outputs) if loss_node else None
        return [outputs] if isinstance(outputs, paddle.Tensor) else outputs, loss, gradients

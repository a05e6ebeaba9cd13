"""A model that uses Paddle's overlap protocol as DeepSeek-V3 does, its careless ways included."""

from collections import Counter, deque
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import paddle
from paddle import nn
from paddle.autograd import PyLayer
from paddle.distributed.fleet.meta_parallel import PipelineLayer, ScheduleChunk, ScheduleNode
from paddle.distributed.fleet.meta_parallel.zero_bubble_utils import EventStore, WeightGradStore

from tests.pipeline.models import WIDTH, squared_error
from tests.plugin_device import timing

GROUP_ID = 0


class Costs(NamedTuple):
    """The milliseconds on the device of each half of a block."""

    forward: float = 0
    input_gradient: float = 0
    weight_gradients: float = 0
    combine: float = 0  # the last step of the forward pass, which can run on pp_stream


def _on_device():
    return paddle.get_device() != "cpu"


def _only(gradients):
    """Before Paddle 3.3 a node gives a lone gradient without its tuple."""
    return gradients[0] if isinstance(gradients, tuple | list) else gradients


def occupy(milliseconds):
    if milliseconds and _on_device():
        timing.occupy(milliseconds)


class Event:
    """An event like DeepEP's, which the CPU build lacks."""

    kept = deque(maxlen=200)  # noqa: RUF012  (dropping one of the emulator's would block)

    def __init__(self, stream=None):
        stream = paddle.device.Stream(stream_base=stream) if stream else None
        self.event = (stream or paddle.device.current_stream()).record_event() if _on_device() else None
        self.kept.append(self.event)

    def current_stream_wait(self):
        if self.event:
            paddle.device.current_stream().wait_event(self.event)

    def calc_stream_wait(self, group_id):
        self.current_stream_wait()


class Costly(PyLayer):
    @staticmethod
    def forward(context, x, costs):
        context.costs = costs
        occupy(costs.forward)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        occupy(context.costs.input_gradient)
        weights = partial(occupy, context.costs.weight_gradients)
        WeightGradStore.put(weights) if WeightGradStore.enabled else weights()
        return gradient.clone()


class Half(nn.Layer):
    def __init__(self, costs):
        super().__init__()
        self.linear, self.costs = nn.Linear(WIDTH, WIDTH), costs

    def forward(self, x):
        return paddle.tanh(self.linear(Costly.apply(x, self.costs)))


class Plain(Half):
    """A layer that is not overlapped, as an embedding, a norm or a head."""

    def build_schedule_node(self):
        return ScheduleNode(self.forward)


class Block(nn.Layer):
    def __init__(self, costs, costs_of_experts=None):
        super().__init__()
        self.attention, self.experts, self.costs = Half(costs), Half(costs_of_experts or costs), costs

    def forward(self, x):
        hidden = self.attention(x)
        return hidden + self.experts(hidden)

    def build_schedule_node(self):
        return BlockNode(self)


class BlockNode(ScheduleNode):
    def __init__(self, block):
        super().__init__(None)
        self.attention, self.experts = ScheduleNode(block.attention), ScheduleNode(block.experts)
        self.costs = block.costs

    def combine(self, hidden, routed):
        occupy(self.costs.combine)
        output = hidden.detach() + routed.detach()
        output.stop_gradient = False
        return output

    def forward(self, x):
        hidden = self.attention.forward(x)
        return self.combine(hidden, self.experts.forward(hidden))

    def experts_backward(self, gradient):
        return gradient + _only(self.experts.backward(gradient))

    def backward(self, gradients):
        return self.attention.backward(self.experts_backward(_only(gradients)))


class Loss(nn.Layer):
    def __init__(self, cost=0):
        super().__init__()
        self.cost = cost

    def forward(self, outputs, targets):
        return squared_error(outputs, targets)

    def build_schedule_node(self):
        node = LossNode(self.forward)
        node.cost = self.cost
        return node


class LossNode(ScheduleNode):
    """A loss whose backward pass ends with arithmetic of its own, as a fused one does."""

    def backward(self, gradients=None, scaler=None):
        doubled = 2 * _only(super().backward(gradients, scaler))
        occupy(self.cost)
        return (doubled / 2,)


@contextmanager
def _own_weight_gradients():
    WeightGradStore.enabled = True
    yield
    WeightGradStore.enabled = False
    WeightGradStore.flush()
    WeightGradStore.pop()


def _around_block(nodes):
    before = list(takewhile(lambda node: not isinstance(node, BlockNode), nodes))
    return before, nodes[len(before)], nodes[len(before) + 1 :]


class Model(PipelineLayer):
    """A model that overlaps the first block of each half. The nodes around those run as they are."""

    # How the block waits for its gradient: "compute stream", "own stream", "at first" or "never".
    waits = "compute stream"
    after_attention = before_weight_gradients = staticmethod(lambda: None)  # for tests to hook in

    def __init__(self, *arguments, **named):
        super().__init__(*arguments, **named)
        self.seen = Counter()
        self.held = deque(maxlen=20)  # in place of Tensor._record_stream, which only CUDA builds have
        self.own_stream = paddle.device.Stream() if _on_device() else None

    def overlapped_forward_backward(
        self,
        chunk,
        x,
        loss_node,
        backward,
        backward_loss_node,
        gradients,
        scaler,
        combine_bw_event_to_wait=None,
        pp_stream=None,
    ):
        if backward_loss_node:
            gradients = backward_loss_node.backward(scaler=scaler)
        if not chunk.nodes:
            return None, None, backward.backward(gradients)
        self.seen.update(pairs=1, events=bool(combine_bw_event_to_wait), streams=bool(pp_stream))
        first, forward_block, rest = _around_block(chunk.nodes)
        backward_first, backward_block, backward_rest = _around_block(backward.nodes[::-1])
        x = ScheduleChunk(first).forward(x)
        gradients = ScheduleChunk(backward_first[::-1]).backward(gradients)
        x, gradients = self._pair(
            forward_block, x, backward_block, gradients, combine_bw_event_to_wait, pp_stream
        )
        x = ScheduleChunk(rest).forward(x)
        gradients = ScheduleChunk(backward_rest[::-1]).backward(gradients)
        return [x], loss_node.forward(x) if loss_node else None, gradients

    def _pair(self, forward, x, backward, gradients, event, pp_stream):
        hidden = forward.attention.forward(x)
        self.after_attention()
        with _own_weight_gradients():
            gradient = backward.experts_backward(self._gradient(gradients, event))
        routed = forward.experts.forward(hidden)
        if pp_stream:
            computed = Event()
            with paddle.device.stream_guard(paddle.device.Stream(stream_base=pp_stream)):
                computed.current_stream_wait()
                output = forward.combine(hidden, routed)
            self.held.append((hidden, routed))
        with _own_weight_gradients():
            gradients = backward.attention.backward(gradient)
            EventStore.set(Event())
            self.before_weight_gradients()
        return output if pp_stream else forward.combine(hidden, routed), gradients

    def _gradient(self, gradients, event):
        if self.waits == "never, and stacks":
            return paddle.stack(gradients)[0]
        if self.waits == "compute stream" or (self.waits == "at first" and self.seen["pairs"] <= 2):
            event.calc_stream_wait(GROUP_ID)
            return _only(paddle.utils.map_structure(lambda gradient: gradient, gradients))
        if self.waits == "own stream" and self.own_stream:
            with paddle.device.stream_guard(self.own_stream):
                event.current_stream_wait()
        elif self.own_stream:
            self.own_stream.wait_event(Event().event)
        gradient = _only(gradients)
        if not self.own_stream:
            return gradient
        # As the quantization before the experts' exchange.
        with paddle.device.stream_guard(self.own_stream):
            copy, copied = gradient.clone(), Event()
        copied.current_stream_wait()
        self.held.append((gradient, copy))
        return copy

"""Splitting the backward pass into dX and dW, and sending dX in between."""

import time
from collections import Counter
from functools import partial

import paddle
import pytest
from paddle import nn
from paddle.autograd import PyLayer
from paddle.base import core
from paddle.distributed.fleet.meta_parallel import LayerDesc
from paddle.distributed.fleet.meta_parallel.zero_bubble_utils import SplitBWLinear, WeightGradStore
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

import paddle_ucx as ucx
from paddle_ucx.pipeline.runtime.profile import Trace
from paddle_ucx.pipeline.schedule.actions import Message
from tests.launching import runs_on
from tests.pipeline import comparing, models
from tests.pipeline.comparing import (
    Comparison,
    ReferenceModel,
    assert_close,
    local_layers,
    stage_count,
    v_shaped,
)
from tests.pipeline.jobs import FOUR, ONE, TWO, TWO_MLUS
from tests.pipeline.models import (
    WIDTH,
    Dense,
    residual_tanh,
    sentences,
    squared_error,
    stage_with,
    vectors,
    word_loss,
)
from tests.pipeline.waiting import wait_until


def _train_one_step_traced(path, early_send, on_weight_gradient):
    """Returns this rank's trace events. A weight's hook tells when its dW really exists."""
    layers = v_shaped(models.dense(stage_count()), squared_error)
    for stage, layer in local_layers(layers).items():
        messages = (Message(stage, stage - 1, micro_batch) for micro_batch in range(stage_count() + 2))
        layer.linear.weight.register_hook(partial(_call_with_next, on_weight_gradient, iter(list(messages))))
    model = ucx.pipeline.distributed_model(layers, early_send, trace=path)
    model.accumulate_steps = stage_count() + 2
    model.forward_backward_pipeline(vectors(0, model.accumulate_steps))
    return comparing.local_spans(path)


def _call_with_next(function, arguments, _):
    function(next(arguments))


def _gradient_spans(spans, category):
    return {
        Message(**span.args): span
        for span in spans
        if span.category == category and span.args["to_stage"] < span.args["from_stage"]
    }


@runs_on(TWO, TWO_MLUS, slow=[FOUR])
def test_a_gradient_reaches_its_peer_before_its_dw_exists(tmp_path, monkeypatch):
    """Each dW is held until its gradient's transfer has ended, which needs the early send."""

    def add_transfer(trace, message, is_sender, start, end, original=Trace.add_transfer):
        original(trace, message, is_sender, start, end)
        transfer_ends[message] = end

    def hold(message):
        if message.from_stage not in (0, stage_count() // 2):  # those send no gradient to another rank
            wait_until(lambda: message in transfer_ends and transfer_ends[message].time, message)
            held.add(message)

    transfer_ends, held = {}, set()
    monkeypatch.setattr(Trace, "add_transfer", add_transfer)
    spans = _train_one_step_traced(tmp_path / "trace.json", True, hold)
    sends, transfers = _gradient_spans(spans, "send"), _gradient_spans(spans, "sending")
    assert len(held) >= stage_count() + 2
    assert sends.keys() == transfers.keys() == held
    weights = {
        (span.args["stage"], span.args["micro_batch"]): span for span in spans if span.category == "dW"
    }
    for message in held:
        dw = weights[message.from_stage, message.micro_batch]
        assert sends[message].end <= dw.start + 1  # durations are rounded
        assert transfers[message].end <= dw.end + 1


@runs_on(TWO, slow=[TWO_MLUS, FOUR])
def test_without_the_early_send_most_gradients_follow_their_dw(tmp_path):
    def note(message):
        computed_at[message] = 1e6 * time.time()

    computed_at = {}
    sends = _gradient_spans(_train_one_step_traced(tmp_path / "trace.json", False, note), "send")
    assert len(sends) >= stage_count() + 2
    assert sum(span.start < computed_at[message] for message, span in sends.items()) <= len(sends) / 2


class SharedGradient(PyLayer):
    @staticmethod
    def forward(context, first, second):
        return first + second

    @staticmethod
    def backward(context, gradient):
        return gradient, gradient


class Tricky(nn.Layer):
    """A linear used twice, a result changed in place, a gradient that is added to, a computed weight."""

    def __init__(self):
        super().__init__()
        self.twice, self.residual = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias_attr=False)
        self.normed = nn.utils.weight_norm(nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        x = self.twice(nn.functional.relu_(self.twice(input=x)))
        return self.normed(paddle.tanh(SharedGradient.apply(x, self.residual(x))))


@runs_on(TWO, slow=[TWO_MLUS])
def test_a_weights_hooks_see_one_gradient_for_each_micro_batch():
    calls = Counter()

    def register(comparison):
        for parameter in *comparison.layers.parameters(), *comparison.reference.parameters():
            parameter.register_hook(lambda gradient: gradient.clip(-0.004, 0.004))
            parameter._register_backward_hook(partial(calls.update, [id(parameter)]))

    comparison = Comparison(models.dense(stage_count(), Tricky), squared_error, vectors, prepare=register)
    names = list(comparison.layers.state_dict())
    comparison.step(5)
    assert {calls[id(ours)] for ours, _ in comparison.pairs} == {5}
    assert list(comparison.layers.state_dict()) == names
    assert not any("forward" in vars(layer) for layer in comparison.layers.sublayers())


@runs_on(TWO, slow=[TWO_MLUS])
def test_main_grad_accumulates():
    comparison = Comparison(models.transformer(stage_count()), word_loss, sentences)
    MixPrecisionLayer(comparison.layers)
    comparison.model.forward_backward_pipeline(sentences(0, 4))
    for inputs, labels in sentences(0, 4):
        (word_loss(comparison.reference(inputs), labels) / 4).backward()
    for ours, theirs in comparison.pairs:
        assert ours.grad is None
        assert_close(ours.main_grad, theirs.grad, ours.name)


@runs_on(TWO, slow=[TWO_MLUS])
@pytest.mark.parametrize("early_send", [True, False])
def test_paddles_split_linears_defer_through_the_store(early_send):
    descriptions = models.dense(stage_count(), linear=SplitBWLinear)
    reference = ReferenceModel(models.dense(stage_count()))
    comparison = Comparison(descriptions, squared_error, vectors, reference=reference, early_send=early_send)
    comparison.step(stage_count() + 1)
    assert WeightGradStore.funcs_queue.empty()


def hooked_output(self, x):
    y = self.linear(x)
    y.register_hook(lambda gradient: gradient * -2)
    return paddle.tanh(y)


def changed_input(self, x):
    return self.linear(nn.functional.relu_(x) if not x.stop_gradient else x)


@runs_on(ONE)
@pytest.mark.parametrize("forward", [hooked_output, changed_input])
def test_it_trains_like_plain_paddle(forward):
    Comparison(models.dense(2, stage_with(forward)), squared_error, vectors).step(3)


def weight_used_after(self, x):
    return paddle.matmul(paddle.tanh(self.linear(x)), self.linear.weight, transpose_y=True)


def weight_used_before(self, x):
    return paddle.tanh(self.linear(x @ self.linear.weight))


def weight_used_in_a_later_micro_batch(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return weight_used_after(self, x) if self.calls % 3 == 2 else residual_tanh(self, x)


def recomputed(reentrant):
    def forward(self, x):
        x = x + self.linear.bias  # recompute needs an input with a gradient
        return recompute(partial(weight_used_after, self), x, use_reentrant=reentrant)

    return forward


def force(self, x):
    """The gradient of an energy, as in a physical model or a gradient penalty."""
    x = x + self.linear.bias
    (slope,) = paddle.grad(paddle.tanh(self.linear(x)).sum(), x, create_graph=True)
    return x + slope


def saliency(self, x):
    x = x + self.linear.bias
    y = paddle.tanh(self.linear(x))
    return y * paddle.grad(y.sum(), x, retain_graph=True)[0].detach()


def inner_step(self, x):
    """A step of gradient descent inside the forward pass, as in meta-learning."""
    (slope,) = paddle.grad(paddle.tanh(self.linear(x)).mean(), self.linear.weight, create_graph=True)
    return paddle.tanh(x @ (self.linear.weight - slope) + self.linear.bias)


def force_in_a_later_micro_batch(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return force(self, x) if self.calls % 3 == 2 else residual_tanh(self, x)


UNUSUAL = [weight_used_after, weight_used_before, weight_used_in_a_later_micro_batch]
UNUSUAL += [recomputed(True), recomputed(False), force, saliency, inner_step, force_in_a_later_micro_batch]


@runs_on(ONE, slow=[TWO_MLUS])
@pytest.mark.parametrize("forward", UNUSUAL)
def test_other_uses_of_a_weight_and_gradients_in_the_forward_pass_need_no_option(forward):
    """The clipping hook gives another result if it gets a gradient in parts."""
    calls = Counter()

    def register(comparison):
        for parameter in *comparison.layers.parameters(), *comparison.reference.parameters():
            parameter.register_hook(lambda gradient: gradient.clip(-0.01, 0.01))
            parameter._register_backward_hook(partial(calls.update, [id(parameter)]))

    stages = models.dense(stage_count(), stage_with(forward))
    comparison = Comparison(stages, squared_error, vectors, prepare=register)
    for _ in range(2):
        comparison.step(3)
    for ours, theirs in comparison.pairs:
        assert calls[id(ours)] == calls[id(theirs)] >= 6


def clipped_by_data(self, x):
    self.linear.weight.data = self.linear.weight.detach().clip(-0.1, 0.1)
    return residual_tanh(self, x + self.linear.bias)


def clipped_in_place(self, x):
    if not hasattr(self, "is_clipped"):
        self.linear.weight.set_value(self.linear.weight.clip(-0.1, 0.1))
        self.is_clipped = True
    return residual_tanh(self, x)


@runs_on(ONE)
@pytest.mark.parametrize("forward", [clipped_by_data, clipped_in_place])
def test_a_weight_that_the_forward_pass_replaces_stays_so(forward):
    comparison = Comparison(models.dense(2, stage_with(forward)), squared_error, vectors)
    for _ in range(2):
        comparison.step(3)


class AccumulatesItself(PyLayer):
    """As Paddle's fused layers do: the weight's hooks run, though it gets no gradient from autograd."""

    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensor()
        weight.main_grad = getattr(weight, "main_grad", 0) + x.T @ gradient
        return gradient @ weight.T, None


@runs_on(ONE)
def test_hooks_run_for_a_gradient_that_the_model_accumulates_and_if_registered_in_a_pass():
    calls = Counter()

    def forward(self, x):
        if not hasattr(self.linear.weight, "is_hooked"):
            self.linear.weight.is_hooked = True
            self.linear.weight._register_backward_hook(partial(calls.update, [id(self)]))
        return AccumulatesItself.apply(x + self.linear.bias, self.linear.weight)

    model = ucx.pipeline.distributed_model(v_shaped(models.dense(2, stage_with(forward)), squared_error))
    for _ in range(2):
        model.forward_backward_pipeline(vectors(0, 4))
    assert list(calls.values()) == [8, 8]


def _through(layer, x):
    return paddle.tanh(layer(x))


def converted_layer():
    return paddle.jit.to_static(stage_with(residual_tanh)(), backend=None)


def converted_full_graph():
    return paddle.jit.to_static(stage_with(residual_tanh)(), backend=None, full_graph=True)


def converted_method():
    return stage_with(paddle.jit.to_static(residual_tanh, backend=None))()


def converted_function():
    through = paddle.jit.to_static(_through, backend=None)
    return stage_with(lambda self, x: x + through(self.linear, x))()


@runs_on(ONE)
@pytest.mark.parametrize(
    "build", [converted_layer, converted_full_graph, converted_method, converted_function]
)
def test_to_static(build):
    class Converted(nn.Layer):
        def __init__(self):
            super().__init__()
            self.inner = build()

        def forward(self, x):
            return self.inner(x)

    reference = ReferenceModel(models.dense(2, stage_with(residual_tanh)))
    comparison = Comparison(models.dense(2, Converted), squared_error, vectors, reference=reference)
    for _ in range(2):
        comparison.step(3)


@runs_on(ONE)
@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute_keeps_its_saving(reentrant):
    layer_class = stage_with(
        lambda self, x: recompute(partial(residual_tanh, self), x, use_reentrant=reentrant)
    )
    batch, peaks = paddle.ones([4096, WIDTH]), []
    for split in False, True:
        layers = v_shaped([LayerDesc(Dense), *models.dense(31, layer_class)], squared_error)
        model = ucx.pipeline.distributed_model(layers, split_linears=split)
        model.accumulate_steps = 1
        core.host_memory_stat_reset_peak_value("Allocated", 0)
        before = core.host_memory_stat_current_value("Allocated", 0)
        model.forward_backward_pipeline(iter([(batch, batch)]))
        peaks.append((core.host_memory_stat_peak_value("Allocated", 0) - before) / (batch.size * 4))
    assert peaks[1] < peaks[0] + 5

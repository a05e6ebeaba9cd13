"""Cases in which the pipeline must compute what one process computes. Each runs on every rank of a job."""

import gc
import json
import time
from collections import Counter
from functools import partial

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.autograd import PyLayer
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer
from paddle.distributed.fleet.meta_parallel.pp_utils.forward_backward_overlap_utils import ScheduleNode
from paddle.distributed.fleet.meta_parallel.zero_bubble_utils import SplitBWLinear, WeightGradStore
from paddle.distributed.fleet.utils import mix_precision_utils, recompute
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence

import paddle_ucx as ucx
from tests import gloo_gaps, plugin_device
from tests.pipeline import card_gaps, models, resizing_job
from tests.pipeline.comparing import (
    Comparison,
    Whole,
    assert_close,
    folded,
    grid,
    own_layers,
    stage_count,
    with_setting,
)
from tests.pipeline.models import WIDTH, Dense, sentences, squared_error, vectors, word_loss


def transformer(folder):
    compared = Comparison(models.transformer(stage_count()), word_loss, sentences)
    for count in stage_count() + 3, stage_count(), 3, 1:
        compared.step(count)


def transformer_without_early_send(folder):
    compared = Comparison(models.transformer(stage_count()), word_loss, sentences, early_send=False)
    for count in stage_count() + 1, 2:
        compared.step(count)


def head_of_another_class(folder):
    descriptions = models.transformer(stage_count(), head=models.tied(models.Head))
    compared = Comparison(descriptions, word_loss, sentences, split_linears=False)
    for _ in range(2):
        compared.step(3)


def weight_tied_across_ranks(folder):
    descriptions = models.transformer(stage_count() - 1)
    descriptions.insert(-1, models.tied(forward=models.mix_words_in))
    bounds = [*range(stage_count() - 2), len(descriptions) - 2, len(descriptions) - 1]
    compared = Comparison(descriptions, word_loss, sentences, layer_options={"seg_method": bounds})
    assert bool(compared.layers.shared_comm) == (grid().get_stage_id() < 2)
    # The second rank's copy of the layer also has position embeddings, which nothing there uses or trains.
    if grid().get_stage_id() == 1:
        unused = compared.layers.shared_layers["words"].places.weight
        compared.pairs = [pair for pair in compared.pairs if pair[0] is not unused]
    for _ in range(2):
        compared.step(3)


class Hoarder(nn.Layer):
    """Hands on all that is awkward to send, and checks what it is handed."""

    def __init__(self):
        super().__init__()
        self.linear, self.unused = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3)
        self.register_buffer("scratch", paddle.zeros([models.MICRO_BATCH, WIDTH]))

    def forward(self, given):
        if isinstance(given, dict):
            hidden, (skip, _, nothing) = given["hidden"].T + given["scratch"], given["nest"]
            assert (type(given["nest"]), nothing, given[7]) == (list, None, ("text", 1.5, True))
            assert list(given["empty"].shape) == [0, WIDTH]
            assert given["scratch"].stop_gradient
            for dtype, tensor in given["kinds"].items():
                assert (tensor.dtype, tensor.astype("float32").tolist()) == (getattr(paddle, dtype), 3)
            assert given["on host"].place.is_cpu_place()
        else:
            hidden = skip = self.linear(given)
        empty = self.linear(paddle.zeros([0, WIDTH]) * hidden.mean())  # as an expert that got no tokens
        hidden = paddle.tanh(self.linear(hidden) + skip) + empty.sum()
        paddle.assign(hidden.detach() / 2, self.scratch)
        return {
            "hidden": hidden.T,
            "nest": [skip, self.unused(hidden), None],
            "scratch": self.scratch,
            "empty": empty,
            "kinds": {name: paddle.to_tensor(3).astype(name) for name in ("int16", "bfloat16", "float64")},
            "on host": paddle.ones([2]).cpu(),
            7: ("text", 1.5, True),
        }


def awkward_values(folder):
    def loss(outputs, targets):
        return squared_error(outputs["hidden"].T, targets)

    compared = Comparison(models.dense(stage_count(), Hoarder), loss, vectors)
    for _ in range(2):
        compared.step(stage_count() + 1)


def frozen_first_stages(folder):
    def freeze(compared):
        for part in (
            compared.whole.parts[:2],
            [one for at, one in own_layers(compared.layers).items() if at < 2],
        ):
            for layer in part:
                layer.linear.weight.trainable = layer.linear.bias.trainable = False

    Comparison(models.dense(stage_count() + 1), squared_error, vectors, prepare=freeze).step(3)


class Moody(Dense):
    """What it computes and what it remembers depend on its mode. Nothing is random."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1D(WIDTH, epsilon=1.0)

    def forward(self, x):
        return self.norm(super().forward(x)) * (1.0 if self.training else 0.5)


def _modes(layer):
    return [sublayer.training for sublayer in layer.sublayers(include_self=True)]


def _assert_same_modes(compared):
    """The plain model's modes are the expected ones."""
    for index, layer in own_layers(compared.layers).items():
        assert _modes(layer) == _modes(compared.whole.parts[index]), f"the modes of layer {index}"


def layers_keep_their_modes(folder):
    last, middle = stage_count() - 1, stage_count() // 2
    compared = Comparison(models.dense(stage_count(), Moody), squared_error, vectors)

    def switch(method, *indices):
        for index in indices:
            getattr(compared.whole.parts[index], method)()
            if layer := own_layers(compared.layers).get(index):
                getattr(layer, method)()

    def check():
        for _ in range(2):
            compared.step(3)
            compared.model.eval_batch(vectors(0, 3), compute_loss=True)
            _assert_same_modes(compared)

    switch("eval", 1)
    check()

    # Only one layer trains, and only its rank can see that.
    for index in last, middle:
        for model in compared.model, compared.whole:
            model.eval()
        switch("train", index)
        check()

    for model in compared.model, compared.layers:
        model.eval()
        compared.whole.train()
        check()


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


def hooks(folder):
    calls = Counter()

    def register(compared):
        for one in *compared.layers.parameters(), *compared.whole.parameters():
            one.register_hook(lambda gradient: gradient.clip(-0.004, 0.004))
            one._register_backward_hook(partial(calls.update, [id(one)]))

    compared = Comparison(models.dense(stage_count(), Tricky), squared_error, vectors, prepare=register)
    names = list(compared.layers.state_dict())
    compared.step(5)
    assert {calls[id(own)] for own, _ in compared.pairs} == {5}
    assert list(compared.layers.state_dict()) == names
    assert not any("forward" in vars(one) for one in compared.layers.sublayers())


def main_grad(folder):
    compared = Comparison(models.transformer(stage_count()), word_loss, sentences)
    mix_precision_utils.MixPrecisionLayer(compared.layers)
    compared.model.forward_backward_pipeline(sentences(0, 4))
    for inputs, labels in sentences(0, 4):
        (word_loss(compared.whole(inputs), labels) / 4).backward()
    for own, plain in compared.pairs:
        assert own.grad is None
        assert_close(own.main_grad, plain.grad, own.name)


def delayed_loss_scaling(folder):
    with with_setting("delay_scale_loss", True):
        Comparison(models.dense(stage_count()), squared_error, vectors).step(5)


def stock_split_linears(folder):
    for early_send in True, False:
        descriptions = models.dense(stage_count(), linear=SplitBWLinear)
        whole = Whole(models.dense(stage_count()))
        compared = Comparison(descriptions, squared_error, vectors, whole=whole, early_send=early_send)
        compared.step(stage_count() + 1)
        assert WeightGradStore.funcs_queue.empty()


class Node(nn.Layer):
    """A layer for stock's overlap protocol. The second kind also hands on a tensor without a gradient."""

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


class LossNode(Node):
    def __init__(self):
        nn.Layer.__init__(self)

    def forward(self, outputs, targets):
        return squared_error(outputs[1] if isinstance(outputs, tuple) else outputs, targets)


class Overlapping(PipelineLayer):
    pairs = 0

    def overlapped_forward_backward(
        self, chunk, inputs, loss_node, behind, behind_loss_node, gradients, scaler, **streams
    ):
        assert WeightGradStore.funcs_queue.empty()
        self.pairs += bool(chunk.nodes)
        if behind_loss_node:
            gradients = behind_loss_node.backward(scaler=scaler)
        gradients, outputs = behind.backward(gradients), chunk.forward(inputs)
        loss = loss_node.forward(outputs) if loss_node else None
        return [outputs] if isinstance(outputs, paddle.Tensor) else outputs, loss, gradients


def overlapped_protocol(folder):
    for with_mask, early_send in (False, True), (True, False):
        descriptions = models.dense(stage_count(), Node, with_mask=with_mask)
        options = {"layer_options": {"layer_class": Overlapping}, "early_send": early_send}
        compared = Comparison(descriptions, LossNode(), vectors, **options)
        for count in stage_count() + 2, 1:
            compared.step(count)
        assert compared.layers.pairs >= 6


def _gradients_with_dropout(layer_options=None, **block_options):
    descriptions = models.transformer(stage_count(), dropout=0.3, **block_options)
    layers = folded(descriptions, word_loss, **layer_options or {})
    model = ucx.pipeline.distributed_model(layers)
    paddle.seed(5)
    losses = [model.forward_backward_pipeline(sentences(0, 4)).item() for _ in range(2)]
    assert abs(losses[0] - losses[1]) > 1e-4, "dropout is off"
    return np.concatenate([losses, *(one.grad.numpy().ravel() for one in layers.parameters())])


def recompute_with_dropout(folder):
    expected = _gradients_with_dropout()
    for reentrant in True, False:
        wrap = partial(partial, recompute, use_reentrant=reentrant)
        assert_close(_gradients_with_dropout(recompute=wrap), expected, f"use_reentrant={reentrant}")


def recompute_interval(folder):
    """Paddle offers it on cards only."""
    options = {"recompute_interval": 1, "recompute_ctx": {"mp_group": grid().get_model_parallel_group()}}
    assert_close(_gradients_with_dropout(options), _gradients_with_dropout(), "gradients")


def amp_with_a_scaler(folder):
    def half():
        return paddle.amp.auto_cast(dtype="float16")

    compared = Comparison(models.dense(stage_count()), squared_error, vectors)
    scaler = paddle.amp.GradScaler(init_loss_scaling=1024.0, decr_every_n_nan_or_inf=2)
    for _ in range(2):
        compared.step(5, context=half, scaler=scaler)

    # An overflow on one rank must skip the update on all.
    before = [own.numpy() for own, _ in compared.pairs]
    if grid().get_stage_id() == 1:
        compared.pairs[0][0].register_hook(lambda gradient: gradient * float("inf"))
    with half():
        compared.model.train_batch(vectors(0, 5), compared.optimizer, scaler=scaler)
    assert all((own.numpy() == old).all() for (own, _), old in zip(compared.pairs, before, strict=True))
    assert scaler.state_dict()["decr_count"] == 1


class Synchronising(Dense):
    def forward(self, x):
        paddle.device.synchronize()
        x = super().forward(x)
        x.register_hook(lambda _: paddle.device.synchronize())
        return x


def delayed_streams(folder):
    """A missing wait reads stale bytes, and a receive that is posted too early hangs the synchronising."""
    for layer_class in Dense, Synchronising:
        compared = Comparison(models.dense(stage_count(), layer_class), squared_error, vectors)
        plugin_device.set_delay(2 * grid().get_stage_id() + 1)
        compared.step(stage_count() + 2)
        plugin_device.set_delay(0)


def evaluation(folder):
    descriptions = models.transformer(stage_count(), dropout=0.3)
    losses = [word_loss, lambda scores, labels: scores.mean()]
    layers, whole = folded(descriptions, losses), Whole(descriptions)
    model = ucx.pipeline.distributed_model(layers)
    whole.eval()
    expected = [(whole(inputs), labels) for inputs, labels in sentences(1, 4)]
    # As lists of micro-batches, the form in which PaddleNLP passes them.
    inputs, labels = zip(*sentences(1, 4), strict=True)
    data = [tuple(map(list, zip(*inputs, strict=True))), list(labels)]

    outputs = model.eval_batch(data, return_host_tensor=True)
    assert len(outputs) == (0 if grid().get_stage_id() else 4)
    for got, (scores, _) in zip(outputs, expected, strict=False):
        assert got.place.is_cpu_place()
        assert_close(got, scores, "outputs")
    for got, loss in zip(model.eval_batch(data, compute_loss=True), losses, strict=True):
        assert_close(got, np.mean([loss(*one).item() for one in expected]), "loss")
    assert all(one.grad is None for one in layers.parameters())


def whole_batches_and_each_loss(folder):
    def classified(scores, labels):
        return nn.functional.cross_entropy(scores, labels)

    compared = Comparison(models.dense(stage_count()), classified, None)
    inputs, labels = paddle.concat([one for one, _ in vectors(0, 4)]), paddle.arange(8)
    each = compared.model.train_batch([inputs, labels], compared.optimizer, return_micro_batch_loss=True)
    pairs = zip(compared.whole(inputs).chunk(4), labels.chunk(4), strict=True)
    assert_close(each, [classified(*pair).item() / 4 for pair in pairs], "losses")


def fleet_hooks_and_files(folder):
    layers = folded(models.transformer(stage_count(), head=models.tied(models.Head)), word_loss)
    model, seen = ucx.pipeline.distributed_model(layers), Counter()
    for place in fleet.meta_parallel.pipeline_parallel.PipelineParallelMicroStepLocations:
        model.register_hook(place, lambda place=place, **_: seen.update([place]))
    model.register_backward_pipeline_parallel_hook(7, lambda number: seen.update([number]))
    model.forward_backward_pipeline(sentences(0, 4))
    for registered in model.callbacks.hooks.values():
        registered.clear()
    assert sorted(seen.values()) == [1, 8, 8, 8, 8]

    saved = [one.numpy() for one in layers.parameters()]
    for save, load in (
        (
            lambda: layers.save_state_dict(str(folder / "stock")),
            lambda: layers.set_state_dir(str(folder / "stock")),
        ),
        (lambda: ucx.save(folder / "ours", model), lambda: ucx.resume(folder / "ours", model)),
    ):
        save()
        for one in layers.parameters():
            one.set_value(np.zeros(one.shape, "float32"))
        load()
        assert all((one.numpy() == old).all() for one, old in zip(layers.parameters(), saved, strict=True))


def saving_for_one_process(folder):
    """test_ranks.py resumes it."""
    resizing_job.run(folder, "save", "tied_across_ranks")


def order_of_send_and_weight_gradients(folder):
    """The hook on a weight tells when its dW really exists, whatever the runtime calls dW."""
    for early_send in True, False:
        layers, ready = folded(models.dense(stage_count()), squared_error), {}
        for stage, layer in own_layers(layers).items():
            moments = ready.setdefault(stage, [])
            # Long enough for a thread to wake, so that the order is no matter of luck.
            layer.linear.weight.register_hook(
                lambda _, to=moments: time.sleep(0.03) or to.append(1e6 * time.time())
            )
        path = folder / f"trace-{early_send}.json"
        model = ucx.pipeline.distributed_model(layers, early_send, trace=path)
        model.accumulate_steps = stage_count() + 2
        model.forward_backward_pipeline(vectors(0, model.accumulate_steps))
        paddle.distributed.barrier()

        events = json.loads(path.read_text())["traceEvents"]
        own = [one for one in events if one["pid"] == paddle.distributed.get_rank() and one["ph"] in "Xb"]
        sends = [
            one for one in own if one["cat"] == "send" and one["args"]["to_stage"] < one["args"]["from_stage"]
        ]
        assert len(sends) >= model.accumulate_steps
        is_early = [one["ts"] < ready[one["args"]["from_stage"]][one["args"]["micro_batch"]] for one in sends]
        if early_send:
            assert all(is_early)
            for send in sends:
                key = {
                    "kind": "dW",
                    "stage": send["args"]["from_stage"],
                    "micro_batch": send["args"]["micro_batch"],
                }
                (weights,) = (one for one in own if one["args"] == key)
                assert send["ts"] + send["dur"] <= weights["ts"] + 1
            on_the_wire = [one for one in own if one["name"].startswith("sending gradients")]
            assert any(
                one["ts"] < ready[one["args"]["from_stage"]][one["args"]["micro_batch"]]
                for one in on_the_wire
            )
        else:
            assert sum(is_early) <= len(sends) / 2


def nothing_outlives_its_micro_batch(folder):
    """Without the collector, which comes too late for tensors that fill a card."""
    model, held = ucx.pipeline.distributed_model(folded(models.dense(stage_count()), squared_error)), []
    allocated = partial(paddle.base.core.host_memory_stat_current_value, "Allocated", 0)
    batch = paddle.ones([4096, WIDTH])
    model.sublayers()[-1].register_forward_post_hook(lambda *_: held[-1].append(allocated()))
    gc.collect()
    gc.disable()
    for count in 12, 12, 36:
        held.append([])
        model.accumulate_steps, before = count, allocated()
        model.forward_backward_pipeline(iter([(batch, batch)] * count))
    gc.enable()
    one_tensor = batch.size * batch.element_size()
    assert allocated() - before < one_tensor
    assert max(held[2]) - max(held[1]) < 8 * one_tensor


def data_parallel_overlap(folder):
    gloo_gaps.fill()
    with with_setting("dp_comm_overlap", True):
        compared = Comparison(models.dense(stage_count()), squared_error, vectors)
        compared.step(4)


class ParallelMlp(nn.Layer):
    def __init__(self, parallel, fused):
        super().__init__()
        options = {"has_bias": True, "fuse_matmul_bias": fused}
        column = partial(fleet.meta_parallel.ColumnParallelLinear, gather_output=False, **options)
        row = partial(fleet.meta_parallel.RowParallelLinear, input_is_parallel=True, **options)
        self.up, self.down = (
            (column if parallel else nn.Linear)(WIDTH, 24),
            (row if parallel else nn.Linear)(24, WIDTH),
        )

    def forward(self, x):
        return x + self.down(paddle.tanh(self.up(x)))


def _share(own, whole):
    rank = grid().get_model_parallel_rank()
    return np.split(whole, 2, own.split_axis)[rank] if own.is_distributed else whole


def _copy_shares(compared):
    for own, plain in compared.pairs:
        own.set_value(_share(own, plain.numpy()))


def tensor_parallel(folder):
    """Fused on a card, which alone has the kernel."""
    fused = paddle.get_device() != "cpu"
    (card_gaps if fused else gloo_gaps).fill()
    plain, parallel = (
        models.dense(stage_count(), ParallelMlp, parallel=one, fused=fused) for one in (False, True)
    )
    compared = Comparison(parallel, squared_error, vectors, whole=Whole(plain), prepare=_copy_shares)
    last, order = own_layers(compared.layers)[stage_count() - 1 - grid().get_stage_id()], []
    for name, one in last.named_parameters():
        one.register_hook(lambda _, name=name: order.append(name))
    for _ in range(2):
        compared.step(5, share=_share)
    assert order[:2] == ["down.bias", "up.bias"], "the weights' gradients were not put off"


class SequenceMlp(nn.Layer):
    """In parallel, the stages hand on their ranks' halves of the rows. The gate is also used directly."""

    def __init__(self, parallel, is_first, is_last, fused):
        super().__init__()
        options = {"has_bias": True, "fuse_matmul_bias": fused}
        column = partial(sequence.ColumnSequenceParallelLinear, gather_output=False, **options)
        row = partial(sequence.RowSequenceParallelLinear, input_is_parallel=True, **options)
        self.gate = nn.Linear(WIDTH, WIDTH, bias_attr=False)
        self.up = (column if parallel else nn.Linear)(WIDTH, 24)
        self.down = (row if parallel else nn.Linear)(24, WIDTH)
        self.scatters, self.gathers = parallel and is_first, parallel and is_last
        if parallel:
            sequence.mark_as_sequence_parallel_parameter(self.gate.weight)

    def forward(self, x):
        x = sequence.ScatterOp.apply(x) if self.scatters else x
        x = x + self.down(paddle.tanh(self.up(self.gate(x) + self.gate.weight.mean(0))))
        return sequence.GatherOp.apply(x) if self.gathers else x


def sequence_parallel(folder):
    def prepare(compared):
        _copy_shares(compared)
        sequence.register_sequence_parallel_allreduce_hooks(compared.layers, 5, False)
        # Under any schedule, fleet all-reduces a fused row bias's gradient although it is whole already.
        for part in compared.whole.parts if fused else ():
            part.down.bias.register_hook(lambda gradient: 2 * gradient)

    card_gaps.fill()
    ends = [(at == 0, at == stage_count() - 1) for at in range(stage_count())]
    for fused in False, True:
        plain, parallel = (
            [LayerDesc(SequenceMlp, one, *end, fused) for end in ends] for one in (False, True)
        )
        compared = Comparison(parallel, squared_error, vectors, whole=Whole(plain), prepare=prepare)
        last, order = own_layers(compared.layers)[stage_count() - 1 - grid().get_stage_id()], []
        for name, one in last.named_parameters():
            one.register_hook(lambda _, name=name, order=order: order.append(name))
        for _ in range(2):
            compared.step(5, share=_share)
        assert set(order[3:5]) == {"up.weight", "down.weight"}, "the weights' gradients were not put off"

    layers = folded(models.transformer(stage_count()), word_loss)
    for one in layers.parameters():
        sequence.mark_as_sequence_parallel_parameter(one)
    with pytest.raises(ucx.PipelineError, match="hooks of a sequence parallel one expect one"):
        ucx.pipeline.distributed_model(layers)


def sharding(folder):
    compared = Comparison(models.dense(stage_count()), squared_error, vectors)
    for _ in range(2):
        compared.step(5, gradients=False)

"""Models that overlap two passes themselves, by `overlapped_forward_backward`."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import paddle
import pytest
from paddle.distributed import get_rank
from paddle.distributed.fleet.meta_parallel import LayerDesc, dualpipev

import paddle_ucx as ucx
from paddle_ucx.backend import streams
from paddle_ucx.backend.overlap import PendingGradients
from paddle_ucx.pipeline.runtime.p2p.transport import Transport
from paddle_ucx.pipeline.runtime.profile import Trace
from paddle_ucx.pipeline.schedule import dualpipev as schedule
from paddle_ucx.pipeline.schedule.actions import Message, OverlappedFB, input_of
from paddle_ucx.pipeline.schedule.costs import CostModel
from tests.launching import runs_on
from tests.pipeline import comparing, emulator_support, models, overlap_model
from tests.pipeline.back_ends import back_end
from tests.pipeline.comparing import Comparison, ReferenceModel, hcg, stage_count, v_shaped
from tests.pipeline.jobs import ONE_POOL_MLUS, THREE, THREE_MLUS, TWO, TWO_MLUS
from tests.pipeline.models import rows, vectors
from tests.pipeline.node_model import LossNode, Node, Overlapping
from tests.pipeline.overlap_model import Block, Costs, Loss, Model, Plain
from tests.pipeline.waiting import PATIENCE_SECONDS, wait_for_file, wait_until
from tests.plugin_device import holds, timing

# Each kernel is so late that whatever does not wait for it reads stale memory.
SLOW = Costs(forward=1, input_gradient=3, weight_gradients=1, combine=20)


@runs_on(TWO, slow=[THREE, TWO_MLUS])
@pytest.mark.parametrize(("with_mask", "early_send"), [(False, True), (True, False)])
def test_a_model_of_plain_nodes_trains(with_mask, early_send):
    descriptions = models.dense(stage_count(), Node, with_mask=with_mask)
    options = {"layer_options": {"layer_class": Overlapping}, "early_send": early_send}
    comparison = Comparison(descriptions, LossNode(), vectors, **options)
    for count in stage_count() + 2, 1:
        comparison.step(count)
    assert comparison.layers.pairs >= 6


@runs_on(TWO, slow=[THREE_MLUS])
@pytest.mark.parametrize("limit", [3, 12])
def test_a_model_of_plain_nodes_trains_under_a_memory_limit(limit):
    options = {"layer_options": {"layer_class": Overlapping}, "max_activations": limit}
    comparison = Comparison(
        models.dense(stage_count(), Node, with_mask=False), LossNode(), vectors, **options
    )
    for _ in range(2):
        comparison.step(10)
    comparison.model._costs, comparison.layers.pairs = CostModel(1, 1, 1, 0), 0  # measured ones may pair none
    comparison.step(10)
    assert limit == 3 or comparison.layers.pairs


def _compare(stage, waits, data=vectors, **options):
    """`stage` are the classes of each stage's layers. Returns what the model was offered."""
    descriptions = [LayerDesc(layer, SLOW) for layer in stage * stage_count()]
    reference = ReferenceModel([LayerDesc(layer, Costs()) for layer in stage * stage_count()])
    comparison = Comparison(
        descriptions, Loss(20), data, reference=reference, layer_options={"layer_class": Model}, **options
    )
    comparison.layers.waits = waits
    with timing.link_time(15):
        for _ in range(2):
            comparison.step(stage_count() + 1)
    seen = comparison.layers.seen
    assert seen["events"] == seen["pairs"] > 0
    return seen


@runs_on(TWO, TWO_MLUS)
def test_a_model_that_ignores_the_event_trains(current_job):
    assert bool(_compare([Plain, Block, Plain], "never")["streams"]) == current_job.mlu


@runs_on(TWO, slow=[TWO_MLUS])
def test_a_model_that_ignores_the_event_may_give_the_list_to_an_operator():
    _compare([Block], "never, and stacks")


@pytest.mark.parametrize("operator", [paddle.stack, paddle.add_n])
def test_gradients_that_have_not_arrived_cannot_reach_an_operator(operator):
    with pytest.raises(ValueError, match="must be list of Tensors"):
        operator(PendingGradients.of(2, None))


@runs_on(TWO_MLUS, slow=[TWO])
def test_pp_stream_can_be_turned_off():
    assert not _compare([Block], "compute stream", early_send=False, pp_stream=False)["streams"]


@pytest.mark.parametrize(
    "flag", [{"FLAGS_allocator_strategy": "naive_best_fit"}, {"FLAGS_use_stream_safe_cuda_allocator": False}]
)
def test_the_flags_for_one_memory_pool_are_noticed(monkeypatch, flag):
    assert streams.have_separate_pools()
    monkeypatch.setattr(paddle, "get_flags", lambda names, actual=paddle.get_flags: actual(names) | flag)
    assert not streams.have_separate_pools()


@pytest.mark.slow
@runs_on(ONE_POOL_MLUS)
@pytest.mark.parametrize("name", ["hccl", "cncl"])
def test_with_one_memory_pool_no_stream_is_offered(name):
    assert paddle.get_flags("FLAGS_allocator_strategy") == {"FLAGS_allocator_strategy": "naive_best_fit"}
    with back_end(name):
        assert not _compare([Block], "compute stream", data=rows)["streams"]


@runs_on(THREE_MLUS)
@pytest.mark.parametrize(
    ("name", "stage", "waits"),
    [
        pytest.param("nccl", [Block], "at first", id="nccl-at_first"),
        pytest.param("nccl", [Plain, Block, Plain], "own stream", id="nccl-among_plain_nodes"),
        pytest.param("nccl", [Block], "own stream", id="nccl-own_stream", marks=pytest.mark.slow),
        pytest.param("nccl", [Block], "never", id="nccl-never", marks=pytest.mark.slow),
        pytest.param("cncl", [Block], "compute stream", id="cncl", marks=pytest.mark.slow),
        pytest.param("bkcl", [Block], "compute stream", id="bkcl", marks=pytest.mark.slow),
        pytest.param("hccl", [Block, Block], "compute stream", id="hccl-two_blocks", marks=pytest.mark.slow),
    ],
)
def test_each_way_to_wait_gets_the_right_gradients(name, stage, waits):
    with back_end(name):
        assert bool(_compare(stage, waits)["streams"]) == (name != "bkcl")


@pytest.mark.slow
@runs_on(THREE_MLUS)
def test_it_trains_when_every_kernel_starts_late():
    with emulator_support.delayed_streams(hcg().get_stage_id()):
        _compare([Block], "compute stream")


@runs_on(THREE_MLUS)
@pytest.mark.parametrize("waits", ["compute stream", pytest.param("own stream", marks=pytest.mark.slow)])
def test_with_deep_ep_the_event_is_deep_eps(monkeypatch, waits):
    deep_ep = SimpleNamespace(get_event_from_custom_stream=mock.Mock(wraps=overlap_model.Event))
    monkeypatch.setattr(dualpipev, "deep_ep", deep_ep)
    with back_end("nccl"):
        pairs = _compare([Block], waits)["pairs"]
    assert deep_ep.get_event_from_custom_stream.call_count == pairs


def _after_its_first_step(**options):
    """In the first step the buffers have no sizes yet, and no stage has been seen to wait for the event."""
    layers = v_shaped([LayerDesc(Block, Costs()) for _ in range(stage_count())], Loss(), Model)
    model = ucx.pipeline.distributed_model(layers, **options)
    model.accumulate_steps = stage_count() + 1
    _step(model)
    return model


def _step(model):
    model.forward_backward_pipeline(iter(list(vectors(0, model.accumulate_steps))))


def _pairs_of_middle_rank():
    actions = schedule.dualpipev(3, stage_count() + 1, overlapped=True).actions[1]
    return [action for action in actions if isinstance(action, OverlappedFB)]


def _step_with_dw_held(path, monkeypatch, seconds, **options):
    """On the middle rank, whose gradients all leave it, each pair's dW lasts until its gradient has arrived.

    Returns the trace's spans, and how many dWs have stopped waiting after those seconds.
    """

    def mark(trace, is_reached=None, stream=None, original=Trace.mark):
        timestamp = original(trace, is_reached, stream)
        if stream:  # marks are polled, so without this the dW's start could be noted after its send's
            wait_until(lambda: timestamp.time, "the dW to begin")
        return timestamp

    def add_transfer(trace, message, is_sender, start, end, original=Trace.add_transfer):
        original(trace, message, is_sender, start, end)
        if is_sender and message.is_gradient:
            wait_until(lambda: end.time, message)  # a send ends once its receiver has the bytes
            holds.release()

    with back_end("nccl"):
        model = _after_its_first_step(**options)
        model.trace = path
        if get_rank() == 1:
            model.pipeline_layer.before_weight_gradients = partial(holds.hold, seconds)
            monkeypatch.setattr(Trace, "mark", mark)
            monkeypatch.setattr(Trace, "add_transfer", add_transfer)
        _step(model)
        return comparing.local_spans(path), holds.take_timeouts()


@runs_on(THREE_MLUS)
def test_the_gradients_transfer_lies_inside_the_models_own_dw(tmp_path, monkeypatch):
    spans, timeouts = _step_with_dw_held(tmp_path / "trace.json", monkeypatch, PATIENCE_SECONDS / 4)
    if get_rank() != 1:
        return
    assert timeouts == 0
    weights = {
        (span.args["stage"], span.args["micro_batch"]): span for span in spans if span.category == "own dW"
    }
    transfers = {Message(**span.args): span for span in spans if span.category == "sending"}
    assert list(weights) == [pair.backward[1:] for pair in _pairs_of_middle_rank()] != []
    for (stage, micro_batch), dw in weights.items():
        transfer = transfers[Message(stage, stage - 1, micro_batch)]
        assert dw.start <= transfer.start <= transfer.end <= dw.end + 1  # durations are rounded


@runs_on(THREE_MLUS)
def test_without_the_early_send_the_gradient_waits_for_the_models_own_dw(tmp_path, monkeypatch):
    spans, timeouts = _step_with_dw_held(tmp_path / "trace.json", monkeypatch, 0.1, early_send=False)
    assert timeouts == (len(_pairs_of_middle_rank()) if get_rank() == 1 else 0)
    assert all(span.category != "own dW" for span in spans)


@runs_on(THREE_MLUS)
def test_the_forward_pass_runs_while_the_gradient_is_on_its_way(tmp_path, monkeypatch):
    """One gradient is not sent until the device has run the attention of the pair that needs it."""

    def send(transport, message, *arguments, original=Transport.send):
        if message == input_of(pairs[2].backward):
            wait_for_file(tmp_path / str(pairs[2]))
            (tmp_path / "held").touch()
        original(transport, message, *arguments)

    def note_attention():
        paddle.device.current_stream().synchronize()
        (tmp_path / str(next(remaining))).touch()

    pairs = _pairs_of_middle_rank()
    remaining = iter(pairs)
    with back_end("nccl"):
        model = _after_its_first_step()
        monkeypatch.setattr(Transport, "send", send)
        if get_rank() == 1:
            model.pipeline_layer.after_attention = note_attention
        _step(model)
    assert (tmp_path / "held").exists()

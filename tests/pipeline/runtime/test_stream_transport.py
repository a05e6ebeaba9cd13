"""Transfers between emulated devices, under the rules of each real back end."""

import time

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed import get_rank

import paddle_ucx as ucx
from paddle_ucx.backend import tensors
from paddle_ucx.pipeline.runtime.executor import Executor
from tests import plugin_device
from tests.launching import runs_on
from tests.pipeline import comparing, emulator_support, models
from tests.pipeline.back_ends import RULES, back_end
from tests.pipeline.comparing import Comparison, hcg, stage_count, v_shaped
from tests.pipeline.jobs import THREE_MLUS, TWO_MLUS
from tests.pipeline.models import WIDTH, Dense, squared_error, vectors
from tests.pipeline.waiting import wait_for_file, wait_until
from tests.plugin_device import rules

DTYPES = """bool int8 uint8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128
    float8_e4m3fn float8_e5m2"""


class Synchronizing(Dense):
    def forward(self, x):
        paddle.device.synchronize()
        x = super().forward(x)
        x.register_hook(lambda _: paddle.device.synchronize())
        return x


@runs_on(THREE_MLUS, slow=[TWO_MLUS])
@pytest.mark.parametrize("layer_class", [Dense, pytest.param(Synchronizing, marks=pytest.mark.slow)])
def test_it_trains_when_every_kernel_starts_late(layer_class):
    """A missing wait would read stale bytes, and a receive posted too early would hang `synchronize`."""
    comparison = Comparison(models.dense(stage_count(), layer_class), squared_error, vectors)
    with emulator_support.delayed_streams(2 * hcg().get_stage_id() + 1):
        comparison.step(stage_count() + 2)


@runs_on(THREE_MLUS)
@pytest.mark.parametrize(("name", "unblocked_calls"), [("cncl", 1), ("bkcl", 2), ("hccl", 3), ("nccl", 3)])
def test_the_emulator_blocks_where_each_back_end_does(tmp_path, name, unblocked_calls):
    """The first rank sends on two communicators and synchronizes. The second receives once it is stuck."""

    def post(pair):
        return (pair.process_group.recv if rank else pair.process_group.send)(data, 1 - rank, False)

    rank, pairs = get_rank(), [paddle.distributed.new_group([0, 1]) for _ in range(2)]
    if rank > 1:
        return
    data, returned = paddle.ones([2]), [tmp_path / f"call {number} returned" for number in range(4)]
    for pair in pairs:
        post(pair).wait()
    paddle.device.synchronize()
    with rules.following(**RULES[name]):
        if rank:
            wait_for_file(returned[unblocked_calls - 1])
            time.sleep(0.2)  # for a call that wrongly does not block
            assert not returned[unblocked_calls].exists()
            tasks = list(map(post, pairs))
        else:
            tasks = [post(pairs[0])]
            assert tasks[0].is_completed() == (name == "bkcl")
            returned[0].touch()
            tasks.append(post(pairs[1]))
            returned[1].touch()
            paddle.device.current_stream().synchronize()
            returned[2].touch()
            wait_until(tasks[1].is_completed, "the second send")
            returned[3].touch()
        paddle.device.synchronize()


def _bytes_as(dtype):
    raw = np.arange(48, dtype="uint8") % 2
    memory = tensors.memory_of(paddle.to_tensor(raw))
    return tensors.view(memory, (48 // tensors.nbytes_of([1], dtype),), dtype).tensor


def _raw(tensor):
    return tensors.view(tensors.memory_of(tensor), (48,), "uint8").tensor.tolist()


class EveryDtype(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, given):
        x, others = given if isinstance(given, tuple) else (given, {})
        for dtype, tensor in others.items():
            assert (tensor.dtype, _raw(tensor)) == (getattr(paddle, dtype), [0, 1] * 24)
        half = super().forward(x.astype("float32")).astype("bfloat16")
        return half, {dtype: _bytes_as(dtype) for dtype in DTYPES.split()}


@runs_on(THREE_MLUS)
def test_any_dtype_is_sent_where_bfloat16_is_refused():
    def loss(outputs, targets):
        return squared_error(outputs[0].astype("float32"), targets)

    with back_end("cncl"):
        with pytest.raises(OSError, match="CustomDevice error"):
            paddle.distributed.all_reduce(paddle.ones([2]).astype("bfloat16"))
        comparison = Comparison(models.dense(stage_count(), EveryDtype), loss, vectors)
        for _ in range(2):
            comparison.step(3)


@runs_on(THREE_MLUS)
@pytest.mark.parametrize(("name", "for_each_neighbor"), [("cncl", 0), ("bkcl", 0), ("hccl", 1)])
def test_no_more_communicators_are_made_than_the_back_end_needs(name, for_each_neighbor):
    count = plugin_device.library().emulated_communicators
    with back_end(name):
        ucx.pipeline.distributed_model(v_shaped(models.dense(stage_count()), squared_error))
        before = count()  # with fleet's communicator, which is made at its first use
        Executor()
        assert count() - before == for_each_neighbor * (2 if get_rank() == 1 else 1)


@runs_on(THREE_MLUS)
def test_only_an_activation_larger_than_the_earlier_ones_takes_a_second_transfer(tmp_path):
    def transfers(length):
        batch = paddle.ones([length, WIDTH])
        model.forward_backward_pipeline(iter([(batch, batch)] * 4))
        return sum(span.category == "sending" for span in comparing.local_spans(model.trace))

    layers = v_shaped(models.dense(stage_count()), squared_error)
    model = ucx.pipeline.distributed_model(layers, trace=tmp_path / "trace.json")
    messages = 2 * 4 * (2 if get_rank() == 1 else 1)
    assert list(map(transfers, [4, 4, 2, 8, 8])) == [messages] * 3 + [1.5 * messages, messages]

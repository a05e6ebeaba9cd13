"""`save` and `resume` where only a device can show it."""

import paddle
import pytest

import paddle_ucx as ucx
from tests import plugin_device
from tests.launching import MLU, runs_on
from tests.samples import assert_same, noise, reference
from tests.state.jobs import build

pytestmark = runs_on(MLU)


def test_a_save_waits_for_the_work_that_is_queued_on_the_device(tmp_path):
    weight, stream = paddle.zeros([1000]), paddle.device.Stream()
    source = paddle.to_tensor(noise(1000))
    paddle.device.synchronize()
    plugin_device.set_delay(500)
    with paddle.device.stream_guard(stream):
        weight.copy_(source, False)
    plugin_device.set_delay(0)
    ucx.save(tmp_path / "c", {"w": weight})
    assert_same(reference(tmp_path / "c"), {"w": noise(1000)})


def test_the_loss_scale_comes_back(tmp_path):
    model = build(1)
    optimizer = paddle.optimizer.SGD(0.1, model.parameters())
    scaler, resumed = (paddle.amp.GradScaler(init_loss_scaling=8, incr_every_n_steps=2) for _ in range(2))
    for _ in range(3):
        loss = model(paddle.ones([1, 4])).sum()
        with paddle.amp.auto_cast(dtype="float16"):
            pass  # only tells the scaler that it is needed
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad(set_to_zero=False)
    ucx.save(tmp_path / "c", model, optimizer, scaler=scaler)
    ucx.resume(tmp_path / "c", model, optimizer, scaler=resumed)
    assert (resumed._scale.item(), resumed._incr_count) == (16, 1)

    ucx.save(tmp_path / "c", model, optimizer)
    with pytest.raises(ucx.CheckpointError, match="no loss scale"):
        ucx.resume(tmp_path / "c", model, optimizer, scaler=resumed)

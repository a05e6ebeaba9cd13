"""The emulated MLU's asynchronous streams."""

import numpy as np
import paddle
import pytest

from tests import plugin_device
from tests.launching import MLU, runs_on
from tests.processes import python


@runs_on(MLU)
@pytest.mark.parametrize(("waits", "seen"), [(False, 0), (True, 1)])
def test_a_missing_wait_reads_stale_values(waits, seen):
    target, source = (paddle.to_tensor(np.full(4, value, "f4")) for value in (0, 1))
    paddle.device.synchronize()
    side = paddle.device.Stream()
    plugin_device.set_delay(1000)
    with paddle.device.stream_guard(side):
        target.copy_(source, False)
    plugin_device.set_delay(0)
    event = side.record_event()
    assert not event.query()
    if waits:
        paddle.device.current_stream().wait_event(event)
    assert target.tolist() == [seen] * 4
    event.synchronize()
    assert event.query()


def test_a_process_may_exit_while_kernels_are_queued(plugin_env):
    late = "import paddle; from tests import plugin_device; plugin_device.set_delay(200)"
    python("-c", f"{late}; x = paddle.ones([8, 8], 'float16'); y = x @ x + x", env=plugin_env)

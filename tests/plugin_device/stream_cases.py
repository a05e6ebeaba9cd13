"""The emulated MLU's own promises. Collected by test_on_plugin.py, in a process that has the plugin."""

import numpy as np
import paddle
import pytest

from tests import plugin_device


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

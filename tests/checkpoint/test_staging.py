"""Staging to the emulated MLU."""

import os
import threading

import numpy as np
import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.backend import copies
from paddle_ucx.checkpoint.io import transfer
from tests import plugin_device
from tests.launching import MLU, runs_on
from tests.processes import memory_mb, reset_peak_memory
from tests.samples import assert_same, noise, write_file

pytestmark = runs_on(MLU)


def test_each_tensor_goes_to_its_own_device(tmp_path):
    devices = ["mlu:0", "mlu:1", "cpu"]
    arrays = {device: noise(5, 3, seed=seed) for seed, device in enumerate(devices)}
    path = write_file(tmp_path / "w", arrays)
    target = {device: paddle.to_tensor(np.zeros((5, 3), "f4"), place=device) for device in devices}
    ucx.load_into(target, path)
    assert_same(target, arrays)
    for device in "mlu:1", paddle.CustomPlace("mlu", 1), target["mlu:1"].place:
        loaded = ucx.load(path, device=device)
        assert {str(tensor.place) for tensor in loaded.values()} == {"Place(mlu:1)"}
        assert_same(loaded, arrays)
    assert paddle.get_device() == "mlu:0"


def test_work_queued_on_another_stream_does_not_overwrite_the_load(tmp_path):
    path = write_file(tmp_path / "w", {"w": noise(8)})
    target, stale = (paddle.to_tensor(np.zeros(8, "f4")) for _ in range(2))
    plugin_device.set_delay(300)
    with paddle.device.stream_guard(paddle.device.Stream()):
        target.copy_(stale, False)
    plugin_device.set_delay(0)
    ucx.load_into({"w": target}, path)
    paddle.device.synchronize()
    assert_same(target, noise(8))


def test_reading_continues_during_a_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "STAGING_BYTES", 4096)
    path = write_file(tmp_path / "w", {"w": noise(2, 1024)})
    second_row = path.stat().st_size - 4096
    meeting = threading.Barrier(2, timeout=20)
    preadv, upload = os.preadv, copies.upload

    def read(fd, buffers, offset):
        if offset == second_row:
            meeting.wait()
        return preadv(fd, buffers, offset)

    def copy(memory, first, data):
        if first == (0, 0):
            meeting.wait()
        upload(memory, first, data)

    monkeypatch.setattr(os, "preadv", read)
    monkeypatch.setattr(copies, "upload", copy)
    assert_same(ucx.load(path)["w"], noise(2, 1024))


@pytest.mark.parametrize("transpose", [False, "w"])
def test_host_memory_is_bounded(tmp_path, transpose):
    array = np.arange(10_000**2, dtype="i4").reshape(10_000, -1)
    path = write_file(tmp_path / "w", {"w": array})
    before = reset_peak_memory()
    loaded = ucx.load(path)
    # The emulated device's own memory is in this process too.
    assert memory_mb("VmHWM") - before < array.nbytes / 1e6 + 128
    before = reset_peak_memory()
    ucx.load_into(loaded, path, transpose=transpose, threads=32)
    assert memory_mb("VmHWM") - before < 128
    assert np.array_equal(loaded["w"].numpy(), array.T if transpose else array)

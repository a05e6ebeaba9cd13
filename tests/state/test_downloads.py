"""What a save copies from the emulated MLU."""

import os
import time

import numpy as np
import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.backend import copies, tensors
from paddle_ucx.checkpoint.formats.converted import Block
from paddle_ucx.checkpoint.io import staging, writer
from paddle_ucx.state.frozen import FrozenWeights
from tests import plugin_device
from tests.launching import MLU, runs_on
from tests.plugin_device import downloads, rules
from tests.samples import assert_same, noise, reference

pytestmark = runs_on(MLU)

WINDOW = 4 << 20


@pytest.fixture(scope="module")
def fused():
    """A buffer of 40 MB, on the host and on the device."""
    array = np.arange(10_000_000, dtype="float32")
    return array, paddle.to_tensor(array)


@pytest.fixture(autouse=True)
def _bounded_downloads():
    with rules.following(bounded_downloads=True):
        yield


def assert_saved_from_one_copy(folder, state, expected, **options):
    with downloads.counted() as counts:
        ucx.save(folder, state, **options)
    assert_same(reference(folder), expected)
    assert counts.total == sum(array.nbytes for array in expected.values())
    assert counts.largest <= WINDOW


def test_numpy_copies_the_whole_buffer_of_a_view(fused):
    with pytest.raises(OSError, match="custom_device"):
        fused[1][:2].numpy()
    with rules.following(bounded_downloads=False), downloads.counted() as counts:
        fused[1][:2].numpy()
    assert counts.total >= fused[0].nbytes


@pytest.mark.parametrize(
    "views",
    [
        lambda buffer: {"whole": buffer},
        lambda buffer: {"a": buffer[3:10], "b": buffer[11:3_000_012], "c": buffer[7], "none": buffer[:0]},
        lambda buffer: {"transposed": buffer.reshape([10_000, 1000])[:2500].T},
        lambda buffer: {"columns": buffer.reshape([10_000, 1000])[:, 5:150], "backward": buffer[::-7]},
    ],
)
def test_views_into_a_fused_buffer_are_copied_once_and_stay_views(tmp_path, fused, views):
    state, expected = views(fused[1]), {key: np.asarray(view) for key, view in views(fused[0]).items()}
    before = [(view.data_ptr(), view.strides) for view in state.values() if view.size]
    assert_saved_from_one_copy(tmp_path / "c", state, expected)
    assert [(view.data_ptr(), view.strides) for view in state.values() if view.size] == before


@pytest.mark.parametrize("dtype", ["int8", "complex64", "float8_e4m3fn"])
def test_strided_views_are_saved_where_the_device_cannot_gather_their_dtype(tmp_path, dtype):
    array = np.random.default_rng(0).integers(0, 9, (1500, 3000), "int8").astype(dtype)
    memory = tensors.allocate(array.shape, dtype, "mlu:0")
    copies.upload(memory, (0, 0), array.reshape(-1).view("uint8"))
    state, expected = (
        {"transposed": whole[:, :50].T, "columns": whole[:, 5:150], "backward": whole[::-7, ::-2]}
        for whole in (memory.tensor, array)
    )
    with downloads.counted() as counts:
        ucx.save(tmp_path / "c", state)
    assert counts.largest <= WINDOW
    loaded = ucx.load(tmp_path / "c", device="cpu")
    assert_same({key: tensors.memory_of(tensor).array() for key, tensor in loaded.items()}, expected)


def test_making_a_view_dense_leaves_it_a_view(fused):
    view = fused[1][:12].reshape([3, 4]).T
    assert_same(copies.dense_on(view, "cpu"), fused[0][:12].reshape(3, 4).T)
    assert view.data_ptr() == fused[1].data_ptr()


def test_tensors_on_another_device_are_saved(tmp_path):
    arrays = {device: noise(50, 3, seed=seed) for seed, device in enumerate(["mlu:0", "mlu:1"])}
    state = {device: paddle.to_tensor(array, place=device) for device, array in arrays.items()}
    assert_saved_from_one_copy(tmp_path / "c", state, arrays)
    assert paddle.get_device() == "mlu:0"


def test_a_slow_disk_gets_the_right_bytes_from_few_buffers(tmp_path, fused, monkeypatch):
    pwritev, allocate, buffers = os.pwritev, copies.allocate_staging, []

    def write_late(descriptor, window, offset):
        time.sleep(0.5 if offset == WINDOW else 0.02)
        return pwritev(descriptor, window, offset)

    monkeypatch.setattr(os, "pwritev", write_late)
    monkeypatch.setattr(copies, "allocate_staging", lambda *wanted: buffers.append(1) or allocate(*wanted))
    state, expected = ({str(skipped): whole[skipped:] for skipped in range(3)} for whole in fused[::-1])
    assert_saved_from_one_copy(tmp_path / "c", state, expected, threads=64)
    assert len(buffers) <= 18


def test_a_fused_weight_that_is_stored_in_parts_is_copied_once(tmp_path, fused):
    memory = tensors.memory_of(fused[1][:600].reshape([20, 30]))
    contents = {
        key: writer.Converted(
            "float32", (10, 20), [(Block((0, start), (20, 10), key, (0, 0), (1, 0)), memory)]
        )
        for key, start in zip("qkv", (0, 10, 20), strict=True)
    }
    with downloads.counted() as counts:
        writer.write_files(tmp_path, {"model.safetensors": contents}, None)
    parts = np.split(fused[0][:600].reshape(20, 30).T, 3)
    assert_same(reference(tmp_path), dict(zip("qkv", parts, strict=True)))
    assert counts.total == memory.nbytes


def test_frozen_weights_are_read_once_and_then_only_sampled(fused):
    known, weights, samples = FrozenWeights(), {"w": fused[1][1:]}, 32 << 10
    with downloads.counted() as counts:
        known.take(paddle.nn.Layer(), weights)
    assert counts.total == fused[0][1:].nbytes + samples
    with downloads.counted() as counts:
        known.update(weights)
    assert counts.total == samples
    on_host = FrozenWeights()
    on_host.take(paddle.nn.Layer(), {"w": paddle.to_tensor(fused[0][1:], place="cpu")})
    assert known.digests(["w"]) == on_host.digests(["w"])


def test_a_frozen_weight_is_sampled_after_the_work_on_other_streams():
    known, weights = FrozenWeights(), {"w": paddle.to_tensor(noise(100))}
    known.take(paddle.nn.Layer(), weights)
    # As by an update of a fused buffer, which leaves no trace on the tensor.
    source, alias = paddle.to_tensor(noise(100, seed=1)), paddle.Tensor()
    alias.get_tensor()._share_data_with(weights["w"].get_tensor())
    stream = paddle.device.Stream()
    plugin_device.set_delay(300)
    with paddle.device.stream_guard(stream):
        alias.copy_(source, False)
    plugin_device.set_delay(0)
    known.update(weights)
    assert known.changed == {"w"}


def test_a_read_comes_after_the_current_stream():
    target, source = paddle.to_tensor(noise(100)), paddle.to_tensor(noise(100, seed=1))
    plugin_device.set_delay(300)
    with paddle.device.stream_guard(paddle.device.Stream()):
        target.copy_(source, False)
        plugin_device.set_delay(0)
        assert staging.read_first(tensors.memory_of(target), 400).tobytes() == noise(100, seed=1).tobytes()


def test_a_view_in_extra_is_copied_without_its_buffer(fused, tmp_path):
    model = {"w": paddle.ones([1])}
    with downloads.counted() as counts:
        ucx.save(tmp_path / "c", model, extra=[fused[1][5], fused[1][2:8:3]])
    assert counts.total == 16
    assert [view.tolist() for view in ucx.resume(tmp_path / "c", model)] == [5, [2, 5]]

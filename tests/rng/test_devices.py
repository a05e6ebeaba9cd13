"""Several devices, and several kinds of them."""

import random

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

import paddle_ucx as ucx
from paddle_ucx.backend.places import made_current
from tests import plugin_device
from tests.launching import MLU, runs_on
from tests.rng.drawing import draws, paddle_draws

DEVICES = ["cpu", "mlu:0", "mlu:1"]

pytestmark = runs_on(MLU)


def test_other_devices_are_not_touched(tmp_path):
    get_rng_state_tracker().add("local_seed", 5)
    plugin_device.take_touched_devices()
    ucx.rng.save(tmp_path)
    ucx.rng.load(tmp_path)
    with pytest.warns(RuntimeWarning), ucx.rng.fork():
        ucx.rng.load(tmp_path / "absent", reseed=1)
    assert 1 not in plugin_device.take_touched_devices()
    with made_current("mlu:1"):
        paddle_draws()
    assert 1 in plugin_device.take_touched_devices()


def on_every_device():
    drawn = []
    for device in DEVICES:
        with made_current(device):
            drawn.append(paddle_draws())
    return drawn


@pytest.mark.parametrize("current", DEVICES)
def test_every_kind_and_device_is_captured_whichever_is_current(current):
    get_rng_state_tracker().add("local_seed", 5)
    with made_current(current):
        state, expected = ucx.rng.capture(), on_every_device()
    expected_tracked = draws()
    with made_current(current):
        ucx.rng.restore(state)
        assert on_every_device() == expected
    assert draws() == expected_tracked


def test_fork_keeps_streams_on_their_devices_when_the_block_changes_device():
    before = ucx.rng.capture()
    with made_current("mlu:0"), ucx.rng.fork():
        paddle.set_device("mlu:1")
        paddle_draws()
    assert ucx.rng.capture() == before


def save_as_paddlenlp(folder, devices=2):
    state = {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "cuda": paddle.get_rng_state()[:devices],
        "cpu": paddle.base.core.default_cpu_generator().get_state(),
    }
    paddle.save(state, str(folder / "rng_state.pth"))


@pytest.mark.parametrize("resumed_on", ["mlu:0", "mlu:1"])
def test_in_a_trainers_file_the_device_that_has_drawn_is_the_ranks(tmp_path, resumed_on):
    with made_current("mlu:1"):
        paddle.seed(3)
        draws()
        save_as_paddlenlp(tmp_path)
        expected = draws()
    with made_current(resumed_on):
        ucx.rng.load(tmp_path)
        assert draws() == expected
    with made_current("cpu"), pytest.raises(ucx.RngError, match="another device kind: a custom device"):
        ucx.rng.load(tmp_path)


def test_a_trainers_file_of_one_device_that_has_not_drawn_is_not_taken_for_the_cpus(tmp_path):
    paddle.seed(3)
    save_as_paddlenlp(tmp_path, devices=1)
    expected = draws()
    ucx.rng.load(tmp_path)
    assert draws() == expected


def test_the_ranks_device_is_not_guessed(tmp_path):
    on_every_device()
    with made_current("mlu:1"):
        draws()
        save_as_paddlenlp(tmp_path)
        expected = draws()
    with pytest.raises(ucx.RngError, match=r"which of the devices \[0, 1\] was the rank's.*saved_device=N"):
        ucx.rng.load(tmp_path)
    with pytest.raises(ucx.RngError, match="saved_device is 2, and it holds 2 devices"):
        ucx.rng.load(tmp_path, saved_device=2)
    with made_current("mlu:0"):
        assert ucx.rng.load(tmp_path, saved_device=1)
        assert draws() == expected


def test_a_draw_from_a_stream_that_a_trainers_file_lacks_is_refused_on_a_device(tmp_path):
    with made_current("mlu:1"):
        paddle.seed(3)
        get_rng_state_tracker().add("local_seed", 5)
        save_as_paddlenlp(tmp_path)
        ucx.rng.load(tmp_path)
        with pytest.raises(ucx.RngError, match="draws from the tracker's stream 'local_seed'"):
            draws()

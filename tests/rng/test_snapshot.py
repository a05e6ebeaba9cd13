"""Capturing and restoring within one process."""

import copy
import dataclasses
import random

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.layers.mpu.random import RNGStatesTracker
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

import paddle_ucx as ucx
from tests.launching import CPU, MLU, runs_on
from tests.rng.drawing import draws, paddle_draws

tracker = get_rng_state_tracker()
KIND = paddle.get_device().partition(":")[0]

pytestmark = runs_on(CPU, MLU)


def test_a_state_restores_any_number_of_times():
    tracker.add("local_seed", 5)
    random.seed(1)
    np.random.seed(1)
    draws()
    state = ucx.rng.capture()
    assert state.streams["numpy"]["has_gauss"]
    assert state.streams["python"][2] is not None
    expected = draws()
    for _ in range(2):
        assert all(drawn != expected[name] for name, drawn in draws().items())
        assert ucx.rng.restore(state) is True
        assert draws() == expected


def test_capturing_draws_nothing():
    tracker.add("local_seed", 5)
    assert ucx.rng.capture() == ucx.rng.capture()


def test_capturing_without_tracker_streams_never_switches_a_generator(monkeypatch):
    """Another thread may be drawing from it."""
    tracker.reset()
    expected = ucx.rng.capture()
    with monkeypatch.context() as patch:
        patch.delattr(paddle.base.core.Generator, "set_state_index")
        assert ucx.rng.capture() == expected


def test_a_seed_above_63_bits_survives(tmp_path):
    paddle.seed(2**64 - 3)
    ucx.rng.save(tmp_path)
    expected = draws()
    ucx.rng.load(tmp_path)
    assert draws() == expected


def test_fork_undoes_draws_seeds_and_new_streams_even_on_an_error():
    tracker.add("local_seed", 5)
    before = ucx.rng.capture()

    def meddle():
        with ucx.rng.fork():
            draws()
            paddle.seed(9)
            tracker.reset()
            tracker.add("other", 6)
            raise KeyError

    with pytest.raises(KeyError):
        meddle()
    assert ucx.rng.capture() == before


def test_a_capture_inside_the_tracker_keeps_the_streams_apart():
    tracker.add("local_seed", 5)
    with tracker.rng_state("local_seed"):
        paddle_draws()
        inside = ucx.rng.capture()
    assert inside == ucx.rng.capture()
    expected = draws()
    with tracker.rng_state("local_seed"):
        ucx.rng.restore(inside)
    assert draws() == expected


def test_saved_tracker_streams_are_created_and_unsaved_ones_refused():
    tracker.add("local_seed", 5)
    state, expected = ucx.rng.capture(), draws()
    tracker.reset()
    ucx.rng.restore(state)
    assert (draws(), tracker.seeds_) == (expected, {5})
    tracker.add("later", 6)
    with pytest.raises(ucx.RngError, match="lacks its streams 'later'"):
        ucx.rng.restore(state)


def new_tracker():
    experts = RNGStatesTracker()
    experts.add("experts", 3)
    return experts


def from_tracker(experts):
    with experts.rng_state("experts"):
        return paddle_draws()[:6]


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (random.Random, lambda generator: generator.gauss(0, 1)),
        (np.random.RandomState, lambda generator: generator.randn()),
        (lambda: np.random.RandomState(np.random.SFC64()), lambda generator: generator.randn()),
        (np.random.default_rng, lambda generator: generator.integers(2**32, dtype="u4")),
        (np.random.Philox, lambda generator: generator.random_raw()),
        (paddle.base.core.Generator, lambda generator: generator.random()),
        (new_tracker, from_tracker),
    ],
)
def test_a_registered_generator_is_saved_and_reseeded(tmp_path, make, draw):
    ucx.rng.register("mine", old := make())
    draw(old)
    ucx.rng.save(tmp_path)
    expected = [draw(old) for _ in range(3)]
    ucx.rng.register("mine", new := make())
    ucx.rng.load(tmp_path)
    assert [draw(new) for _ in range(3)] == expected
    reseeded = []
    for seed in 0, 0, 1:
        with pytest.warns(RuntimeWarning, match=f"is missing.*Reseeding from {seed}"):
            assert ucx.rng.load(tmp_path / "absent", reseed=seed) is False
        reseeded.append((draw(new), draws()))
    assert reseeded[0] == reseeded[1]
    assert reseeded[0][0] != reseeded[2][0]


@pytest.mark.skipif(not hasattr(np.random.Generator, "spawn"), reason="NumPy is older than 1.25")
def test_a_registered_generator_spawns_the_children_that_it_would_have(tmp_path):
    def child_draw(generator):
        return generator.spawn(1)[0].random()

    ucx.rng.register("mine", old := np.random.default_rng())
    with ucx.rng.fork():
        first = child_draw(old)
    assert child_draw(old) == first
    ucx.rng.save(tmp_path)
    ucx.rng.register("mine", new := np.random.default_rng())
    ucx.rng.load(tmp_path)
    assert child_draw(new) == child_draw(old) != first


def test_registrations_must_match_the_saved_ones():
    without = ucx.rng.capture()
    ucx.rng.register("mine", random.Random())
    with pytest.raises(ucx.RngError, match="'registered/mine' is missing"):
        ucx.rng.restore(without)
    with_it = ucx.rng.capture()
    ucx.rng.unregister("mine")
    with pytest.raises(ucx.RngError, match="has not registered"):
        ucx.rng.restore(with_it)


@pytest.mark.parametrize("generator", [random.SystemRandom(), 7])
def test_what_has_no_state_cannot_be_registered(generator):
    with pytest.raises(ucx.RngError, match="cannot be saved"):
        ucx.rng.register("mine", generator)


def cut_engine(streams):
    state = streams["tracker"]["names"]["local_seed"]["cards"][-1]
    state["engine"] = state["engine"][:500]


@pytest.mark.parametrize(
    ("fields", "damage", "cause"),
    [
        ({"world_size": 4}, None, "world size changed from 4 to 1"),
        ({"rank": 1}, None, "belongs to rank 1"),
        ({"device_kind": "gpu"}, None, "another device kind: gpu"),
        ({"topology": (("pipe", 2),)}, None, "topology changed from pipe 2 to one rank"),
        ({}, lambda streams: streams.pop(f"device/{KIND}"), r"'device/\w+' is missing"),
        ({}, lambda streams: streams["numpy"].pop("state"), "'numpy' cannot be restored"),
        ({}, cut_engine, "engine is incomplete"),
    ],
)
def test_a_refused_restore_changes_nothing(fields, damage, cause):
    tracker.add("local_seed", 5)
    state = dataclasses.replace(copy.deepcopy(ucx.rng.capture()), **fields)
    if damage:
        damage(state.streams)
    draws()
    before = ucx.rng.capture()
    with pytest.raises(ucx.RngError, match=cause):
        ucx.rng.restore(state)
    assert ucx.rng.capture() == before

"""An own loop under the real launch, which gets SIGTERM from outside. `pytest -s` shows where each fell."""

import sys

import pytest

from tests import preempting
from tests.preempting import assert_nothing_is_lost

LOOP = sys.executable, "-m", "tests.state.preempted_loop"
pytestmark = pytest.mark.timeout(1800)


@pytest.mark.parametrize("count", [2, pytest.param(30, marks=pytest.mark.slow)])
def test_signals_at_random_moments(tmp_path, count):
    moments = preempting.random_moments(count, seed=1)
    assert_nothing_is_lost(tmp_path, LOOP, moments, samples=48, steps=14 * count + 40)


@pytest.mark.slow
def test_it_comes_back_on_one_rank(tmp_path):
    preempting.assert_one_rank_continues(tmp_path, LOOP)


@pytest.mark.slow
def test_evaluations_of_minutes(tmp_path):
    moments = preempting.long_evaluations(3, seed=2)  # the third follows a step that has a checkpoint
    run = assert_nothing_is_lost(tmp_path, LOOP, moments, samples=48, steps=15, evaluation_batches=300)
    assert all(place.startswith("evaluation") for place in run.places)


@pytest.mark.slow
def test_a_replay_of_minutes(tmp_path):
    moments = preempting.long_replays(2, seed=3)
    run = assert_nothing_is_lost(tmp_path, LOOP, moments, samples=240, steps=70, stream=True)
    assert run.places["resume"] == 2

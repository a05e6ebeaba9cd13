"""Trainers under the real launch, which gets SIGTERM from outside. `pytest -s` shows where each fell."""

import sys

import pytest

from tests import preempting
from tests.preempting import assert_nothing_is_lost

TRAINER = sys.executable, "-m", "tests.integrations.preempted_trainer"
RUN = sys.executable, "-m", "paddle_ucx", "run"
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def test_signals_at_random_moments(tmp_path):
    assert_nothing_is_lost(tmp_path, TRAINER, preempting.random_moments(30, seed=11), samples=48, steps=300)


def test_an_unedited_script_under_run(tmp_path):
    moments = preempting.random_moments(30, seed=12)
    assert_nothing_is_lost(tmp_path, TRAINER, moments, prefix=RUN, samples=48, steps=300, attach=False)


def test_it_comes_back_on_one_rank(tmp_path):
    preempting.assert_one_rank_continues(tmp_path, TRAINER)


def test_evaluations_of_minutes(tmp_path):
    moments = preempting.long_evaluations(2, seed=13)
    run = assert_nothing_is_lost(tmp_path, TRAINER, moments, samples=32, steps=10, evaluation_batches=240)
    assert all(place.startswith("evaluation") for place in run.places)


def test_a_replay_of_minutes(tmp_path):
    moments = preempting.long_replays(2, seed=14)
    run = assert_nothing_is_lost(tmp_path, TRAINER, moments, samples=160, steps=50, stream=True)
    assert run.places["resume"] == 2

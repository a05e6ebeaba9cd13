"""Tests that end in each way, for test_launching.py to run."""

import atexit
import os
import time

import pytest

from tests.launching import CPU, Job, runs_on

RANK = int(os.environ.get("PADDLE_TRAINER_ID", 0))
started_with = {}


def start(**arguments):
    started_with.update(arguments)


def fail_to_start():
    raise RuntimeError("no such layout")


pytestmark = runs_on(Job(2, start, {"degree": 2}, env={"FLAVOR": "plain"}, name="pair"))


@pytest.mark.ends_job
def test_leaves():
    if RANK:
        os._exit(0)


@pytest.mark.parametrize("index", range(2))
def test_shares(tmp_path, job_path, monkeypatch, index):
    assert (started_with, os.environ["FLAVOR"]) == ({"degree": 2}, "plain")
    monkeypatch.setenv("FLAVOR", "patched")
    (tmp_path / str(RANK)).touch()
    while not (tmp_path / str(1 - RANK)).exists():
        time.sleep(0.01)
    assert (job_path / f"seen{RANK}").exists() == bool(index)
    (job_path / f"seen{RANK}").touch()


def test_skips():
    pytest.skip("not here")


def test_fails():
    assert RANK == 0, "wrong on one rank"


def test_exits():
    if RANK:
        os._exit(0)


@pytest.mark.timeout(1)
def test_hangs():
    time.sleep(1000)


def test_after_failures():
    assert started_with


@runs_on(Job(setup=start, name="single"))
def test_crashes_at_exit():
    atexit.register(os._exit, 7)


@runs_on(Job(setup=fail_to_start, name="broken"))
def test_never_starts():
    raise AssertionError


@runs_on(CPU, slow=[Job(3)])
def test_here(current_job):
    assert current_job == CPU

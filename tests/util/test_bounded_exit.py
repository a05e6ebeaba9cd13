"""The exit after SIGTERM, of a script whose producers never hear of it."""

import signal
import subprocess
import sys

import pytest

from tests.processes import ROOT

SCRIPT = """
import atexit, multiprocessing, os, signal, sys, threading, time
import paddle
import paddle_ucx as ucx
from paddle_ucx._util import bounded_exit

def work(seconds):
    time.sleep(seconds)
    print("worked")

def job(folder, goes_on, *producers):
    atexit.register(print, "atexit")
    try:
        with ucx.Checkpointer(folder, paddle.nn.Linear(2, 2)) as checkpoints:
            for producer in producers:
                producer(target=work, args=[1 if goes_on else 40]).start()
            os.kill(os.getpid(), signal.SIGTERM)
            checkpoints.step(1)
    except SystemExit:
        if not goes_on:
            raise
    finally:
        print("finally")

bounded_exit.GRACE_SECONDS = 0.1
kinds = {"thread": threading.Thread, "process": multiprocessing.Process}
job(sys.argv[1], sys.argv[2] == "True", *map(kinds.get, sys.argv[3:]))
"""
PREEMPTED = 128 + signal.SIGTERM, ["finally", "atexit"]


@pytest.mark.parametrize(
    ("goes_on", "producers", "expected"),
    [
        (False, ["process", "thread"], PREEMPTED),
        pytest.param(False, ["process"], PREEMPTED, marks=pytest.mark.slow),
        (True, ["thread"], (0, ["finally", "worked", "atexit"])),
    ],
)
def test_only_a_script_that_goes_on_waits_for_its_producers(tmp_path, goes_on, producers, expected):
    command = [sys.executable, "-c", SCRIPT, tmp_path, str(goes_on), *producers]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=90)
    assert "Traceback" not in ended.stderr, ended.stderr
    assert (ended.returncode, sorted(ended.stdout.split())) == (expected[0], sorted(expected[1]))
    assert (tmp_path / "checkpoint-1").is_dir()

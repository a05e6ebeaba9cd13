"""Two ranks, of which one fails. Both must raise, and the old checkpoint must stay."""

import os
import signal
import time
from contextlib import nullcontext

import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.checkpoint import failed_loads, manifest
from tests.faults import room_for
from tests.launching import runs_on
from tests.state.jobs import flip_bit
from tests.state.layouts import DATA_PARALLEL

pytestmark = runs_on(DATA_PARALLEL)


@pytest.fixture
def rank():
    return paddle.distributed.get_rank()


@pytest.fixture
def state(tmp_path, rank):
    state = {f"w{rank}": paddle.ones([1_000_000])}
    ucx.save(tmp_path / "c", state, extra="old")
    return state


def refused(cause):
    return pytest.raises(ucx.UcxError, match=cause)


def assert_unchanged(output, state):
    assert ucx.resume(output / "c", state) == "old"
    assert os.listdir(output) == ["c"]


@pytest.mark.parametrize("failing", [0, 1])
def test_a_full_disk(tmp_path, state, rank, failing):
    with refused("free space"), room_for(10_000) if rank == failing else nullcontext():
        ucx.save(tmp_path / "c", state, extra="new")
    assert_unchanged(tmp_path, state)


@pytest.mark.parametrize("failing", [0, 1])
def test_a_bad_argument(tmp_path, state, rank, failing):
    with refused("cannot be saved without pickle"):
        ucx.save(tmp_path / "c", state, extra=object() if rank == failing else None)
    assert_unchanged(tmp_path, state)


def test_different_calls(tmp_path, state, rank):
    with refused("rank 0 has 'c0' and rank 1 has 'c1'"):
        ucx.save(tmp_path / f"c{rank}", state)
    with refused("rank 1 is at 'resume'"):
        (ucx.resume if rank else ucx.save)(tmp_path / "c", state)
    assert_unchanged(tmp_path, state)


def test_interrupts_while_rank_0_commits(tmp_path, state, rank, monkeypatch):
    def interrupt(*signalled):
        raise KeyboardInterrupt

    def commit_slowly(*arguments):
        os.kill(int((tmp_path.parent / "waiting").read_text()), signal.SIGUSR2)
        time.sleep(0.5)
        interrupt()

    if rank:
        (tmp_path.parent / "waiting").write_text(str(os.getpid()))
    previous = signal.signal(signal.SIGUSR2, interrupt)
    monkeypatch.setattr(manifest, "encode", commit_slowly)
    with pytest.raises(KeyboardInterrupt):
        ucx.save(tmp_path / "c", state, extra="new")
    signal.signal(signal.SIGUSR2, previous)
    assert_unchanged(tmp_path, state)


def test_a_damaged_file_marks_the_model_on_both(tmp_path, state, rank):
    if rank:
        flip_bit(tmp_path / "c" / "model-00002-of-00002.safetensors", 30_000_000)
    with refused("model-00002-of-00002.*checksum"):
        ucx.resume(tmp_path / "c", state)
    # Rank 0 has read its tensors without fault, and the model is still only half loaded.
    with refused("failed midway"):
        failed_loads.require_loaded(state.values())

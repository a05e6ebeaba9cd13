"""`save(background=True)`, and the snapshot that overlaps a step."""

import errno
import multiprocessing
import os
import threading
import time
from concurrent.futures import Future
from contextlib import nullcontext
from itertools import count
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle.distributed import get_rank

import paddle_ucx as ucx
from paddle_ucx import storage
from paddle_ucx._util import host_memory
from paddle_ucx.checkpoint import manifest
from paddle_ucx.checkpoint.io import snapshot
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import RankLostError
from paddle_ucx.state import in_flight, replicas
from paddle_ucx.state.replicas import SavePlanner
from paddle_ucx.storage import shared_files
from tests import faults
from tests.launching import CPU, MLU, runs_on
from tests.plugin_device import downloads
from tests.processes import python
from tests.samples import assert_same, noise, reference
from tests.state import layouts
from tests.state.jobs import Average, Holder, adamw, build, train, weights
from tests.state.saving import buffered_bytes, copying_held, held_at, small_tensors_overlapped, writing_held

REPLICAS = layouts.DATA_PARALLEL, layouts.job("sharding", mlu=True)
FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.fixture(autouse=True)
def _without_buffers():
    snapshot.buffers.drop_spare()


def trained(seed=1):
    model = build(seed)
    train(model, optimizer := adamw(model), 2)
    return model, optimizer


def files(folder):
    return manifest.read(folder).files


@runs_on(CPU, MLU)
def test_it_stores_the_state_at_the_call_in_the_files_of_a_plain_save(tmp_path):
    model, optimizer = trained()
    model(paddle.ones([2, 4])).sum().backward()
    array, matrix = noise(3000), paddle.to_tensor(noise(30, 40))
    views = {"turned": matrix.transpose([1, 0]), "gaps": matrix[::2, ::3], "empty": matrix[:0]}
    state = {"average": Average(model.parameters()), "others": Holder([array, views])}
    ucx.save(tmp_path / "plain", model, optimizer, extra := {"seen": [1]}, state=state)
    with writing_held():
        future = ucx.save(tmp_path / "background", model, optimizer, extra, state=state, background=True)
        train(model, optimizer, 2)
        matrix.zero_(), array.fill(0), extra["seen"].append(2), state["average"].update()
        assert not future.done()
        assert not future.cancel()
        assert not (tmp_path / "background").exists()
    assert isinstance(future, Future)
    assert future.result() is None
    assert files(tmp_path / "background") == files(tmp_path / "plain")


def test_the_buffers_hold_one_snapshot_and_are_used_again(tmp_path):
    def save(**sizes):
        state = {key: paddle.ones([size], "uint8") for key, size in sizes.items()}
        ucx.save(tmp_path / "c", state | {"tied": state["a"]}, background=True).result()
        assert buffered_bytes() == sum(sizes.values())
        return snapshot.buffers._spare[sizes["a"], "cpu"][0]

    assert save(a=3 << 20, b=100) is save(a=3 << 20, b=200, c=2 << 20)
    save(a=4 << 20)


def test_a_forked_worker_shares_no_buffer(tmp_path):
    ucx.save(tmp_path / "c", {"v": paddle.ones([2 << 20], "uint8")}, background=True).result()
    [buffer] = snapshot.buffers._spare[2 << 20, "cpu"]
    faults.in_child(lambda: np.testing.assert_equal(buffer, 0))
    assert buffer.all()


def test_a_second_save_and_a_resume_wait_for_the_one_in_flight(tmp_path):
    model, optimizer = trained()
    first = ucx.save(tmp_path / "checkpoint-1", model, optimizer, 1, background=True)
    ucx.save(tmp_path / "checkpoint-2", model, optimizer, 2, background=True)
    assert first.done()
    assert ucx.resume(tmp_path / "checkpoint-2", model, optimizer) == 2


@runs_on(CPU, layouts.DATA_PARALLEL)
def test_without_room_on_one_host_all_ranks_save_at_once(tmp_path, caplog):
    state = {"own": paddle.to_tensor(noise(2000, seed=get_rank()))}
    is_last = get_rank() == paddle.distributed.get_world_size() - 1
    with mock.patch.object(host_memory, "spare_bytes", return_value=7999 if is_last else 8000):
        future = ucx.save(tmp_path / "c", state, background=True)
    assert future.done()
    assert "no room for a snapshot" in caplog.text
    assert buffered_bytes() == 0
    ucx.resume(tmp_path / "c", state := {"own": paddle.zeros([2000])})
    assert_same(state["own"], noise(2000, seed=get_rank()))


@runs_on(CPU, layouts.DATA_PARALLEL)
@pytest.mark.parametrize("next_call", [ucx.save, ucx.resume, "result"])
def test_a_failure_is_raised_once_on_every_rank(tmp_path, next_call):
    model, optimizer = trained()
    ucx.save(tmp_path / "c", model, optimizer, "before")
    with nullcontext() if get_rank() else mock.patch.object(storage, "create", side_effect=FULL):
        future = ucx.save(tmp_path / "c", model, optimizer, "failed", background=True)
        assert future.exception()
    with pytest.raises(ucx.CheckpointError, match="No space left"):
        future.result() if next_call == "result" else next_call(tmp_path / "c", model, optimizer)
    assert ucx.resume(tmp_path / "c", model, optimizer) == "before"
    assert os.listdir(tmp_path) == ["c"]


LAST_SAVE = """
import atexit, sys, time, paddle, paddle_ucx as ucx
from paddle_ucx import storage
from tests import faults
from concurrent.futures import ThreadPoolExecutor
atexit.register(print, "handlers have run")
create = storage.create
storage.create = lambda *call: (time.sleep(0.3), ThreadPoolExecutor().submit(create, *call).result())[1]
ucx.save(sys.argv[1] + "/good", {"v": paddle.ones([9])}, background=True)
if sys.argv[2:]:
    (limit := faults.room_for(100_000)).__enter__()
    ucx.save(sys.argv[1] + "/bad", {"v": paddle.ones([99_999])}, background=True)
"""


def test_the_exit_waits_for_the_save_and_fails_with_it(tmp_path):
    python("-c", LAST_SAVE, tmp_path)
    assert_same(reference(tmp_path / "good"), {"v": np.ones(9, "float32")})
    done = python("-c", LAST_SAVE, tmp_path, "and another", status=1)
    assert done.stdout == "handlers have run\n"
    assert "File too large" in done.stderr.splitlines()[-1]
    assert os.listdir(tmp_path) == ["good"]


def test_a_forked_process_fails_with_its_last_save(tmp_path):
    limit = faults.room_for(100_000)

    def main():
        limit.__enter__()
        ucx.save(tmp_path / "c", {"v": paddle.ones([99_999])}, background=True)

    (process := multiprocessing.get_context("fork").Process(target=main)).start()
    process.join(60)
    assert process.exitcode == 1


def test_a_kill_at_any_write_leaves_the_old_checkpoint_or_the_new(tmp_path):
    def save(value):
        ucx.save(
            tmp_path / "checkpoint-1", {"v": paddle.full([9], value)}, extra=value, background=True
        ).result()

    outcomes = set()
    for kill_at in count(1):
        save(1.0)
        was_killed = faults.in_child(lambda: save(2.0), kill_at)
        value = ucx.resume(ucx.latest(tmp_path), state := {"v": paddle.zeros([9])})
        assert_same(state["v"], np.full(9, value, "float32"))
        outcomes.add(value)
        if not was_killed:
            break
    assert outcomes == {1.0, 2.0}


@pytest.fixture
def _one_writer():
    """Of a tensor, and no plan that expects the differences of an earlier test."""
    replicas._caches.clear()
    with mock.patch.object(shared_files, "can_share", return_value=False):
        yield


def replica(drifts):
    array = noise(600, 500)
    array[-1, -1] = get_rank() * drifts
    return array


def save_replicas(folder, weight, overlap):
    if overlap:
        with ucx.Checkpointer(folder, {"v": weight}, on_signal=False) as checkpoints:
            checkpoints.save(1)
            weight.set_value(np.zeros(weight.shape, "float32"))
            checkpoints.wait()
            copied = buffered_bytes()
    else:
        future = ucx.save(folder / "checkpoint-1", {"v": weight}, background=True)
        weight.set_value(np.zeros(weight.shape, "float32"))
        future.result()
        copied = buffered_bytes()
    ucx.resume(folder / "checkpoint-1", {"v": weight})
    return copied


@runs_on(*REPLICAS)
@pytest.mark.parametrize("drifts", [False, True])
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.usefixtures("_one_writer")
def test_a_replica_copies_only_what_it_writes_and_gets_its_own_values_back(tmp_path, drifts, overlap):
    weight = paddle.to_tensor(expected := replica(drifts), stop_gradient=False)
    assert save_replicas(tmp_path, weight, overlap) == (expected.nbytes if drifts or not get_rank() else 0)
    assert_same(weight, expected)


@runs_on(*REPLICAS)
@pytest.mark.parametrize("drifts", [False, True])
@pytest.mark.parametrize("overlap", [False, True])
def test_replicas_copy_only_their_ranges_of_a_large_tensor(tmp_path, drifts, overlap):
    expected = noise(2000, 1000)
    expected[-1, -1] = get_rank() * drifts
    weight = paddle.to_tensor(expected, stop_gradient=False)
    replicas._caches.clear()
    with (
        mock.patch.object(snapshot, "EXTRA_BYTES", 1 << 20),
        mock.patch.object(snapshot, "_copy_range", wraps=snapshot._copy_range) as copy_range,
    ):
        assert save_replicas(tmp_path, weight, overlap) == expected.nbytes * drifts
    copied = sum(stop - start for (_, _, start, stop), _ in copy_range.call_args_list)
    assert sum(current_coordinator().all_gather("test", copied)) == (0 if drifts else expected.nbytes)
    assert_same(weight, expected)


@runs_on(*REPLICAS)
@pytest.mark.usefixtures("_one_writer")
def test_a_drifted_replica_without_room_writes_from_its_tensor(tmp_path):
    weight = paddle.to_tensor(expected := replica(True), stop_gradient=False)
    with mock.patch.object(host_memory, "spare_bytes", return_value=0) if get_rank() else nullcontext():
        assert save_replicas(tmp_path, weight, False) == (0 if get_rank() else expected.nbytes)
    assert_same(weight, expected)


@runs_on(*REPLICAS)
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.usefixtures("_one_writer")
def test_no_rank_updates_before_the_replicas_are_compared(tmp_path, overlap):
    """One that did would wait for the others in `item()`, which on a device keeps the GIL from its save."""
    model = paddle.nn.Linear(600, 500)
    model.weight.set_value(replica(False))
    optimizer, compared = paddle.optimizer.SGD(parameters=model.parameters()), []
    compare = SavePlanner.corrected_plans

    def compare_slowly(planner):
        time.sleep(0.3)
        compared.append(True)
        return compare(planner)

    with (
        mock.patch.object(SavePlanner, "corrected_plans", compare_slowly),
        ucx.Checkpointer(tmp_path, model, overlap=overlap) as checkpoints,
    ):
        checkpoints.save(1)
        optimizer.step()
        assert compared


@runs_on(layouts.DATA_PARALLEL)
@pytest.mark.ends_job
@pytest.mark.parametrize("fails_alone", [False, True])
def test_a_rank_that_fails_alone_gives_the_save_up_in_the_end(tmp_path, fails_alone):
    with (
        mock.patch.object(in_flight, "PATIENCE_SECONDS", 1),
        mock.patch.object(in_flight, "_last_seconds", 0),
    ):
        with nullcontext() if get_rank() else writing_held():
            future = ucx.save(tmp_path / "c", build(1), background=True)
            if get_rank():
                future.add_done_callback(lambda _: (tmp_path / "ended").touch())
            if get_rank() or not fails_alone:
                threading.Thread(target=in_flight.wait_after, args=[MemoryError()]).start()
            deadline = time.monotonic() + (30 if fails_alone else 3)
            while time.monotonic() < deadline and not (tmp_path / "ended").exists():
                time.sleep(0.01)
            assert (tmp_path / "ended").exists() == fails_alone
        if get_rank() or not fails_alone:
            assert isinstance(future.exception(), RankLostError) == fails_alone
            assert (tmp_path / "c").exists() != fails_alone
        future.is_reported = True


@runs_on(layouts.DATA_PARALLEL)
@pytest.mark.usefixtures("_one_writer")
def test_a_replica_that_waits_long_for_the_comparison_copies_and_continues(tmp_path):
    weight = paddle.to_tensor(expected := replica(True), stop_gradient=False)
    with (
        mock.patch.object(snapshot, "RELEASE_SECONDS", 0.01),
        ucx.Checkpointer(tmp_path, {"v": weight}) as checkpoints,
        held_at(SavePlanner, "corrected_plans"),
    ):
        checkpoints.save(1)
        weight.set_value(np.zeros(weight.shape, "float32"))
        current_coordinator().barrier("test")
    ucx.resume(tmp_path / "checkpoint-1", {"v": weight})
    assert_same(weight, expected)


@runs_on(CPU, MLU)
def test_the_next_pass_overlaps_the_copy_and_the_update_waits_for_it(tmp_path):
    model = paddle.nn.Sequential(paddle.nn.Linear(4, 300), paddle.nn.BatchNorm1D(300))
    model.append(paddle.nn.Linear(300, 300)).append(paddle.nn.Linear(300, 4))
    train(model, optimizer := adamw(model), 2)
    ucx.save(tmp_path / "plain", model, optimizer, {"step": 2})
    waits = mock.patch.object(
        snapshot.Snapshot, "_before_write", autospec=True, side_effect=snapshot.Snapshot._before_write
    )
    with ucx.Checkpointer(tmp_path, model, optimizer) as checkpoints, copying_held(), waits as before_write:
        checkpoints.save(2)
        model(paddle.rand([6, 4])).sum().backward()
        assert not before_write.called
        optimizer.step()
        assert before_write.called
    assert files(tmp_path / "checkpoint-2") == files(tmp_path / "plain")


@runs_on(MLU)
def test_a_device_without_pinned_memory_is_read_by_the_saves_thread(tmp_path):
    weight = paddle.to_tensor(noise(300, 300), stop_gradient=False)
    with (
        ucx.Checkpointer(tmp_path, {"v": weight}) as checkpoints,
        copying_held(),
        downloads.counted() as copies,
    ):
        checkpoints.save(1)
    assert copies.total < 1000
    assert_same(reference(tmp_path / "checkpoint-1"), {"v": noise(300, 300)})


@runs_on(MLU)
def test_a_device_with_pinned_memory_copies_on_a_stream_of_its_own(tmp_path):
    def queue_and_note(*arguments):
        used.append(paddle.device.current_stream().stream_base.raw_stream)
        queue(*arguments)

    weight, used = paddle.to_tensor(noise(300, 300), stop_gradient=False), []
    queue, computing = snapshot.copies.queue_download, paddle.device.current_stream().stream_base.raw_stream
    as_on_a_gpu = mock.patch.multiple(
        snapshot.copies,
        queue_download=queue_and_note,
        can_pin=lambda device: True,
        allocate_staging=lambda nbytes, device: np.empty(nbytes, np.uint8),
    )
    with as_on_a_gpu, ucx.Checkpointer(tmp_path, {"v": weight}) as checkpoints:
        checkpoints.save(1)
        weight.set_value(np.zeros([300, 300], "float32"))
    assert len(used) == 1
    assert used[0] != computing
    assert_same(reference(tmp_path / "checkpoint-1"), {"v": noise(300, 300)})


def swap_in(model):
    model.set_state_dict(build(5).state_dict())


def load_into(model):
    ucx.load_into(model, model.other)


def free(model):
    for parameter in model.parameters():
        parameter._clear_data()
    return [paddle.full(list(shape), 7.0) for shape in [(4, 8), (8, 4), (8,), (4,)] * 4]


@pytest.mark.parametrize("change", [swap_in, load_into, free, lambda model: model.to(dtype="float16")])
def test_whatever_changes_the_weights_during_the_copy_changes_no_checkpoint(tmp_path, change):
    ucx.save(other := tmp_path / "other", build(5))
    expected = weights(model := build(1))
    model.other = other
    with small_tensors_overlapped(), ucx.Checkpointer(tmp_path, model) as checkpoints, copying_held():
        checkpoints.save(1)
        change(model)
    assert_same(reference(tmp_path / "checkpoint-1"), expected)


def test_a_write_past_the_guard_fails_the_save_unless_nothing_overlaps(tmp_path):
    def save_and_write(**options):
        with ucx.Checkpointer(tmp_path, {"v": weight}, **options) as checkpoints, copying_held():
            checkpoints.save(1)
            paddle.base.core.eager.ops.scale_(weight, 2.0, 0.0, True)

    weight = paddle.ones([300, 300])
    with pytest.raises(ucx.CheckpointError, match=r"changed before it had been copied.*overlap=False"):
        save_and_write()
    assert ucx.latest(tmp_path) is None
    save_and_write(overlap=False)
    assert_same(reference(tmp_path / "checkpoint-1"), {"v": np.full([300, 300], 2, "float32")})

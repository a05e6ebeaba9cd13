"""The threads, on storage that is slow, fails, changes or gives short reads."""

import errno
import gc
import os
import signal
import threading
import time
from itertools import count

import numpy as np
import paddle
import pytest

import paddle_ucx as ucx
from paddle_ucx.checkpoint.io import threads
from paddle_ucx.checkpoint.io.reader import Reader
from paddle_ucx.checkpoint.planning.byte_ranges import READ_BYTES
from paddle_ucx.storage import failures, pages
from tests.processes import memory_mb, python, reset_peak_memory
from tests.samples import assert_same, entry, file_bytes, noise, write_file

READS = 24
INTERRUPTED_AT_RANDOM = """
import logging, random, signal, sys
import paddle_ucx as ucx

logging.disable()
random.seed(0)
target = ucx.load(sys.argv[1])
signal.signal(signal.SIGALRM, signal.default_int_handler)
for _ in range(2000):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, 0.004))
        ucx.load_into(target, sys.argv[1], threads=4)
        signal.setitimer(signal.ITIMER_REAL, 0)
    except (KeyboardInterrupt, ucx.CheckpointError):
        pass
"""


@pytest.fixture
def embedding(tmp_path):
    # One row less leaves room for the header in the first read.
    array = np.arange(READS * READ_BYTES // 4 - 1024, dtype="i4").reshape(-1, 1024)
    return (
        write_file(tmp_path / "model.safetensors", {"w": array}),
        {"w": paddle.zeros(array.shape, "int32")},
        array,
    )


@pytest.fixture
def before_data_reads(monkeypatch):
    """Call a function before each read that a reader thread makes."""
    preadv = os.preadv

    def install(action):
        def intercepted(*arguments):
            if threading.current_thread().name.startswith("ucx-read"):
                action()
            return preadv(*arguments)

        monkeypatch.setattr(os, "preadv", intercepted)

    return install


def reader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("ucx-read")]


def test_one_tensor_keeps_every_thread_reading_at_once(embedding, before_data_reads, monkeypatch):
    path, target, array = embedding
    monkeypatch.setenv("LOAD_STATE_DICT_THREAD_NUM", "6")
    before_data_reads(threading.Barrier(6, timeout=30).wait)
    assert ucx.load_into(target, path).threads == 6
    assert_same(target["w"], array)


def test_threads_are_added_while_the_storage_keeps_them_waiting(embedding, before_data_reads):
    path, target, array = embedding
    before_data_reads(threading.Barrier(READS, timeout=30).wait)
    assert ucx.load_into(target, path).threads >= READS
    assert_same(target["w"], array)


@pytest.mark.parametrize("most", [1, 7, 16])
def test_short_reads_are_continued(tmp_path, monkeypatch, most):
    arrays = {f"t{number}": noise(number, 4) for number in range(6)}
    path = write_file(tmp_path / "w", arrays)
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda fd, buffers, offset: min(most, preadv(fd, buffers[:2], offset)))
    assert_same(ucx.load(path), arrays)


@pytest.mark.slow
def test_a_tensor_above_2_gib_loads_in_place(tmp_path):
    size, path = 2**31 + 2**20, tmp_path / "big.safetensors"
    marks = {0: 1, 2**31 - 1: 2, 2**31: 3, size - 1: 4}
    header = file_bytes({"big": entry(0, size), "after": entry(size, size + 1)})
    with path.open("wb") as file:
        file.write(header)
        for position, value in (marks | {size: 5}).items():
            file.seek(len(header) + position)
            file.write(bytes([value]))
    loaded = ucx.load(path)
    before = reset_peak_memory()
    ucx.load_into(loaded, path)
    assert memory_mb("VmHWM") - before < 128
    assert {position: loaded["big"][position].item() for position in marks} == marks
    assert loaded["after"].item() == 5


def test_a_failing_disk_says_that_the_target_is_partly_written(embedding, before_data_reads, monkeypatch):
    path, target, _ = embedding
    monkeypatch.setattr(failures, "RETRY_PAUSES", (0, 0))
    successes = iter(range(5))

    def fail_later():
        if next(successes, None) is None:
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    before_data_reads(fail_later)
    with pytest.raises(ucx.CheckpointError, match=r"Input/output error.*partly written") as caught:
        ucx.load_into(target, path)
    assert caught.value.subject == str(path)
    assert not reader_threads()
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda path: os.truncate(path, 5000), "cut short"), (lambda path: os.utime(path, (1, 1)), "changed")],
)
def test_a_file_that_changes_under_the_load_is_noticed(embedding, before_data_reads, change, cause):
    path, target, _ = embedding
    before_data_reads(lambda: change(path))
    with pytest.raises(ucx.CheckpointError, match=f"{cause}.*partly written"):
        ucx.load_into(target, path, threads=1)


def test_a_failed_load_leaves_lazy_parameters_without_memory(tmp_path):
    with paddle.LazyGuard():
        layer = paddle.nn.Layer()
        layer.weight = layer.create_parameter([1, 1], dtype="float16")
    with pytest.raises(ucx.CheckpointError, match="too large"):
        ucx.load_into(layer, write_file(tmp_path / "w", {"weight": np.full((1, 1), 1e9, "f4")}))
    assert not layer.weight._is_initialized()


def test_ctrl_c_stops_the_threads_after_the_reads_in_flight(
    embedding, before_data_reads, caplog, monkeypatch
):
    path, target, _ = embedding
    started, readers = [], []
    monkeypatch.setattr(Reader, "__enter__", lambda reader: readers.append(reader) or reader)
    numbers = count(1)

    def interrupt_once():
        started.append(number := next(numbers))
        if number == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        while number >= 3 and not readers[-1]._workers.stopped:
            time.sleep(0.01)

    before_data_reads(interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        ucx.load_into(target, path, threads=2)
    assert not reader_threads()
    assert gc.isenabled()
    assert len(started) <= 4
    assert "partly written" in caplog.text


@pytest.mark.slow
def test_an_interrupt_at_any_moment_ends_the_load(tmp_path):
    python("-c", INTERRUPTED_AT_RANDOM, write_file(tmp_path / "w", {"w": noise(2048, 2048)}), timeout=120)


def test_column_slices_are_the_same_where_the_file_cannot_be_mapped(embedding, before_data_reads):
    path, _, array = embedding
    calls = []
    before_data_reads(lambda: calls.append(None))
    slices = {"w": ucx.Slice.column(2, 4)}
    assert_same(ucx.load(path, slices=slices)["w"], array[:, 512:768])
    assert not calls
    with path.open("r+b"):  # no lease is granted on a file that is open for writing
        assert_same(ucx.load(path, slices=slices)["w"], array[:, 512:768])
    assert len(calls) >= READS


def test_a_mapped_range_outlives_a_truncation(embedding):
    path, _, _ = embedding
    writer = threading.Thread(target=os.truncate, args=(path, 0))
    expected = path.read_bytes()[5_000_001:6_000_001]
    with path.open("rb") as file:
        with pages.mapped(file.fileno(), 5_000_001, 1_000_000) as window:
            writer.start()
            writer.join(0.2)
            assert writer.is_alive()
            assert window.tobytes() == expected
        writer.join()
        with pages.mapped(file.fileno(), 5_000_001, 1_000_000) as window:
            assert window is None


@pytest.mark.parametrize(
    ("cores", "pinned_to", "ranks", "expected"),
    [
        (8, 8, 1, (8, 32)),
        (96, 96, 1, (16, 32)),
        (96, 96, 8, (12, 16)),
        (96, 12, 8, (12, 16)),
        (2, 2, 4, (1, 32)),
    ],
)
def test_the_default_divides_the_cores_among_the_ranks(monkeypatch, cores, pinned_to, ranks, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(pinned_to))
    monkeypatch.setattr(threads, "container_cores", lambda: float("inf"))
    monkeypatch.setenv("PADDLE_LOCAL_SIZE", str(ranks))
    assert threads.thread_count(None) == expected


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "400000 100000\n"}, 4),
        ({"cpu.max": "max 100000\n"}, float("inf")),
        ({"cpu/cpu.cfs_quota_us": "150000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1.5),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, float("inf")),
    ],
)
def test_a_containers_quota_counts_as_its_cores(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert threads.container_cores(tmp_path) == cores


def test_the_argument_outranks_the_variable(monkeypatch):
    monkeypatch.setenv("LOAD_STATE_DICT_THREAD_NUM", "0")
    assert (threads.thread_count(None), threads.thread_count(3)) == ((1, 1), (3, 3))
    monkeypatch.setenv("LOAD_STATE_DICT_THREAD_NUM", "many")
    with pytest.raises(ucx.CheckpointError, match="LOAD_STATE_DICT_THREAD_NUM: 'many'"):
        threads.thread_count(None)

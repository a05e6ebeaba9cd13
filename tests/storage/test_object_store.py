"""Calls and commands at a URL, on MinIO."""

import json
import os
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np
import paddle
import pytest
from obstore.store import S3Store
from safetensors.numpy import save as encode

import paddle_ucx as ucx
from paddle_ucx import storage
from paddle_ucx.checkpoint import audit
from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.io.files import OpenFile
from paddle_ucx.cli import main
from paddle_ucx.errors import UnavailableError
from paddle_ucx.pipeline import stored_cut
from paddle_ucx.storage import in_order, object_files
from tests import faults, processes
from tests.samples import DATA, assert_same
from tests.state.jobs import adamw, build, train, weights
from tests.storage.proxy import HANG
from tests.storage.test_every_storage import save, version_in

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _nothing_lands_on_the_disk(tmp_path, monkeypatch):
    (working := tmp_path / "working").mkdir()
    monkeypatch.chdir(working)
    yield
    assert not os.listdir(working)


def test_a_checkpointer_saves_in_the_background_rotates_and_resumes(s3):
    def run(seed, last):
        model = build(seed)
        optimizer = adamw(model)
        with ucx.Checkpointer(
            f"{s3.url}/run", model, optimizer, every=1, keep=2, background=True
        ) as checkpoints:
            for step in range(checkpoints.resume() + 1, last + 1):
                losses.extend(train(model, optimizer, 1))
                checkpoints.step(step)

    losses = []
    run(1, last=3)
    run(2, last=4)
    model = build(1)
    assert losses == train(model, adamw(model), 4)
    assert {key.split("/")[1] for key in s3.keys()} == {"checkpoint-3", "checkpoint-4"}
    assert ucx.latest(f"{s3.url}/run") == f"{s3.url}/run/checkpoint-4"


@pytest.mark.parametrize("key", ["", "/a b/100%/#1 [中文]+"])
def test_any_key_and_the_bucket_itself_can_hold_a_checkpoint(s3, key):
    for version in 1, 2:
        save(s3.url + key, version)
    assert version_in(s3.url + key) == 2
    assert len(s3.keys(key[1:])) == len(s3.keys()) == 6


def test_an_export_goes_from_and_to_a_url(s3, tmp_path):
    ucx.save(f"{s3.url}/run/checkpoint-1", model := build(1))
    assert ucx.export(f"{s3.url}/run/checkpoint-1", f"{s3.url}/model") == f"{s3.url}/model"
    assert main(["export", f"{s3.url}/model", str(tmp_path / "model")]) == 0
    assert main(["export", str(tmp_path / "model"), f"{s3.url}/model"]) == 0
    assert_same(ucx.load(f"{s3.url}/model"), weights(model))
    with pytest.raises(ucx.CheckpointError, match="holds the source"):
        ucx.export(f"{s3.url}/run/checkpoint-1", f"{s3.url}/run")


def test_files_that_other_code_has_uploaded_are_loaded(s3, tmp_path):
    paddle.save((model := build(1)).state_dict(), str(tmp_path / "file"))
    s3.write("base/", b"")  # as a console marks a folder
    s3.write("base/model_state.pdparams", (tmp_path / "file").read_bytes())
    for name in "base", "base/model_state.pdparams":
        assert_same(ucx.load(f"{s3.url}/{name}"), weights(model))


def test_the_commands_show_the_url_and_find_damage(s3, capsys):
    for step in 1, 2:
        save(f"{s3.url}/run/checkpoint-{step}", step)
    assert main(["bench", f"{s3.url}/run/checkpoint-1", "--threads", "2", "--repeats", "1"]) == 0
    key = f"{s3.files_prefix('run/checkpoint-2')}/model-00001-of-00001.safetensors"
    s3.write(key, s3.read(key)[:-1] + b"!")
    assert main(["verify", f"{s3.url}/run/checkpoint-2"]) == 1
    assert f"{s3.url}/{key}: the file is damaged" in capsys.readouterr().out
    assert main(["list", f"{s3.url}/run", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["latest"] == f"{s3.url}/run/checkpoint-1"


def test_plan_reads_a_trace_and_draws_at_a_url(s3):
    s3.write("step.json", (DATA / "traces/step.json").read_bytes())
    assert main(["plan", "--trace", f"{s3.url}/step.json", "--svg", f"{s3.url}/plan.svg"]) == 0
    assert s3.read("plan.svg").startswith(b"<svg")


def test_the_client_for_gcs_saves_and_resumes(s3, monkeypatch):
    """MinIO has the same XML API for anonymous requests, but for the conditions."""
    arn = f"arn:aws:s3:::{s3.name}"
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": [arn, f"{arn}/*"]}
    s3.client.put_bucket_policy(
        Bucket=s3.name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    )
    monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
    for version in 1, 2:
        save(f"gs://{s3.name}/run/checkpoint-1", version)
    assert version_in(ucx.latest(f"gs://{s3.name}/run")) == 2
    assert len(s3.keys()) == 6


def test_a_pipelines_cut_is_kept_at_a_url(s3):
    path, request = (
        storage.as_path(f"{s3.url}/cut.json"),
        stored_cut.CutRequest(["Linear"] * 3, 1, 2, None, None),
    )
    assert stored_cut.read(path, request) is None
    stored_cut.write(path, request, [0, 1, 3])
    assert stored_cut.read(path, request) == [0, 1, 3]


def test_random_state_is_saved_at_a_url(s3):
    assert ucx.rng.save(f"{s3.url}/rng") == f"{s3.url}/rng/ucx_rng_0.json"
    drawn = random.random()
    assert ucx.rng.load(f"{s3.url}/rng")
    assert random.random() == drawn


def test_threads_write_the_parts_of_a_file_in_any_order(s3, monkeypatch):
    monkeypatch.setattr(object_files, "PART_BYTES", 5 * MIB)
    monkeypatch.setattr(in_order, "_SPOOL_BYTES", 2 * MIB)
    monkeypatch.setattr(in_order, "_PATIENCE_SECONDS", 0.01)
    content, offsets = os.urandom(11 * MIB + 5), list(range(0, 12 * MIB, MIB))
    random.Random(0).shuffle(offsets)
    with closing(storage.create(storage.as_path(s3.url) / "file", len(content))) as file:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda offset: file.write([content[offset : offset + MIB]], offset), offsets))
        file.finish()
    assert s3.read("file") == content
    assert s3.client.head_object(Bucket=s3.name, Key="file")["ETag"].endswith('-3"')
    assert (s3.keys(), s3.uploads()) == (["file"], [])


def test_threads_that_take_their_ranges_in_order_need_no_temporary_file(s3, monkeypatch):
    monkeypatch.setattr(in_order, "_PATIENCE_SECONDS", 60)
    with closing(storage.create(storage.as_path(s3.url) / "file")) as file:
        file._spool.close()
        with ThreadPoolExecutor(8) as pool:
            list(
                pool.map(
                    lambda offset: file.write([bytes([offset])], offset), [*range(7, -1, -1), *range(8, 256)]
                )
            )
        file.finish()
    assert s3.read("file") == bytes(range(256))


def test_a_buffer_may_be_reused_as_soon_as_it_is_written(s3, monkeypatch):
    monkeypatch.setattr(object_files, "PART_BYTES", 5 * MIB)
    buffer = np.empty(MIB, np.uint8)
    with closing(storage.create(storage.as_path(s3.url) / "file", 12 * MIB)) as file:
        for number in range(12):
            buffer[:] = number
            file.write([buffer], number * MIB)
        file.finish()
    assert list(s3.read("file")[::MIB]) == list(range(12))


def test_a_file_with_a_gap_is_not_completed_and_leaves_no_upload(s3):
    with closing(storage.create(storage.as_path(s3.url) / "file", 19 * MIB)) as file:
        file.write([bytes(17 * MIB)], 0)
        file.write([bytes(MIB)], 18 * MIB)
        assert s3.uploads() == ["file"]
        with pytest.raises(OSError, match="never written"):
            file.finish()
    assert (s3.keys(), s3.uploads()) == ([], [])


@pytest.mark.parametrize("size", [1, 160_000 * MIB, 160_000 * MIB + 1, 700 * 10**9, 5 << 40])
def test_the_parts_stay_within_the_limits_of_s3(size):
    assert 5 * MIB <= (part := object_files.part_bytes(size)) <= 5 << 30
    assert size <= 10_000 * part


def peak_of_upload(url, size):
    window = os.urandom(4 * MIB)
    storage.exists(path := storage.as_path(url))
    before = processes.reset_peak_memory()
    with closing(storage.create(path, size)) as file, ThreadPoolExecutor(4) as pool:
        list(pool.map(partial(file.write, [window]), range(0, size, len(window))))
        file.finish()
    return processes.memory_mb("VmHWM") - before


@pytest.mark.slow
def test_a_large_file_is_written_in_bounded_memory(s3):
    assert processes.in_new_process(peak_of_upload, f"{s3.url}/file", 1024 * MIB) < 350
    s3.delete("file")


def test_a_file_that_is_replaced_during_a_read_is_an_error(s3):
    s3.write("file", bytes(MIB))
    with pytest.raises(UnavailableError, match="changed"), OpenFile(storage.as_path(s3.url) / "file") as file:  # noqa: PT012
        s3.write("file", b"1" * MIB)
        file.read(MIB - 10, 10)


def test_one_listing_of_several_pages_gives_the_sizes_of_all_ranks_files(s3, proxy):
    folder, names = storage.as_path(s3.url) / "save", [f"rank{rank}" for rank in range(1001)]
    direct = S3Store(s3.name, endpoint=s3.endpoint, client_options={"allow_http": True})
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(partial(direct.put, file=b"1"), [f"save/{name}" for name in names]))
    sums = dict.fromkeys(names, checksums.Checksums(1, checksums.digest([b"1"])))
    assert audit.complete_checksums(folder, sums) == sums
    assert len(proxy.requests) == 2
    s3.write("save/rank999", b"")  # the last key
    with pytest.raises(ucx.CheckpointError, match=r"rank999.*truncated"):
        audit.complete_checksums(folder, sums)
    storage.discard(folder)
    assert not s3.keys()


def test_the_requests_are_few(s3, proxy):
    def count(call):
        proxy.requests.clear()
        call()
        return len(proxy.requests)

    run = f"{s3.url}/run"
    saves = [count(partial(save, f"{run}/checkpoint-{step}", step)) for step in range(1, 5)]
    assert saves[1] <= 40
    assert saves[3] - saves[2] <= 3  # for each checkpoint that is there; these go side by side
    assert count(partial(ucx.latest, run)) <= 25
    assert count(partial(version_in, f"{run}/checkpoint-4")) <= 20


def test_a_slice_of_wide_rows_is_not_read_row_by_row(s3, proxy):
    s3.write("model.safetensors", encode({"w": (wide := np.random.rand(40, 50_000).astype("float32"))}))
    loaded = ucx.load(f"{s3.url}/model.safetensors", slices={"w": ucx.Slice.column(1, 2)})
    assert_same(loaded["w"], wide[:, 25_000:])
    assert len(proxy.requests) < 20


def test_a_forked_child_gets_an_error_and_does_not_hang(s3):
    def use():
        with pytest.raises(UnavailableError, match="forked"):
            ucx.latest(s3.url)

    assert ucx.latest(s3.url) is None
    assert not faults.in_child(use)


def test_a_loaders_forked_workers_leave_the_parents_lock_and_connections_alone(s3):
    model, loader = build(1), ucx.DataLoader(np.arange(4), batch_size=2, num_workers=2)
    with ucx.Checkpointer(f"{s3.url}/run", model, state={"data": loader}, every=1) as checkpoints:
        for step, _ in enumerate((batch for _ in range(2) for batch in loader), checkpoints.resume() + 1):
            checkpoints.step(step)
            assert s3.keys("run/.ucx-lock")
    assert ucx.latest(f"{s3.url}/run").endswith("checkpoint-4")


@pytest.mark.parametrize("ending", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_a_signal_ends_a_process_that_waits_for_the_store(s3, proxy, tmp_path, ending):
    def interrupt(request):
        process.send_signal(ending)
        return HANG

    proxy.fault = interrupt
    command = [sys.executable, "-m", "paddle_ucx", "list", s3.url]
    with processes.running(command, tmp_path / "log", {"PADDLE_UCX_STORE_TIMEOUT": "3000"}) as process:
        assert process.wait(60) in (-ending, 128 + ending)


def test_a_process_exits_while_its_thread_waits_for_the_store(s3, proxy):
    proxy.fault = lambda request: HANG if request.key else None
    script = f"""
import threading, time
from paddle_ucx import storage
assert storage.exists(bucket := storage.as_path("{s3.url}"))
threading.Thread(target=storage.exists, args=[bucket / "file"], daemon=True).start()
time.sleep(0.1)
"""
    assert not processes.python("-c", script, env={"PADDLE_UCX_STORE_TIMEOUT": "3000"}, timeout=60).stderr

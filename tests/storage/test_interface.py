"""What every `Storage` promises, and the choice of one for a path."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

import paddle_ucx as ucx
from paddle_ucx import storage
from paddle_ucx.storage.local import LocalStorage
from tests import faults
from tests.state.jobs import build


@pytest.fixture(params=["disk", "s3"])
def folder(request, tmp_path):
    return (
        tmp_path if request.param == "disk" else storage.as_path(request.getfixturevalue("s3").url) / "folder"
    )


def test_ranges_are_written_in_any_order_and_from_many_buffers(folder):
    content = os.urandom(6000)
    with closing(storage.create(folder / "file")) as file:
        file.write([content[index : index + 1] for index in range(3000, 6000)], 3000)
        file.write([content[:3000]], 0)
        file.finish()
    assert storage.read_bytes(folder / "file") == content
    assert storage.read_bytes(folder / "file", 10) == content[:10]
    assert storage.status(folder / "file")[:2] == ("file", 6000)


def test_of_several_conditional_puts_exactly_one_succeeds(folder):
    path = folder / "file"
    for _ in "the file is absent", "it is there":
        put = partial(storage.storage_for(path).put_if, path, expected=storage.status(path))
        contents = [os.urandom(size) for size in range(1, 9)]
        with ThreadPoolExecutor(8) as pool:
            outcomes = list(pool.map(put, contents))
        assert outcomes.count(True) == 1
        assert storage.read_bytes(path) == contents[outcomes.index(True)]
    assert storage.names_in(folder) == ["file"]


def test_a_library_can_write_into_any_folder(folder):
    storage.put(folder / "config.json", b"old")
    with storage.local_folder(folder) as local:
        (local / "inner").mkdir()
        (local / "inner" / "vocab.txt").write_text("words")
        (local / "config.json").write_text("new")
    assert storage.read_bytes(folder / "inner" / "vocab.txt") == b"words"
    assert storage.read_bytes(folder / "config.json") == b"new"


def test_what_is_missing_is_damage(folder):
    assert storage.status(folder / "missing") is None
    storage.delete(folder / "missing")
    for call in storage.read_bytes, storage.names_in:
        with pytest.raises(ucx.CheckpointError, match="missing") as caught:
            call(folder / "missing")
        assert not isinstance(caught.value, ucx.errors.UnavailableError)


def test_a_name_that_leaves_no_room_for_a_hidden_sibling_can_be_looked_up(tmp_path):
    assert storage.committed_folder(tmp_path / ("n" * 255)) == tmp_path / ("n" * 255)


def test_the_longest_prefix_decides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    storage.register(tmp_path / "outer", outer := object())
    storage.register(tmp_path / "outer/inner", inner := object())
    assert storage.storage_for(tmp_path / "outer/inner/file") is inner
    storage.unregister(tmp_path / "outer/inner")
    assert storage.storage_for(Path("outer/inner/file")) is outer
    assert isinstance(storage.storage_for(Path("outer-2/file")), LocalStorage)
    storage.unregister(tmp_path / "outer")


def test_only_a_refusal_shows_that_a_mount_cannot_rename(tmp_path):
    local = storage.storage_for(tmp_path)
    assert local.can_rename(tmp_path / "c")
    with faults.like_gcsfuse():
        assert not local.can_rename(tmp_path / "c")
    with faults.failing("rename", tmp_path, errno.EIO), pytest.raises(OSError, match="Input/output"):
        local.can_rename(tmp_path / "c")
    with (
        mock.patch.object(Path, "touch", side_effect=OSError(errno.EMFILE, "Too many open files")),
        pytest.raises(OSError, match="open files"),
    ):
        local.can_rename(tmp_path / "c")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("url", [Path("https://host/c"), "hdfs:///c", "simplecache::bos://b/c"])
def test_a_url_of_another_kind_is_not_taken_for_a_folder(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    calls = [ucx.latest, ucx.load, ucx.rng.save, ucx.rng.load]
    for call in *calls, partial(ucx.save, model=build(1)), partial(ucx.resume, model=build(1)):
        with pytest.raises(ucx.UcxError, match="kind of URL is not supported"):
            call(url)
    assert not os.listdir(tmp_path)
    ucx.save("run:1/c", build(1))
    assert os.listdir(tmp_path) == ["run:1"]

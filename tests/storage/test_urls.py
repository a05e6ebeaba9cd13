"""A URL as a path."""

import os
import pickle
from pathlib import Path

import pytest

import paddle_ucx as ucx
from paddle_ucx import storage
from paddle_ucx.storage import mounts
from tests import processes


@pytest.mark.parametrize(
    "bucket", ["s3://b", "gs://b", "az://b", "bos://b", "abfss://b@account.dfs.core.windows.net"]
)
def test_it_stays_a_url_through_the_methods_of_a_path(bucket):
    path = storage.as_path(f"{bucket}/run/last/")
    same = [
        path,
        path.absolute(),
        (path / "a").parent,
        storage.real_path(path),
        pickle.loads(pickle.dumps(path)),
    ]
    same += map(storage.as_path, [Path(path), Path(str(path)), Path(str(path)).absolute()])
    assert {(os.fspath(other), f"{other}", other) for other in same} == {
        (f"{bucket}/run/last",) * 2 + (path,)
    }
    assert list(map(str, path.parents)) == [f"{bucket}/run", bucket]
    assert str(path.parent.parent.parent) == bucket
    assert str(path.with_name("best")) == f"{bucket}/run/best"
    assert (path / "a/b").relative_to(path).as_posix() == "a/b"
    assert storage.storage_for(Path(str(path)).absolute()) is storage.storage_for(path)
    assert storage.for_user(path) == f"{bucket}/run/last"


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hush@bucket/run",
        "s3://key:hu/hush@bucket/run",
        "s3://bucket/run?X-Amz-Signature=hush",
        "az://key:hush@account.dfs.core.windows.net/run",
        "https://key:hush@host/run",
        "s3://bucket/hush\0",
    ],
)
def test_a_url_with_credentials_is_refused_without_showing_them(url):
    with pytest.raises(ucx.CheckpointError) as caught:
        ucx.latest(url)
    assert "hush" not in repr(caught.value)


@pytest.mark.parametrize("url", ["s3://", "s3://bucket/run/../other", "s3://bucket/a\nb"])
def test_a_url_that_names_no_key_is_refused(url):
    with pytest.raises(ucx.CheckpointError, match="key"):
        storage.as_path(url)


def test_without_the_extra_the_error_names_it():
    script = "import sys; sys.modules['obstore'] = None; from paddle_ucx.cli import main; sys.exit(main())"
    assert "`remote`" in processes.python("-c", script, "list", "s3://bucket/run", status=2).stderr


@pytest.mark.parametrize(
    ("mount", "is_networked", "is_bucket"),
    [
        (("ext4", "/dev/sda"), False, False),
        (("fuse.fuse-overlayfs", "overlay"), False, False),
        (("nfs4", "server:/export"), True, False),
        (("fuse.juicefs", "JuiceFS:name"), True, False),
        (("fuse.rclone", "remote:bucket"), True, True),
        (("fuse", "mountpoint-s3"), True, True),
    ],
)
def test_the_nearest_mount_tells_the_kind_of_storage(monkeypatch, tmp_path, mount, is_networked, is_bucket):
    monkeypatch.setattr(mounts, "table", lambda: {Path("/"): ("lustre", "server"), tmp_path: mount})
    assert storage.is_networked(tmp_path / "not/yet") == is_networked
    assert mounts.is_bucket(tmp_path / "not/yet") == is_bucket

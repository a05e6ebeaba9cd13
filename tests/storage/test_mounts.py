"""A real rclone mount of MinIO."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

import paddle_ucx as ucx
from tests import processes
from tests.storage import minio

# The mount lasts as long as its namespaces, which end with the test.
MOUNT = """
"$0" mount ":s3:$1" "$2" --config "" --cache-dir "$2-cache" --vfs-cache-mode "$3" --vfs-write-back 100ms &
until mountpoint -q "$2"; do kill -0 $! || exit; sleep 0.1; done
"$4" "$5" "$2" && touch "$2-done" && wait
"""


@pytest.mark.slow
@pytest.mark.skipif(not os.access("/dev/fuse", os.W_OK), reason="it needs FUSE")
@pytest.mark.parametrize("cache", ["off", "writes"])
def test_a_job_saves_is_killed_resumes_and_rotates(s3, tmp_path, cache):
    (mount := tmp_path / "mount").mkdir()
    settings = {"PROVIDER": "Minio", "ENDPOINT": s3.endpoint, "REGION": "us-east-1"}
    settings |= {"ACCESS_KEY_ID": minio.KEY_ID, "SECRET_ACCESS_KEY": minio.SECRET}
    command = ["unshare", "--map-root-user", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    command += ["bash", "-c", MOUNT, minio.PROGRAM.with_name("rclone"), s3.name, mount, cache]
    command += [sys.executable, Path(__file__).with_name("mount_job.py")]
    env = {f"RCLONE_S3_{name}": value for name, value in settings.items()}

    def is_uploaded():
        with suppress(ucx.CheckpointError):
            is_last = ucx.latest(f"{s3.url}/run") == f"{s3.url}/run/checkpoint-4"
            return is_last and ucx.load(f"{s3.url}/last").keys() == ucx.load(f"{s3.url}/model").keys()

    with processes.running(command, log := tmp_path / "log", env) as job:
        while not ((tmp_path / "mount-done").exists() and is_uploaded()):
            assert job.poll() is None, log.read_text()
            time.sleep(0.2)
    assert not s3.keys("run/checkpoint-2")

"""A trainer whose output_dir is on a mount that cannot rename a folder."""

import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

import paddle_ucx as ucx
from paddle_ucx import storage
from paddle_ucx.state.remote import Remote
from paddle_ucx.storage.local import LocalStorage
from tests import processes
from tests.integrations.matrices import MAIN_FORMAT
from tests.integrations.runs import assert_continues, library
from tests.integrations.test_remote import Killed, killed, saved, temporary, train, with_format  # noqa: F401
from tests.samples import assert_same
from tests.state.jobs import weights
from tests.storage import minio

pytestmark = pytest.mark.mainly_paddlenlp


class Logging(library.TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        with Path(args.output_dir, "steps").open("a") as log:
            log.write(str(state.global_step))


def save_resume_and_save_over(output, elsewhere, name):
    job = with_format(name, save_total_limit=2)
    uninterrupted = job.ours(elsewhere, save_strategy="no")
    output.mkdir(parents=True)
    (output / "steps").write_text("0")
    killed(5, job, output, callbacks=[Logging()])
    assert (output / "steps").read_text().startswith("01234")
    assert (output / "checkpoint-4" / "scheduler.pdparams").exists()  # where the library alone looks
    assert_continues(job.ours(output, output / "checkpoint-2", save_total_limit=3), uninterrupted, 2)
    assert not (output / "checkpoint-4" / "scheduler.pdparams").exists()
    resumed = job.ours(output, output / "checkpoint-4")
    assert_continues(resumed, uninterrupted, 4)
    assert (saved(output), resumed.args.output_dir) == ([4, 6], str(output))
    for _ in range(2):
        resumed.save_model()
    other = job.trainer(elsewhere, seed=9).model
    ucx.load_into(other, output)
    assert_same(other.state_dict(), weights(resumed.model))
    assert [name for name in os.listdir(output) if name.startswith(".")] == []


def save_and_resume_beside_a_remote(output, elsewhere, url, name):
    job = with_format(name, max_steps=8, save_total_limit=2)
    uninterrupted = job.ours(elsewhere, save_strategy="no")
    killed(3, job, output, remote=url)
    killed(5, job, elsewhere, True, remote=url)
    with mock.patch.object(Remote, "upload", without_urls(Remote.upload)), pytest.raises(Killed):
        train(job, output, output / "checkpoint-2", remote=url)
    assert (saved(output), saved(url)) == ([2, 6], [2, 4])
    resumed = train(job, output, True, remote=url)
    assert_continues(resumed, uninterrupted, 6)
    assert saved(output) == saved(url) == [6, 8]
    resumed.save_model()
    assert_same(ucx.load(url), weights(ucx.load(output)))


def without_urls(upload):
    def killed_before(remote, *arguments):
        if storage.is_url(remote.folder):
            raise Killed
        upload(remote, *arguments)

    return killed_before


@pytest.fixture
def mount(tmp_path, monkeypatch, temporary):  # noqa: F811
    mount, can_rename = tmp_path / "mount", LocalStorage.can_rename
    monkeypatch.setattr(
        LocalStorage,
        "can_rename",
        lambda self, path: not path.is_relative_to(mount) and can_rename(self, path),
    )
    return mount


def test_a_trainer_saves_over_a_checkpoint_without_renaming(tmp_path, mount):
    save_resume_and_save_over(mount / "output", tmp_path / "uninterrupted", MAIN_FORMAT)


@pytest.mark.slow
def test_a_mount_may_have_a_remote(tmp_path, mount, s3):
    save_and_resume_beside_a_remote(mount / "output", tmp_path / "elsewhere", f"{s3.url}/copy", MAIN_FORMAT)


def on_rclone(folder, bucket, cache_mode):
    """In a mount namespace of its own."""
    (mount := folder / "mount").mkdir()
    settings = {"PROVIDER": "Minio", "ENDPOINT": os.environ["AWS_ENDPOINT_URL"], "REGION": "us-east-1"}
    settings |= {"ACCESS_KEY_ID": minio.KEY_ID, "SECRET_ACCESS_KEY": minio.SECRET}
    command = [minio.PROGRAM.with_name("rclone"), "--config", os.devnull, "mount", f":s3:{bucket}", mount]
    command += ["--cache-dir", folder / "cache", "--vfs-cache-mode", cache_mode]
    environment = {f"RCLONE_S3_{name}": value for name, value in settings.items()}
    with processes.running(command, folder / "rclone.log", environment) as rclone:
        while not os.path.ismount(mount):
            assert rclone.poll() is None, (folder / "rclone.log").read_text()
            time.sleep(0.1)
        save_resume_and_save_over(mount / "output", folder / "uninterrupted", "unified")
        save_and_resume_beside_a_remote(mount / "two", folder / "elsewhere", f"s3://{bucket}/copy", "unified")


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("cache_mode", ["off", "writes"])
def test_a_real_mount_of_a_bucket(tmp_path, s3, cache_mode):
    script = f"from {__name__} import *; on_rclone(Path(sys.argv[1]), *sys.argv[2:])"
    command = ["unshare", "-m", sys.executable, "-c", script, tmp_path, s3.name, cache_mode]
    subprocess.run(
        command, cwd=processes.ROOT, env=os.environ | {"TMPDIR": str(tmp_path)}, check=True, timeout=360
    )
    if cache_mode == "off":  # otherwise rclone uploads some seconds later
        assert ucx.latest(f"{s3.url}/output") == f"{s3.url}/output/checkpoint-6"

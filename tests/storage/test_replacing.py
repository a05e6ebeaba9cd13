"""What a save does to a folder that is already there."""

import os
import shutil
import stat
import struct
import subprocess
import sys
import tempfile
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path

import pytest

import paddle_ucx as ucx
from paddle_ucx.checkpoint import commit
from paddle_ucx.cli import main
from tests import faults
from tests.processes import environment
from tests.samples import UPSTREAM
from tests.state.jobs import build

WEIGHTS = "model-00001-of-00001.safetensors"
ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
GROUP = 4242 if os.geteuid() == 0 else max([os.getegid(), *os.getgroups()])
PICKLED = [
    "model_state.pdparams",
    "optimizer.pdopt",
    "optimizer.shard01.pdopt",
    "model_meta.json",
    "ema.pdparams",
]
FLEX = [
    "model_state/0_0.distcp",
    "optimizer_state/0.metadata",
    "master_weight/0_0.distcp",
    "ema_state/0_0.distcp",
]
SMALL = ["trainer_state.json", "rng_state_1.pth", "scaler.pdparams", "saved_signal_0", ".checkpoint_done"]


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def tree(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def save_in_place(folder):
    with closing(commit.PendingCheckpoint(folder)) as transaction:
        transaction.begin_in_place({})
        with (folder / WEIGHTS).open("wb") as file:
            os.fsync(file.fileno())
        transaction.commit({})


@pytest.fixture(params=["exchange", "renames", "in place"])
def save(request):
    with faults.without_exchange() if request.param == "renames" else nullcontext():
        yield (
            save_in_place
            if request.param == "in place"
            else partial(ucx.save, model=build(1), overwrite=True)
        )


@pytest.mark.parametrize(
    "name",
    [
        "model.safetensors",
        "adapter_model.safetensors",
        "pytorch_model.bin",
        "weights.pdparams",
        *FLEX[:2],
        *PICKLED[:2],
    ],
)
def test_weights_that_we_did_not_save_are_refused(tmp_path, name):
    fill(tmp_path / "base", [name, "config.json"])
    before = tree(tmp_path)
    with pytest.raises(ucx.CheckpointError, match=f"did not save: '{name}'.*overwrite=True"):
        ucx.save(tmp_path / "base", build(1))
    assert tree(tmp_path) == before


@pytest.mark.parametrize("names", [["peft_model.safetensors"], ["model_state.pdparams", "ucx_manifest.json"]])
def test_weights_that_were_put_into_a_checkpoint_of_ours_are_refused(tmp_path, names):
    ucx.save(tmp_path / "c", build(1))
    fill(tmp_path / "c", names)
    with pytest.raises(ucx.CheckpointError, match="did not save"):
        ucx.save(tmp_path / "c", build(1))


@pytest.mark.parametrize("old", [PICKLED, FLEX])
def test_nothing_of_an_older_checkpoint_stays_beside_the_new(tmp_path, save, old):
    fill(tmp_path / "old", [*old, *SMALL, "config.json", "tokenizer.json", "tokens.bin", "notes/a.txt"])
    save(tmp_path / "old")
    save(tmp_path / "fresh")
    assert tree(tmp_path / "old").keys() == {
        *tree(tmp_path / "fresh"),
        "tokenizer.json",
        "tokens.bin",
        "notes",
        "notes/a.txt",
    }


def test_the_last_model_can_be_saved_beside_the_checkpoints(tmp_path):
    shutil.copytree(UPSTREAM / "nlp-base", tmp_path / "output" / "checkpoint-3")
    fill(tmp_path / "output", ["trainer_state.json"])
    before = tree(tmp_path / "output")
    ucx.save(tmp_path / "output", build(1))
    assert before.items() <= tree(tmp_path / "output").items()
    assert main(["verify", str(tmp_path / "output")]) == 0


@pytest.mark.parametrize("name", ["", WEIGHTS])
def test_a_write_protected_checkpoint_is_refused(tmp_path, save, name):
    save(tmp_path / "c")
    (tmp_path / "c" / name).chmod(0o555)
    before = tree(tmp_path)
    with pytest.raises(ucx.CheckpointError, match="write-protected"):
        save(tmp_path / "c")
    assert tree(tmp_path) == before


def test_a_read_only_folder_inside_leaves_no_hidden_copy(save):
    def save_as_a_user():
        if os.geteuid() == 0:  # to whom no mode applies
            for path in output, *output.rglob("*"):
                os.chown(path, 65534, -1)
            os.chdir(output)
            os.seteuid(65534)
        save(output / "c")

    with tempfile.TemporaryDirectory() as name:  # no other user can reach pytest's folders
        save((output := Path(name)) / "c")
        fill(output / "c", ["tokenizer/vocab.txt"])
        (output / "c" / "tokenizer").chmod(0o555)
        faults.in_child(save_as_a_user)
        assert os.listdir(output) == ["c"]
        assert stat.S_IMODE((output / "c" / "tokenizer").stat().st_mode) == 0o555
        assert (output / "c" / "tokenizer" / "vocab.txt").exists()


BIND_MOUNTS = """
import os, pathlib, subprocess, sys
import pytest
import paddle_ucx as ucx
from paddle_ucx.state import retention
from tests.state.jobs import build

os.chdir(sys.argv[1])
ucx.save("out put/checkpoint-1", build(1))
for inside in "out put/checkpoint-1/tokenizer", "out put/.ucx-scratch.0123abcd.checkpoint-0/tokenizer":
    os.makedirs(inside)
    subprocess.run(["mount", "--bind", "source", inside], check=True)
with pytest.raises(ucx.CheckpointError, match="mount point"):
    ucx.save("out put/checkpoint-1", build(1))
ucx.save("out put/checkpoint-2", build(1))
assert retention.plan(pathlib.Path("out put/checkpoint-2"), None, False).deletable == []
"""


def test_nothing_is_deleted_across_a_bind_mount(tmp_path):
    fill(tmp_path / "source", ["vocab.txt"])
    unshare = ["unshare", "-m" if os.geteuid() == 0 else "-rm"]
    subprocess.run(
        [*unshare, sys.executable, "-c", BIND_MOUNTS, tmp_path], env=environment(), check=True, timeout=200
    )
    assert os.listdir(tmp_path / "source") == ["vocab.txt"]


def acl(user):
    entries = (1, 7, -1), (2, 5, user), (4, 0, -1), (0x10, 5, -1), (0x20, 0, -1)
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def access_of(path):
    status = path.stat()
    return status.st_gid, status.st_mode, {name: os.getxattr(path, name) for name in os.listxattr(path)}


def test_a_folder_keeps_its_group_and_acls_and_hands_them_down(tmp_path, save):
    fill(folder := tmp_path / "c", ["notes/a.txt"])
    for path in folder, folder / "notes":
        os.chown(path, -1, GROUP)
        path.chmod(0o2750)
        os.setxattr(path, ACL, acl(4243))
        os.setxattr(path, DEFAULT_ACL, acl(4244))
    (folder / "made here").touch()
    before = access_of(folder), access_of(folder / "notes")
    save(folder)
    assert (access_of(folder), access_of(folder / "notes")) == before
    assert access_of(folder / WEIGHTS) == access_of(folder / "made here")


def test_an_acl_that_was_taken_off_does_not_come_back_from_the_parent(tmp_path, save):
    (tmp_path / "c").mkdir(0o750)
    os.setxattr(tmp_path, DEFAULT_ACL, acl(4243))
    save(tmp_path / "c")
    assert os.listxattr(tmp_path / "c") == os.listxattr(tmp_path / "c" / WEIGHTS) == []


@pytest.mark.parametrize("private", ["", WEIGHTS])
def test_private_weights_are_never_readable_by_others(tmp_path, monkeypatch, save, private):
    save(tmp_path / "c")
    (tmp_path / "c" / private).chmod(0o700)
    fsync, seen = os.fsync, {}

    def look(descriptor):
        for path in tmp_path.glob(f"*/{WEIGHTS}"):
            is_open = path.stat().st_mode & stat.S_IROTH and path.parent.stat().st_mode & stat.S_IXOTH
            seen.setdefault(path.stat().st_ino, set()).add(bool(is_open))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", look)
    save(tmp_path / "c")
    assert list(seen.values()) == [{False}, {False}]
    assert stat.S_IMODE((tmp_path / "c" / private).stat().st_mode) == 0o700

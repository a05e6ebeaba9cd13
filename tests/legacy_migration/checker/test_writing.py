"""What a fixed file keeps, and what a kill or a full disk leaves."""

import errno
import os
import signal
import struct

import pytest

from legacy_migration.checker import writing
from legacy_migration.cli import main
from tests.legacy_migration.checker.marks import INERT

OLD, NEW = f"{INERT}=1\nTOKEN=madeup\n", "TOKEN=madeup\n"
NOBODY = 65534
ACL = "system.posix_acl_access"


def acl_for(user):
    entries = (1, 6, -1), (2, 6, user), (4, 0, -1), (16, 6, -1), (32, 0, -1)
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def set_attribute(path, name, value):
    try:
        os.setxattr(path, name, value)
    except OSError as error:
        pytest.skip(f"the filesystem has no {name}: {error}")


def identity(path):
    status = os.stat(path)
    attributes = {name: os.getxattr(path, name) for name in os.listxattr(path)}
    return status.st_uid, status.st_gid, status.st_mode, status.st_nlink, attributes


@pytest.fixture(params=["replaced", "in place"])
def names(request, repo):
    """Those of one file."""
    repo.write({"job/a.env": OLD})
    os.chmod("job/a.env", 0o640)
    if request.param == "in place":
        os.link("job/a.env", "job/b.env")
    return sorted(os.listdir("job"))


def test_a_file_keeps_its_owner_acl_and_links(repo, names):
    set_attribute("job/a.env", ACL, acl_for(NOBODY))
    set_attribute("job/a.env", "user.origin", b"vault")
    if os.geteuid() == 0:
        os.chown("job/a.env", NOBODY, NOBODY)
    before = identity("job/a.env")
    assert repo.fix().status == 0
    assert identity("job/a.env") == before
    assert {name: repo.read(f"job/{name}") for name in os.listdir("job")} == dict.fromkeys(names, NEW)


def test_a_file_does_not_gain_its_folders_acl(repo, names):
    set_attribute("job", "system.posix_acl_default", acl_for(NOBODY))
    before = identity("job/a.env")
    assert (repo.fix().status, identity("job/a.env")) == (0, before)


def test_a_file_whose_owner_cannot_be_copied_is_written_in_place(repo, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "fchown", refuse)
    inode = os.stat(repo.write({"a.env": OLD}).folder / "a.env").st_ino
    assert repo.fix().status == 0
    assert (os.stat("a.env").st_ino, repo.contents()) == (inode, {repo.folder / "a.env": NEW.encode()})


def test_a_read_only_file_is_left_alone(repo, names):
    os.chmod("job/a.env", 0o444)
    done = repo.run("fix")
    assert (done.status, repo.read("job/a.env")) == (2, OLD)
    assert "job/a.env was left as it is: it is read-only" in done.err


def test_another_users_file_is_not_counted_on_to_change(repo, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)
    done = repo.write({"a.env": OLD}).run("fix", "--diff")
    assert (done.status, done.out) == (2, "")


def test_hard_links_that_need_different_fixes_get_none(repo):
    os.link(repo.write({"a.env": OLD}).folder / "a.env", "a.ini")
    assert (repo.run("fix").status, repo.read("a.env")) == (2, OLD)


def fix_killed(function, call, action=None):
    """Whether it came to that call of a function of `writing` or `os`."""
    if child := os.fork():
        return os.WIFSIGNALED(os.waitpid(child, 0)[1])
    try:
        owner = writing if hasattr(writing, function) else os
        calls, real = iter(range(call)), getattr(owner, function)

        def kill(*arguments, **keywords):
            if next(calls, None) is None:
                if action:
                    action(*arguments)
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments, **keywords)

        setattr(owner, function, kill)
        main(["fix"])
    finally:
        os._exit(0)


@pytest.mark.parametrize("function", ["fsync", "replace", "unlink", "fchown", "fchmod", "fstat"])
def test_a_kill_loses_nothing_and_no_copy_outlives_the_next_run(repo, names, function):
    repo.write({"other/b.py": ""})
    for call in range(10):
        repo.write({"job/a.env": OLD})
        was_killed = fix_killed(function, call)
        assert repo.read("job/a.env") in (OLD, NEW)
        assert all(os.stat(f"job/{name}").st_mode & 0o777 in (0o600, 0o640) for name in os.listdir("job"))
        assert repo.run("fix", "other").status == 0
        assert sorted(os.listdir("job")) == names
        if not was_killed:
            break
    assert repo.read("job/a.env") == NEW


def write_half(path, content):
    with path.open("r+b") as file:
        file.write(content[:5])


@pytest.mark.parametrize("edited", [None, "TOKEN=another\n", OLD + "A=1\n"])
def test_half_a_write_is_undone_unless_the_file_was_edited_since(repo, edited):
    os.link(repo.write({"a.env": OLD}).folder / "a.env", "twin")
    assert fix_killed("_overwrite", 0, write_half)
    repo.write({"a.env": edited} if edited else {}).run("fix", "--select", "fluid")
    assert (sorted(os.listdir()), repo.read("twin")) == (["a.env", "twin"], edited or OLD)


def test_a_disk_that_fills_during_a_write_in_place_leaves_the_old_content(repo, monkeypatch):
    def overwrite(path, content):
        monkeypatch.setattr(writing, "_overwrite", real)
        write_half(path, content)
        raise OSError(errno.ENOSPC, "No space left on device")

    real = writing._overwrite
    monkeypatch.setattr(writing, "_overwrite", overwrite)
    os.link(repo.write({"a.env": OLD}).folder / "a.env", "twin")
    assert repo.run("fix").status == 2
    assert (sorted(os.listdir()), repo.read("a.env")) == (["a.env", "twin"], OLD)

"""A job under `compare` sees its own writes, and changes no real file."""

import errno
import os
import posix
import subprocess
import tempfile
from pathlib import Path

import pytest

from legacy_migration.compare.recorder.confinement import refuse_file_commands
from legacy_migration.compare.recorder.overlay import Overlay
from tests.legacy_migration.compare.comparing import JOBS, OLD_PYTHON, contents, run_one_side


def make_trees(folder, count):
    for index in range(count):
        (tree := folder / str(index)).joinpath("a", "b").mkdir(parents=True)
        for name in "f", "a/f", "a/b/g":
            (tree / name).write_text(name)
        (tree / "link").symlink_to("a")
    return folder


def test_random_file_calls_give_what_they_give_on_real_files(tmp_path):
    real, watched = make_trees(tmp_path / "real", 40), make_trees(tmp_path / "watched", 40)
    before = contents(watched)
    expected = subprocess.check_output([OLD_PYTHON, JOBS / "file_job.py", real], text=True).splitlines()
    seen = run_one_side(tmp_path / "records", JOBS / "file_job.py", watched, python=OLD_PYTHON).splitlines()
    assert len(expected) == 1000
    for line, expected_line in zip(seen, expected, strict=True):
        assert line == expected_line
    assert contents(watched) == before
    assert contents(real).keys() != before.keys()


@pytest.fixture(params=["/var/tmp", "/dev/shm"])
def anywhere(request, monkeypatch):
    """The current folder, on a disk and in shared memory."""
    with tempfile.TemporaryDirectory(dir=request.param) as folder:
        monkeypatch.chdir(folder)
        yield Path(folder)


def test_other_programs_write_only_where_they_may(tmp_path, anywhere):
    project = anywhere
    for name in "output", "build":
        (project / name).mkdir()
    (project / "output" / "weights").write_text("precious")
    (project / "job.py").write_text("""
import contextlib, os, tempfile
for command in "rm -rf output", "echo gone > output/weights", "mv output elsewhere":
    with contextlib.suppress(PermissionError):
        os.system(command)
os.system("touch build/native")
with open("build/python", "w"), open("/dev/null", "w"), tempfile.NamedTemporaryFile() as temporary:
    assert os.system("test -f " + temporary.name) == 0
print("done")
""")
    before = contents(project / "output")
    assert "done" in run_one_side(tmp_path / "records", "job.py", writable=[str(project / "build")])
    assert contents(project / "output") == before
    assert sorted(os.listdir("build")) == ["native", "python"]


def test_the_native_writers_of_paddle_and_safetensors_are_redirected(tmp_path, project):
    (project / "output").mkdir()
    for name in "tensor", "model.pdiparams", "model.json", "weights.safetensors":
        (project / "output" / name).write_text("precious")
    (project / "job.py").write_text("""
import numpy as np, paddle, safetensors.numpy
x, layer = paddle.ones([1, 2]), paddle.nn.Linear(2, 2)
paddle.save(x, "output/tensor", use_binary_format=True)
assert np.array(paddle.load("output/tensor")).tolist() == [[1, 1]]
paddle.jit.save(layer, "output/model", input_spec=[paddle.static.InputSpec([1, 2])])
assert paddle.allclose(paddle.jit.load("output/model")(x), layer(x))
safetensors.numpy.save_file({"x": x.numpy()}, "output/weights.safetensors")
assert safetensors.numpy.load_file("output/weights.safetensors")["x"].tolist() == [[1, 1]]
print("done")
""")
    before = contents(project)
    output = run_one_side(tmp_path / "records", "job.py", side="new")
    assert "done" in output.splitlines(), output
    assert contents(project) == before


def test_a_rename_works_when_the_upper_folder_is_on_another_disk(tmp_path, monkeypatch):
    def rename(*_):
        raise OSError(errno.EXDEV, "another disk")

    tree = make_trees(tmp_path / "real", 1) / "0"
    before, overlay = contents(tree), Overlay(str(tmp_path / "files"), [])
    monkeypatch.setattr(posix, "rename", rename)
    overlay.rename(overlay.locate(f"{tree}/a"), overlay.locate(f"{tree}/moved"))
    with open(overlay.to_read(overlay.locate(f"{tree}/moved/b/g"))) as file:
        assert file.read() == "a/b/g"
    assert overlay.locate(f"{tree}/a/f").status is None
    assert contents(tree) == before


@pytest.mark.parametrize(
    "command", [b"rm -rf output", ["/bin/mv", "a", "b"], ["sh", "-c", "cd x&&cp a b"], "echo 1 > latest"]
)
def test_without_landlock_commands_that_destroy_files_are_refused(command):
    with pytest.raises(PermissionError, match="may change your files"):
        refuse_file_commands("/", "subprocess.Popen", (None, command))


@pytest.mark.parametrize("command", ["which ccache > /dev/null 2>&1", "nvidia-smi -L", "cat form x.cp y"])
def test_without_landlock_other_commands_run(command):
    assert refuse_file_commands("/", "os.system", (command,)) is None

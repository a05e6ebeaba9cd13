import fcntl
import os
import pty
import shutil
import struct
import subprocess
import sys
import termios

import pytest

import paddle_ucx as ucx
from tests.processes import ROOT, environment, python
from tests.samples import UPSTREAM


def test_importing_is_lazy():
    python("-c", "import sys, paddle_ucx; assert not {'paddle', 'numpy'} & set(sys.modules)")


def test_without_paddle_the_message_says_what_to_install():
    # -S leaves out site-packages, and Paddle with it.
    done = python("-S", "-c", "import paddle_ucx as ucx; ucx.load('x')", status=1)
    assert "PaddleMissingError" in done.stderr
    assert "pip install paddlepaddle" in done.stderr


@pytest.mark.parametrize(
    ("version", "use", "message"),
    [
        ("2.6.2", "ucx.load", "paddle-ucx needs Paddle 3.0 or later, and this is 2.6.2"),
        ("3.1.1", "ucx.load, ucx.attach, ucx.pipeline.init", "DualPipeV needs Paddle 3.2 or later"),
        ("3.0.0-rc1", "import legacy_migration.runtime", "runtime needs Paddle 3.2 or later"),
    ],
)
def test_an_older_paddle_is_told_what_needs_a_newer_one(version, use, message):
    script = f"import paddle; paddle.__version__ = {version!r}; import paddle_ucx as ucx; print('up'); {use}"
    done = python("-c", script, status=1)
    assert "up" in done.stdout
    assert message in done.stderr


def test_the_bar_is_drawn_on_a_terminal_only(capfd):
    checkpoint = UPSTREAM / "nlp2-tp"
    script = f"import paddle_ucx as ucx; ucx.load({str(checkpoint)!r})"
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    subprocess.run(
        [sys.executable, "-c", script], stderr=terminal, env=environment(), check=True, timeout=120
    )
    assert "Loading model: 100%" in os.read(screen, 65536).decode()
    os.close(screen)
    os.close(terminal)
    ucx.load(checkpoint)
    assert "Loading" not in capfd.readouterr().err


def test_a_build_holds_every_file_of_both_packages(tmp_path):
    packages = "legacy_migration", "paddle_ucx"
    for name in packages:
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    expected = files_in(tmp_path)
    for name in "README.md", "pyproject.toml", "setup.cfg":
        shutil.copy(ROOT / name, tmp_path)
    python(
        "-c", "import os, setuptools, sys; os.chdir(sys.argv.pop()); setuptools.setup()", "build", tmp_path
    )
    assert files_in(tmp_path / "build" / "lib") == expected


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}

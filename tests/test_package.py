import fcntl
import os
import pty
import shutil
import struct
import subprocess
import sys
import termios
import zipfile

import pytest

from tests.processes import ROOT, environment, python
from tests.samples import STOCK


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
    script = f"import paddle, paddle_ucx as ucx; paddle.__version__ = {version!r}; {use}"
    assert message in python("-c", script, status=1).stderr


def test_the_bar_is_drawn_on_a_terminal_only():
    script = f"import paddle_ucx as ucx; ucx.load({str(STOCK / 'nlp2-tp')!r})"
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    subprocess.run(
        [sys.executable, "-c", script], stderr=terminal, env=environment(), check=True, timeout=120
    )
    assert "Loading model: 100%" in os.read(screen, 65536).decode()
    os.close(screen)
    os.close(terminal)
    assert "Loading" not in python("-c", script).stderr


def test_the_wheel_holds_both_packages_whole(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build"))
    python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info" not in name}
    packages = "legacy_migration", "paddle_ucx"
    modules = {str(path.relative_to(ROOT)) for name in packages for path in (ROOT / name).rglob("*.py")}
    assert held == modules | {f"{name}/py.typed" for name in packages}

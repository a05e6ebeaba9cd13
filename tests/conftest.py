import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests import plugin_device

pytest_plugins = ["tests.launching", "tests.storage.minio"]

TMPFS, TMPFS_BYTES = "/dev/shm", 8 << 30

# The tests run many processes on few cores, where the math libraries' idle threads would spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Collecting creates millions of objects, but little garbage.
gc.disable()

# A shell starts background jobs with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=200,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of `make test`, and run by `make test-full`")
    if not config.option.basetemp and _is_tmpfs_usable():  # on a disk the tests would wait for fsync
        folder = tempfile.TemporaryDirectory(prefix="pytest-", dir=TMPFS)
        config.add_cleanup(folder.cleanup)
        config.option.basetemp = folder.name


def _is_tmpfs_usable():
    if not os.access(TMPFS, os.W_OK):
        return False
    status = os.statvfs(TMPFS)
    return status.f_bavail * status.f_frsize >= TMPFS_BYTES and not status.f_flag & os.ST_NOEXEC


def pytest_collection_finish():
    gc.freeze()  # the trainers collect at each save, and would go through all that is imported
    gc.enable()


@pytest.fixture(scope="session")
def plugin_env():
    return plugin_device.build_once()


@pytest.fixture
def disk_path():
    """A temporary folder on a disk, for a test that needs one: `tmp_path` may be on tmpfs."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield Path(folder)


@pytest.fixture(autouse=True)
def _default_thread_count(monkeypatch):
    monkeypatch.delenv("LOAD_STATE_DICT_THREAD_NUM", raising=False)

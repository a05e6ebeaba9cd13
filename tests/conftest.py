import gc
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests import plugin_device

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


def pytest_collection_finish():
    gc.freeze()  # the trainers collect at each save, and would go through all that is imported


@pytest.fixture(scope="session")
def plugin_env(request):
    return plugin_device.build_once(request.config.cache.mkdir("emulated_mlu"))


@pytest.fixture(autouse=True)
def _default_thread_count(monkeypatch):
    monkeypatch.delenv("LOAD_STATE_DICT_THREAD_NUM", raising=False)

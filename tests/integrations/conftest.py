"""Which tests are slow on PaddleFormers. `make test` runs only what is particular to it."""

from importlib.util import find_spec

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "mainly_paddlenlp: slow on PaddleFormers, unless also_paddleformers")
    config.addinivalue_line("markers", "also_paddleformers: overrides the module's mainly_paddlenlp")


@pytest.fixture
def own_saves(monkeypatch):
    """Training arguments under which the library saves by itself. The real ones need a GPU or a cluster."""
    from paddle_ucx.integrations.hook_points import ADAPTERS

    for adapter in ADAPTERS:
        monkeypatch.setattr(adapter, "own_save_options", ("save_on_each_node",))
    return {"save_on_each_node": True}


@pytest.hookimpl(tryfirst=True)  # before -m deselects
def pytest_collection_modifyitems(items):
    if not find_spec("paddlenlp"):
        for item in items:
            if item.get_closest_marker("mainly_paddlenlp") and not item.get_closest_marker(
                "also_paddleformers"
            ):
                item.add_marker(pytest.mark.slow)

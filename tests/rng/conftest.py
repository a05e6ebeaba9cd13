import pytest

import paddle_ucx as ucx
from paddle_ucx.backend import random_kernels
from paddle_ucx.rng import providers


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    monkeypatch.setattr(providers, "_registered", {})
    with ucx.rng.fork(), random_kernels.unrecorded():
        yield

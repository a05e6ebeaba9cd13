import os
from unittest import mock

import paddle
import pytest

from legacy_migration.runtime import annotations


@pytest.fixture(autouse=True)
def _like_a_new_process():
    """Checkpoints go by the numbers that layers get, and old jobs set flags in the environment."""
    with paddle.utils.unique_name.guard(), mock.patch.dict(os.environ):
        yield
    annotations.fetches_by_name.clear()
    assert paddle.in_dynamic_mode()

from contextlib import nullcontext

import pytest

from tests import faults
from tests.storage.bucket import mounted

MOUNTS = {"disk": nullcontext, "nfs": faults.without_exchange, "gcsfuse": faults.like_gcsfuse}


@pytest.fixture
def bucket(tmp_path):
    with mounted(tmp_path) as bucket:
        yield bucket


@pytest.fixture(params=[*MOUNTS, "bucket"])
def output(request, tmp_path):
    """An output folder that does not exist yet, on each kind of storage."""
    if request.param == "bucket":
        yield request.getfixturevalue("bucket").prefix / "output"
    else:
        with MOUNTS[request.param]():
            yield tmp_path / "output"

from contextlib import nullcontext

import pytest

from paddle_ucx import storage
from tests import faults

MOUNTS = {"disk": nullcontext, "nfs": faults.without_exchange, "gcsfuse": faults.like_gcsfuse}


@pytest.fixture(params=[*MOUNTS, "s3"])
def output(request, tmp_path):
    """An output folder that does not exist yet, on each kind of storage."""
    if request.param == "s3":
        yield storage.as_path(request.getfixturevalue("s3").url) / "output"
    else:
        with MOUNTS[request.param]():
            yield tmp_path / "output"

"""Trainers on two ranks. Fleet starts once in a process, so each layout is a launch of its own."""

import tempfile

import paddle

import paddle_ucx as ucx
from tests import gloo_support, launching
from tests.integrations import runs
from tests.integrations.runs import FORMERS

ARGUMENTS = {
    "data": {},
    "sharding": {
        "sharding": "stage1",
        "sharding_parallel_size" if FORMERS else "sharding_parallel_degree": 2,
    },
    "tensor": {"tensor_parallel_degree": 2},
}


def start(layout):
    gloo_support.enable_hybrid_parallel()
    if FORMERS:
        paddle.Tensor.cuda = lambda tensor: tensor  # its flex loader wants a GPU
    with tempfile.TemporaryDirectory() as folder:
        runs.Job(ARGUMENTS[layout]).trainer(folder)
    # Each run starts with the tracker's streams as a new process has them.
    runs.FRESH_STATE.append(ucx.rng.capture())


DATA, SHARDING, TENSOR = (launching.Job(2, start, {"layout": name}, name=name) for name in ARGUMENTS)
ALL = [DATA, SHARDING] if FORMERS else [DATA, SHARDING, TENSOR]
# The launch that `make test` uses for what does not depend on the layout.
MAIN = DATA if FORMERS else SHARDING


def on_layouts(*quick):
    return launching.runs_on(*quick, slow=[job for job in ALL if job not in quick])

"""A rank of a job in which the first waits for its device, and that for the second, which dies.

Usage: stuck_rank.py FOLDER
"""

import os
import sys
import threading
from pathlib import Path

import paddle
from paddle.distributed import get_rank

import paddle_ucx as ucx
from tests.pipeline import comparing
from tests.pipeline.models import vectors
from tests.pipeline.waiting import wait_for_file


def wait_forever(*_):
    paddle.distributed.all_reduce(paddle.ones([1]))
    marker.touch()
    paddle.device.synchronize()


def die():
    wait_for_file(marker)
    os._exit(0)


marker = Path(sys.argv[1], "waiting")
comparing.start()
layers = comparing.dense_model()
model = ucx.pipeline.distributed_model(layers)
paddle.distributed.all_reduce(paddle.ones([1]))
if get_rank():
    threading.Thread(target=die).start()
else:
    comparing.local_layers(layers)[0].register_forward_pre_hook(wait_forever)
model.forward_backward_pipeline(vectors(0, 4))

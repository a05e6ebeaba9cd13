"""`paddle-ucx`, with faults on rank 1: a crash, a hang that holds the GIL, and lost updates."""

import ctypes
import os
import resource
import sys

import paddle

from paddle_ucx.backend import generators, ranks
from paddle_ucx.checkpoint.io import writer
from paddle_ucx.cli import check_process, main


def hang(*arguments):
    ctypes.PyDLL(None).sleep(1000)


if sys.argv[1] == "doctor":
    os.environ["IS_FAULTY"] = str(ranks.rank())
    check_process.COMMAND[1:] = [__file__]
    sys.exit(main())
if os.environ["IS_FAULTY"] == "hang":
    check_process._CHECKS["rng"] = hang
if os.environ["IS_FAULTY"] == "1":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    generators.draw = lambda count: ctypes.string_at(0)
    if ranks.world_size() > 1:
        writer.write_files = hang
        paddle.optimizer.SGD._append_optimize_op = lambda *arguments: None
check_process.serve(int(sys.argv[1]))

"""A good run, in which rank 1 hangs up while rank 0 is in the last moments of its exit."""

import atexit
import ctypes
import gc
import os
import sys
import time

if os.environ["PADDLE_TRAINER_ID"] == "0":
    # Registered before Paddle's C++ globals, so it runs after their destructors.
    libc = ctypes.CDLL(None)
    libc.__cxa_atexit(libc.sleep, ctypes.c_void_p(4), None)
else:
    atexit.register(time.sleep, 2.5)

import paddle

import paddle_ucx as ucx

paddle.distributed.init_parallel_env()
state = {"w": paddle.ones([4])}
# A handler of the user's must still find the store, though it runs after one of ours would.
atexit.register(ucx.save, f"{sys.argv[1]}/at exit", state)
ucx.save(f"{sys.argv[1]}/c", state)
gc.freeze()  # the store then outlives Python

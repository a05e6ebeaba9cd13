"""A rank of the soak's save across hosts. Rank 2 says when it writes, so that its host can be cut off."""

import subprocess
import sys
import time

import paddle

import paddle_ucx as ucx
from tests.distributed.lost_ranks import while_writing
from tests.processes import environment


def start_rank(stack, rank, endpoints, master, folder, case, interface, prefix):
    variables = {
        "PADDLE_TRAINERS_NUM": str(len(endpoints)),
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
        "PADDLE_MASTER": master,
        "PADDLE_DISTRI_BACKEND": "gloo",
        "GLOO_SOCKET_IFNAME": interface,
        **dict.fromkeys(["PADDLE_TRAINER_ID", "PADDLE_RANK_IN_NODE"], str(rank)),
    }
    command = [*prefix, sys.executable, __file__, f"{folder}/{case}"]
    process = subprocess.Popen(command, env=environment(variables), stdout=subprocess.PIPE, text=True)
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


if __name__ == "__main__":
    paddle.distributed.init_parallel_env()
    if paddle.distributed.get_rank() == 2:
        while_writing(lambda: print("writing", flush=True) or time.sleep(2))
    started = time.monotonic()
    try:
        ucx.save(sys.argv[1], {"w": paddle.ones([4])})
    except ucx.CheckpointError as error:
        print(f"after {time.monotonic() - started:.0f} s: {error.cause}")
    else:
        print("saved")

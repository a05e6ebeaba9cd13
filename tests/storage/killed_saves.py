"""Kill saves at random moments, and check after each what `latest` points at."""

import os
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import paddle

import paddle_ucx as ucx
from tests import faults

output, kills = Path(sys.argv[1]), int(sys.argv[2])
if sys.argv[3] == "renames":
    faults.without_exchange().start()
state = {f"w{number}": paddle.zeros([100_000]) for number in range(8)}


def save(name, version):
    for tensor in state.values():
        tensor.fill_(version)
    ucx.save(output / name, state, extra=version)


def save_in_child(name, version, seconds):
    """Whether it was killed before it had ended."""
    child = os.fork()
    if not child:
        save(name, version)
        os._exit(0)
    if seconds is not None:
        time.sleep(seconds)
        os.kill(child, signal.SIGKILL)
    status = os.waitpid(child, 0)[1]
    assert status in (0, signal.SIGKILL)
    return bool(status)


save("checkpoint-0", 0)
started = time.perf_counter()
save_in_child("checkpoint-0", 0, None)
span = time.perf_counter() - started

draws, outcomes, version, committed = random.Random(0), Counter(), 0, 0
while outcomes.total() < kills:
    version += 1
    newest = ucx.latest(output).name.rpartition(".")[2]
    name = draws.choice([newest, f"checkpoint-{version}"])
    killed = save_in_child(name, version, draws.uniform(0, span))
    span *= 1.03 if killed else 0.9  # so that the kills reach the end of a save, however busy the machine
    resumed = ucx.resume(ucx.latest(output), state)
    assert resumed in (committed, version) if killed else resumed == version
    assert all((tensor == resumed).all() for tensor in state.values())
    assert ucx.resume(output / newest, state) in (committed, version)
    if killed:
        outcomes["new" if resumed == version else "old"] += 1
    committed = resumed
save(f"checkpoint-{version + 1}", 0)
assert not list(output.glob(".ucx-scratch*"))
print(f"{outcomes.total()} kills: {dict(outcomes)}")

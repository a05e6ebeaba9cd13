"""An emulated MLU: a Paddle device plugin on host memory, with asynchronous streams and collectives."""

import ctypes
import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

LIBRARY = "libemulated_mlu.so"
COLLECTIVES = {"PADDLE_XCCL_BACKEND": "mlu", "PADDLE_DISTRI_BACKEND": "xccl"}


def build(folder):
    """Compile the plugin, and return the environment in which a new process has mlu:0 and mlu:1.

    EMULATED_CARDS sets another number of cards. Ranks also need COLLECTIVES, and `launch --devices`.
    """
    paddle_root = Path(find_spec("paddle").origin).parent
    flags = ["-std=c++17", "-Wall", "-Werror", "-shared", "-fPIC", "-pthread", "-DPADDLE_WITH_CUSTOM_DEVICE"]
    flags += ["-isystem", paddle_root / "include"]
    inputs = [*sorted(Path(__file__).parent.glob("*.cc")), paddle_root / "libs" / "libphi_core.so"]
    subprocess.run(["g++", *flags, *inputs, "-o", folder / LIBRARY], check=True, timeout=240)
    return {"CUSTOM_DEVICE_ROOT": str(folder)}


def library():
    return ctypes.CDLL(os.path.join(os.environ["CUSTOM_DEVICE_ROOT"], LIBRARY))


def set_delay(milliseconds):
    """Make all work that is queued from now on start this late, so that a missing wait shows."""
    library().emulated_set_delay_ms(milliseconds)


def take_touched_cards():
    """The cards that were selected or given a stream since the last call: real ones would hold a context."""
    bits = library().emulated_take_touched_cards()
    return {card for card in range(32) if bits >> card & 1}

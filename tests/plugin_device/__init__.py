"""An emulated MLU: a Paddle device plugin on host memory, with asynchronous streams."""

import ctypes
import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

LIBRARY = "libemulated_mlu.so"


def build(folder):
    """Compile the plugin, and return the environment in which a new process has mlu:0 and mlu:1."""
    paddle_root = Path(find_spec("paddle").origin).parent
    sources = sorted(Path(__file__).parent.glob("*.cc"))
    flags = [
        "-std=c++17",
        "-Wall",
        "-Werror",
        "-shared",
        "-fPIC",
        "-pthread",
        "-isystem",
        paddle_root / "include",
    ]
    subprocess.run(["g++", *flags, *sources, "-o", folder / LIBRARY], check=True, timeout=240)
    return {"CUSTOM_DEVICE_ROOT": str(folder)}


def library():
    return ctypes.CDLL(os.path.join(os.environ["CUSTOM_DEVICE_ROOT"], LIBRARY))


def set_delay(milliseconds):
    """Make all work that is queued from now on start this late, so that a missing wait shows."""
    library().emulated_set_delay_ms(milliseconds)

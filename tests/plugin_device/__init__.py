"""An emulated MLU: a Paddle device plugin on host memory, with asynchronous streams and collectives."""

import ctypes
import fcntl
import hashlib
import os
import subprocess
from functools import cache
from importlib.util import find_spec
from pathlib import Path

LIBRARY = "libemulated_mlu.so"
COLLECTIVES = {"PADDLE_XCCL_BACKEND": "mlu", "PADDLE_DISTRI_BACKEND": "xccl"}
# An operator without a kernel then raises. On the CPU it would make the host wait, which hides races.
NO_FALLBACK = {"FLAGS_enable_api_kernel_fallback": "0"}
BUILDS = Path(__file__).parents[2] / ".pytest_cache" / "d" / "emulated_mlu"
FLAGS = ["-std=c++17", "-Wall", "-Werror", "-shared", "-fPIC", "-pthread", "-DPADDLE_WITH_CUSTOM_DEVICE"]


def build_once():
    """The environment in which a new process has mlu:0 and mlu:1. This compiles the plugin if needed."""
    return {"CUSTOM_DEVICE_ROOT": str(_build())}


def with_devices(count):
    """The environment in which a new process has `count` emulated MLUs."""
    return build_once() | {"EMULATED_DEVICES": str(count)}


@cache
def _build():
    here, paddle_root = Path(__file__).parent, Path(find_spec("paddle").origin).parent
    sources = sorted(here.glob("*.cc"))
    inputs = [*sources, *sorted(here.glob("*.h")), paddle_root / "version" / "__init__.py"]
    contents = b"\0".join([*map(str.encode, FLAGS), *map(Path.read_bytes, inputs)])
    folder = BUILDS / hashlib.sha256(contents).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / LIBRARY).exists():
            # Parsing Paddle's headers takes most of the time, so the files are one translation unit.
            # dropout.cc uses the C interface, whose headers clash with the others.
            unit = "".join(f'#include "{path}"\n' for path in sources if path.name != "dropout.cc")
            (folder / "unit.cc").write_text(f"#define PADDLE_WITH_CUSTOM_KERNEL\n{unit}")
            command = ["g++", *FLAGS, "-isystem", paddle_root / "include", "-o", folder / "unfinished"]
            command += [folder / "unit.cc", here / "dropout.cc", paddle_root / "libs" / "libphi_core.so"]
            subprocess.run(command, check=True, timeout=280)
            (folder / "unfinished").rename(folder / LIBRARY)
    return folder


def library():
    return ctypes.CDLL(os.path.join(os.environ["CUSTOM_DEVICE_ROOT"], LIBRARY))


def set_delay(milliseconds):
    """Make all work that is queued from now on start this late, so that a missing wait shows."""
    library().emulated_set_delay_ms(milliseconds)


def take_touched_devices():
    """The devices that were selected or given a stream since the last call: each would hold a context."""
    bits = library().emulated_take_touched_devices()
    return {device for device in range(32) if bits >> device & 1}

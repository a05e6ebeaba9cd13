"""An emulated MLU: a Paddle device plugin on host memory, with asynchronous streams and collectives."""

import ctypes
import fcntl
import hashlib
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


def build_once(cache):
    """As `build`, which takes 20 s, but once for each Paddle and state of the sources."""
    sources = [one for one in sorted(Path(__file__).parent.iterdir()) if one.is_file()]
    sources.append(Path(find_spec("paddle").origin).parent / "version" / "__init__.py")
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources)))
    folder = cache / digest.hexdigest()[:16]
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "ready").exists():
            build(folder)
            (folder / "ready").touch()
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

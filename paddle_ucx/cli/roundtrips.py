"""The checks of `doctor`. Each returns what it saw, or raises."""

import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from paddle_ucx import rng
from paddle_ucx.backend import generators, places
from paddle_ucx.checkpoint.load import load, load_into
from paddle_ucx.checkpoint.selection import Slice
from paddle_ucx.checkpoint.transfer import STAGING_BYTES
from paddle_ucx.errors import ExplainedError, some_of

_DRAWS = 64
_COLUMNS = 1024


def chosen_devices(names: list[str] | None) -> list[str]:
    visible = [
        kind if kind == places.HOST else f"{kind}:{card}"
        for kind, count in places.card_counts().items()
        for card in range(count)
    ]
    if unknown := [name for name in names or () if name not in visible]:
        raise ExplainedError("--device", f"Paddle sees no {some_of(unknown)}", f"Use {some_of(visible, 20)}")
    return names or visible


def check_rng(device: str) -> str:
    stream = f"device/{places.kind_of(device)}"
    with places.made_current(device), rng.fork(), tempfile.TemporaryDirectory() as folder:
        generators.draw(_DRAWS)
        rng.save(folder)
        saved = rng.capture().streams[stream]
        expected = generators.draw(_DRAWS)
        used_own_generator = rng.capture().streams[stream] != saved
        _require(generators.draw(_DRAWS) != expected, "the device draws the same numbers every time")
        rng.load(folder)
        _require(generators.draw(_DRAWS) == expected, "the draws after a restore differ")
    source = "its own generator" if used_own_generator else "the CPU's generator, as it has no random kernels"
    return f"the draws repeat after save and load, from {source}"


def check_load(device: str) -> str:
    # More than one staging buffer holds, so that both are used.
    rows = STAGING_BYTES // (4 * _COLUMNS) + 100
    matrix = np.arange(rows * _COLUMNS, dtype=np.int32).reshape(rows, _COLUMNS)
    floats = np.linspace(-2, 2, 999, dtype=np.float32)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.safetensors"
        save_file({"matrix": matrix, "floats": floats}, path)
        loaded = load(
            path, device=device, dtype="float16", slices={"matrix": Slice.column(1, 2)}, progress=False
        )
        _require(np.array_equal(loaded["matrix"].numpy(), matrix[:, _COLUMNS // 2 :]), "a slice differs")
        _require(np.array_equal(loaded["floats"].numpy(), floats.astype(np.float16)), "a cast differs")
        target = load(path, keys="matrix", device=device, progress=False)
        _require(places.device_of(target["matrix"].place) == device, "a tensor is on another device")
        save_file({"matrix": ~matrix}, path)
        load_into(target, path, progress=False)
        _require(np.array_equal(target["matrix"].numpy(), ~matrix), "load_into left other values")
    return "load and load_into are bit-exact, with a slice and a cast"


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


CHECKS = {"rng": check_rng, "load": check_load}

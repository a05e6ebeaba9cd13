"""The checks of `doctor` that store something and read it back."""

import tempfile
from pathlib import Path

import numpy as np

from paddle_ucx import rng
from paddle_ucx.backend import doctor_workloads, generators, places, ranks
from paddle_ucx.backend.protocols import Array
from paddle_ucx.backend.tensors import memory_of
from paddle_ucx.checkpoint.io import writer
from paddle_ucx.checkpoint.io.staging import BUFFER_BYTES
from paddle_ucx.checkpoint.io.transfer import STAGING_BYTES
from paddle_ucx.checkpoint.load import load, load_into
from paddle_ucx.checkpoint.planning.keys import Slice
from paddle_ucx.cli import random_operators
from paddle_ucx.cli.outcomes import Check, Outcome, require
from paddle_ucx.errors import ExplainedError, some_of
from paddle_ucx.state.resume import resume
from paddle_ucx.state.save import save

_DRAWS = 64
_COLUMNS = 1024


def chosen_devices(names: list[str] | None) -> list[str]:
    visible = [
        kind if kind == places.HOST else f"{kind}:{index}"
        for kind, count in places.device_counts().items()
        for index in range(count)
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
        has_generator = rng.capture().streams[stream] != saved
        require(generators.draw(_DRAWS) != expected, "the device draws the same numbers every time")
        rng.load(folder)
        require(generators.draw(_DRAWS) == expected, "the draws after a restore differ")
    source = "its own generator" if has_generator else "the CPU's generator, as it has no random kernels"
    return f"the draws repeat after save and load, from {source}"


def check_load(device: str) -> str:
    # Larger than a staging buffer, so that both buffers are used.
    rows = STAGING_BYTES // (4 * _COLUMNS) + 100
    matrix = np.arange(rows * _COLUMNS, dtype=np.int32).reshape(rows, _COLUMNS)
    floats = np.linspace(-2, 2, 999, dtype=np.float32)
    with tempfile.TemporaryDirectory() as folder:
        path = _write_from_host(Path(folder, "first.safetensors"), matrix=matrix, floats=floats)
        loaded = load(
            path, device=device, dtype="float16", slices={"matrix": Slice.column(1, 2)}, progress=False
        )
        require(np.array_equal(loaded["matrix"].numpy(), matrix[:, _COLUMNS // 2 :]), "a slice differs")
        require(np.array_equal(loaded["floats"].numpy(), floats.astype(np.float16)), "a cast differs")
        target = load(path, keys="matrix", device=device, progress=False)
        require(places.device_of(target["matrix"].place) == device, "a tensor is on another device")
        load_into(
            target, _write_from_host(Path(folder, "second.safetensors"), matrix=~matrix), progress=False
        )
        require(np.array_equal(target["matrix"].numpy(), ~matrix), "load_into left other values")
    return "load and load_into are bit-exact, with a slice and a cast"


def _write_from_host(path: Path, **arrays: Array) -> Path:
    """No device takes part, so that a fault in saving from one does not fail the check of loading."""
    with places.made_current(places.HOST):
        tensors = {key: doctor_workloads.to_device(array) for key, array in arrays.items()}
    writer.write_files(path.parent, {path.name: {key: memory_of(tensors[key]) for key in tensors}}, None)
    return path


def check_random_operators(device: str) -> Outcome:
    operators = random_operators.check(device)
    failed = [name for name, outcome in operators.items() if not outcome["ok"]]
    detail = f"{len(operators)} operators were tried across two processes"
    if failed:
        detail = f"{some_of(failed)}: {operators[failed[0]]['detail']}"
    return {"ok": not failed, "detail": detail, "operators": operators}


def check_save(device: str) -> str:
    with places.made_current(device), rng.fork(), tempfile.TemporaryDirectory() as folder:
        _save_and_resume(Path(folder))
    return "save and resume are bit-exact, with views into one buffer"


def check_shared_save(folder: str) -> str:
    """A collective call."""
    _save_and_resume(Path(folder))
    return "the ranks save and resume together bit-exactly, with replicas and tensors of their own"


def _save_and_resume(folder: Path) -> None:
    # Larger than a staging buffer, and the replica does not start at a buffer's boundary.
    values = np.random.default_rng(0).standard_normal(BUFFER_BYTES // 2 + 999, np.float32)
    values[:7] = ranks.rank()
    slices = {f"rank{ranks.rank()}": slice(0, 7), "replica": slice(7, None)}
    saved, resumed = doctor_workloads.to_device(values), doctor_workloads.to_device(np.zeros_like(values))
    # Views where the device has them, as sharding keeps its parameters.
    source, target = ({key: buffer[span] for key, span in slices.items()} for buffer in (saved, resumed))
    save(folder / "checkpoint", source, extra=ranks.rank())
    require(resume(folder / "checkpoint", target) == ranks.rank(), "extra differs")
    for key, span in slices.items():
        require(np.array_equal(target[key].numpy(), values[span]), "a resumed tensor differs")


CHECKS: dict[str, Check] = {
    "rng": check_rng,
    "random_operators": check_random_operators,
    "load": check_load,
    "save": check_save,
}

"""`doctor`'s check that a new process repeats each random operator's draws from a saved state.

Within one process a restore can look exact although a kernel keeps a generator of its own. The samplers of
graphs are left out: they are known not to repeat, and a save says so.
"""

import json
import subprocess
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from paddle_ucx import rng
from paddle_ucx.backend import places, random_calls, random_kernels, ranks
from paddle_ucx.cli.outcomes import Outcome, in_one_line
from paddle_ucx.rng import fileformat
from paddle_ucx.rng.providers import REGISTERED_PREFIX

_TIMEOUT_SECONDS = 120
# Paddle's CPU kernel seeds these from the system, which is no fault of the device.
_SEEDED_BY_SYSTEM = {"class_center_sample"}
_DRAWS_FILE = "draws.json"


class _Draw(NamedTuple):
    """The result of calling an operator once."""

    digest: str | None  # None if the operator is missing, or failed
    error: str = ""


def check(device: str) -> dict[str, Outcome]:
    """Each operator's outcome. This is no collective call, and leaves the generators as they were."""
    with (
        places.made_current(device),
        rng.fork(),
        random_kernels.unrecorded(),
        warnings.catch_warnings(),
        tempfile.TemporaryDirectory() as folder,
    ):
        warnings.simplefilter("ignore")  # Paddle's, about operators that the user has not called
        # A hidden generator is seeded by its first draw, which must not be the one that is compared.
        before = {operator: _draw(operator) for operator in random_calls.CALLS}
        state = rng.capture()
        expected = _draw_each_from(state)
        _save_for_one_process(state, Path(folder))
        resumed = _draw_in_new_process(device, Path(folder))
    known = _SEEDED_BY_SYSTEM.intersection(state.unrepeatable)
    return {name: _judge(before[name], expected[name], resumed[name], name in known) for name in before}


def _judge(before: _Draw, expected: _Draw, resumed: _Draw, is_known: bool) -> Outcome:
    if error := before.error or expected.error or resumed.error:
        return {"ok": False, "detail": error}
    if expected.digest is None:
        return {"ok": True, "detail": "this device or build lacks it"}
    if resumed != expected and is_known:
        return {"ok": True, "detail": "it is known not to repeat, and a save after its use says so"}
    if resumed != expected:
        return {"ok": False, "detail": "a new process draws other numbers, so a resume is not exact"}
    if before == expected:
        return {"ok": True, "detail": "it repeats, but draws the same numbers at every call"}
    return {"ok": True, "detail": "a new process repeats its draws"}


def _draw(operator: str) -> _Draw:
    try:
        return _Draw(random_calls.digest_of_draw(operator))
    except Exception as error:  # one operator's fault must not hide the others' results
        return _Draw(None, in_one_line(error))


def _draw_each_from(state: rng.RngState) -> dict[str, _Draw]:
    """Each draw starts from the same state, so that no operator is blamed for the one before it."""
    draws = {}
    for operator in random_calls.CALLS:
        rng.restore(state)
        draws[operator] = _draw(operator)
    return draws


def _save_for_one_process(state: rng.RngState, folder: Path) -> None:
    streams = {
        name: stream for name, stream in state.streams.items() if not name.startswith(REGISTERED_PREFIX)
    }
    single = replace(state, rank=0, world_size=1, topology=(), streams=streams, unrepeatable=())
    fileformat.write(single, folder / fileformat.file_name(0), 0)


def _draw_in_new_process(device: str, folder: Path) -> dict[str, _Draw]:
    try:
        process = subprocess.run(
            [sys.executable, "-m", __name__, device, folder],
            env=ranks.environment_without_launch(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
        failure = f"ended with status {process.returncode}: {' '.join(process.stderr.split())[-300:]}"
    except subprocess.TimeoutExpired:
        failure = f"did not end in {_TIMEOUT_SECONDS} s"
    if not (folder / _DRAWS_FILE).exists():
        return dict.fromkeys(random_calls.CALLS, _Draw(None, f"a second process on {device} {failure}"))
    return {name: _Draw(*draw) for name, draw in json.loads((folder / _DRAWS_FILE).read_text()).items()}


def _resume(device: str, folder: Path) -> None:
    with places.made_current(device):
        rng.load(folder)
        draws = _draw_each_from(rng.capture())
    (folder / _DRAWS_FILE).write_text(json.dumps(draws))


if __name__ == "__main__":
    _resume(sys.argv[1], Path(sys.argv[2]))

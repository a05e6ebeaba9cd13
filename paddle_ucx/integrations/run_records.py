"""`.ucx-run` in an output folder: what the earlier starts of a command under `paddle-ucx run` did there."""

import sys
import traceback
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

from paddle_ucx import storage
from paddle_ucx._util import jsontext
from paddle_ucx.checkpoint import history
from paddle_ucx.errors import CheckpointError
from paddle_ucx.storage.records import RecordFormat

FOLDER = ".ucx-run"
_IF_DAMAGED = "Delete it, and take any resume_from_checkpoint that has been used out of the arguments"
_START = RecordFormat("paddle-ucx-start", 1, 10_000_000, CheckpointError, _IF_DAMAGED)
_CALLS = RecordFormat("paddle-ucx-calls", 1, 10_000_000, CheckpointError, _IF_DAMAGED)


class StartRecord(NamedTuple):
    """What the last start that came as far as training was asked to do."""

    checkpoint: str | None  # the `resume_from_checkpoint` of `train`, if that was a path
    real_path: str | None  # of the same
    in_arguments: bool  # whether the training arguments named it too
    ignored: list[str]  # the `ignore_*` arguments that were set
    settings: dict[str, str]  # those that tell one experiment from another
    # A new request to go back, or to ignore something, stands until a checkpoint is added to those before it.
    before: Sequence[str] = ()
    goes_back: bool = False  # to `checkpoint`
    ignoring: Sequence[str] = ()  # those of `ignored` that it asks for

    @classmethod
    def read(cls, folder: Path) -> "StartRecord | None":
        path = folder / FOLDER / "start.json"
        try:
            return cls(**_START.read(path)) if storage.exists(path) else None
        except TypeError:
            raise _START.malformed(path) from None

    def write(self, folder: Path) -> None:
        _START.write(folder / FOLDER / "start.json", self._asdict())

    def names_same_checkpoint(self, other: "StartRecord") -> bool:
        """A link may lead elsewhere by now, or the folder may be mounted elsewhere."""
        is_same = self.checkpoint == other.checkpoint or self.real_path == other.real_path
        return is_same and self.in_arguments == other.in_arguments


def claim(output_dir: Path) -> bool:
    """Whether the folder was empty when a command first came to it. Every rank may call it, at any time."""
    names = storage.names_in(output_dir) if storage.exists(output_dir) else []
    if not names:
        storage.make_folder(output_dir / FOLDER)
    return not names or FOLDER in names


def finished(folder: Path) -> list[history.Entry]:
    """Its checkpoints whose saves have ended, with the one to continue from first."""
    entries = history.entries(folder) if storage.exists(folder) else []
    return [entry for entry in entries if not entry.is_unfinished]


def folder_of_call(output_dir: Path, number: int) -> Path:
    """Each call of `train` has its own, so that a restart can repeat what the script does between them."""
    return output_dir if number == 1 else output_dir / f"train-{number}"


def call_site() -> str:
    """Tells this line, and the calls that have led to it, from any other of an unchanged script."""
    stack = [[frame.f_code.co_code.hex(), line] for frame, line in traceback.walk_stack(None)]
    return jsontext.checksum({"stack": stack})[:16]


class TrainCalls:
    """Numbers the calls of `train` on each output folder, through all processes of one start of a command.

    A call is known by its script's arguments, and by its site or else its order in its process. So one that
    a shell or launch tries again keeps its number, and so does one whose predecessor is skipped.
    """

    def __init__(self, start_id: str) -> None:
        self.start_id, self._script = start_id, jsontext.checksum({"argv": sys.argv})[:16]
        self._returned = defaultdict[Path, list[str]](list)  # the sites of this process's calls

    def earlier_folders(self, output_dir: Path, site: str = "") -> list[Path]:
        """Those of the calls before the next one, with the last first."""
        (numbers, returned), keys = self._read(output_dir), self._keys(output_dir, site)
        taken = {numbers[other] for other in returned if other not in keys}
        lowest = max([len(self._returned[storage.real_path(output_dir)]) + 1, *taken])
        known = [numbers[key] for key in keys if key in numbers]
        number = next(number for number in chain(known, count(lowest)) if number not in taken)
        return [folder_of_call(output_dir, earlier) for earlier in range(number - 1, 0, -1)]

    def write(self, output_dir: Path, site: str, number: int, has_returned: bool) -> None:
        """On rank 0."""
        (numbers, returned), keys = self._read(output_dir), self._keys(output_dir, site)
        state = {
            "start_id": self.start_id,
            "numbers": numbers | dict.fromkeys(keys, number),
            "returned": sorted({*returned, keys[-1]}) if has_returned else returned,
        }
        _CALLS.write(output_dir / FOLDER / "calls.json", state)

    def note_return(self, output_dir: Path, site: str) -> None:
        """On every rank."""
        self._returned[storage.real_path(output_dir)].append(site)

    def _keys(self, output_dir: Path, site: str) -> tuple[str, str]:
        sites = self._returned[storage.real_path(output_dir)]
        return f"{self._script}.{site}.{sites.count(site)}", f"{self._script}.{len(sites)}"

    def _read(self, output_dir: Path) -> tuple[dict[str, int], list[str]]:
        """The number of each call that has ever begun, and the calls that have returned in this start."""
        if not storage.exists(path := output_dir / FOLDER / "calls.json"):
            return {}, []
        state: dict[str, Any] = _CALLS.read(path)
        return state["numbers"], state["returned"] if state["start_id"] == self.start_id else []

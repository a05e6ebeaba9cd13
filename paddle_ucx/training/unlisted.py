"""Whether a checkpoint without a manifest was finished, as far as its files tell."""

import pickletools
import re
from pathlib import Path

from paddle_ucx import jsontext
from paddle_ucx.checkpoint import audit, manifest
from paddle_ucx.checkpoint.files import COPY_AGAIN, OpenFile
from paddle_ucx.checkpoint.header import read_header
from paddle_ucx.checkpoint.index import Part, misses_master_weights, open_part
from paddle_ucx.checkpoint.locate import UnmergeableError, locate, names_in, parts_among
from paddle_ucx.errors import CheckpointError
from paddle_ucx.rng import fileformat, stock
from paddle_ucx.training import schedule, statefile

TRAINER_STATES = ("trainer_state.json", "trainer_state.bin")

_ARGUMENTS = "training_args.bin"
_PICKLED = re.compile(
    r".*\.(pdparams|pdopt|distcp|metadata)|rng_state.*\.pth|trainer_state\.bin|training_args\.bin"
)
_PICKLED_WEIGHTS = re.compile(r"(?!scheduler\.|scaler\.).*\.pdparams|model_state/.*\.distcp")
_PICKLED_OPTIMIZER = re.compile(r".*\.pdopt|optimizer_state/.*\.distcp")


def require_finished(folder: Path) -> None:
    parts, files = parts_among(names_in(folder)), list(audit.files_in(folder))
    opened = {part: _open(folder, part) for part in parts}
    for name in filter(_PICKLED.fullmatch, files):
        _require_pickle_end(folder / name)
    if not set(parts) - {"optimizer"} and not any(map(_PICKLED_WEIGHTS.fullmatch, files)):
        raise _lacks(folder, "weights")
    if statefile.file_name(0) in files:
        state = statefile.FORMAT.read(folder / statefile.file_name(0))
        _require(folder, files, [fileformat.file_name(rank) for rank in range(state["world_size"])])
        if state["optimizer"] and "optimizer" not in parts:
            raise _lacks(folder, "optimizer state")
        return
    _require_trainer_state(folder, files)
    flags = _flags_in(folder / _ARGUMENTS) if _ARGUMENTS in files else {}
    if flags.get("save_rng_states", True):
        _require_rng(folder, files)
    if not flags.get("ignore_save_lr_and_optim", False):
        # The stock trainers write the schedule last.
        _require(folder, files, [schedule.SCHEDULER_FILE])
        if "optimizer" not in parts and not any(map(_PICKLED_OPTIMIZER.fullmatch, files)):
            raise _lacks(folder, "optimizer state")
        if misses_master_weights(list(filter(None, opened.values()))):
            raise _lacks(folder, "master weights, though its index announces them")


def _open(folder: Path, part: str) -> Part | None:
    try:
        return open_part(locate(folder, part))
    except UnmergeableError:
        for file in locate(folder, part).files:
            read_header(file)
        return None


def _require_trainer_state(folder: Path, files: list[str]) -> None:
    if not any(name in files for name in TRAINER_STATES):
        raise _lacks(folder, "trainer state")
    if TRAINER_STATES[0] in files:
        path = folder / TRAINER_STATES[0]
        try:
            jsontext.parse_object(jsontext.as_utf8(manifest.read_small_file(path, None)), infinite=True)
        except ValueError as error:
            raise CheckpointError(path, f"the file {error}", COPY_AGAIN) from None


def _require_rng(folder: Path, files: list[str]) -> None:
    theirs = sorted(filter(stock.NAME_PATTERN.fullmatch, files))
    if not theirs:
        raise _lacks(folder, "RNG state")
    first = stock.read(folder / theirs[0])
    if len(first.by_rank) < first.world_size:
        ranks = range(min(first.world_size, len(files) + 1))
        _require(folder, files, [f"rng_state_{rank}.pth" for rank in ranks])


def _require_pickle_end(path: Path) -> None:
    with OpenFile(path) as file:
        size = file.fingerprint.size
        if not size or file.read(size - 1, 1) != b".":
            raise CheckpointError(path, "the file is truncated", COPY_AGAIN)


def _flags_in(path: Path) -> dict[str, bool]:
    """The booleans among the pickled training arguments, read from the opcodes without running any."""
    flags, name = {}, None
    try:
        for opcode, argument, _ in pickletools.genops(manifest.read_small_file(path, None)):
            if opcode.name in ("NEWTRUE", "NEWFALSE") and isinstance(name, str):
                flags[name] = opcode.name == "NEWTRUE"
            if opcode.name not in ("MEMOIZE", "BINPUT", "LONG_BINPUT", "FRAME"):
                name = argument
    except ValueError:
        raise CheckpointError(path, "the file is damaged", COPY_AGAIN) from None
    return flags


def _require(folder: Path, files: list[str], needed: list[str]) -> None:
    if absent := sorted(set(needed) - set(files)):
        raise CheckpointError(folder / absent[0], "the file is missing", COPY_AGAIN)


def _lacks(folder: Path, what: str) -> CheckpointError:
    return CheckpointError(folder, f"it has no {what}, so its save did not finish", COPY_AGAIN)

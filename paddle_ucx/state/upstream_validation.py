"""Whether a checkpoint without a manifest was finished, as far as its files tell."""

import re
from collections import Counter
from pathlib import Path

from paddle_ucx import storage
from paddle_ucx._util import jsontext, pickles, rng_pickles
from paddle_ucx._util.jsontext import Json
from paddle_ucx.checkpoint import audit, filenames, manifest
from paddle_ucx.checkpoint.filenames import TRAINER_STATES, TRAINING_ARGUMENTS
from paddle_ucx.checkpoint.formats.detect import locate
from paddle_ucx.checkpoint.formats.dispatch import read_part
from paddle_ucx.checkpoint.formats.headers import read_header
from paddle_ucx.checkpoint.formats.part_names import index_name, parts_among
from paddle_ucx.checkpoint.formats.unified import misses_master_weights
from paddle_ucx.checkpoint.io.files import OpenFile
from paddle_ucx.checkpoint.metadata import CheckpointMetadata
from paddle_ucx.errors import CheckpointError, OptimizerGoneError, RngError, UnmergeableError
from paddle_ucx.storage.failures import COPY_AGAIN

_PICKLED = re.compile(
    r".*\.(pdparams|pdopt|distcp|metadata)|rng_state.*\.pth|trainer_state\.bin|training_args\.bin"
)
# Under optim_shard_num, each rank splits its optimizer file into that many pieces.
_PIECE = re.compile(r"((optimizer|master_weights)\..*safetensors)_shard_\d+")
_WITHOUT_MASTER_WEIGHTS = {"remove_master_weight", "skip_save_model_weight"}


def require_finished(folder: Path, weights_only: bool = False, needs_rng: bool = True) -> None:
    files = [
        name
        for name in audit.files_in(folder)
        if not (weights_only and _is_optimizer_file(name))
        if needs_rng or not rng_pickles.NAME_PATTERN.fullmatch(name)
    ]
    pieces = [name for name in files if _PIECE.fullmatch(name)]
    parts = set(parts_among([name for name in storage.names_in(folder) if name in files]))
    for name in filter(_PICKLED.fullmatch, files):
        _require_pickle_end(folder / name)
    _require_flex_files(folder, files)
    if not any(filenames.has_tensors(name) and not _is_optimizer_file(name) for name in files):
        raise _lacks(folder, "weights")
    opened = [_open(folder, part) for part in sorted(parts - {"optimizer"})]
    if weights_only:
        return
    _require_trainer_state(folder, files)
    options, strings = (
        _arguments_in(folder / TRAINING_ARGUMENTS) if TRAINING_ARGUMENTS in files else ({}, set())
    )
    if needs_rng and options.get("save_rng_states", True):
        _require_rng(folder, files)
    if options.get("ignore_save_lr_and_optim", False):
        return
    # The trainers write the schedule last.
    _require(folder, files, [filenames.SCHEDULER])
    if not any(_is_optimizer_file(name) and not name.endswith(".json") for name in files):
        raise OptimizerGoneError.of(folder, "it has no optimizer files")
    if pieces:
        _require_pieces(folder, pieces)
    elif "optimizer" in parts:
        opened.append(_open(folder, "optimizer"))
    if misses_master_weights(list(filter(None, opened))) and not strings & _WITHOUT_MASTER_WEIGHTS:
        raise _lacks(folder, "master weights, though its index announces them")


def _is_optimizer_file(name: str) -> bool:
    """Master weights do not count, since they can replace the model's weights."""
    return name.startswith("optimizer") and filenames.is_optimizer_state(name)


def _require_pieces(folder: Path, pieces: list[str]) -> None:
    expected = _json_in(folder / index_name("optimizer")).get("optim_shard_num")
    for name, count in Counter(name.rpartition("_shard_")[0] for name in pieces).items():
        if count != expected:
            raise _lacks(folder, f"{expected} pieces of {name!r}")
    for name in pieces:
        read_header(folder / name)


def _require_flex_files(folder: Path, files: list[str]) -> None:
    """Each folder of a flex_checkpoint has metadata, which names its data files."""
    for inner in {name.rpartition("/")[0] for name in files if name.endswith((".distcp", ".metadata"))}:
        prefix = f"{inner}/" if inner else ""
        metadata = [name for name in files if re.fullmatch(rf"{re.escape(prefix)}\d+\.metadata", name)]
        if not metadata and inner != "ema_state":
            raise _lacks(folder / inner, "metadata")
        for name in metadata:
            named = re.findall(
                rb"\d+_\d+\.(?:distcp|safetensors)", manifest.read_small_file(folder / name, None, 1 << 32)
            )
            _require(folder, files, [prefix + data.decode() for data in set(named)])


def _open(folder: Path, part: str) -> CheckpointMetadata | None:
    # Other weights in a second format make it no less finished. A resume from it refuses them.
    location = locate(folder, part, [name for name in storage.names_in(folder) if ".safetensors" in name])
    try:
        return read_part(location)
    except UnmergeableError:
        for file in location.files:
            read_header(file)
        return None


def _require_trainer_state(folder: Path, files: list[str]) -> None:
    if not any(name in files for name in TRAINER_STATES):
        raise _lacks(folder, "trainer state")
    if TRAINER_STATES[0] in files:
        _json_in(folder / TRAINER_STATES[0])


def _json_in(path: Path) -> dict[str, Json]:
    try:
        return jsontext.parse_file(manifest.read_small_file(path, None), infinite=True)
    except ValueError as error:
        raise CheckpointError(path, f"the file {error}", COPY_AGAIN) from None


def _require_rng(folder: Path, files: list[str]) -> None:
    names = sorted(filter(rng_pickles.NAME_PATTERN.fullmatch, files))
    if not names:
        raise _lacks(folder, "RNG state")
    raw = manifest.read_small_file(folder / names[0], None, rng_pickles.MAX_BYTES)
    try:
        world_size, by_rank = rng_pickles.parse(names[0], raw)
    except ValueError as error:
        raise RngError(folder / names[0], str(error), f"{COPY_AGAIN}, or pass reseed=SEED") from None
    if len(by_rank) < world_size:
        ranks = range(min(world_size, len(files) + 1))
        _require(folder, files, [f"rng_state_{rank}.pth" for rank in ranks])


def _require_pickle_end(path: Path) -> None:
    with OpenFile(path) as file:
        size = file.fingerprint.size
        if not size or file.read(size - 1, 1) != b".":
            raise CheckpointError(path, "the file is truncated", COPY_AGAIN)


def _arguments_in(path: Path) -> tuple[dict[str, Json], set[str]]:
    """The simple fields of pickled training arguments, and all strings in them."""
    try:
        return pickles.scan(manifest.read_small_file(path, None))
    except ValueError:
        raise CheckpointError(path, "the file is damaged", COPY_AGAIN) from None


def _require(folder: Path, files: list[str], needed: list[str]) -> None:
    if absent := sorted(set(needed) - set(files)):
        raise CheckpointError(folder / absent[0], "the file is missing", COPY_AGAIN)


def _lacks(folder: Path, what: str) -> CheckpointError:
    return CheckpointError(folder, f"it has no {what}, so its save did not finish", COPY_AGAIN)

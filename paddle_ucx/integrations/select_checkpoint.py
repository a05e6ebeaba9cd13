"""Which checkpoint a trainer resumes from, and whether it holds all that the trainer needs."""

import logging
import traceback
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from paddle_ucx import storage
from paddle_ucx.backend import ranks
from paddle_ucx.checkpoint import audit, filenames, history, manifest
from paddle_ucx.checkpoint.formats.part_names import is_part_file
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import CheckpointError, OptimizerGoneError, RngError, UnavailableError
from paddle_ucx.integrations import working_folder
from paddle_ucx.integrations.adapter import CheckpointFormat, TrainerAdapter, TrainingArguments
from paddle_ucx.integrations.output import Output
from paddle_ucx.integrations.single_pass import SinglePass
from paddle_ucx.rng import fileformat, upstream_files
from paddle_ucx.state import discovery, resume_steps, verification
from paddle_ucx.state.checkpoint_reader import CheckpointReader
from paddle_ucx.state.discovery import Location
from paddle_ucx.storage import scratch

_TASK = "choosing a checkpoint"
_log = logging.getLogger("paddle_ucx")


@dataclass(frozen=True)
class Selection:
    """An open checkpoint that has the files which the trainer will ask for."""

    checkpoint: CheckpointReader
    unverified: frozenset[str]  # the files that the trainer may read, and whose checksums are still unchecked
    is_rollback: bool  # whether its run had gone further in the output folder


def find(
    wish: storage.PathLike | bool | None,
    output: Output,
    args: TrainingArguments,
    reseeds: bool,
    single_pass: SinglePass,
    is_stale: bool,
) -> Location | None:
    """A collective call: what the `resume_from_checkpoint` argument of `train` means.

    Args:
        is_stale: What `is_leftover` has said of it.
    """
    coordinator = current_coordinator()
    weights_only = args.ignore_load_lr_and_optim
    if is_stale:
        _log.warning(
            "The checkpoint in the working folder is a killed job's. Continuing from the newest in %s.",
            output.remote_folder,
        )
    elif _differs_by_node(wish, output):
        _log.warning("The nodes' disks show different checkpoints. Continuing from the newest of all.")
    elif not single_pass.is_second_pass:
        kind = "True" if wish is True else "a path" if wish else "None"
        coordinator.require_same(_TASK, "resume_from_checkpoint", kind)
        if not wish:
            return None
        if wish is not True and (location := _find_named(output.locate(wish), output, args, reseeds)):
            return location
    location = single_pass.find_latest(output, weights_only)
    if location is None and wish is True:
        raise UnavailableError(
            output.remote_folder or args.output_dir,
            "it holds no complete checkpoint",
            "To start anew in that case, pass resume_from_checkpoint=ucx.latest(output_dir)",
        )
    return location and (output.gather(location.path, weights_only) or location)


def is_leftover(wish: storage.PathLike | bool | None, output: Output, args: TrainingArguments) -> bool:
    """A collective call: whether a script has searched the working folder, and so means the newest."""
    return bool(output.working) and current_coordinator().reduce(
        _TASK, lambda: is_from_working_folder(wish, args), any
    )


def is_from_working_folder(wish: storage.PathLike | bool | None, args: TrainingArguments) -> bool:
    named = None if isinstance(wish, bool) or not wish else storage.as_path(wish)
    return bool(named and working_folder.is_leftover(named) and not is_in_arguments(named, args))


def _differs_by_node(wish: storage.PathLike | bool | None, output: Output) -> bool:
    """Whether a script has looked at each node's own disk, and some have missed the last saves."""

    def describe() -> tuple[bool, str | None]:
        if isinstance(wish, bool) or not wish:
            return wish is not True, None
        return output.is_in_folder(named := storage.as_path(wish)), named.name

    def compare(by_rank: list[tuple[bool, str | None]]) -> bool:
        return all(is_own for is_own, _ in by_rank) and len({name for _, name in by_rank}) > 1

    return not output.disks.is_shared and current_coordinator().reduce(_TASK, describe, compare)


def _find_named(named: Path, output: Output, args: TrainingArguments, reseeds: bool) -> Location | None:
    """None if the script has only meant the newest checkpoint, and that is another."""
    entries, weights_only = output.siblings(named), args.ignore_load_lr_and_optim

    def is_mistaken(names: list[str]) -> bool:
        return len(set(names)) == 1 and _is_picked_in_error(named, entries, args, reseeds)

    if current_coordinator().reduce(_TASK, lambda: named.name, is_mistaken):
        _log.warning("%s is unfinished or abandoned. Continuing from the last committed checkpoint.", named)
        return None
    path = _newer_copy(named, entries, output, args) or named
    return output.gather(path, weights_only) or resume_steps.find(path)


def _newer_copy(
    named: Path, entries: list[history.Entry], output: Output, args: TrainingArguments
) -> Path | None:
    """A script that picks the newest checkpoint of the disk or of the remote means the newest of both."""
    if not output.has_two_places:
        return None
    coordinator = current_coordinator()

    def sequence_if_newest() -> int | None:
        newest = next((entry for entry in entries if not entry.is_unfinished), None)
        is_picked = newest and newest.folder.name == named.name and not is_in_arguments(named, args)
        return newest.sequence if newest and is_picked else None

    if (sequence := coordinator.run_on_rank0(_TASK, sequence_if_newest)) is None:
        return None
    latest = output.find_latest(args.ignore_load_lr_and_optim, checksums=False)

    def is_as_new() -> bool:
        record = latest and latest.manifest and latest.manifest.commit
        return bool(record and record.sequence >= sequence)

    if not (latest and coordinator.run_on_rank0(_TASK, is_as_new)):
        return None
    if latest.path.name != named.name:
        _log.warning("%s was saved after %s, so the run continues from there.", latest.path, named)
    return latest.path


def select(
    location: Location, output: Output, args: TrainingArguments, adapter: TrainerAdapter, reseeds: bool
) -> Selection:
    """A collective call."""
    checkpoint, continues = resume_steps.open_checkpoint(location), not args.ignore_load_lr_and_optim

    entries = output.siblings(location.path)

    # The RNG's reader checks its own files, and with a seed the library's may be missing.
    names = [
        name
        for name in discovery.needed_files(checkpoint.manifest)
        if not fileformat.NAME_PATTERN.fullmatch(name)
        and not (reseeds and upstream_files.NAME_PATTERN.fullmatch(name))
    ]

    def examine() -> tuple[list[str] | None, bool]:
        """A resume reads all files, so no list of them is sent then."""
        with storage.cached_listings(checkpoint.folder):
            if continues:
                _require_resumable(checkpoint, adapter.state_file)
            readable = _readable_files(checkpoint, names, args, adapter.load_format(args))
        return None if continues else readable, continues and _is_rollback(location.path, entries)

    readable, is_rollback = current_coordinator().run_on_rank0(_TASK, examine)
    unverified = frozenset(names if readable is None else readable) - location.verified
    if continues and checkpoint.manifest and unverified:
        verification.check_on_ranks(checkpoint.manifest, sorted(unverified), False, current_coordinator())
    return Selection(checkpoint, unverified, is_rollback)


def _require_resumable(checkpoint: CheckpointReader, state_file: str) -> None:
    if state_file not in checkpoint.names:
        if storage.exists(checkpoint.folder / state_file):
            raise manifest.not_committed(checkpoint.folder / state_file)
        raise CheckpointError(
            checkpoint.folder / state_file,
            "the trainer's state is missing, so the step is unknown",
            "Use an earlier checkpoint, or set ignore_load_lr_and_optim to start anew from its weights",
        )
    checkpoint.require_optimizer()


def _readable_files(
    checkpoint: CheckpointReader, names: list[str], args: TrainingArguments, load_format: CheckpointFormat
) -> list[str]:
    """Those of `names` that the trainer may read. Raises if it would read a file that the manifest lacks."""
    if not (listed := checkpoint.manifest):
        return []

    def is_read(name: str) -> bool:
        if not args.ignore_load_lr_and_optim:
            return True
        # Master weights and a flex_checkpoint's metadata are read even then.
        is_skipped = name.startswith("optimizer") and not name.endswith(".metadata")
        return filenames.has_tensors(name) and (args.should_load_sharding_stage1_model or not is_skipped)

    present = audit.files_in(checkpoint.folder)
    for name in sorted(present.keys() - listed.files.keys()):
        if is_read(name) and _is_opened(name, listed.files, load_format):
            raise manifest.not_committed(checkpoint.folder / name)
    weights = set(discovery.needed_files(listed, weights_only=True))
    return [name for name in names if name in weights or (name in present and is_read(name))]


def _is_opened(name: str, listed: Collection[str], load_format: CheckpointFormat) -> bool:
    """Whether the trainer would open a file that the manifest lacks. It ignores an exported model."""
    if not filenames.is_tensor_state(name):
        return filenames.is_state(name) and not name.startswith("ucx_")
    if load_format == "flex_checkpoint":
        return name.startswith(("model_state/", "optimizer_state/", "master_weight/"))
    if is_part_file(name):
        return load_format == "unified_checkpoint" and name.endswith(".index.json")
    # A pickle is opened if the manifest has nothing in its role that the trainer would read first.
    read = [other for other in listed if load_format == "unified_checkpoint" or not is_part_file(other)]
    roles = filenames.is_model_state, filenames.is_optimizer_state
    return any(has_role(name) and not any(map(has_role, read)) for has_role in roles)


def _is_rollback(path: Path, entries: list[history.Entry]) -> bool:
    steps = [entry.step for entry in entries if path.name in (entry.folder.name, entry.name)]
    return bool(steps) and any(entry.step > steps[0] and not entry.is_abandoned for entry in entries)


def _is_picked_in_error(
    named: Path, entries: list[history.Entry], args: TrainingArguments, reseeds: bool
) -> bool:
    """The libraries' `get_last_checkpoint` takes the highest number, whatever has become of that save."""
    entry = next((entry for entry in entries if entry.folder.name == named.name), None)
    if entry is None or entry.is_unfinished:
        return entry is not None
    if entry.step < max(other.step for other in entries):
        return False
    if entry.is_abandoned and not _is_deliberate(named, args):
        return True
    if entry.commit or manifest.is_ours(named):
        return False
    try:
        discovery.require_complete(named, weights_only=args.ignore_load_lr_and_optim, needs_rng=not reseeds)
    except (CheckpointError, RngError) as error:
        return not isinstance(error, UnavailableError | OptimizerGoneError)
    return False


def _is_deliberate(named: Path, args: TrainingArguments) -> bool:
    """A person may want the highest checkpoint of an abandoned run, but a script picks it blindly."""
    if is_in_arguments(named, args):
        return True
    # `get_last_checkpoint` returns a plain string, often before `attach`. Only its callers' code shows it.
    if any("get_last_checkpoint" in frame.f_code.co_names for frame, _ in traceback.walk_stack(None)):
        return False
    raise CheckpointError(
        named,
        "it has the highest number, but a rollback has abandoned its run and another has saved since",
        "To continue the run that saved last, pass resume_from_checkpoint=True, or move the abandoned "
        "checkpoints away. To return to this one, set the training arguments' resume_from_checkpoint",
    )


def is_in_arguments(named: Path, args: TrainingArguments) -> bool:
    chosen = args.resume_from_checkpoint
    if not (chosen and isinstance(chosen, str | Path)):
        return False
    first, second = (scratch.origin_of(storage.as_path(path)) for path in (chosen, named))
    return storage.real_path(first) == storage.real_path(second)


def is_scattered_by_library(wish: storage.PathLike | bool | None, output: Output) -> bool:
    """A collective call: whether the library alone has saved it on separate disks, in parts."""
    named = None if isinstance(wish, bool) or not wish else storage.as_path(wish)

    def look() -> Literal["absent", "ours", "whole", "part"]:
        if not (named and output.is_in_folder(named) and storage.exists(named)):
            return "absent"
        if manifest.is_ours(named):
            return "ours"
        try:
            discovery.require_complete(named)
        except (CheckpointError, RngError):
            return "part"
        return "whole" if all(axis == "data" for axis, _ in ranks.topology()) else "part"

    def is_scattered(by_rank: list[Literal["absent", "ours", "whole", "part"]]) -> bool:
        return "ours" not in by_rank and set(by_rank) not in ({"absent"}, {"whole"})

    may_be = not (output.disks.is_shared or output.working)
    return may_be and current_coordinator().reduce(_TASK, look, is_scattered)

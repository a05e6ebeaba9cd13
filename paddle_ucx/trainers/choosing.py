"""Which checkpoint a trainer resumes from, and whether it holds all that the trainer needs."""

import inspect
import logging
import secrets
from collections.abc import Collection
from pathlib import Path
from typing import Any

from paddle_ucx.agreement import on_each, on_first, together
from paddle_ucx.backend import ranks
from paddle_ucx.checkpoint import audit, filenames, history, manifest
from paddle_ucx.checkpoint.files import exists
from paddle_ucx.checkpoint.locate import PathLike, as_path, is_part_file
from paddle_ucx.errors import CheckpointError, OptimizerGoneError, RngError, UnavailableError
from paddle_ucx.rng import fileformat, stock
from paddle_ucx.training import folders, latest
from paddle_ucx.training.latest import Candidate
from paddle_ucx.training.resume import open_together
from paddle_ucx.training.source import Source

_TASK = "choosing a checkpoint"
_log = logging.getLogger("paddle_ucx")


def is_shared(output_dir: str) -> bool:
    """A collective call: whether every rank sees what rank 0 writes there."""
    if ranks.world_size() == 1:
        return True
    folder = as_path(output_dir)

    def make_probe() -> str:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / (name := f".ucx-probe.{secrets.token_hex(4)}")).touch()
        return name

    probe = folder / on_first(_TASK, make_probe)

    def remove_probe(seen: list[bool]) -> bool:
        probe.unlink()
        return all(seen)

    return bool(together(_TASK, lambda: folders.appears(probe), remove_probe))


def choose(wish: PathLike | bool, args: Any, reseeds: bool) -> tuple[Source | None, bool]:
    """A collective call. Also returns whether the checkpoint has been read through."""
    if isinstance(wish, bool):
        if source := _newest(args):
            return source, True
        raise UnavailableError(
            args.output_dir,
            "it holds no whole checkpoint",
            "To start anew in that case, pass resume_from_checkpoint=ucx.latest(output_dir)",
        )
    named = on_each(_TASK, lambda: as_path(wish))

    def judge(names: list[str]) -> bool:
        return len(set(names)) == 1 and _is_picked_in_error(named, args, reseeds)

    if together(_TASK, lambda: named.name, judge):
        _log.warning("%s is unfinished or abandoned. Continuing from the last committed checkpoint.", named)
        return _newest(args), True
    return open_together(named), False


def is_rollback(source: Source, args: Any) -> bool:
    """Whether it is of the output folder, and its run had gone further there."""
    entries = _own_entries(source.folder, args)
    return any(
        entry.step > own.step and not entry.is_abandoned
        for own in entries
        if own.folder.name == source.folder.name
        for entry in entries
    )


def require_resumable(source: Source, state_file: str, args: Any, reseeds: bool) -> None:
    """A collective call."""
    if args.ignore_load_lr_and_optim:
        return

    def examine() -> None:
        if state_file not in source.names:
            if exists(source.folder / state_file):
                raise manifest.not_committed(source.folder / state_file)
            raise CheckpointError(
                source.folder / state_file,
                "the trainer's state is missing, so the step is unknown",
                "Use an earlier checkpoint, or set ignore_load_lr_and_optim to start anew from its weights",
            )
        source.require_optimizer()
        if listing := source.listing:
            audit.check_sizes(listing, _for_a_resume(source, reseeds))

    on_first(_TASK, examine)


def files_to_check(source: Source, args: Any, load_format: str, reseeds: bool) -> set[str]:
    """A collective call: the listed files that the trainer may read. Any other that it would is refused."""
    if not (listing := source.listing):
        return set()

    def is_read(name: str) -> bool:
        if not args.ignore_load_lr_and_optim:
            return True
        # Master weights and a flex_checkpoint's metadata are read even then.
        is_skipped = name.startswith("optimizer") and not name.endswith(".metadata")
        return filenames.has_tensors(name) and (args.should_load_sharding_stage1_model or not is_skipped)

    def examine() -> list[str]:
        present = audit.files_in(source.folder)
        for name in sorted(present.keys() - listing.files.keys()):
            if is_read(name) and _is_opened(name, listing.files, load_format):
                raise manifest.not_committed(source.folder / name)
        needed = set(latest.needed_files(listing, weights_only=True))
        return [
            name
            for name in _for_a_resume(source, reseeds)
            if name in needed or (name in present and is_read(name))
        ]

    return set(on_first(_TASK, examine))


def _is_opened(name: str, listed: Collection[str], load_format: str) -> bool:
    """Whether the trainer would open a file that the manifest does not list. An export it leaves alone."""
    if not filenames.is_tensor_state(name):
        return filenames.is_state(name) and not name.startswith("ucx_")
    if load_format == "flex_checkpoint":
        return name.startswith(("model_state/", "optimizer_state/", "master_weight/"))
    if is_part_file(name):
        return load_format == "unified_checkpoint" and name.endswith(".index.json")
    read = [other for other in listed if load_format == "unified_checkpoint" or not is_part_file(other)]
    roles = filenames.is_model_state, filenames.is_optimizer_state
    return any(has_role(name) and not any(map(has_role, read)) for has_role in roles)


def _for_a_resume(source: Source, reseeds: bool) -> list[str]:
    """The RNG's reader checks its own files."""
    return [
        name
        for name in (audit.essential_files(source.listing) if source.listing else ())
        if not fileformat.NAME_PATTERN.fullmatch(name)
        and not (reseeds and stock.NAME_PATTERN.fullmatch(name))
    ]


def _newest(args: Any) -> Source | None:
    """A collective call, in which the ranks share the reading."""
    parent, weights_only, opened = as_path(args.output_dir), args.ignore_load_lr_and_optim, []

    def listed() -> list[Candidate]:
        return [Candidate(*fields) for fields in on_first(_TASK, lambda: latest.candidates(parent))]

    def check(folder: Path) -> None:
        on_first(_TASK, lambda: latest.require_complete(folder, False, weights_only))
        opened.append(source := open_together(folder))
        source.check_together(latest.needed_files(source.listing, weights_only) if source.listing else ())

    return opened[-1] if latest.search(parent, listed, check) else None


def _is_picked_in_error(named: Path, args: Any, reseeds: bool) -> bool:
    """The libraries' `get_last_checkpoint` takes the highest number, whatever has become of that save."""
    entries = _own_entries(named, args)
    entry = next((entry for entry in entries if entry.folder.name == named.name), None)
    if entry is None or entry.is_unfinished:
        return entry is not None
    if entry.step < max(other.step for other in entries):
        return False
    if entry.is_abandoned and not _is_deliberate(named, args):
        return True
    if manifest.is_ours(named):
        return False
    try:
        latest.require_complete(named, False, args.ignore_load_lr_and_optim)
    except (UnavailableError, OptimizerGoneError):
        return False
    except (CheckpointError, RngError) as error:
        # With a seed, a resume does without the RNG's files.
        return not (reseeds and "rng" in f"{Path(error.subject).name} {error.cause}".lower())
    return False


def _is_deliberate(named: Path, args: Any) -> bool:
    """For the highest checkpoint of an abandoned run, which a person may want, and a script picks blindly."""
    chosen = args.resume_from_checkpoint
    if isinstance(chosen, str | Path) and folders.real(chosen) == folders.real(named):
        return True
    if any("get_last_checkpoint" in caller.frame.f_code.co_names for caller in inspect.stack(0)):
        return False
    raise CheckpointError(
        named,
        "it has the highest number, but a rollback has abandoned its run and another has saved since",
        "To continue the run that saved last, pass resume_from_checkpoint=True, or move the abandoned "
        "checkpoints away. To return to this one, set the training arguments' resume_from_checkpoint",
    )


def _own_entries(folder: Path, args: Any) -> list[history.Entry]:
    """Those of the output folder, if the folder lies in it."""
    is_own = folders.real(folder.parent) == folders.real(args.output_dir) and exists(folder)
    return history.entries(folder.parent) if is_own else []

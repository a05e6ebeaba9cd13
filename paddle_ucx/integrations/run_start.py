"""Where a call of `train` starts under `paddle-ucx run`: as its script says, or where its run has got to."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from paddle_ucx import storage
from paddle_ucx.checkpoint import history
from paddle_ucx.distributed.coordinator import Coordinator
from paddle_ucx.errors import CheckpointError, some_of
from paddle_ucx.integrations import run_records
from paddle_ucx.integrations.adapter import TrainingArguments
from paddle_ucx.integrations.run_records import StartRecord
from paddle_ucx.integrations.select_checkpoint import is_in_arguments
from paddle_ucx.state import discovery

# These say how to start from a checkpoint. At each restart they would throw the run's progress away.
FIRST_START_OPTIONS = ("ignore_load_lr_and_optim", "ignore_data_skip")
_SETTINGS = (
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "warmup_ratio", "weight_decay"),
    *("adam_beta1", "adam_beta2", "max_grad_norm", "seed"),
)
_ANEW = "To start anew, delete its checkpoints or use another output_dir"
_log = logging.getLogger("paddle_ucx")

Wish = storage.PathLike | bool | None  # the `resume_from_checkpoint` of `train`


class Start(NamedTuple):
    """Rank 0's decision."""

    checkpoint: str | bool | None  # True for the newest complete one of the call's folder
    ignoring: Sequence[str]  # the `FIRST_START_OPTIONS` that hold


def decide(
    wish: Wish, args: TrainingArguments, folder: Path, earlier: list[Path], local: Path
) -> tuple[Start, StartRecord]:
    """Also the record to write once training begins.

    Args:
        folder: Where this call's checkpoints are.
        local: Where it saves them first, if `folder` is a remote, and otherwise the same.
        earlier: The folders of the script's earlier calls on the same output_dir, with the last first.
    """
    named = None if isinstance(wish, bool) or not wish else storage.as_path(wish)
    if named and local != folder and _is_inside(named, local) and not is_in_arguments(named, args):
        # The script has looked at its disk, whose newest checkpoint may be behind the remote's.
        highest = max(history.entries(local), key=lambda entry: entry.step, default=None)
        picks = [entry.folder.name for entry in (highest, *run_records.finished(local)[:1]) if entry]
        named = None if named.name in picks and run_records.finished(folder) else named
    record, saved = StartRecord.read(folder), run_records.finished(folder)
    request, present = _request(named, args), sorted(map(_identity, saved))
    if not saved:
        if record:
            _log.warning("An earlier start has left no checkpoint in %s, so this one begins anew.", folder)
        return Start(_first_checkpoint(wish, named, folder, earlier), request.ignored), request
    if args.overwrite_output_dir:
        _require_same_experiment(folder, request, record)
    is_known = record is not None and record.names_same_checkpoint(request)
    if named and not is_known and (request.in_arguments or not _is_picked(named, folder, saved, earlier)):
        if not (_is_inside(named, folder) or _is_inside(named, local)):
            raise CheckpointError(
                folder,
                f"it holds {saved[0].name} of a run that is not known to have started from {named}",
                f"To continue that run, take resume_from_checkpoint out of the arguments. {_ANEW}",
            )
        request = request._replace(before=present, goes_back=True, ignoring=request.ignored)
    elif record:
        request = _after(record, request, present)
    if request.goes_back or request.ignoring:
        _log.warning(
            "Starting from %s%s, as the arguments now ask. The next save abandons any later checkpoint, "
            "and restarts continue from that save.",
            named if request.goes_back else saved[0].folder,
            "".join(f" with {option}" for option in request.ignoring),
        )
    return Start(request.checkpoint if request.goes_back else True, request.ignoring), request


def _after(record: StartRecord, request: StartRecord, present: list[str]) -> StartRecord:
    """What is left of the last start's request, with the options that have been added since."""
    has_saved = not set(present) <= set(record.before)
    goes_back = record.goes_back and not has_saved and record.names_same_checkpoint(request)
    ignoring = [
        option
        for option in request.ignored
        if option not in record.ignored or (option in record.ignoring and not has_saved)
    ]
    before = present if goes_back or ignoring else record.before
    return request._replace(before=before, goes_back=goes_back, ignoring=ignoring)


def newest_of_library(folder: Path, record: StartRecord, state_file: str) -> Path:
    """For the modes in which the library saves by itself, with no manifest and no order but the steps."""
    saved = run_records.finished(folder)
    since = [entry for entry in saved if _identity(entry) not in record.before] or saved
    for entry in since:
        if storage.exists(entry.folder / state_file):
            return entry.folder
    names = some_of([entry.name for entry in since])
    raise CheckpointError(folder, f"none of its checkpoints {names} has {state_file}", _ANEW)


def _request(named: Path | None, args: TrainingArguments) -> StartRecord:
    real = named and storage.real_path(named)
    return StartRecord(
        os.fspath(named) if named else None,
        os.fspath(real) if real else None,
        bool(named and is_in_arguments(named, args)),
        [option for option in FIRST_START_OPTIONS if getattr(args, option)],
        {name: str(getattr(getattr(args, name), "value", getattr(args, name))) for name in _SETTINGS},
    )


def _first_checkpoint(wish: Wish, named: Path | None, folder: Path, earlier: list[Path]) -> str | None:
    if named is None:
        if not storage.exists(run_records.folder_of_call(folder, 2)):
            # It raises for a run whose checkpoints have other names.
            discovery.find_latest(folder, Coordinator.local(), checksums=False, on_skip=lambda *_: None)
        newest = (entry.folder for other in earlier if wish for entry in run_records.finished(other))
        return next(map(os.fspath, newest), None)
    if earlier and _is_inside(named, earlier[-1]):
        # The script expects every call's checkpoints in output_dir itself.
        named = next(filter(storage.exists, (other / named.name for other in earlier)), named)
    return os.fspath(named)


def _is_picked(named: Path, folder: Path, saved: list[history.Entry], earlier: list[Path]) -> bool:
    """Whether the script may only have looked for the newest checkpoint, which is another at each start."""
    if any(_is_inside(named, other) for other in earlier):
        return True
    highest = max(history.entries(folder), key=lambda entry: entry.step)
    return _is_inside(named, folder) and named.name in (highest.folder.name, saved[0].folder.name)


def _require_same_experiment(folder: Path, request: StartRecord, record: StartRecord | None) -> None:
    """With overwrite_output_dir, a restart looks just like a new experiment in the same folder."""
    if record is None:
        cause = "it holds checkpoints that were not saved under paddle-ucx run"
    elif changed := [
        name for name in request.settings if request.settings[name] != record.settings.get(name)
    ]:
        cause = f"it holds the checkpoints of a run with another {some_of(changed)}"
    else:
        return
    remedy = f"To continue that run, turn overwrite_output_dir off. {_ANEW}"
    raise CheckpointError(folder, f"overwrite_output_dir is on, and {cause}", remedy)


def _identity(entry: history.Entry) -> str:
    return f"{entry.name} {entry.identity}"


def _is_inside(checkpoint: Path, folder: Path) -> bool:
    return storage.real_path(checkpoint.absolute().parent) == storage.real_path(folder)

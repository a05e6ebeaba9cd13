"""The local folder in which a library works when it cannot write to its `output_dir` itself."""

import atexit
import json
import logging
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from paddle_ucx import storage
from paddle_ucx.checkpoint import filenames, history, manifest
from paddle_ucx.errors import CheckpointError
from paddle_ucx.integrations.adapter import TrainingArguments
from paddle_ucx.state import in_flight
from paddle_ucx.storage import lookup, scratch
from paddle_ucx.storage.names import MANIFEST, STEP_FOLDER, UNFINISHED
from paddle_ucx.storage.operations import link_or_copy
from paddle_ucx.storage.registry import is_local

_FOLDER_OPTIONS = "output_dir", "output_signal_dir", "logging_dir"
_EXPORTED = re.compile(r"hf_checkpoint-\d+/")  # by PaddleFormers' save_hf_steps
_MAX_LOG_BYTES = 256 << 20
_log = logging.getLogger("paddle_ucx")


class _File(NamedTuple):
    """A local file that is meant for the origin."""

    path: Path
    name: str  # below the origin
    status: storage.Status


@dataclass
class _Journal:
    """What a host's processes know of their working folder. It lasts while any of them runs."""

    settled: dict[str, str] = field(default_factory=dict)  # by path, the status that needs no copy
    copied: dict[str, str] = field(default_factory=dict)  # by path, the name at the origin
    output_dirs: list[str] = field(default_factory=list)  # where trainers save their checkpoints

    def is_settled(self, file: _File) -> bool:
        return self.settled.get(str(file.path)) == ascii(file.status)

    def settle(self, file: _File) -> None:
        self.settled[str(file.path)] = ascii(file.status)


class WorkingFolder:
    """It stands for a URL or a mount. A `Remote` takes its checkpoints there, and `sync` the rest.

    No method is collective, and any process may call them.
    """

    def __init__(self, origin: Path) -> None:
        self.origin, self.path = origin, scratch.working_folder(origin)
        self.is_training = False
        self._process = os.getpid()
        self._misread = scratch.MisreadUrl(origin) if storage.is_url(origin) else None
        self._users = scratch.Users(self.path)
        with self._journal() as journal:
            if self._users.join():  # what an earlier job has left is not this one's
                vars(journal).update(vars(_Journal()))
                for file in _files(self.path, []):
                    journal.settle(file)
            for file in _files(self._misread.link, []) if self._misread else ():
                other = None if str(file.path) in journal.settled else storage.status(origin / file.name)
                if other and other.modified_ns > file.status.modified_ns:
                    journal.settle(file)
        atexit.register(self._sync_at_exit)

    def options(self, args: TrainingArguments) -> dict[str, str]:
        """The training arguments that name `origin` or a folder in it, as they name this one."""
        paths = {name: storage.as_path(getattr(args, name) or ".").absolute() for name in _FOLDER_OPTIONS}
        return {
            name: os.fspath(self.path.joinpath(*path.parts[len(self.origin.parts) :]))
            for name, path in paths.items()
            if getattr(args, name) and path.is_relative_to(self.origin)
        }

    def note_output_dir(self, folder: Path) -> None:
        """A trainer is about to save there, and uploads its checkpoints itself."""
        with self._journal() as journal:
            journal.output_dirs = sorted({*journal.output_dirs, str(folder)})

    def fetch_logs(self) -> None:
        """Get the origin's own small files, to which this job may append. `sync` would replace them."""
        with self._journal() as journal:
            own = {file.name for file in self._files(journal) if not journal.is_settled(file)}
            own.update(journal.copied.values())
            for name in storage.names_in(self.origin) if storage.is_folder(self.origin) else ():
                if name.startswith((".", "ucx_")) or filenames.has_tensors(name) or name in own:
                    continue
                status = None if STEP_FOLDER.fullmatch(name) else storage.status(self.origin / name)
                if status and status.kind == "file" and status.size <= _MAX_LOG_BYTES:
                    storage.put(path := self.path / name, storage.read_bytes(self.origin / name))
                    journal.settle(_File(path, name, storage.status(path) or status))

    def sync(self, step: int | None = None, below: Path | None = None) -> None:
        """Copy the logs, metrics and other files that have changed.

        Args:
            step: During training, the last one whose save is over. Callbacks may be preparing a later one.
            below: The only folder of the origin that matters now.
        """
        with self._journal() as journal:
            # Of two with one name the later one stays, and a manifest follows its files.
            files = sorted(self._files(journal, step), key=lambda file: file.status.modified_ns)
            for file in files:
                target = self.origin / file.name
                if not journal.is_settled(file) and target.is_relative_to(below or self.origin):
                    _replace(file.path, target)
                    journal.settle(file)
                    journal.copied[str(file.path)] = file.name
            for path, name in list(journal.copied.items()):
                if _EXPORTED.match(name) and not storage.exists(Path(path)):  # the library has rotated it
                    storage.delete(self.origin / name)
                    del journal.copied[path]

    def sync_or_warn(self, step: int) -> None:
        """While others may be writing those files."""
        try:
            self.sync(step)
        except (CheckpointError, OSError) as error:
            _log.warning("Some files of %s are not copied to %s yet. %s", self.path, self.origin, error)

    def supersede_model(self, folder: Path, is_copied: bool) -> None:
        """The origin's `folder` is getting a newer model, which no local file may overwrite or pass for."""
        with self._journal() as journal:
            for file in list(self._files(journal)):
                if (self.origin / file.name).is_relative_to(folder):
                    name = (self.origin / file.name).relative_to(folder).as_posix()
                    if is_copied and filenames.role_of(name) and journal.is_settled(file):
                        storage.delete(file.path)
                    elif not is_copied and (filenames.role_of(name) or filenames.is_model_config(name)):
                        journal.settle(file)

    def _files(self, journal: _Journal, step: int | None = None) -> Iterator[_File]:
        yield from _files(self.path, [self.path, *map(Path, journal.output_dirs)], step)
        yield from _files(self._misread.link, []) if self._misread else ()

    @contextmanager
    def _journal(self) -> Iterator[_Journal]:
        with self._users.taking_turns():
            path = self.path.with_suffix(".json")
            journal = _Journal(**json.loads(storage.read_bytes(path))) if storage.exists(path) else _Journal()
            before = asdict(journal)
            try:
                yield journal
            finally:
                if asdict(journal) != before:
                    storage.put(path, json.dumps(asdict(journal)).encode())

    def _sync_at_exit(self) -> None:
        """Each process does, since it may be the last to write."""
        if os.getpid() != self._process or not storage.exists(self.path):
            return
        try:
            self.sync()
            with self._journal() as journal:
                if self._users.leave():
                    self._delete_copied(journal)
        except (CheckpointError, OSError, RuntimeError) as error:
            _log.error("Some files of %s could not be copied to %s. %s", self.path, self.origin, error)
            in_flight.fail_at_exit()

    def _delete_copied(self, journal: _Journal) -> None:
        """Weights are large, and nothing belongs in the current directory."""
        for file in list(self._files(journal)):
            is_unwanted = filenames.has_tensors(file.name) or not file.path.is_relative_to(self.path)
            if is_unwanted and str(file.path) in journal.copied and journal.is_settled(file):
                storage.delete(file.path)
        if self._misread:
            self._misread.remove_empty_folders()


_folders: dict[Path, WorkingFolder] = {}


def for_origin(origin: Path) -> WorkingFolder:
    path = scratch.working_folder(origin)
    return _folders.get(path) or _folders.setdefault(path, WorkingFolder(origin))


def around(path: Path) -> WorkingFolder | None:
    """The working folder that the path lies in, if any."""
    return next((folder for folder in _folders.values() if path.is_relative_to(folder.path)), None)


def standing_for(path: Path) -> list[WorkingFolder]:
    """Those in whose origin it lies."""
    return [folder for folder in _folders.values() if path.is_relative_to(folder.origin)]


def is_of_trainer(checkpoint: Path) -> bool:
    """A script may give the same kind of name to a model that it exports."""
    is_marked = any(storage.exists(checkpoint / name) for name in (UNFINISHED, manifest.TRAINER_MARK))
    return is_marked or manifest.is_node_local(lookup.manifest_head(checkpoint))


def is_leftover(path: Path) -> bool:
    """Whether a search of a working folder would find it. Its job was killed, maybe many saves ago."""
    if not (around(path) and STEP_FOLDER.fullmatch(path.name) and storage.exists(path)):
        return False
    highest = max(history.entries(path.parent), key=lambda entry: entry.step)
    return is_of_trainer(path) or path.name == highest.name


def is_needed(folder: Path) -> bool:
    """Whether a trainer could not save there, or not safely over a checkpoint, as on a bucket's mount."""
    if not is_local(folder):
        return True
    try:
        storage.make_folder(folder)
        can_rename = storage.storage_for(folder).can_rename(folder.absolute() / _probe_name())
    except OSError:
        return False  # a save will report it, if there is one
    return not (can_rename and takes_safetensors(folder))


def takes_safetensors(folder: Path) -> bool:
    """Their writer sets a file's length first, which a mount that streams its writes refuses."""
    import numpy as np
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    if not is_local(folder):
        return False
    storage.make_folder(probe := folder / _probe_name())  # the writer leaves a file when it fails
    try:
        save_file({"probe": np.zeros(1)}, os.fspath(probe / "probe"))
    except (SafetensorError, OSError):
        storage.write_file(probe / "plain", b"1")  # raises for a full disk
        return False
    finally:
        scratch.remove(probe)
    return True


def _probe_name() -> str:
    return f".ucx-probe.{secrets.token_hex(4)}"


def _files(folder: Path, output_dirs: list[Path], step: int | None = None) -> Iterator[_File]:
    """All but the hidden ones, and those of the trainers' saves in `output_dirs`."""
    for name in storage.names_in(folder) if storage.is_folder(folder) else ():
        path, match = folder / name, folder in output_dirs and STEP_FOLDER.fullmatch(name)
        if name.startswith(".") or not (status := storage.status(path)):
            continue
        if status.kind == "file":
            yield _File(path, name, status)
        elif not (match and step is not None and int(match[1]) > step):
            files = _added_to(path) if match and is_of_trainer(path) else _files(path, output_dirs, step)
            yield from (file._replace(name=f"{name}/{file.name}") for file in files)


def _added_to(checkpoint: Path) -> list[_File]:
    """The files that a script has put there since the commit."""
    try:
        listed = manifest.read(checkpoint)
    except CheckpointError:  # it is unfinished, or a killed job's
        return []
    files = _files(checkpoint, [])
    return [file for file in files if listed and file.name != MANIFEST and file.name not in listed.files]


def _replace(source: Path, target: Path) -> None:
    folder = target.parent
    if filenames.role_of(target.name) and storage.exists(target):
        is_model = storage.files_folder(folder) == folder and not manifest.has_training_state(folder)
        if is_model and not storage.exists(source.with_name(MANIFEST)):
            storage.delete(folder / MANIFEST)  # it is of the model that the script has saved over
    if is_local(target):  # an object is replaced in one step
        storage.delete(target)
    storage.make_folder(folder)
    link_or_copy(source, target)

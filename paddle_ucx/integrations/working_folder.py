"""The local folder in which a library works when it cannot write to its `output_dir` itself."""

import atexit
import logging
import os
import re
import secrets
import threading
from collections.abc import Iterator
from pathlib import Path

from paddle_ucx import storage
from paddle_ucx.checkpoint import filenames
from paddle_ucx.errors import CheckpointError
from paddle_ucx.integrations.adapter import TrainingArguments
from paddle_ucx.storage import scratch
from paddle_ucx.storage.names import STEP_FOLDER
from paddle_ucx.storage.operations import link_or_copy
from paddle_ucx.storage.registry import is_local

_FOLDER_OPTIONS = "output_dir", "output_signal_dir", "logging_dir"
_EXPORTED = re.compile(r"hf_checkpoint-\d+/")  # by PaddleFormers' save_hf_steps
_MAX_LOG_BYTES = 256 << 20
_log = logging.getLogger("paddle_ucx")


class WorkingFolder:
    """It stands for a URL or a mount. A `Remote` takes its checkpoints there, and `sync` the rest."""

    def __init__(self, origin: Path) -> None:
        self.origin, self.path = origin, scratch.working_folder(origin)
        self._directory, self._process = os.getcwd(), os.getpid()
        self._synced = dict(_other_files(self.path))  # what an earlier job has left is not this one's
        self._copied: set[str] = set()
        self._syncs, self._lock = False, threading.Lock()
        atexit.register(self._sync_at_exit)

    def options(self, args: TrainingArguments) -> dict[str, str]:
        """The training arguments that name `origin` or a folder in it, as they name this one."""
        self._syncs = args.local_process_index == 0
        paths = {name: storage.as_path(getattr(args, name) or ".").absolute() for name in _FOLDER_OPTIONS}
        return {
            name: os.fspath(self.path.joinpath(*path.parts[len(self.origin.parts) :]))
            for name, path in paths.items()
            if getattr(args, name) and path.is_relative_to(self.origin)
        }

    def fetch_logs(self) -> None:
        """Get the origin's own small files, to which this job may append. `sync` would replace them."""
        present = dict(_other_files(self.path))
        for name in storage.names_in(self.origin) if storage.is_folder(self.origin) else ():
            if name.startswith(".") or STEP_FOLDER.fullmatch(name) or filenames.has_tensors(name):
                continue
            status = storage.status(self.origin / name)
            is_untouched = present.get(name) == self._synced.get(name) and name not in self._copied
            if status and status.kind == "file" and status.size <= _MAX_LOG_BYTES and is_untouched:
                storage.put(self.path / name, storage.read_bytes(self.origin / name))
                self._synced[name] = storage.status(self.path / name) or status

    def sync(self) -> None:
        """Copy the logs, metrics and other files that have changed. One process on each host does."""
        with self._lock:
            present = dict(_other_files(self.path)) if self._syncs else self._synced
            for name, status in present.items():
                if self._synced.get(name) != status:
                    _replace(self.path / name, self.origin / name)
                    self._synced[name] = status
                    self._copied.add(name)
            for name in filter(_EXPORTED.match, self._copied - present.keys()):  # the library has rotated it
                storage.delete(self.origin / name)
                self._copied.remove(name)

    def sync_or_warn(self) -> None:
        """While others may be writing those files."""
        try:
            self.sync()
        except (CheckpointError, OSError) as error:
            _log.warning("Some files of %s are not copied to %s yet. %s", self.path, self.origin, error)

    def remove_misread_url(self) -> None:
        """A trainer's constructor has made its `output_dir`, whatever that is."""
        if storage.is_url(self.origin) and not scratch.remove_misread_url(self.origin, self._directory):
            _log.warning(
                "Files that were meant for %s lie in the local folder %r. Write them after attach, and to "
                "trainer.args.output_dir.",
                self.origin,
                self.origin.parts[0],
            )

    def _sync_at_exit(self) -> None:
        if os.getpid() != self._process:
            return
        try:
            self.sync()
            for name in filter(filenames.has_tensors, self._copied):  # they are large
                storage.delete(self.path / name)
        except (CheckpointError, OSError, RuntimeError) as error:
            _log.error("Some files of %s could not be copied to %s. %s", self.path, self.origin, error)
        if storage.is_url(self.origin):
            scratch.remove_misread_url(self.origin, self._directory)


_folders: dict[Path, WorkingFolder] = {}


def for_origin(origin: Path) -> WorkingFolder:
    path = scratch.working_folder(origin)
    return _folders.get(path) or _folders.setdefault(path, WorkingFolder(origin))


def around(path: Path) -> WorkingFolder | None:
    """The working folder that the path lies in, if any."""
    return next((folder for folder in _folders.values() if path.is_relative_to(folder.path)), None)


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


def _other_files(folder: Path, prefix: str = "") -> Iterator[tuple[str, storage.Status]]:
    """All but the checkpoints and hidden files."""
    for name in storage.names_in(folder) if storage.is_folder(folder) else ():
        status = (
            None if name.startswith(".") or STEP_FOLDER.fullmatch(name) else storage.status(folder / name)
        )
        if status and status.kind == "folder":
            yield from _other_files(folder / name, f"{prefix}{name}/")
        elif status and status.kind == "file":
            yield prefix + name, status


def _replace(source: Path, target: Path) -> None:
    if is_local(target):  # an object is replaced in one step
        storage.delete(target)
    storage.make_folder(target.parent)
    link_or_copy(source, target)

"""The files of a checkpoint that a library's own code opens, as a local folder."""

import re
import secrets
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from paddle_ucx import nodes, storage
from paddle_ucx._util.workers import run_all
from paddle_ucx.backend import ranks
from paddle_ucx.checkpoint import audit, filenames
from paddle_ucx.checkpoint.formats.part_names import STATE_PART
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.state import remote_upload
from paddle_ucx.state.checkpoint_reader import CheckpointReader
from paddle_ucx.storage import scratch
from paddle_ucx.storage.registry import is_local

_TASK = "downloading a checkpoint"
_OF_ONE_RANK = re.compile(r"(?:rng_state|saved_signal)_(\d+)(?:\.pth)?")
_SHARD_PICKLE = re.compile(r"[^/.]+\.((?:(?:tp|pp|shard|moe)\d+_?)+)\.(?:pdparams|pdopt)")


class LibraryFiles:
    """The checkpoint's own folder if that is local, or else a copy on each host that is filled on demand.

    Making one is a collective call, and so is each method.

    Args:
        gathered: The copy that the nodes have made between them, if the checkpoint is on their disks.
        cleanup: Deletes the copy, once no rank reads it.
    """

    def __init__(
        self, checkpoint: CheckpointReader, name: str, gathered: nodes.WorkingCopy | None, cleanup: ExitStack
    ) -> None:
        self._checkpoint, self._gathered, self.folder = checkpoint, gathered, checkpoint.folder
        self._is_download = not is_local(checkpoint.folder)
        self.is_copy = self._is_download or gathered is not None
        self._fetched: set[str] = set()
        if self._is_download:
            coordinator = current_coordinator()
            token = coordinator.run_on_rank0(_TASK, lambda: secrets.token_hex(8))
            root = coordinator.run(_TASK, lambda: scratch.folder(f"download-{token}"))
            cleanup.callback(scratch.remove, root)
            self.folder = root / name

    def fetch(self, is_wanted: Callable[[str], object], suffixes: Collection[str] | None = None) -> None:
        """Download those files, and the small ones, checking their checksums.

        Args:
            suffixes: Those of the ranks' pickles that this rank reads, or None if it may read any.
        """

        def is_needed(name: str) -> bool:
            if name.startswith("ucx_") or name in self._fetched:  # ours are read from where they are
                return False
            if match := _OF_ONE_RANK.fullmatch(name):
                return int(match[1]) in (ranks.rank(), ranks.world_size())
            if (match := _SHARD_PICKLE.fullmatch(name)) and suffixes is not None and match[1] not in suffixes:
                return False
            return bool(is_wanted(name)) or name.endswith(".json") or not filenames.part_in(name)

        def fetch_needed() -> None:
            folder, listed = self._checkpoint.folder, self._checkpoint.manifest
            names = list(filter(is_needed, listed.files if listed else audit.files_in(folder)))
            download(folder, listed, names, self.folder)
            self._fetched.update(names)

        if self._gathered:
            # Our own readers of the objects and the pending batches are not collective, so they cannot fetch.
            ours = f"{STATE_PART}/", f"ucx_batches_{ranks.rank()}."
            self._gathered.fetch(
                [name for name in self._checkpoint.names if is_needed(name) or name.startswith(ours)]
            )
        elif self._is_download:
            current_coordinator().run(_TASK, fetch_needed)

    def drop_tensors(self) -> None:
        """They may be as large as the disk's free space, which the next save needs."""
        if self._is_download:
            current_coordinator().barrier(_TASK)
            for name in list(filter(filenames.part_in, self._fetched)):
                storage.delete(self.folder / name)
                self._fetched.remove(name)


def download(source: Path, listed: Manifest | None, names: Iterable[str], target: Path) -> None:
    """Several processes may share `target`. Each takes the files that no other has begun."""

    def fetch(name: str) -> None:
        # A file that is gone is missed by whoever needs it: people delete an optimizer's.
        if not storage.exists(target / name) and storage.exists(source / name):
            with suppress(FileExistsError):
                remote_upload.copy_file(source, name, target, listed.files.get(name) if listed else None)

    storage.make_folder(target)
    run_all((partial(fetch, name) for name in names), remote_upload.FILES_AT_ONCE, "ucx-copy")

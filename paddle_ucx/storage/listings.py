"""Answers to many questions about an object store's folders, from one listing of each."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from paddle_ucx._util.workers import run_all
from paddle_ucx.storage.base import Status
from paddle_ucx.storage.names import MANIFEST, STEP_FOLDER
from paddle_ucx.storage.object_files import Start

REQUEST_THREADS = 16

Value = TypeVar("Value")


class Listings:
    """What one thread has seen below some folders.

    Who looks at one `checkpoint-N` of a listed folder looks at all, so they are fetched side by side.
    """

    def __init__(
        self, list_folder: Callable[[Path], dict[str, Status] | None], read_start: Callable[[Path], Start]
    ) -> None:
        """`list_folder` gives None for a folder that does not exist."""
        self.roots: list[Path] = []
        self._list_folder, self._read_start = list_folder, read_start
        self._folders: dict[Path, dict[str, Status] | None] = {}
        self._starts: dict[Path, Start] = {}

    def covers(self, path: Path) -> bool:
        return any(path.parts[: len(root.parts)] == root.parts for root in self.roots)

    def clear(self) -> None:
        self._folders, self._starts = {}, {}

    def statuses(self, folder: Path) -> dict[str, Status] | None:
        if folder not in self._folders:
            above = self._folders.get(folder.parent, {folder.name: None})
            if folder.parent != folder and folder.name not in (above or ()):
                return None
            _fetch(self._folders, self._list_folder, folder, self._steps_beside(folder))
        return self._folders[folder]

    def start_of_manifest(self, path: Path) -> Start:
        if path not in self._starts:
            steps = (
                step
                for step in self._steps_beside(path.parent)
                if MANIFEST in (self._folders.get(step) or ())
            )
            _fetch(self._starts, self._read_start, path, [step / MANIFEST for step in steps])
        return self._starts[path]

    def _steps_beside(self, folder: Path) -> list[Path]:
        names = self._folders.get(folder.parent) if STEP_FOLDER.fullmatch(folder.name) else None
        return [folder.parent / name for name in names or () if STEP_FOLDER.fullmatch(name)]


def _fetch(
    known: dict[Path, Value], fetch: Callable[[Path], Value], wanted: Path, others: list[Path]
) -> None:
    def fetch_ahead(path: Path) -> None:
        with suppress(OSError):  # it is raised when that path's turn has come
            known[path] = fetch(path)

    known[wanted] = fetch(wanted)
    run_all((partial(fetch_ahead, path) for path in others if path not in known), REQUEST_THREADS, "ucx-list")

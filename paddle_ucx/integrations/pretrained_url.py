"""`from_pretrained` of a URL: the library gets a local folder that stands in for it.

That has the configurations and indexes, and an empty file for each one with weights. Our reader is sent on to
the URL. A file is downloaded only if the library's own loader has to read it.
"""

import inspect
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from paddle_ucx import storage
from paddle_ucx.checkpoint import filenames, manifest
from paddle_ucx.checkpoint.formats import detect
from paddle_ucx.errors import ExplainedError
from paddle_ucx.integrations import library_files, working_folder
from paddle_ucx.storage import operations, scratch, urls
from paddle_ucx.storage.base import Status
from paddle_ucx.storage.local import LocalStorage


class _StandIn(LocalStorage):
    """The `Storage` of such a folder, which reads from the URL."""

    def __init__(self, source: Path, folder: Path) -> None:
        super().__init__()
        self.source, self.folder = source, folder
        self.empty: set[str] = set()

    def status(self, path: Path, follow_links: bool = True) -> Status:
        return storage.storage_for(self.source).status(self._at_source(path))

    def list(self, folder: Path) -> Sequence[str]:
        return storage.storage_for(self.source).list(self._at_source(folder))

    def open(self, path: Path) -> Any:
        return operations.open_file(self._at_source(path))

    def _at_source(self, path: Path) -> Path:
        return self.source / path.relative_to(self.folder)


def taking_urls(position: int) -> Callable[..., Any]:
    """A wrapper for a `from_pretrained` whose argument at that position names the folder."""

    def from_pretrained(load: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        name = list(inspect.signature(load).parameters)[position]
        given = arguments[position] if position < len(arguments) else named.get(name)
        if not isinstance(given, str | Path) or not (url := urls.url_of(scratch.origin_of(Path(given)))):
            return load(*arguments, **named)
        if _is_being_saved(Path(given), named.get("subfolder")):
            return load(*arguments, **named)
        url /= named.pop("subfolder", None) or ""
        for working in working_folder.standing_for(url):  # the script may just have saved it
            working.sync(below=url)
        with _standing_in(url) as folder:
            if position < len(arguments):
                return load(*arguments[:position], os.fspath(folder), *arguments[position + 1 :], **named)
            return load(*arguments, **named | {name: os.fspath(folder)})

    return from_pretrained


def _is_being_saved(folder: Path, subfolder: str | None) -> bool:
    """In `on_save` a checkpoint is not uploaded yet, and the URL may have an earlier one of its name."""
    path, working = folder / (subfolder or ""), working_folder.around(folder)
    return bool(working and working.is_training and working_folder.is_of_trainer(path))


def fetch(paths: Iterable[Path] | None, folder: Path) -> None:
    """Before the library's own loader opens these files of a folder, or any. Only a stand-in lacks some."""
    if isinstance(stand_in := storage.storage_for(folder), _StandIn):
        names = stand_in.empty.copy()
        if paths is not None:
            names &= {path.relative_to(stand_in.folder).as_posix() for path in paths}
        listed = manifest.read(stand_in.source)
        storage.unregister(stand_in.folder)
        try:
            for name in names:
                storage.delete(stand_in.folder / name)
            library_files.download(stand_in.source, listed, names, stand_in.folder)
        finally:
            storage.register(stand_in.folder, stand_in)
        stand_in.empty -= names


@contextmanager
def _standing_in(url: Path) -> Iterator[Path]:
    source, folder = detect.find(url), scratch.folder(f"pretrained-{secrets.token_hex(8)}")
    stand_in, names = _StandIn(source, folder), storage.names_in(source)
    stand_in.empty.update(
        name for name in names if filenames.has_tensors(name) and not filenames.is_optimizer_state(name)
    )
    small = [
        name for name in names if name.endswith(".json") and (name in stand_in.empty or "config" in name)
    ]
    stand_in.empty.difference_update(small)
    with ExitStack() as cleanup:
        cleanup.callback(scratch.remove, folder)
        library_files.download(source, manifest.read(source), small, folder)
        for name in stand_in.empty:
            storage.put(folder / name, b"")
        storage.register(folder, stand_in)
        cleanup.callback(storage.unregister, folder)
        try:
            yield folder
        except ExplainedError as error:
            subject, cause = (text.replace(str(folder), str(url)) for text in (error.subject, error.cause))
            raise type(error)(subject, cause, error.remedy).with_traceback(error.__traceback__) from None

"""The `Storage` of a working copy, which shows a file of which only the first bytes are there yet."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path

from paddle_ucx.checkpoint import manifest as manifests
from paddle_ucx.errors import UnavailableError
from paddle_ucx.storage import Status, is_folder, lookup
from paddle_ucx.storage.base import WritableBuffer
from paddle_ucx.storage.local import LocalReader, LocalStorage

HEADS = ".ucx-heads"  # the subfolder that has them


class NotFetchedError(UnavailableError):
    """A read has gone past the head of a file that is still on another node."""


class StorageWithHeads(LocalStorage):
    """A large file has one status before and after it is fetched, so that its header stays valid.

    Attributes:
        sizes: Those of the large files, by name.
        missed: The files that this rank has tried to read too early.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        listed, heads = manifests.read_or_empty(folder).files, folder / HEADS
        names = lookup.files_in(heads) if is_folder(heads) else {}
        self.sizes = {name: listed[name].size for name in names}
        self.missed: set[str] = set()
        self._folder, self._names = folder, {folder / name: name for name in names}
        for subfolder in {path.parent for path in self._names}:
            self.make_folder(subfolder)

    def absent(self, names: Iterable[str]) -> list[str]:
        return sorted(name for name in self.sizes.keys() & names if not self._is_fetched(name))

    def status(self, path: Path, follow_links: bool = True) -> Status:
        name = self._names.get(path)
        return Status("file", self.sizes[name], 0, name) if name else super().status(path, follow_links)

    def list(self, folder: Path) -> Sequence[str]:
        large = {path.name for path in self._names if path.parent == folder}
        return sorted(large.union(super().list(folder)) - {HEADS})

    def open(self, path: Path) -> LocalReader:
        if not (name := self._names.get(path)):
            return LocalReader(path)
        source = path if self._is_fetched(name) else self._folder / HEADS / name
        return _Reader(source, self.status(path), None if source is path else partial(self._miss, name))

    def _is_fetched(self, name: str) -> bool:
        with suppress(FileNotFoundError):
            return super().status(self._folder / name).size == self.sizes[name]
        return False

    def _miss(self, name: str) -> None:
        self.missed.add(name)
        raise NotFetchedError(
            self._folder / name, "it lies on another node, and has not been fetched", "Resume with ucx.resume"
        )


class _Reader(LocalReader):
    """A large file, or its head."""

    def __init__(self, path: Path, status: Status, at_end_of_head: Callable[[], None] | None) -> None:
        super().__init__(path)
        self._status, self._at_end_of_head = status, at_end_of_head

    def status(self) -> Status:
        return self._status

    def read_into(self, buffers: Sequence[WritableBuffer], offset: int) -> int:
        if not (count := super().read_into(buffers, offset)) and self._at_end_of_head:
            self._at_end_of_head()
        return count

    def mapped(self, offset: int, size: int) -> AbstractContextManager[None]:
        return nullcontext()

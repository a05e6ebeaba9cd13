"""The interface to a filesystem or an object store."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

ByteArray: TypeAlias = "NDArray[np.uint8]"
WritableBuffer: TypeAlias = "bytearray | memoryview | ByteArray"
Buffer: TypeAlias = "bytes | WritableBuffer"


class Status(NamedTuple):
    """What lies at a path. A file whose status is the same has not changed."""

    kind: Literal["file", "folder", "link", "other"]
    size: int
    modified_ns: int
    version: int | str  # an inode number or an ETag


class FileReader(Protocol):
    """A file that one thread has opened for ranged reads."""

    def status(self) -> Status: ...

    def read_into(self, buffers: Sequence[WritableBuffer], offset: int) -> int:
        """Fill the buffers in order, perhaps only in part. Returns the count: 0 at the file's end."""

    def mapped(self, offset: int, size: int) -> AbstractContextManager["ByteArray | None"]:
        """The range without a copy, or None if it is not in memory already."""

    def drop_cache(self) -> None:
        """Make the next read come from the storage itself."""

    def close(self) -> None: ...


class FileWriter(Protocol):
    """A new file. Several threads may write disjoint ranges of it, in any order."""

    def write(self, buffers: Sequence[Buffer], offset: int) -> None: ...

    def finish(self) -> None:
        """Make it durable. It may be invisible until then."""

    def close(self) -> None: ...


class Storage(Protocol):
    """A filesystem or an object store.

    A failure is an OSError with the errno that a filesystem would give. The callers retry reads.
    """

    def can_rename(self, folder: Path) -> bool:
        """Whether a folder at this path could be renamed. The caller has claimed the path.

        Only for paths that the operating system understands: their saves use hard links and ACLs too.
        """

    def resolve(self, path: Path) -> Path:
        """The absolute path, without links."""

    def status(self, path: Path, follow_links: bool = True) -> Status: ...

    def list(self, folder: Path) -> Sequence[str]:
        """The names of its files and folders."""

    def open(self, path: Path) -> FileReader: ...

    def create(self, path: Path) -> FileWriter: ...

    def put(self, path: Path, content: bytes) -> None:
        """Write a small file durably. A reader sees the old content or the new, never a part."""

    def put_if(self, path: Path, content: bytes, expected: Status | None) -> bool:
        """As `put`, if the file still has that status, or for None is absent. Returns whether it did."""

    def delete(self, path: Path) -> None:
        """Delete a file, if it is there."""

    def delete_folder(self, folder: Path) -> None:
        """Delete it with its content."""

    def make_folder(self, folder: Path) -> None:
        """With its parents. On an object store a folder exists only while it has a file."""

    def sync(self, path: Path) -> None:
        """Make a file that other code has written durable."""

    def sync_folder(self, folder: Path) -> None:
        """Make the changes to its names durable."""


def skip_bytes(buffers: Sequence[Buffer], count: int) -> list[memoryview]:
    """What is left of the buffers after a call that has moved only `count` bytes."""
    index = 0
    while count >= len(buffers[index]):
        count -= len(buffers[index])
        index += 1
    rest = [memoryview(buffer) for buffer in buffers[index:]]  # type: ignore[arg-type]
    return [rest[0][count:], *rest[1:]]

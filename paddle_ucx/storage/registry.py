"""From what a user gives to a path, and from a path to its `Storage`."""

import os
import re
from pathlib import Path

from paddle_ucx.errors import UnavailableError
from paddle_ucx.storage.base import Storage
from paddle_ucx.storage.local import LocalStorage

PathLike = str | os.PathLike[str]

NO_URL = "URLs are not supported", "Name a folder on a disk, or on a mount of that storage"

# With one slash too, since that is what Path makes of two.
_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+:/")
_LOCAL = LocalStorage()
_registered: dict[Path, Storage] = {}


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and bool(os.fspath(value)) and "\0" not in str(value)


def is_url(path: PathLike) -> bool:
    return bool(_URL.match(os.fsdecode(path)))


def as_path(path: PathLike) -> Path:
    if not is_path(path):
        raise UnavailableError("path", f"{path!r} is not a path", "Give a str or a Path")
    if is_url(path):
        raise UnavailableError(os.fspath(path), *NO_URL)
    return Path(os.path.expanduser(path))


def register(prefix: Path, storage: Storage) -> None:
    """From now on this storage serves the folder `prefix` and all that is in it."""
    _registered[Path(os.path.abspath(prefix))] = storage


def unregister(prefix: Path) -> None:
    del _registered[Path(os.path.abspath(prefix))]


def storage_for(path: Path) -> Storage:
    """The one with the longest matching prefix, or else the operating system's files."""
    if not _registered:
        return _LOCAL
    absolute = Path(os.path.abspath(path))
    prefixes = (absolute, *absolute.parents)
    return next((_registered[prefix] for prefix in prefixes if prefix in _registered), _LOCAL)


def is_local(path: Path) -> bool:
    """Whether the operating system understands the path."""
    return isinstance(storage_for(path), LocalStorage)

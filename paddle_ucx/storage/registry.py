"""From what a user gives to a path, and from a path to its `Storage`."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from paddle_ucx.errors import UnavailableError
from paddle_ucx.storage import mounts, urls
from paddle_ucx.storage.base import Storage
from paddle_ucx.storage.local import LocalStorage

if TYPE_CHECKING:
    from paddle_ucx.storage.object_store import ObjectStore

PathLike = str | os.PathLike[str]

_LOCAL = LocalStorage()
_registered: dict[Path, Storage] = {}
_buckets: dict[tuple[str, str], "ObjectStore"] = {}


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and bool(os.fspath(value)) and "\0" not in str(value)


def as_path(path: PathLike) -> Path:
    """A URL becomes a `Url`. Make a path from text with this, and not with `Path`."""
    if not is_path(path):
        shown = "it" if isinstance(path, str | bytes) and urls.is_url(os.fsdecode(path)) else repr(path)
        raise UnavailableError("path", f"{shown} is not a path", "Give a str or a Path")
    if url := urls.parse(path) if urls.is_url(path) else urls.url_of(Path(path)):
        object_store_for(url)  # raises without the extra
        return url
    return Path(os.path.expanduser(path))


def for_user(path: Path) -> Path | str:
    """What a public call returns: a URL as text, which other libraries take too."""
    return str(url) if (url := urls.url_of(path)) else path


def register(prefix: Path, storage: Storage) -> None:
    """From now on this storage serves the folder `prefix` and all that is in it."""
    _registered[Path(os.path.abspath(prefix))] = storage


def unregister(prefix: Path) -> None:
    del _registered[Path(os.path.abspath(prefix))]


def storage_for(path: Path) -> Storage:
    """A URL's bucket, the one with the longest matching prefix, or else the operating system's files."""
    if store := object_store_for(path):
        return store
    if not _registered:
        return _LOCAL
    absolute = Path(os.path.abspath(path))
    prefixes = (absolute, *absolute.parents)
    return next((_registered[prefix] for prefix in prefixes if prefix in _registered), _LOCAL)


def object_store_for(path: Path) -> "ObjectStore | None":
    """None unless the path is a URL."""
    if (url := urls.url_of(path)) is None:
        return None
    if (url.scheme, url.bucket) not in _buckets:
        if not all(map(find_spec, ["obstore", "botocore"])):
            raise UnavailableError(
                url, "a URL needs obstore and botocore", "Install paddle-ucx with its extra `remote`"
            )
        from paddle_ucx.storage.object_store import ObjectStore

        _buckets.setdefault((url.scheme, url.bucket), ObjectStore(url.scheme, url.bucket))
    return _buckets[url.scheme, url.bucket]


def is_local(path: Path) -> bool:
    """Whether the operating system understands the path."""
    return isinstance(storage_for(path), LocalStorage)


def is_networked(path: Path) -> bool:
    """Whether its bytes come over a network: from a URL, NFS, Lustre or the like, or a bucket's mount."""
    return not is_local(path) or mounts.is_networked(path)

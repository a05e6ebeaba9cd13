"""URLs as paths."""

import os
import re
from pathlib import Path, PosixPath
from typing import Literal

from paddle_ucx.errors import UnavailableError

Service = Literal["s3", "gcs", "azure"]
SERVICES: dict[str, Service] = {
    **dict.fromkeys(["s3", "s3a", "bos"], "s3"),
    **dict.fromkeys(["gs", "gcs"], "gcs"),
    **dict.fromkeys(["az", "abfs", "abfss"], "azure"),
}

# With one slash too, since that is what Path makes of two.
_ANY_URL = re.compile(r"((?:\w+::)*[A-Za-z][\w+.-]+):/+(.*)", re.DOTALL)
_SCHEME = re.compile(rf"({'|'.join(SERVICES)}):/(?!/)")
_BUCKET = re.compile(r"[\w.-]+", re.ASCII)
_AZURE_CONTAINER = re.compile(r"[\w$-]+(@[\w-]+\.(dfs|blob)\.[\w.-]+)?", re.ASCII)


class Url(PosixPath):
    """A path in an object store. Its parts are `s3:`, the bucket and those of the key.

    It is absolute, its bucket is its root, and as text it is the URL.
    """

    def __str__(self) -> str:
        text = super().__str__()
        return f"{match[0]}/{text[match.end() :]}" if (match := _SCHEME.match(text)) else text

    @property
    def scheme(self) -> str:
        return self.parts[0][:-1]

    @property
    def bucket(self) -> str:
        return self.parts[1]

    @property
    def parent(self) -> "Url":
        return self if self.is_absolute() and len(self.parts) == 2 else super().parent

    @property
    def parents(self) -> tuple["Url", ...]:
        return tuple(super().parents)[: -2 if self.is_absolute() else None]

    def is_absolute(self) -> bool:
        """False only for what `relative_to` gives."""
        return bool(_SCHEME.match(super().__str__()))

    def absolute(self) -> "Url":
        return self


def is_url(path: str | os.PathLike[str]) -> bool:
    return bool(_ANY_URL.match(os.fsdecode(path)))


def parse(path: str | os.PathLike[str]) -> Url:
    """Its errors show only the scheme of a URL that may hold credentials."""
    match = _ANY_URL.match(os.fsdecode(path))
    assert match
    scheme, rest = match[1].lower(), match[2]
    bucket, *names = rest.split("/")
    if scheme not in SERVICES:
        raise UnavailableError(
            f"{match[1]}://...",
            "this kind of URL is not supported",
            "Name a folder, or an s3://, gs://, az:// or bos:// URL",
        )
    if not (_AZURE_CONTAINER if SERVICES[scheme] == "azure" else _BUCKET).fullmatch(bucket) or "?" in rest:
        raise UnavailableError(
            f"{scheme}://...",
            "a URL here has a bucket and a key, and no user, password, port or query",
            f"Write {scheme}://bucket/key, and give the credentials and the endpoint in the environment",
        )
    if ".." in (bucket, *names) or bucket == "." or not rest.isprintable():
        raise UnavailableError(
            repr(f"{scheme}://{rest}"), "a key cannot hold '..' or a control character", "Name it in full"
        )
    return Url(f"{scheme}:", bucket, *names)


def url_of(path: Path) -> Url | None:
    """Also of a plain Path that was made from a URL, which must not pass for a local folder `s3:`."""
    if isinstance(path, Url) and path.is_absolute():
        return path
    text = str(path)
    if ":/" not in text:
        return None
    text = text.removeprefix(os.path.join(os.getcwd(), ""))  # as `absolute` leaves it
    return parse(text) if _SCHEME.match(text) else None


def key_of(path: Path) -> str:
    """Empty for the bucket itself."""
    url = url_of(path)
    assert url
    return "/".join(url.parts[2:])

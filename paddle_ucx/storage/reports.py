"""Traces, drawings and reports. On a filesystem the user may name a pipe or a link."""

from pathlib import Path

from paddle_ucx.storage.operations import is_folder, put, read_bytes
from paddle_ucx.storage.registry import PathLike, as_path, is_local


def can_hold_report(path: PathLike) -> bool:
    target = as_path(path)
    return not is_folder(target) and (not is_local(target) or is_folder(target.parent))


def read_report(path: Path, limit: int) -> bytes:
    if not is_local(path):
        return read_bytes(path, limit)
    with path.open("rb") as file:
        return file.read(limit)


def write_report(path: PathLike, text: str) -> None:
    if is_local(target := as_path(path)):
        target.write_text(text, encoding="utf-8")
    else:
        put(target, text.encode())

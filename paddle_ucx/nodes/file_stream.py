"""Bundles of files on one link: the list of each one's names and then its files, in pieces with digests."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from paddle_ucx import storage
from paddle_ucx.backend.links import Link
from paddle_ucx.backend.protocols import Array
from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.io.files import OpenFile, is_inside
from paddle_ucx.errors import CheckpointError

Contents = dict[str, list[str]]  # the names of files, by their bundle's label

# The tags of messages without bytes. That of any other is their digest.
_END_OF_FILE, _END_OF_STREAM = 0, 1


def send(link: Link, folder: Path, labels: Sequence[str], contents: Contents) -> None:
    try:
        for label in labels:
            listing = np.frombuffer(json.dumps(contents[label]).encode(), np.uint8)
            for offset in range(0, len(listing), len(link.buffer)):
                piece = link.buffer[: len(listing) - offset]
                piece[:] = listing[offset : offset + len(piece)]
                link.send(len(piece), _digest(piece))
            link.send(0, _END_OF_FILE)
            for name in contents[label]:
                _send_file(link, folder / name)
    except CheckpointError:
        link.send(0, _END_OF_STREAM)
        raise
    link.send(0, _END_OF_STREAM)


def receive(link: Link, folder: Path, labels: Sequence[str], contents: Contents) -> None:
    """Adds to `contents`. A stream that ends early is no error here, since its sender reports why."""
    pieces = _pieces(link)
    try:
        with suppress(StopIteration):
            for label in labels:
                listing = b""
                while len(piece := next(pieces)):
                    listing += piece.tobytes()
                contents[label] = json.loads(listing)
                for name in contents[label]:
                    if not is_inside(name):
                        raise CheckpointError(
                            name, "it lies outside the checkpoint", "Use another checkpoint"
                        )
                    _receive_file(pieces, folder / name)
    finally:
        for _ in pieces:  # or after a full disk the sender would wait, and then blame the network
            pass


def _send_file(link: Link, path: Path) -> None:
    with OpenFile(path) as file:
        for offset in range(0, size := file.fingerprint.size, len(link.buffer)):
            piece = link.buffer[: size - offset]
            file.read_into([piece], offset, len(piece))
            link.send(len(piece), _digest(piece))
    link.send(0, _END_OF_FILE)


def _receive_file(pieces: Iterator[Array], path: Path) -> None:
    storage.make_folder(path.parent)
    storage.delete(path)
    with closing(storage.create(path)) as file:
        offset = 0
        while len(piece := next(pieces)):
            file.write([piece], offset)
            offset += len(piece)


def _pieces(link: Link) -> Iterator[Array]:
    """An empty one ends a file."""
    while True:
        piece, tag = link.receive()
        if not len(piece) and tag == _END_OF_STREAM:
            return
        if len(piece) and tag != _digest(piece):
            raise ConnectionError("bytes have changed on their way")
        yield piece


def _digest(piece: Array) -> int:
    return int(checksums.digest([piece]), 16) >> 1

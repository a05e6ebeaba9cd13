"""Texts of any size in the store. Their keys are used again, so each piece carries its round's number."""

import struct
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice

from paddle_ucx.backend import wire
from paddle_ucx.backend.store import Store

PIECE_BYTES = wire.MAX_VALUE_BYTES // 2

_HEADER = struct.Struct("<HBH")  # the round's number, the form, how many pieces follow
_PLAIN, _COMPRESSED, _REFERENCE = range(3)
_SHORT_BYTES = 80
_BATCH = 256  # the server keeps a copy of each reply until it is read


def writing(key: str, number: int, text: str) -> list[wire.Request]:
    content, form = text.encode(), _PLAIN
    if len(content) > _SHORT_BYTES:
        content, form = zlib.compress(content, 1), _COMPRESSED
    starts = range(0, len(content) or 1, PIECE_BYTES)
    header = _HEADER.pack(number & 0xFFFF, form, len(starts) - 1)
    return [
        wire.put(_piece_key(key, piece), header + content[start : start + PIECE_BYTES])
        for piece, start in enumerate(starts)
    ]


def write_all(store: Store, number: int, texts: Iterable[tuple[str, str]]) -> None:
    """Texts by key. A long one that comes again is stored once."""

    def requests() -> Iterator[wire.Request]:
        first_keys: dict[str, str] = {}
        for key, text in texts:
            if len(text) > _SHORT_BYTES and (first := first_keys.setdefault(text, key)) != key:
                yield wire.put(key, _HEADER.pack(number & 0xFFFF, _REFERENCE, 0) + first.encode())
            else:
                yield from writing(key, number, text)

    pending = requests()
    while batch := list(islice(pending, _BATCH)):
        store.call(*batch)


def read_all(store: Store, number: int, keys: list[str]) -> Iterator[str | None]:
    """None for a text that a later round's has replaced."""
    for start in range(0, len(keys), _BATCH):
        batch = keys[start : start + _BATCH]
        for key, first_piece in zip(batch, store.call(*map(wire.get, batch)), strict=True):
            yield _completed(store, number, key, first_piece)


def read(store: Store, number: int, key: str) -> str | None:
    return next(read_all(store, number, [key]))


def _completed(store: Store, number: int, key: str, first_piece: bytes) -> str | None:
    _, form, more = _HEADER.unpack_from(first_piece)
    header = _HEADER.pack(number & 0xFFFF, form, more)
    if not first_piece.startswith(header):
        return None
    pieces = [first_piece, *(store.call(wire.get(_piece_key(key, piece + 1)))[0] for piece in range(more))]
    if not all(piece.startswith(header) for piece in pieces):
        return None
    content = b"".join(memoryview(piece)[_HEADER.size :] for piece in pieces)
    if form == _REFERENCE:
        return read(store, number, content.decode())
    return (zlib.decompress(content) if form == _COMPRESSED else content).decode()


def _piece_key(key: str, piece: int) -> str:
    return f"{key}/{piece}" if piece else key

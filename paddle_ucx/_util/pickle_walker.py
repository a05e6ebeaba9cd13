"""A pickle of any size, read opcode by opcode. Its bytes objects stay in the file, and nothing in it runs.

Time and memory are linear in the opcodes, whatever they say. Python's unpickler does not promise that: five
bytes make it allocate gigabytes of memo, and a few hundred make it hash a tuple for years.
"""

import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from paddle_ucx._util.pickles import Inert

Admitted = Mapping[tuple[str, str], type[Inert]]

_MAX_TEXT_BYTES = 4096
_MAX_ARGUMENTS = 16
_KEPT_BYTES = 16  # enough for a NumPy scalar
_LOOKAHEAD = 520  # the longest opcode that is parsed without a check for the window's end
_WINDOW_BYTES, _MAX_WINDOW_BYTES = 4096, 1 << 20
_PAST_THE_END = b"\xff" * (_LOOKAHEAD + 1)  # no opcode
_ORDERED_DICT = "collections", "OrderedDict"
_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False}
# By opcode: the width of its length, and what follows that.
_SIZED = {
    0x43: (1, "bytes"),
    0x42: (4, "bytes"),
    0x8E: (8, "bytes"),
    0x96: (8, "bytes"),
    0x58: (4, "utf-8"),
    0x8D: (8, "utf-8"),
    0x55: (1, "latin-1"),  # Python 2's str
    0x54: (4, "latin-1"),
    0x8A: (1, "int"),
    0x8B: (4, "int"),
}


class Payload(NamedTuple):
    """The place in the file of a bytes object, or of a string."""

    offset: int
    size: int
    is_utf8: bool
    content: bytes | None  # only of a very short one


class Text(str):
    """A string that may be data: protocol 2 has no opcode for bytes."""

    payload: Payload


class TruncatedError(ValueError):
    """The file ends within its pickle."""


class UnknownNameError(ValueError):
    """The pickle names a class or function that has no stand-in."""


def walk(read: Callable[[int, int], bytes], size: int, admitted: Admitted, limit: int) -> Any:
    """The pickled value, with stand-ins for what it names. Raises ValueError if the pickle is malformed.

    `read` takes an offset and a size. `limit` bounds the bytes outside payloads.
    """
    walker = _Walker(read, size, admitted, limit)
    try:
        return walker.run()
    except (TruncatedError, UnknownNameError):
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        if walker.position >= size:
            raise TruncatedError(f"it ends at byte {size:,}, within its pickle") from None
        detail = str(error) if type(error) is ValueError else "an opcode lacks its operands"
        raise ValueError(f"{detail}, before byte {walker.position:,}") from None


class _Walker:
    """The state of one walk. `run` is one loop on local variables, since it may turn 100 million times."""

    def __init__(self, read: Callable[[int, int], bytes], size: int, admitted: Admitted, limit: int) -> None:
        self.position = 0
        self._read, self._size, self._admitted, self._limit = read, size, admitted, limit
        self._skipped = 0
        self._window_bytes = _WINDOW_BYTES
        self._key_types = {str, Text, int, bool, type(None), *admitted.values()}

    def run(self) -> Any:
        stack: list[Any] = []
        outer: list[list[Any]] = []  # the stacks below each mark
        memo: list[Any] = []
        data, base, at, last = b"", 0, 0, -1
        try:
            while True:
                if at > last:
                    base, at, data = base + at, 0, self._window(base + at, has_jumped=at > len(data))
                    last = len(data) - _LOOKAHEAD
                code = data[at]
                at += 1
                if code == 0x68:  # BINGET
                    stack.append(memo[data[at]])
                    at += 1
                elif code == 0x94:  # MEMOIZE
                    memo.append(stack[-1])
                elif code == 0x4B:  # BININT1
                    stack.append(data[at])
                    at += 1
                elif code == 0x4D:  # BININT2
                    stack.append(data[at] | data[at + 1] << 8)
                    at += 2
                elif code == 0x86:  # TUPLE2
                    second = stack.pop()
                    stack[-1] = stack[-1], second
                elif code == 0x6A:  # LONG_BINGET
                    at += 4
                    stack.append(memo[int.from_bytes(data[at - 4 : at], "little")])
                elif code in _CONSTANTS:
                    stack.append(_CONSTANTS[code])
                elif code == 0x28:  # MARK
                    outer.append(stack)
                    stack = []
                elif code == 0x29:  # EMPTY_TUPLE
                    stack.append(())
                elif code == 0x7D:  # EMPTY_DICT
                    stack.append({})
                elif code == 0x75:  # SETITEMS
                    items, stack = stack, outer.pop()
                    self._set_items(stack[-1], items)
                elif code == 0x62:  # BUILD
                    fields = stack.pop()
                    if isinstance(stack[-1], Inert):
                        stack[-1].fields = fields
                    elif type(stack[-1]) is not dict:  # an OrderedDict may have attributes
                        raise TypeError
                elif code == 0x81 or code == 0x52:  # NEWOBJ, REDUCE
                    arguments = stack.pop()
                    stack[-1] = self._instance(stack[-1], arguments)
                elif code == 0x8C:  # SHORT_BINUNICODE
                    start, at = at + 1, at + 1 + data[at]
                    stack.append(data[start:at].decode("utf-8", "surrogatepass"))
                elif code == 0x85:  # TUPLE1
                    stack[-1] = (stack[-1],)
                elif code == 0x87:  # TUPLE3
                    stack[-3:] = [(stack[-3], stack[-2], stack[-1])]
                elif code == 0x4A:  # BININT
                    at += 4
                    stack.append(int.from_bytes(data[at - 4 : at], "little", signed=True))
                elif code == 0x74 or code == 0x91:  # TUPLE, FROZENSET
                    items, stack = stack, outer.pop()
                    stack.append(tuple(items))
                elif code in _SIZED:
                    width, kind = _SIZED[code]
                    at += width
                    length = int.from_bytes(data[at - width : at], "little")
                    stack.append(self._sized(kind, base + at, length, data[at : at + min(length, 256)]))
                    at += length
                elif code == 0x71 or code == 0x72:  # BINPUT, LONG_BINPUT
                    start, at = at, at + (1 if code == 0x71 else 4)
                    _put(memo, int.from_bytes(data[start:at], "little"), stack[-1])
                elif code == 0x5D or code == 0x8F:  # EMPTY_LIST, EMPTY_SET
                    stack.append([])
                elif code == 0x65 or code == 0x90:  # APPENDS, ADDITEMS
                    items, stack = stack, outer.pop()
                    list.extend(stack[-1], items)
                elif code == 0x61:  # APPEND
                    list.append(stack[-2], stack.pop())
                elif code == 0x73:  # SETITEM
                    self._set_items(stack[-3], stack[-2:])
                    del stack[-2:]
                elif code == 0x47:  # BINFLOAT
                    stack.append(struct.unpack_from(">d", data, at)[0])
                    at += 8
                elif code == 0x93:  # STACK_GLOBAL
                    stack[-2:] = [self._stand_in(stack[-2], stack[-1])]
                elif code == 0x63:  # GLOBAL
                    module, name, _ = data[at : at + _LOOKAHEAD - 1].split(b"\n", 2)
                    at += len(module) + len(name) + 2
                    stack.append(self._stand_in(module.decode(), name.decode()))
                elif code == 0x95:  # FRAME
                    at += 8
                elif code == 0x80:  # PROTO
                    at += 1
                elif code == 0x2E:  # STOP
                    if outer or len(stack) != 1:
                        raise ValueError("the pickle stops early")
                    if stray := self._size - base - at:
                        raise ValueError(f"{stray:,} stray bytes follow the pickle, which ends")
                    return stack[0]
                else:
                    raise ValueError(f"the opcode {code:#04x} is unexpected")
        finally:
            # A name that is cut off has no end to move to.
            is_cut = data[at - 1 : at] == b"c" and data.endswith(_PAST_THE_END) and data.count(b"\n", at) < 2
            self.position = self._size + 1 if is_cut else base + at

    def _window(self, offset: int, has_jumped: bool) -> bytes:
        """Short after a payload, since the next one is near, and ever longer while there is none."""
        if offset - self._skipped > self._limit:
            raise ValueError(f"it has more than {self._limit:,} bytes that are no data")
        self._window_bytes = _WINDOW_BYTES if has_jumped else min(2 * self._window_bytes, _MAX_WINDOW_BYTES)
        if offset + self._window_bytes < self._size:
            return self._read(offset, self._window_bytes)
        return (self._read(offset, self._size - offset) if offset < self._size else b"") + _PAST_THE_END

    def _sized(self, kind: str, offset: int, size: int, start: bytes) -> Any:
        if offset + size > self._size:
            raise TruncatedError(f"it has {self._size:,} of at least {offset + size:,} bytes")
        payload = Payload(offset, size, kind == "utf-8", start if size <= _KEPT_BYTES else None)
        if kind == "int":
            # Long integers could be chosen to have one hash.
            return int.from_bytes(start, "little", signed=True) if size <= 8 else Inert()
        if kind == "bytes" or size > _MAX_TEXT_BYTES:
            self._skipped += size
            return payload
        text = Text((start if size == len(start) else self._read(offset, size)).decode(kind, "surrogatepass"))
        text.payload = payload
        self._skipped += max(0, size - 256)
        return text

    def _stand_in(self, module: object, name: object) -> type:
        if not isinstance(module, str) or not isinstance(name, str):
            raise TypeError
        if (module, name) == _ORDERED_DICT:
            return dict
        if (module, name) not in self._admitted:
            raise UnknownNameError(f"{module}.{name}")
        return self._admitted[module, name]

    def _instance(self, stand_in: Any, arguments: Any) -> Any:
        if type(stand_in) is not type or type(arguments) is not tuple or len(arguments) > _MAX_ARGUMENTS:
            raise TypeError
        if stand_in is not dict:
            return stand_in(*arguments)
        table: dict[Any, Any] = {}
        # Python 2 passes the items. They are used up, or the memo could have them copied over and over.
        for pairs in arguments:
            self._set_items(table, [member for key, value in pairs for member in (key, value)])
            list.clear(pairs)
        return table

    def _set_items(self, table: Any, items: list[Any]) -> None:
        keys = items[::2]
        if not self._key_types.issuperset(map(type, keys)):
            raise ValueError("a dict has a key that is neither a string nor an integer")
        dict.update(table, zip(keys, items[1::2], strict=True))


def _put(memo: list[Any], index: int, value: Any) -> None:
    """Picklers number their objects in order: from 0, or in Python 2 from 1."""
    if index > len(memo) + 1:
        raise ValueError("the memo is out of order")
    memo.extend([None] * (index + 1 - len(memo)))
    memo[index] = value

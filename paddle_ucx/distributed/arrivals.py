"""Which ranks have come to a round, in a tree of counts.

A rank adds to the count of its 16, and the last of those adds to the count above. So a rank makes about one
call, and rank 0 reads only the root, unless a rank is missing, has a message or is at another step.
"""

from collections.abc import Iterator
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from paddle_ucx.backend import wire
from paddle_ucx.backend.store import Store
from paddle_ucx.distributed.rounds import Round

# A count has a bit for each child that has come, one for each that rank 0 must read, and the sum of the
# hashes of their steps.
_CHILDREN = 16
_MASK = (1 << _CHILDREN) - 1
_STEP_BITS = 26


class Survey(NamedTuple):
    """What the counts say."""

    missing: list[int]
    senders: list[int]
    is_one_step: bool


class _Node(NamedTuple):
    level: int  # 0 for a rank
    number: int

    @property
    def parent(self) -> "_Node":
        return _Node(self.level + 1, self.number // _CHILDREN)


class _Count(NamedTuple):
    arrived: int
    marked: int
    steps: int

    @classmethod
    def of(cls, count: int) -> "_Count":
        return cls(count & _MASK, count >> _CHILDREN & _MASK, count >> 2 * _CHILDREN)

    def is_at(self, step: int) -> bool:
        return self.steps == self.arrived.bit_count() * step


class Arrivals:
    """The tree of one round. `step` names the code that this rank is at."""

    def __init__(self, store: Store, current: Round, world_size: int, step: str = "") -> None:
        self._store, self._round, self._world_size = store, current, world_size
        self._step = xxh3_64_intdigest(f"{current.number} {step}".encode(errors="replace")) % (
            1 << _STEP_BITS
        )
        self._root = _Node(1, 0)
        while _CHILDREN**self._root.level < world_size:
            self._root = self._root.parent

    def arrive(self, rank: int, message: list[wire.Request]) -> bool:
        """Send the message, if there is one. Returns whether this rank is the last."""
        node, is_marked, before = _Node(0, rank), bool(message), [*self._resets(rank), *message]
        while node != self._root:
            bit, node = 1 << node.number % _CHILDREN, node.parent
            amount = bit + (is_marked * bit << _CHILDREN) + (self._step << 2 * _CHILDREN)
            count = _Count.of(self._store.call(*before, wire.add(self._key(node), amount))[-1])
            if count.arrived.bit_count() < len(self._children(node)):
                return False
            is_marked, before = bool(count.marked) or not count.is_at(self._step), []
        return True

    def survey(self) -> Survey:
        """It also looks below a count whose last rank was stopped before it added to the one above."""
        missing: list[int] = []
        senders: list[int] = []
        nodes, is_one_step = [self._root], True
        while nodes:
            counts = self._store.call(*(wire.add(self._key(node), 0) for node in nodes))
            parents, nodes = nodes, []
            for parent, count in zip(parents, map(_Count.of, counts), strict=True):
                is_one_step &= count.is_at(self._step)
                for position, child in enumerate(self._children(parent)):
                    has_arrived = count.arrived >> position & 1
                    if has_arrived and not count.marked >> position & 1:
                        continue
                    if child.level:
                        nodes.append(child)
                    else:
                        (senders if has_arrived else missing).append(child.number)
        return Survey(missing, senders, is_one_step)

    def first_missing(self) -> int:
        """With one call for each level, since every rank may ask. Rank 0 is awaited when all have come."""
        node = self._root
        while node.level:
            arrived = _Count.of(self._store.add(self._key(node), 0)).arrived
            absent = (child for bit, child in enumerate(self._children(node)) if not arrived >> bit & 1)
            node = next(absent, _Node(0, 0))
        return node.number

    def _resets(self, rank: int) -> Iterator[wire.Request]:
        """The first rank below each count looks after it."""
        for level in range(1, self._root.level + 1):
            number, position = divmod(rank, _CHILDREN**level)
            if not position:
                yield wire.reset(self._round.to_reset.reused(f"{level}{number:x}"))
        if not rank:
            yield wire.reset(self._round.to_reset.status)

    def _children(self, node: _Node) -> list[_Node]:
        on_level = -(-self._world_size // _CHILDREN ** (node.level - 1))
        first = node.number * _CHILDREN
        return [_Node(node.level - 1, number) for number in range(first, min(first + _CHILDREN, on_level))]

    def _key(self, node: _Node) -> str:
        return self._round.reused(f"{node.level}{node.number:x}")

"""Dividing reads among the members of a group, which are threads here."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_ucx.checkpoint.planning.shared_reads import NEEDS, RUN_BYTES, split


class Member:
    def __init__(self, index, posted, barrier):
        self.index, self.size, self._posted, self._barrier = index, len(posted), posted, barrier
        self.calls = self.nbytes = 0

    def _of_all(self, data):
        self._posted[self.index] = data
        self.calls, self.nbytes = self.calls + 1, self.nbytes + data.nbytes
        self._barrier.wait(20)
        posted = list(self._posted)
        self._barrier.wait(20)
        assert {array.shape for array in posted} == {data.shape}
        return posted

    def broadcast_array(self, data, sender):
        return self._of_all(data)[sender]

    def sum(self, numbers):
        return np.sum(self._of_all(numbers), axis=0)

    def min(self, numbers):
        return np.min(self._of_all(numbers), axis=0)


def divided(wanted, size_of):
    """What each member reads. On the way, the broadcasts must give each exactly the rest of what it wants."""
    posted, barrier = [None] * len(wanted), threading.Barrier(len(wanted))
    members = [Member(index, posted, barrier) for index in range(len(wanted))]

    def work(member, slabs):
        needs = np.array([(slab.to_bytes(16, "little"), size_of(slab)) for slab in slabs], NEEDS)
        return split(needs, np.arange(len(slabs)), member)

    with ThreadPoolExecutor(len(wanted)) as pool:
        shares = list(pool.map(work, members, wanted))
    read = [[slabs[row] for row in rows] for slabs, (rows, _) in zip(wanted, shares, strict=True)]
    for index, (_, deliveries) in enumerate(shares):
        held = list(read[index])
        for delivery, first in zip(deliveries, shares[0][1], strict=True):
            assert (delivery.sender, delivery.sizes) == (first.sender, first.sizes)
        for number, (sender, _, rows) in enumerate(deliveries):
            sent = [wanted[sender][row] for row in shares[sender][1][number].rows if row >= 0]
            assert set(sent) <= set(read[sender])
            for slab, row in zip(sent, rows, strict=True):
                assert row < 0 or wanted[index][row] == slab
                held += [slab] * (row >= 0 and sender != index)
        assert sorted(held) == sorted(wanted[index])
    return read, members


@settings(max_examples=60)
@given(st.lists(st.lists(st.integers(0, 15), unique=True), min_size=2, max_size=6))
def test_any_members_get_what_they_need(wanted):
    read, _ = divided(wanted, lambda slab: 1 + slab * RUN_BYTES // 7)
    if len(wanted) <= 4:
        assert sorted(slab for slabs in read for slab in slabs) == sorted(set().union(*wanted))


def test_replicas_read_equal_runs_and_agree_in_few_calls():
    read, members = divided([range(16_000)] * 8, lambda slab: 8192)
    assert read == [list(range(start, start + 2_000)) for start in range(0, 16_000, 2_000)]
    assert members[0].calls == 4
    assert members[0].nbytes < 30 * 16_000


def test_experts_that_few_members_hold_are_not_sent_to_all():
    read, _ = divided([[0, 1 + member % 8] for member in range(16)], lambda slab: RUN_BYTES)
    assert sorted(map(len, read)) == [1] * 15 + [2]

from hypothesis import given
from hypothesis import strategies as st

from paddle_ucx.pipeline.runtime.p2p.capacities import Capacities, assign_buffers

messages = st.lists(st.integers(0, 50), max_size=5)


@given(st.lists(messages, min_size=1, max_size=6), messages)
def test_what_was_sent_fits_in_the_next_step_and_no_buffer_is_used_twice(earlier, other):
    capacities = Capacities()
    capacities.begin_step()
    for sizes in earlier:
        capacities.record(3, sizes)
    assert capacities.of(3) == []
    capacities.begin_step()
    for sizes in *earlier, other:
        slots = list(zip(sizes, assign_buffers(sizes, capacities.of(3)), strict=True))
        used = [index for _, index in slots if index is not None]
        assert len(set(used)) == len(used)
        assert all(0 < size <= capacities.of(3)[index] for size, index in slots if index is not None)
        assert sizes is other or len(used) == sum(map(bool, sizes))


def test_one_long_sample_is_forgotten():
    capacities, seen = Capacities(), []
    for size in 1000, 10, 10, 10, 10, 10:
        capacities.begin_step()
        seen.append(capacities.of(0))
        capacities.record(0, [size])
    assert seen == [[], [1000], [1000], [1000], [1000], [10]]

from collections import Counter

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from paddle_ucx import PipelineError
from paddle_ucx.pipeline import baselines
from paddle_ucx.pipeline.actions import Compute, Message, Pair, Schedule, Traffic, passes_of
from paddle_ucx.pipeline.communication import add_communication
from paddle_ucx.pipeline.schedule import dualpipev, forward_only
from paddle_ucx.pipeline.simulate import Costs, peak_activations, peak_transfers, simulate
from tests.pipeline.stock_order import stock_dualpipev

EVEN = Costs(10, 10, 10, 0)
times = st.floats(0.1, 50)
any_costs = st.builds(Costs, times, times, times, st.just(0.0) | times, st.booleans())


@st.composite
def sizes(draw):
    ranks = draw(st.integers(1, 8) | st.integers(1, 64))
    return ranks, draw(st.integers(1, 2 * ranks + 6 if ranks <= 16 else 10))


@settings(max_examples=60)
@given(sizes(), st.booleans(), st.booleans(), any_costs)
@example((64, 131), True, False, Costs(3, 5, 2, 7))
@example((33, 66), False, True, Costs(3, 5, 2, 7))
def test_every_schedule_ends_and_does_each_thing_once(size, early_send, paired, costs):
    ranks, count = size
    schedule = add_communication(dualpipev(ranks, count, early_send=early_send, paired=paired))
    timeline = simulate(schedule, costs)
    assert simulate(schedule, costs, serial=True).duration >= timeline.duration - 1e-6
    assert len(timeline.transfers) == 4 * (ranks - 1) * count
    for rank, actions in enumerate(schedule.actions):
        passes = [one for action in actions for one in passes_of(action)]
        for stage in rank, 2 * ranks - 1 - rank:
            for kinds in {"F"}, {"dX", "B"}, {"dW", "B"}:
                done = [one.micro_batch for one in passes if one.stage == stage and one.kind in kinds]
                assert done == list(range(count))
        assert {one.stage for one in passes} == {rank, 2 * ranks - 1 - rank}
        traffic = Counter((one.verb == "wait", one.message) for one in actions if isinstance(one, Traffic))
        assert all(times == 1 == traffic[not waits, message] for (waits, message), times in traffic.items())
        assert peak_activations(actions) <= 2 * ranks + 1
        assert peak_transfers(actions) <= ranks + 8


@settings(max_examples=25)
@given(sizes(), any_costs)
def test_evaluation_ends(size, costs):
    timeline = simulate(add_communication(forward_only(dualpipev(*size))), costs, serial=True)
    assert [{one.kind for one in own} for own in timeline.passes] == [{"F"}] * size[0]
    assert {len(own) for own in timeline.passes} == {2 * size[1]}


@settings(max_examples=25)
@given(st.integers(2, 12), st.integers(2, 4), times, times)
def test_fleets_schedules_have_their_published_bubbles(ranks, rounds, forward, backward):
    count, costs = ranks * rounds, Costs(forward, backward, 0, 0)
    for schedule, idle in (baselines.one_f_one_b, 2 * (ranks - 1)), (baselines.interleaved, ranks - 1):
        expected = (2 * count + idle) * (forward + backward)
        assert simulate(schedule(ranks, count), costs).duration == pytest.approx(expected)


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_with_even_costs_only_the_first_forward_passes_are_a_bubble(ranks):
    schedule = add_communication(dualpipev(ranks, 3 * ranks))
    timeline = simulate(schedule, EVEN)
    assert timeline.duration == 60 * 3 * ranks + 10 * (ranks - 1)
    assert timeline.bubble == pytest.approx(10 * (ranks - 1) / timeline.duration)
    assert max(map(peak_activations, schedule.actions)) == 2 * ranks + 1


@pytest.mark.parametrize(("ranks", "count"), [(2, 4), (3, 7), (4, 16), (7, 15)])
def test_without_the_early_send_it_computes_in_stocks_order(ranks, count):
    assert dualpipev(ranks, count, early_send=False) == stock_dualpipev(ranks, count).without_traffic()


@pytest.mark.parametrize("paired", [False, True])
def test_the_early_send_stands_between_dx_and_dw(paired):
    for early_send in True, False:
        actions = add_communication(dualpipev(4, 16, early_send=early_send, paired=paired)).actions[1]
        assert any(isinstance(one, Pair) for one in actions) == paired
        place = {one: at for at, action in enumerate(actions) for one in passes_of(action) or [action]}
        send = place[Traffic("send", Message(1, 0, 5))]
        if early_send:
            assert place[Compute("dX", 1, 5)] < send < place[Compute("dW", 1, 5)]
        else:
            assert place[Compute("B", 1, 5)] < send


def test_receives_are_posted_ahead_of_their_use():
    actions = add_communication(dualpipev(4, 16)).actions[1]
    for message in Message(0, 1, 8), Message(2, 1, 8):
        between = actions[
            actions.index(Traffic("receive", message)) : actions.index(Traffic("wait", message))
        ]
        assert any(map(passes_of, between))


A, B = Message(0, 1, 0), Message(0, 1, 1)
F0, F1 = (Compute("F", 0, number) for number in (0, 1))
BACK = Message(1, 0, 0)


def _traffic(verb, *messages):
    return [Traffic(verb, one) for one in messages]


@pytest.mark.parametrize(
    ("first", "second", "fault"),
    [
        ([F0, *_traffic("send", A), *_traffic("wait", A)], [], "would wait for the activation.* for ever"),
        ([F0, *_traffic("send", A)], [], "only one end posts"),
        ([F0, F1, *_traffic("send", A, B)], _traffic("receive", B, A), "would take the activation"),
        ([*_traffic("send", A), F0], _traffic("receive", A), "before it has it"),
        ([F0, *_traffic("send", A)], [*_traffic("receive", A), Compute("F", 1, 0)], "before it has it"),
        ([F0, Compute("dW", 0, 0)], [], "comes before the input gradient"),
    ],
)
def test_the_simulator_finds_faults(first, second, fault):
    with pytest.raises(PipelineError, match=fault):
        simulate(Schedule([0, 1], [first, second]), EVEN)


def test_a_receive_posted_before_its_cause_ends_only_while_posts_do_not_block():
    first = [*_traffic("receive", BACK), F0, *_traffic("send", A), *_traffic("wait", BACK)]
    second = [*_traffic("receive", A), *_traffic("wait", A), Compute("F", 1, 0), Compute("B", 1, 0)]
    schedule = Schedule([0, 1], [first, [*second, *_traffic("send", BACK)]])
    assert simulate(schedule, Costs(1, 2, 4, 8)).transfers[BACK] == (16, 24)
    with pytest.raises(PipelineError, match="for ever"):
        simulate(schedule, EVEN, serial=True)

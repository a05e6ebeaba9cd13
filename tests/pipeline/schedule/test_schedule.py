from collections import Counter, defaultdict
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_ucx import PipelineError
from paddle_ucx.pipeline.schedule import baselines
from paddle_ucx.pipeline.schedule.actions import CommOp, Compute, Message, OverlappedFB, Schedule, passes_of
from paddle_ucx.pipeline.schedule.comms import add_communication
from paddle_ucx.pipeline.schedule.costs import CostModel
from paddle_ucx.pipeline.schedule.dualpipev import dualpipev, forward_only
from paddle_ucx.pipeline.schedule.simulate import Blocking, peak_activations, simulate
from tests.pipeline.paddle_schedule import paddle_dualpipev
from tests.pipeline.schedule.support import with_overflow_of

EVEN = CostModel(10, 10, 10, 0)
times = st.floats(0.1, 50)
any_costs = st.builds(CostModel, times, times, times, st.just(0.0) | times, st.booleans())


def peak_transfers(actions):
    """How many messages a rank has posted and not yet waited for, each with a buffer."""
    kinds = (action.kind for action in actions if isinstance(action, CommOp) and not action.is_overflow)
    return max(accumulate(-1 if kind == "wait" else 1 for kind in kinds), default=0)


@st.composite
def sizes(draw):
    ranks = draw(st.integers(1, 8) | st.integers(1, 64))
    return ranks, draw(st.integers(1, 2 * ranks + 6 if ranks <= 16 else 10))


@settings(max_examples=60)
@given(sizes(), st.booleans(), st.booleans(), any_costs)
def test_every_schedule_ends_and_does_each_thing_once(size, early_send, overlapped, costs):
    ranks, count = size
    schedule = add_communication(dualpipev(ranks, count, early_send=early_send, overlapped=overlapped))
    timeline = simulate(schedule, costs)
    assert simulate(schedule, costs, Blocking.AT_POST).duration >= timeline.duration - 1e-6
    assert len(timeline.transfers) == 4 * (ranks - 1) * count
    for rank, actions in enumerate(schedule.actions):
        passes = [compute for action in actions for compute in passes_of(action)]
        for stage in rank, 2 * ranks - 1 - rank:
            for kinds in {"F"}, {"dX", "B"}, {"dW", "B"}:
                done = [number for kind, of_stage, number in passes if of_stage == stage and kind in kinds]
                assert done == list(range(count))
        assert {compute.stage for compute in passes} == {rank, 2 * ranks - 1 - rank}
        ops = Counter((op.kind == "wait", op.message) for op in actions if isinstance(op, CommOp))
        assert all(times == 1 == ops[not waits, message] for (waits, message), times in ops.items())
        assert peak_activations(actions) <= 2 * ranks + 1
        assert peak_transfers(actions) <= ranks + 8


@settings(max_examples=20)
@given(
    sizes(),
    st.sampled_from(["early send", "overlapped", "late send", "evaluation"]),
    st.sampled_from([0, 1, 2, 4]),
)
def test_on_devices_every_schedule_ends_beside_collectives_under_each_rule(size, kind, communicators):
    order = dualpipev(*size, early_send=kind != "late send", overlapped=kind == "overlapped")
    order = (forward_only(order) if kind == "evaluation" else order)._replace(communicators=communicators)
    schedule = add_communication(order, on_device=True)
    # Peers have other data, so other messages overflow.
    some, others = (with_overflow_of(schedule, fraction, seed) for seed, fraction in enumerate([0.1, 0.8]))
    for blocking in Blocking:
        timeline = simulate(some, CostModel(3, 5, 2, 4), blocking, [others])
        assert len(timeline.transfers) == (2 if kind == "evaluation" else 4) * (size[0] - 1) * size[1]
    for actions in schedule.actions:
        assert peak_transfers(actions) <= size[0] + 8
        kinds = defaultdict(list)
        for action in actions:
            if isinstance(action, CommOp):
                kinds[action.message].append(action.kind)
        assert all(rest == [f"{first} overflow", "wait"] for first, *rest in kinds.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "early_send", "overlapped"), [((64, 131), True, False), ((33, 66), False, True)]
)
def test_a_large_schedule_ends(size, early_send, overlapped):
    check = test_every_schedule_ends_and_does_each_thing_once.hypothesis.inner_test
    check(size, early_send, overlapped, CostModel(3, 5, 2, 7))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "kind", "communicators"), [((64, 129), "early send", 0), ((17, 36), "overlapped", 4)]
)
def test_a_large_schedule_ends_on_devices(size, kind, communicators):
    check = test_on_devices_every_schedule_ends_beside_collectives_under_each_rule.hypothesis.inner_test
    check(size, kind, communicators)


@pytest.mark.parametrize("blocking", [Blocking.AT_PASS, Blocking.AT_OTHER_QUEUE, Blocking.AT_POST])
def test_on_devices_no_rule_makes_a_rank_idle_for_a_receive(blocking):
    schedule = with_overflow_of(add_communication(dualpipev(4, 16), on_device=True), 0, 0)
    assert simulate(schedule, EVEN, blocking, [schedule]).duration == 990


@settings(max_examples=25)
@given(sizes(), any_costs)
def test_evaluation_ends(size, costs):
    timeline = simulate(add_communication(forward_only(dualpipev(*size))), costs, Blocking.AT_POST)
    assert [{compute.kind for compute in spans} for spans in timeline.passes] == [{"F"}] * size[0]
    assert set(map(len, timeline.passes)) == {2 * size[1]}


@settings(max_examples=25)
@given(st.integers(2, 12), st.integers(2, 4), times, times)
def test_fleets_schedules_have_their_published_bubbles(ranks, rounds, forward, backward):
    count, costs = ranks * rounds, CostModel(forward, backward, 0, 0)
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
def test_without_the_early_send_it_computes_in_paddles_order(ranks, count):
    assert dualpipev(ranks, count, early_send=False) == paddle_dualpipev(ranks, count).compute_only()


@pytest.mark.parametrize("overlapped", [False, True])
def test_the_early_send_stands_between_dx_and_dw(overlapped):
    for early_send in True, False:
        actions = add_communication(dualpipev(4, 16, early_send=early_send, overlapped=overlapped)).actions[1]
        assert any(isinstance(action, OverlappedFB) for action in actions) == overlapped
        position = {
            part: index for index, action in enumerate(actions) for part in passes_of(action) or [action]
        }
        send = position[CommOp("send", Message(1, 0, 5))]
        if early_send:
            assert position[Compute("dX", 1, 5)] < send < position[Compute("dW", 1, 5)]
        else:
            assert position[Compute("B", 1, 5)] < send


def test_receives_are_posted_ahead_of_their_use():
    actions = add_communication(dualpipev(4, 16)).actions[1]
    for message in Message(0, 1, 8), Message(2, 1, 8):
        between = actions[actions.index(CommOp("receive", message)) : actions.index(CommOp("wait", message))]
        assert any(map(passes_of, between))


A, B = Message(0, 1, 0), Message(0, 1, 1)
F0, F1 = (Compute("F", 0, number) for number in (0, 1))
BACK = Message(1, 0, 0)


def _ops(kind, *messages):
    return [CommOp(kind, message) for message in messages]


@pytest.mark.parametrize(
    ("first", "second", "fault"),
    [
        ([F0, *_ops("send", A), *_ops("wait", A)], [], "would wait for the activation.* forever"),
        ([F0, *_ops("send", A)], [], "only one end posts"),
        (
            [F0, F1, *_ops("send", A, B)],
            _ops("receive", B, A),
            "while its peer would",
        ),
        ([*_ops("send", A), F0], _ops("receive", A), "before it has it"),
        ([F0, *_ops("send", A)], [*_ops("receive", A), Compute("F", 1, 0)], "before it has it"),
        ([F0, Compute("dW", 0, 0)], [], "comes before the input gradient"),
    ],
)
def test_the_simulator_finds_faults(first, second, fault):
    with pytest.raises(PipelineError, match=fault):
        simulate(Schedule([0, 1], [first, second]), EVEN)


def test_a_receive_posted_before_its_cause_ends_only_while_posts_do_not_block():
    first = [*_ops("receive", BACK), F0, *_ops("send", A), *_ops("wait", BACK)]
    second = [*_ops("receive", A), *_ops("wait", A), Compute("F", 1, 0), Compute("B", 1, 0)]
    schedule = Schedule([0, 1], [first, [*second, *_ops("send", BACK)]])
    assert simulate(schedule, CostModel(1, 2, 4, 8)).transfers[BACK] == (16, 24)
    with pytest.raises(PipelineError, match="forever"):
        simulate(schedule, EVEN, Blocking.AT_POST)


@pytest.mark.parametrize("blocking", [Blocking.AT_PASS, Blocking.AT_OTHER_QUEUE, Blocking.AT_POST])
def test_peers_that_order_a_transfer_differently_against_their_collective_hang(blocking):
    first, second = Compute("F", 1, 0), Compute("F", 1, 1)
    send, receive = (_ops(kind, A, B) for kind in ("send", "receive"))
    wait_a, wait_b = _ops("wait", A, B)
    gradient = [Compute("B", 1, 0), CommOp("send", BACK)]
    # Both compute in the same order. One moves B before the gradient, and the other after it.
    upper = [F0, send[0], F1, send[1], *_ops("receive", BACK)]
    lower = [receive[0], wait_a, receive[1], first, *gradient, wait_b, second]
    other_upper = [F0, send[0], *_ops("receive", BACK), F1, send[1]]
    other_lower = [receive[0], wait_a, first, *gradient, receive[1], wait_b, second]
    early, late = Schedule([0, 1], [upper, lower]), Schedule([0, 1], [other_upper, other_lower])
    for schedule in early, late:
        simulate(schedule, EVEN, blocking, [schedule])
    simulate(early, EVEN, Blocking.NEVER, [late])
    with pytest.raises(PipelineError, match="forever"):
        simulate(early, EVEN, blocking, [late])

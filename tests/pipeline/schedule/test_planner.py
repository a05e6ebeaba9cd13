from itertools import pairwise
from random import Random

import pytest

from paddle_ucx import PipelineError
from paddle_ucx.pipeline.schedule.actions import OverlappedFB, passes_of
from paddle_ucx.pipeline.schedule.bounds import lower_bound
from paddle_ucx.pipeline.schedule.clock import replay
from paddle_ucx.pipeline.schedule.comms import add_communication
from paddle_ucx.pipeline.schedule.costs import CostModel
from paddle_ucx.pipeline.schedule.dualpipev import dualpipev, forward_only
from paddle_ucx.pipeline.schedule.planner import plan_step
from paddle_ucx.pipeline.schedule.search import best_order
from paddle_ucx.pipeline.schedule.simulate import Blocking, peak_activations, simulate
from tests.pipeline.schedule.support import random_costs, random_order, with_overflow_of
from tests.processes import python

SLOW_LINK, MEASURED = CostModel(10, 10, 10, 20), CostModel(10.4, 10.6, 10.2, 21)


def step(schedule, costs, blocking=Blocking.NEVER):
    return simulate(with_overflow_of(schedule, 0), costs, blocking).duration


def peak(schedule):
    return max(map(peak_activations, schedule.actions))


def test_spare_memory_hides_slow_transfers():
    assert step(plan_step(4, 16), SLOW_LINK) == 1300
    assert lower_bound(4, 16, SLOW_LINK) == 1050
    for on_device in False, True:
        schedule = plan_step(4, 16, costs=SLOW_LINK, max_activations=16, on_device=on_device)
        assert step(schedule, SLOW_LINK) <= 1100


def test_a_plan_stays_short_when_the_real_costs_are_a_little_higher():
    for costs in SLOW_LINK, MEASURED:
        schedule = plan_step(4, 16, costs=costs, max_activations=16)
        assert step(schedule, MEASURED) <= 1.05 * 1100
        assert step(schedule, costs._replace(transfer=23)) <= 1.07 * step(schedule, costs)


@pytest.mark.parametrize("on_device", [False, True])
def test_without_a_limit_and_in_evaluation_the_order_is_dualpipevs(on_device):
    order = dualpipev(3, 7)
    assert plan_step(3, 7, on_device=on_device) == add_communication(order, on_device=on_device)
    assert plan_step(3, 7, costs=MEASURED, on_device=on_device).compute_only() == order
    evaluation = plan_step(3, 7, max_activations=2, training=False, on_device=on_device)
    assert evaluation.compute_only() == forward_only(order)


@pytest.mark.parametrize("seed", range(60))
def test_a_plan_is_valid_within_its_limit_and_no_slower_than_dualpipev(seed):
    rng = Random(seed)
    ranks, count = rng.randint(1, 4), rng.randint(1, 9)
    costs, limit = random_costs(rng, ranks), rng.randint(2, 4 * ranks)
    options = {name: rng.random() < 0.5 for name in ("early_send", "overlapped", "on_device")}
    options["communicators"] = rng.choice([4, 4, 1, 0])
    schedule = plan_step(ranks, count, costs=costs, max_activations=limit, **options)
    fixed = plan_step(ranks, count, costs=costs, **options)
    assert peak(schedule) <= limit
    assert step(schedule, costs) >= lower_bound(ranks, count, costs, limit) - 1e-6
    if peak(fixed) <= limit:
        assert step(schedule, costs) <= step(fixed, costs) + 1e-6


@pytest.mark.parametrize("seed", range(60))
def test_the_clock_has_the_times_of_the_full_simulation(seed):
    rng = Random(seed)
    ranks, count, on_device = rng.randint(1, 5), rng.randint(1, 8), rng.random() < 0.5
    order = rng.choice([random_order(rng, ranks, count), dualpipev(ranks, count, overlapped=True)])
    order, costs = order._replace(communicators=rng.choice([4, 4, 1, 0])), random_costs(rng, ranks)
    schedule = with_overflow_of(add_communication(order, costs=costs, on_device=on_device), 0)
    clocked, simulated = replay(order, costs, on_device).timeline(), simulate(schedule, costs)
    if on_device and 0 in (*costs.forward, *costs.input_gradient, *costs.weight_gradients):
        # A receive can slip in before a pass that begins at the same instant.
        assert simulated.duration <= clocked.duration
    else:
        assert simulated.passes == clocked.passes


@pytest.mark.parametrize("seed", range(6))
def test_more_memory_is_never_slower_and_is_taken_only_for_a_gain(seed):
    rng = Random(seed)
    ranks = rng.randint(2, 3)
    costs = random_costs(rng, ranks)
    clocks = [best_order(ranks, 6, costs, limit) for limit in (*range(2, 13), 10**9)]
    for less, more in pairwise(clocks):
        assert more.duration < less.duration or more.order() == less.order()


def test_a_large_step_takes_no_memory_that_gains_nothing():
    costs = CostModel(10, 10, 10, 0)
    clock = best_order(16, 128, costs, 256)
    assert clock.duration == lower_bound(16, 128, costs)
    assert peak(clock.order()) <= 33


def test_passes_are_joined_as_the_options_ask():
    def actions(**options):
        schedule = plan_step(4, 16, costs=SLOW_LINK._replace(transfer=10), max_activations=12, **options)
        assert step(schedule, SLOW_LINK._replace(transfer=10)) < 1120
        return [action for of_rank in schedule.compute_only().actions for action in of_rank]

    assert {action.kind for action in actions()} == {"F", "dX", "dW"}
    assert sum(action.kind == "B" for action in actions(early_send=False)) > 40
    pairs = [action for action in actions(overlapped=True) if isinstance(action, OverlappedFB)]
    assert len(pairs) > 40
    assert {compute.kind for pair in pairs for compute in passes_of(pair)} == {"F", "dX"}


def test_where_posts_block_dualpipev_stays_if_it_fits():
    options = {"on_device": True, "communicators": 0}
    schedule = plan_step(4, 16, costs=MEASURED, max_activations=16, posts_block=True, **options)
    assert schedule == plan_step(4, 16, **options)
    assert peak(plan_step(4, 16, costs=MEASURED, max_activations=5, posts_block=True, **options)) <= 5


def test_every_process_plans_alike():
    code = (
        "from paddle_ucx.pipeline.schedule.planner import *;"
        f"print(plan_step(3, 6, costs={MEASURED}, max_activations=9, overlapped=True))"
    )
    expected = plan_step(3, 6, costs=MEASURED, max_activations=9, overlapped=True)
    assert python("-c", code).stdout.strip() == str(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_activations": 1}, "from 2 up"),
        ({"max_activations": 0}, "from 2 up"),
        ({"max_activations": 8.5}, "whole number"),
        ({"costs": CostModel((1, 2, 3), 1, 1, 1)}, "'forward'.*3 values.*or 4"),
        ({"costs": CostModel(1, 1, 1, (1, 1, 1, 1))}, "'transfer'.*4 values.*or 3"),
        ({"costs": CostModel(1, float("nan"), 1, 1)}, "nan is not a time"),
        ({"micro_batches": 0}, "at least one"),
    ],
)
def test_bad_arguments_are_explained(options, message):
    with pytest.raises(PipelineError, match=message):
        plan_step(**{"ranks": 2, "micro_batches": 4} | options)


def test_a_step_that_costs_nothing_is_planned():
    assert peak(plan_step(3, 5, costs=CostModel(0, 0, 0, 0), max_activations=8)) == 2

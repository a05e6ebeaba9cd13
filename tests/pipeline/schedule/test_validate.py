from itertools import product
from random import Random

import pytest

from paddle_ucx import PipelineError
from paddle_ucx.pipeline.schedule.actions import CommOp, Compute, Message, OverlappedFB
from paddle_ucx.pipeline.schedule.comms import add_communication
from paddle_ucx.pipeline.schedule.costs import EVEN_COSTS
from paddle_ucx.pipeline.schedule.dualpipev import dualpipev
from paddle_ucx.pipeline.schedule.planner import plan_step
from paddle_ucx.pipeline.schedule.simulate import Blocking, simulate
from paddle_ucx.pipeline.schedule.validate import validate
from tests.pipeline.schedule.support import random_costs, random_order, with_overflow_of


def with_actions(schedule, rank, actions):
    return schedule._replace(actions=[*schedule.actions[:rank], actions, *schedule.actions[rank + 1 :]])


def is_valid(schedule):
    try:
        validate(schedule)
    except PipelineError:
        return False
    return True


@pytest.mark.parametrize("seed", range(15))
def test_what_it_accepts_ends_under_every_rule_beside_collectives(seed):
    rng = Random(seed)
    ranks = rng.randint(2, 4)
    costs = random_costs(rng, ranks)
    order = random_order(rng, ranks, rng.randint(1, 3))
    schedule = add_communication(order, costs=rng.choice([costs, None]), on_device=seed % 3 > 0)
    validate(schedule)
    # A random walk among the valid schedules leads away from those that add_communication makes.
    verdicts = set()
    for _ in range(60):
        rank = rng.randrange(ranks)
        actions = list(schedule.actions[rank])
        index = rng.randrange(len(actions))
        actions.insert(max(0, index + rng.randint(-4, 4)), actions.pop(index))
        verdicts.add(verdict := is_valid(moved := with_actions(schedule, rank, actions)))
        schedule = moved if verdict else schedule
    assert verdicts == {False, True}
    for blocking, communicators in product(Blocking, [4, 1, 0]):
        schedule = schedule._replace(communicators=communicators)
        simulate(with_overflow_of(schedule, 0.3, 1), costs, blocking, [with_overflow_of(schedule, 0.7, 2)])


@pytest.mark.parametrize("options", [{}, {"on_device": True, "early_send": False}, {"training": False}])
def test_no_action_may_be_missing_or_repeated(options):
    schedule = plan_step(2, 2, **options)
    for rank, actions in enumerate(schedule.actions):
        for index in range(len(actions)):
            assert not is_valid(with_actions(schedule, rank, actions[:index] + actions[index + 1 :]))
            assert not is_valid(with_actions(schedule, rank, actions[: index + 1] + actions[index:]))


def test_it_refuses_a_schedule_that_ends_only_while_posts_do_not_block():
    schedule = plan_step(2, 2)
    receive = CommOp("receive", Message(1, 0, 0))
    early = with_actions(schedule, 0, [receive, *(op for op in schedule.actions[0] if op != receive)])
    simulate(early, EVEN_COSTS)
    with pytest.raises(PipelineError):
        validate(early)


F, DX, DW = (lambda stage, number, kind=kind: Compute(kind, stage, number) for kind in ("F", "dX", "dW"))
FIRST = [F(0, 0), F(1, 0), DX(1, 0), DX(0, 0), DW(0, 0), DW(1, 0)]
SECOND = [compute._replace(micro_batch=1) for compute in FIRST]


@pytest.mark.parametrize(
    ("actions", "fault"),
    [
        (SECOND + FIRST, "micro-batch 0 is due"),
        (FIRST + SECOND[:-1], "dW of stage 1 for 1 micro-batches, and the step has 2"),
        ([*FIRST, F(2, 0)], "does not hold that stage"),
        ([*FIRST[:4], Compute("B", 0, 0), DW(1, 0)], "micro-batch 1 is due"),
        ([*FIRST[:2], DX(0, 0), DX(1, 0), *FIRST[4:]], "before it has it"),
        ([*FIRST[:3], OverlappedFB(F(0, 1), DX(0, 0)), *FIRST[4:], *SECOND[1:]], "another stage's"),
        ([F(0, 0), OverlappedFB(F(1, 0), DX(0, 0)), DX(1, 0), *FIRST[4:]], "only a lone one"),
        ([*FIRST, CommOp("send", Message(0, 1, 0))], "no use for the activation"),
        ([], "for 0 micro-batches"),
    ],
)
def test_it_names_the_fault(actions, fault):
    layout = dualpipev(1, 1)
    validate(layout._replace(actions=[FIRST + SECOND]))
    with pytest.raises(PipelineError, match=f"rank 0 of the schedule.*{fault}"):
        validate(layout._replace(actions=[actions]))

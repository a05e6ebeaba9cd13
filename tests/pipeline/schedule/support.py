"""Seeded costs and orders, and schedules as they run."""

from paddle_ucx.pipeline.schedule.actions import CommOp, Compute, Schedule
from paddle_ucx.pipeline.schedule.costs import CostModel


def random_costs(rng, ranks):
    """Some stages are frozen or empty, and round numbers make ties."""
    draw = rng.choice([lambda: rng.uniform(1, 20), lambda: rng.choice([0, 0, 5, 10, 10, 20])])
    passes = (tuple(draw() for _ in range(2 * ranks)) for _ in range(3))
    transfer = rng.choice([0, 21, tuple(draw() for _ in range(2 * ranks - 1))])
    return CostModel(*passes, transfer, shared_link=rng.random() < 0.3)


def random_order(rng, ranks, micro_batches):
    """Any order of a V that one process could run."""
    stages = 2 * ranks
    chain = [("F", stage) for stage in range(stages)] + [("dX", stage) for stage in reversed(range(stages))]
    needs = dict(zip(chain, [None, *chain], strict=False)) | {("dW", s): ("dX", s) for s in range(stages)}
    done = dict.fromkeys(needs, 0) | {None: micro_batches}
    order = Schedule([*range(ranks), *reversed(range(ranks))], [[] for _ in range(ranks)])
    while ready := [key for key, needed in needs.items() if done[key] < done[needed]]:
        kind, stage = key = rng.choice(ready)
        order.actions[order.rank_of_stage[stage]].append(Compute(kind, stage, done[key]))
        done[key] += 1
    return order


def with_overflow_of(schedule, fraction, seed=0):
    """The schedule as it runs when that fraction of the messages overflows."""

    def is_posted(action):
        is_optional = isinstance(action, CommOp) and action.is_overflow
        return not is_optional or hash((seed, *action.message)) % 100 < 100 * fraction

    return schedule._replace(actions=[list(filter(is_posted, actions)) for actions in schedule.actions])

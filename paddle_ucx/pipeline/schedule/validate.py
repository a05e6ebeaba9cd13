"""Proving that a schedule does all its work once, and ends on every kind of device.

It is simulated under the strictest rule: each post holds up its rank until the peer makes the matching one.
If that ends, all actions have one global order that agrees with each rank's. Under a laxer rule, with any
number of communicators, the earliest unfinished action of that order can always run. That holds whichever
overflows are left out, so peers with the same list also meet in each collective.
"""

from collections import defaultdict
from collections.abc import Sequence

from paddle_ucx.errors import PipelineError
from paddle_ucx.pipeline.schedule.actions import (
    Action,
    CommOp,
    Compute,
    ComputeType,
    Message,
    OverlappedFB,
    Schedule,
    passes_of,
)
from paddle_ucx.pipeline.schedule.costs import EVEN_COSTS
from paddle_ucx.pipeline.schedule.simulate import Blocking, simulate


def validate(schedule: Schedule) -> None:
    """Raises PipelineError with the first fault. A schedule without any backward pass is an evaluation's."""
    if sorted(set(schedule.rank_of_stage)) != list(range(len(schedule.actions))) or not schedule.actions:
        raise PipelineError("the schedule", "its stages are not on its ranks", "Give each rank a stage")
    passes = [
        [compute for action in actions for compute in passes_of(action)] for actions in schedule.actions
    ]
    is_training = any(compute.kind != "F" for of_rank in passes for compute in of_rank)
    ops = [action for actions in schedule.actions for action in actions if isinstance(action, CommOp)]
    has_overflow = any(op.is_overflow for op in ops)
    micro_batches = max(1, schedule.micro_batches)
    for rank, actions in enumerate(schedule.actions):
        fault = (
            _fault_of_passes(schedule, rank, passes[rank], micro_batches, is_training)
            or _fault_of_pairs(actions)
            or _fault_of_messages(schedule, actions, has_overflow)
        )
        if fault:
            raise PipelineError(f"rank {rank} of the schedule", fault, "Correct its actions")
    simulate(schedule._replace(communicators=0), EVEN_COSTS, Blocking.AT_POST)


def _fault_of_passes(
    schedule: Schedule, rank: int, passes: list[Compute], micro_batches: int, is_training: bool
) -> str | None:
    """Micro-batches stay in order, so that gradients are summed as in any other schedule."""
    kinds: tuple[ComputeType, ...] = ("F", "dX", "dW") if is_training else ("F",)
    stages = [stage for stage, holder in enumerate(schedule.rank_of_stage) if holder == rank]
    done = {(kind, stage): 0 for stage in stages for kind in kinds}
    for compute in passes:
        if compute.stage not in stages:
            return f"it would run the {compute}, and does not hold that stage"
        for kind in kinds[1:] if compute.kind == "B" else (compute.kind,):
            if compute.micro_batch != (due := done[kind, compute.stage]):
                return f"it would run the {compute} when micro-batch {due} is due"
            done[kind, compute.stage] += 1
    for (kind, stage), count in done.items():
        if count != micro_batches:
            return (
                f"it runs {kind} of stage {stage} for {count} micro-batches, and the step has {micro_batches}"
            )
    return None


def _fault_of_pairs(actions: Sequence[Action]) -> str | None:
    for action in actions:
        if isinstance(action, OverlappedFB):
            forward, backward = action
            if forward.kind != "F" or backward.kind not in ("dX", "B") or forward.stage == backward.stage:
                return f"the {action} is not a forward pass with another stage's backward pass"
            if forward.micro_batch == 0:
                return f"the {forward} is in a pair, and only a lone one shows what its stage returns"
    return None


def _fault_of_messages(schedule: Schedule, actions: Sequence[Action], has_overflow: bool) -> str | None:
    ops: dict[Message, list[str]] = defaultdict(list)
    for action in actions:
        if isinstance(action, CommOp):
            ops[action.message].append(action.kind)
    for post, messages in (
        ("send", schedule.sent_after(*actions)),
        ("receive", schedule.received_for(*actions)),
    ):
        expected = [post, f"{post} overflow", "wait"] if has_overflow else [post, "wait"]
        for message in messages:
            if (kinds := ops.pop(message, [])) != expected:
                return f"it has {kinds} for the {message}, in place of {expected}"
    return next((f"it has no use for the {message}" for message in ops), None)

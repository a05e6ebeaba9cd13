"""From a step's size and costs to the schedule that the ranks run. Equal arguments give equal schedules."""

from paddle_ucx.pipeline.schedule.actions import Schedule
from paddle_ucx.pipeline.schedule.comms import add_communication
from paddle_ucx.pipeline.schedule.costs import EVEN_COSTS, CostModel
from paddle_ucx.pipeline.schedule.dualpipev import dualpipev, forward_only
from paddle_ucx.pipeline.schedule.search import best_order, check_size
from paddle_ucx.pipeline.schedule.validate import validate


def plan_step(
    ranks: int,
    micro_batches: int,
    *,
    costs: CostModel | None = None,
    max_activations: int | None = None,
    early_send: bool = True,
    overlapped: bool = False,
    training: bool = True,
    on_device: bool = False,
    communicators: int = 4,
    posts_block: bool = False,
) -> Schedule:
    """A validated schedule with its communication. Without `costs`, all passes are taken to be equally long.

    With `max_activations` a training step has the best order found in which no rank holds the activations of
    more forward passes. Other steps have DualPipeV's order.

    `posts_block` is for a back end that transfers on the compute stream. Memory hides no transfer there, and
    an order for uneven costs makes ranks wait at each post, so DualPipeV's stays wherever it fits.
    """
    check_size(ranks, micro_batches)
    if posts_block:
        costs = None
        max_activations = None if max_activations and max_activations > 2 * ranks else max_activations
    if training and max_activations is not None:
        costs = costs or (EVEN_COSTS._replace(transfer=0) if posts_block else EVEN_COSTS)
        order = best_order(
            ranks,
            micro_batches,
            costs,
            max_activations,
            early_send=early_send,
            overlapped=overlapped,
            on_device=on_device,
            communicators=communicators,
        ).order()
    else:
        order = dualpipev(ranks, micro_batches, early_send=early_send, overlapped=overlapped)
        order = (order if training else forward_only(order))._replace(communicators=communicators)
    schedule = add_communication(order, costs=costs, on_device=on_device)
    validate(schedule)
    return schedule

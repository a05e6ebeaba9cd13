"""What a schedule's actions cost."""

from math import inf
from typing import NamedTuple

from paddle_ucx.errors import PipelineError
from paddle_ucx.pipeline.schedule.actions import ComputeType

Times = float | tuple[float, ...]


class CostModel(NamedTuple):
    """The milliseconds of a stage's passes over one micro-batch, and of one message's transfer.

    Each is one number for all, or a tuple with one for each stage. `transfer` has one for each boundary
    between two stages, which counts only in a schedule that puts them on different ranks.
    """

    forward: Times
    input_gradient: Times
    weight_gradients: Times
    transfer: Times
    shared_link: bool = False  # activations and gradients to one rank take turns

    def pass_times(self, stages: int) -> dict[ComputeType, tuple[float, ...]]:
        """The time of each kind of pass in each stage."""
        forward, dx, dw = (self._expanded(name, stages, "stage") for name in self._fields[:3])
        return {"F": forward, "dX": dx, "dW": dw, "B": tuple(map(sum, zip(dx, dw, strict=True)))}

    def transfer_times(self, stages: int) -> tuple[float, ...]:
        """The time of a message, in either direction, between each stage and the next."""
        return self._expanded("transfer", stages - 1, "boundary between stages")

    def _expanded(self, name: str, count: int, unit: str) -> tuple[float, ...]:
        given = getattr(self, name)
        times = tuple(given) if isinstance(given, tuple | list) else (given,) * count
        subject = f"the cost {name!r}"
        if len(times) != count:
            raise PipelineError(
                subject, f"it has {len(times)} values", f"Give one number, or {count}: one for each {unit}"
            )
        for time in times:
            if not 0 <= time < inf:
                raise PipelineError(subject, f"{time} is not a time", "Give milliseconds, from 0 up")
        return times


# For a step that has not been measured.
EVEN_COSTS = CostModel(forward=1, input_gradient=1, weight_gradients=1, transfer=1.5)

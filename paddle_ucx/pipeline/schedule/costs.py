"""What a schedule's actions cost."""

from typing import NamedTuple

from paddle_ucx.pipeline.schedule.actions import Compute


class CostModel(NamedTuple):
    """The times of one stage's passes over one micro-batch, and of one message's transfer."""

    forward: float
    input_gradient: float
    weight_gradients: float
    transfer: float
    shared_link: bool = False  # activations and gradients to one rank take turns

    def time_of(self, compute: Compute) -> float:
        if compute.kind == "F":
            return self.forward
        return self.input_gradient * (compute.kind != "dW") + self.weight_gradients * (compute.kind != "dX")

"""What a schedule is made of. A stage is a consecutive part of the model, and a rank holds one or more."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Kind = Literal["F", "dX", "dW", "B"]
Verb = Literal["send", "receive", "wait"]

_KIND_NAMES = {"F": "forward", "dX": "input gradient", "dW": "weight gradients", "B": "backward"}


class Compute(NamedTuple):
    """A backward pass is either whole (B), or dX with its dW later."""

    kind: Kind
    stage: int
    micro_batch: int

    def __str__(self) -> str:
        return f"{_KIND_NAMES[self.kind]} of stage {self.stage}, micro-batch {self.micro_batch}"


class Pair(NamedTuple):
    """Two passes that the model overlaps itself, in one call."""

    forward: Compute
    backward: Compute

    def __str__(self) -> str:
        return f"{self.forward} with {self.backward}"


class Message(NamedTuple):
    """The tensors that one stage hands to its neighbour."""

    from_stage: int
    to_stage: int
    micro_batch: int

    @property
    def is_gradient(self) -> bool:
        return self.to_stage < self.from_stage

    def __str__(self) -> str:
        content = "gradient" if self.is_gradient else "activation"
        return f"{content} from stage {self.from_stage} to {self.to_stage}, micro-batch {self.micro_batch}"


class Traffic(NamedTuple):
    """Sending and receiving only start a transfer. Both ends wait for it later."""

    verb: Verb
    message: Message

    def __str__(self) -> str:
        return f"{'wait for' if self.verb == 'wait' else self.verb} the {self.message}"


class Lane(NamedTuple):
    """A communicator. Gradients have their own, or an early one would queue behind the activation."""

    sender: int
    receiver: int
    for_gradients: bool


Action = Compute | Pair | Traffic


class Schedule(NamedTuple):
    rank_of_stage: Sequence[int]
    actions: Sequence[Sequence[Action]]  # of each rank, in order

    def without_traffic(self) -> "Schedule":
        return self._replace(actions=[list(filter(passes_of, own)) for own in self.actions])

    def lane_of(self, message: Message) -> Lane:
        ranks = self.rank_of_stage
        return Lane(ranks[message.from_stage], ranks[message.to_stage], message.is_gradient)

    def needed_by(self, action: Action) -> list[Message]:
        """What must have come from other ranks before the action starts."""
        return self._between_ranks([input_of(one) for one in passes_of(action) if one.kind != "dW"])

    def made_by(self, action: Action) -> list[Message]:
        return self._between_ranks([output_of(one) for one in passes_of(action) if one.kind != "dW"])

    def is_between_stages(self, message: Message) -> bool:
        """The model's first input and its last output are not."""
        stages = range(len(self.rank_of_stage))
        return message.from_stage in stages and message.to_stage in stages

    def _between_ranks(self, messages: list[Message]) -> list[Message]:
        ranks = self.rank_of_stage
        inner = filter(self.is_between_stages, messages)
        return [one for one in inner if ranks[one.from_stage] != ranks[one.to_stage]]


def passes_of(action: Action) -> Sequence[Compute]:
    return (action,) if isinstance(action, Compute) else action if isinstance(action, Pair) else ()


def input_of(compute: Compute) -> Message:
    return Message(compute.stage - _direction(compute), compute.stage, compute.micro_batch)


def output_of(compute: Compute) -> Message:
    return Message(compute.stage, compute.stage + _direction(compute), compute.micro_batch)


def _direction(compute: Compute) -> int:
    return 1 if compute.kind == "F" else -1

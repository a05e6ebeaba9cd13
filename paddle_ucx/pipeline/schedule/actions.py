"""What a schedule is made of. A stage is a consecutive part of the model, and a rank holds one or more."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

ComputeType = Literal["F", "dX", "dW", "B"]
CommType = Literal["send", "receive", "wait", "send overflow", "receive overflow"]

_COMPUTE_NAMES = {"F": "forward", "dX": "input gradient", "dW": "weight gradients", "B": "backward"}
_COMM_PHRASES = {
    "wait": "wait for",
    "send overflow": "send the overflow of",
    "receive overflow": "receive the overflow of",
}


class Compute(NamedTuple):
    """One pass of a stage over a micro-batch. A backward pass is either B, or dX with its dW later."""

    kind: ComputeType
    stage: int
    micro_batch: int

    def __str__(self) -> str:
        return f"{_COMPUTE_NAMES[self.kind]} of stage {self.stage}, micro-batch {self.micro_batch}"


class OverlappedFB(NamedTuple):
    """A forward and a backward pass that the model overlaps itself, in one call."""

    forward: Compute
    backward: Compute

    def __str__(self) -> str:
        return f"{self.forward} with {self.backward}"


class Message(NamedTuple):
    """The activation or the gradient that one stage hands to its neighbor."""

    from_stage: int
    to_stage: int
    micro_batch: int

    @property
    def is_gradient(self) -> bool:
        return self.to_stage < self.from_stage

    @property
    def content(self) -> str:
        return "gradient" if self.is_gradient else "activation"

    def __str__(self) -> str:
        return (
            f"{self.content} from stage {self.from_stage} to {self.to_stage}, micro-batch {self.micro_batch}"
        )


class CommOp(NamedTuple):
    """One operation on a message. A send or a receive only starts the transfer, and both ends wait later.

    The overflow is the tensors that do not fit the buffers which the receive posted. Usually there is none.
    """

    kind: CommType
    message: Message

    def __str__(self) -> str:
        return f"{_COMM_PHRASES.get(self.kind, self.kind)} the {self.message}"

    @property
    def is_overflow(self) -> bool:
        return self.kind in ("send overflow", "receive overflow")

    @property
    def is_send(self) -> bool:
        return self.kind in ("send", "send overflow")


class Channel(NamedTuple):
    """The path of the activations, or of the gradients, from one rank to another."""

    sender: int
    receiver: int
    for_gradients: bool

    def communicator(self, count: int) -> "Channel":
        """The channel whose communicator this one uses, when two neighbors have `count`: 4, 2, 1 or 0."""
        if count == 0:
            return Channel(0, 0, False)  # stands for the pipeline group's
        if count == 1:
            return Channel(min(self.sender, self.receiver), max(self.sender, self.receiver), False)
        return self if count == 4 else self._replace(for_gradients=False)


Action = Compute | OverlappedFB | CommOp


class Schedule(NamedTuple):
    """One step of a pipeline: where each stage is, and what each rank does."""

    rank_of_stage: Sequence[int]
    actions: Sequence[Sequence[Action]]  # of each rank, in order
    communicators: int = 4  # between two neighbors

    @property
    def micro_batches(self) -> int:
        passes = (compute for action in self.actions[0] for compute in passes_of(action))
        return 1 + max((compute.micro_batch for compute in passes), default=-1)

    def compute_only(self) -> "Schedule":
        return self._replace(actions=[list(filter(passes_of, actions)) for actions in self.actions])

    def channel_of(self, message: Message) -> Channel:
        ranks = self.rank_of_stage
        return Channel(ranks[message.from_stage], ranks[message.to_stage], message.is_gradient)

    def received_for(self, *actions: Action) -> list[Message]:
        """The messages that must have come from other ranks before the actions run."""
        return self._between_ranks(map(input_of, _with_messages(actions)))

    def sent_after(self, *actions: Action) -> list[Message]:
        """The messages that the actions produce for other ranks."""
        return self._between_ranks(map(output_of, _with_messages(actions)))

    def is_between_stages(self, message: Message) -> bool:
        """False for the model's input and output, and for their gradients."""
        stages = range(len(self.rank_of_stage))
        return message.from_stage in stages and message.to_stage in stages

    def _between_ranks(self, messages: Iterable[Message]) -> list[Message]:
        ranks = self.rank_of_stage
        inner = filter(self.is_between_stages, messages)
        return [message for message in inner if ranks[message.from_stage] != ranks[message.to_stage]]


def passes_of(action: Action) -> Sequence[Compute]:
    return (action,) if isinstance(action, Compute) else action if isinstance(action, OverlappedFB) else ()


def input_of(compute: Compute) -> Message:
    return Message(compute.stage - _direction(compute), compute.stage, compute.micro_batch)


def output_of(compute: Compute) -> Message:
    return Message(compute.stage, compute.stage + _direction(compute), compute.micro_batch)


def _direction(compute: Compute) -> int:
    return 1 if compute.kind == "F" else -1


def _with_messages(actions: Iterable[Action]) -> list[Compute]:
    return [compute for action in actions for compute in passes_of(action) if compute.kind != "dW"]

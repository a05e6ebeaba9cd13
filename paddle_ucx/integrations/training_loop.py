"""A trainer's `_inner_training_loop`: its arguments, its class, its loader, and the check of its start."""

import dis
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, pairwise
from types import CodeType
from typing import Any, NamedTuple

from paddle_ucx.backend.loaders import Batch, Loader, LoaderView
from paddle_ucx.backend.protocols import Layer
from paddle_ucx.errors import TrainerError
from paddle_ucx.integrations.adapter import Event, Trainer, TrainerAdapter, TrainerControl, TrainingArguments

LOOP = "_inner_training_loop"
_CHECKPOINT = "resume_from_checkpoint"
# What the libraries' loops use of the trainer in the branch that only a resume takes.
_KNOWN_IN_RESUME_BRANCH = {"state", "args", "is_local_process_zero"}


class LoopArguments(NamedTuple):
    """The arguments of the loop, by the libraries' names."""

    args: TrainingArguments
    model: Layer
    train_dataloader: Loader
    len_dataloader: int | None
    max_steps: int
    num_train_epochs: int
    num_update_steps_per_epoch: int
    num_train_samples: int
    resume_from_checkpoint: str | None
    ignore_keys_for_eval: list[str] | None


RunLoop = Callable[[LoopArguments], object]


def split_call(
    loop: Callable[..., object], arguments: tuple[Any, ...], named: dict[str, Any]
) -> tuple[RunLoop, LoopArguments]:
    """The arguments that we know, and a function that runs the loop with those and any others."""
    fields = LoopArguments._fields
    others = {name: value for name, value in named.items() if name not in fields}
    known = LoopArguments(
        *arguments[: len(fields)], **{name: named[name] for name in fields if name in named}
    )
    return lambda call: loop(*call, *arguments[len(fields) :], **others), known


def loop_owners(trainer: Trainer) -> list[type]:
    """The classes whose methods a call goes through. All but the last only wrap the next one's."""
    owners = []
    for kind in type(trainer).__mro__:
        if LOOP in vars(kind):
            owners.append(kind)
            code = _code_of(kind)
            # A wrapper that only forwards *args names neither the loop nor the checkpoint.
            if LOOP not in code.co_names and _CHECKPOINT in code.co_varnames + code.co_cellvars:
                break
    return owners


def loads_unknown_state(owner: type) -> bool:
    """Whether its loop does more at a resume than the libraries' do. A fresh loop would lose that."""
    instructions = list(dis.get_instructions(_code_of(owner)))
    # Since Python 3.13 one instruction may load two variables.
    uses = [
        (instruction.offset, name)
        for instruction in instructions
        if instruction.opname.startswith(("LOAD_", "STORE_ATTR"))
        for name in (instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval])
    ]
    names = [name for _, name in uses]
    if _CHECKPOINT not in names:
        return False
    # The libraries test it once, and else only join it with the state's file or load the RNG state from it.
    state_uses = names.count("TRAINER_STATE_NAME") + names.count("trainer_state.json")
    if names.count(_CHECKPOINT) > bool(state_uses) + state_uses + names.count("_load_rng_state"):
        return True
    start = uses[names.index(_CHECKPOINT)][0]
    jumps = (jump.argval for jump in instructions if jump.offset > start and "JUMP" in jump.opname)
    end = next(jumps, start) if state_uses else start
    branch = [name for offset, name in uses if start < offset < end]
    return any(name == "self" and member not in _KNOWN_IN_RESUME_BRANCH for name, member in pairwise(branch))


def not_resumable(trainer: Trainer, adapter: TrainerAdapter, fault: str) -> TrainerError:
    return TrainerError(
        f"{type(trainer).__name__}.{LOOP}",
        f"it cannot resume exactly: {fault}",
        f"Use the loop of {adapter.package} {adapter.tested_version}, or upgrade paddle-ucx",
    )


def _code_of(owner: type) -> CodeType:
    method = inspect.unwrap(getattr(owner, LOOP))
    # A decorator without `functools.wraps` has the method in its closure.
    enclosed = inspect.getclosurevars(method).nonlocals.values() if method.__name__ != LOOP else ()
    code: CodeType = next((f for f in enclosed if getattr(f, "__name__", None) == LOOP), method).__code__
    return code


class LoopLoader(LoaderView):
    """The loader that the loop gets: `read` gives its batches, and the trainer's loader its attributes."""

    def __init__(self, loader: Loader, read: Callable[[], Iterator[Batch]]) -> None:
        super().__init__(loader)
        self.__dict__["_read"] = read

    def __iter__(self) -> Iterator[Batch]:
        batches: Iterator[Batch] = self._read()
        return batches


class ResumedLoopLoader(LoopLoader):
    """The loader of a resumed loop, which counts from 0 the epochs that it gives to a `set_epoch`."""

    def __init__(
        self,
        loader: Loader,
        read: Callable[[], Iterator[Batch]],
        first_epoch: int,
        check_epoch: Callable[[int], None],
    ) -> None:
        super().__init__(loader, read)
        self.__dict__.update(_first_epoch=first_epoch, _check_epoch=check_epoch, _last_calls={})

    def __getattr__(self, name: str) -> Any:
        member = super().__getattr__(name)
        if not hasattr(member, "set_epoch"):
            return member
        # A shallow copy passes the loop's type checks, and leaves the sampler unchanged for callbacks.
        stand_in = object.__new__(type(member))
        vars(stand_in).update(vars(member), set_epoch=partial(self._set_epoch, member))
        return stand_in

    def skip_epoch(self) -> None:
        """Call `set_epoch` as the loop would, for an epoch that begins without it."""
        self.__dict__["_first_epoch"] += 1
        for call in list(self._last_calls.values()):
            call()

    def _set_epoch(self, member: Any, epoch: int = 0, *rest: object, **named: object) -> None:
        self._check_epoch(epoch)
        self._last_calls[id(member)] = partial(self._set_epoch, member, epoch, *rest, **named)
        member.set_epoch(self._first_epoch + epoch, *rest, **named)


class LoopCheck:
    """The check that a loop which was told nothing of the resume has started where we meant it to."""

    def __init__(self, trainer: Trainer, adapter: TrainerAdapter, saved_step: int) -> None:
        self._trainer, self._adapter, self._saved_step = trainer, adapter, saved_step
        self._first_step = next(
            step for step in count(saved_step) if not adapter.skips_data(trainer.args, step)
        )
        self._batches_taken = 0  # for the first step, and before it began
        self._has_step = self._has_epoch = False

    def at_start(self) -> None:
        step = self._trainer.state.global_step
        self._require(step == self._saved_step, f"it starts at step {step}, not {self._saved_step}")

    def counting(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            if not self._has_step and self._trainer.state.global_step >= self._first_step:
                self._batches_taken += 1
                self._require(self._batches_taken == 1, "it skips batches, or reads them ahead")
            yield batch

    def on_step_begin(self, event: Event, *arguments: Any) -> TrainerControl:
        if not self._has_step:
            self._has_step, step = True, self._trainer.state.global_step
            self._require(step == self._first_step, f"it starts at step {step}, not {self._first_step}")
            self._require(
                self._batches_taken == 1, "its first batch is not from the loader that it was given"
            )
        return event(*arguments)

    def epoch(self, epoch: int) -> None:
        self._require(self._has_epoch or epoch == 0, "it skips epochs")
        self._has_epoch = True

    def at_end(self) -> None:
        self._require(self._has_step or self._first_step != self._saved_step, "it has ended without a step")

    def _require(self, holds: bool, fault: str) -> None:
        if not holds:
            raise not_resumable(self._trainer, self._adapter, fault)

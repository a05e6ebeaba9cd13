"""One call of `train` under `paddle-ucx run`, which continues the run in its output folder."""

import inspect
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from paddle_ucx import nodes, storage
from paddle_ucx._util import patching
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import TrainerError
from paddle_ucx.integrations import run_records, run_start, select_checkpoint
from paddle_ucx.integrations.adapter import Event, Trainer, TrainerAdapter, TrainerControl, TrainerState
from paddle_ucx.integrations.hook_points import position_of
from paddle_ucx.integrations.output import Destination
from paddle_ucx.integrations.run_records import StartRecord, TrainCalls
from paddle_ucx.integrations.run_start import FIRST_START_OPTIONS, Start, Wish
from paddle_ucx.integrations.single_pass import Unverified
from paddle_ucx.state import discovery
from paddle_ucx.state.remote import Remote
from paddle_ucx.storage import scratch

RESUME = "resume_from_checkpoint"
# Set on the training arguments while it is we who have turned `overwrite_output_dir` on, until `train`.
CLAIMED = "_ucx_claimed_output_dir"

_TASK = "paddle-ucx run"
_log = logging.getLogger("paddle_ucx")


class TrainCall:
    """It runs around the `train` of `attach`, and chooses that one's checkpoint."""

    def __init__(self, trainer: Trainer, adapter: TrainerAdapter, calls: TrainCalls) -> None:
        self._trainer, self._adapter, self._calls = trainer, adapter, calls
        self._destination = Destination.of(trainer)
        self._local = self._destination.output_dir()  # where the library works
        self._output_dir = scratch.origin_of(self._local)
        self._disks = nodes.Disks()
        self._roots: list[Path] = []  # the folders whose records this rank keeps
        self._site = run_records.call_site()
        self._record: StartRecord | None = None
        self._checkpoint: str | None = None
        self._library_folder: str | None = None
        self._ignoring: Sequence[str] = ()
        self._continues = self._has_begun = self._has_trained = False
        self._number = 1

    def run(self, train: Callable[..., object], arguments: tuple[Any, ...], named: dict[str, Any]) -> object:
        """A collective call."""
        position = position_of(RESUME, train, arguments)
        with current_coordinator() as coordinator:
            self._choose(arguments[position - 1] if position else named.get(RESUME))
            with self._installed():
                outcome = _call_with(self._checkpoint, train, arguments, named)
            coordinator.barrier(_TASK)
            coordinator.run(_TASK, self._note_return)
        for root in filter(None, [self._output_dir, self._destination.remote_of(self._local)]):
            self._calls.note_return(root, self._site)
        return outcome

    def note_folder(
        self, train: Callable[..., object], arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> None:
        """From the call that `attach` makes, which may name a subfolder or a local copy of the checkpoint."""
        position = position_of(RESUME, train, arguments)
        self._library_folder = arguments[position - 1] if position else named.get(RESUME)

    def run_inner(
        self, train: Callable[..., object], arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> Any:
        """For the `train` that an override calls, perhaps without the checkpoint or with another."""
        if self._has_trained:
            raise TrainerError(
                f"{type(self._trainer).__name__}.train",
                "it calls the library's train twice, and a restart could not tell their checkpoints apart",
                "Make each of them a call of trainer.train, or start this job without paddle-ucx run",
            )
        position = position_of(RESUME, train, arguments)
        wish = arguments[position - 1] if position else named.get(RESUME)
        if self._continues or wish is True:
            outcome = _call_with(self._library_folder, train, arguments, named)
        else:
            outcome = train(*arguments, **named)
        self._has_trained = True
        return outcome

    def _choose(self, wish: Wish) -> None:
        args, coordinator = self._trainer.args, current_coordinator()
        if vars(args).pop(CLAIMED, False):
            patching.replace(args, overwrite_output_dir=False)

        if self._destination.remote and self._destination.place:  # the ranks' paths may differ
            placed = coordinator.run_on_rank0(_TASK, lambda: str(self._destination.remote_of(self._local)))
            self._destination.copies[self._local.absolute()] = storage.as_path(placed)
        remote = self._destination.remote_of(self._local)
        is_left = self._adapter.why_own_saves(args)
        self._disks = (
            nodes.Disks(is_leader=not coordinator.rank) if is_left else nodes.disks_of(self._output_dir)
        )
        self._roots = [remote] if remote and not coordinator.rank else []
        self._roots += [self._output_dir] if self._disks.is_leader else []

        def decide() -> tuple[int, Start, StartRecord] | None:
            if coordinator.rank != decider:
                return None
            root = max(self._roots, key=self._progress_in)
            earlier = self._calls.earlier_folders(root, self._site)
            number = len(earlier) + 1
            folder, local = (run_records.folder_of_call(path, number) for path in (root, self._output_dir))
            if earlier:
                _log.warning("This is call %d of train on its output_dir. It saves in %s.", number, local)
            named = wish if isinstance(wish, bool) or not wish else scratch.origin_of(storage.as_path(wish))
            named = None if select_checkpoint.is_from_working_folder(wish, args) else named
            return number, *run_start.decide(named, args, folder, earlier, local)

        # Any disk may be new, or have missed the last saves. The folder that has come furthest knows the run.
        decider = coordinator.reduce(
            _TASK,
            lambda: max(map(self._progress_in, self._roots), default=[]),
            lambda by_rank: by_rank.index(max(by_rank)),
        )
        decided = coordinator.reduce(_TASK, decide, lambda by_rank: by_rank[decider])
        assert decided is not None
        self._number, (checkpoint, self._ignoring), record = decided
        self._record, self._continues = StartRecord(*record), checkpoint is True
        self._checkpoint = self._newest() if checkpoint is True else checkpoint or None
        if self._continues and not self._ignoring and not coordinator.rank:
            _log.warning(
                "Continuing the run from %s. To start anew, use another output_dir.", self._checkpoint
            )

    def _note_return(self) -> None:
        for root in self._roots:
            self._calls.write(root, self._site, self._number, True)

    def _progress_in(self, root: Path) -> list[int]:
        number = len(self._calls.earlier_folders(root, self._site)) + 1
        saved = run_records.finished(run_records.folder_of_call(root, number))
        return [number, *max(((entry.sequence, entry.step) for entry in saved), default=())]

    def _newest(self) -> str | None:
        args, coordinator, record = self._trainer.args, current_coordinator(), self._record
        folder = run_records.folder_of_call(self._output_dir, self._number)
        remote = self._destination.remote_of(run_records.folder_of_call(self._local, self._number))
        if self._adapter.why_own_saves(args) or (not remote and self._is_scattered_by_library(folder)):
            assert record
            state_file = self._adapter.state_file
            name = coordinator.run_on_rank0(
                _TASK, lambda: run_start.newest_of_library(folder, record, state_file).name
            )
            return os.fspath(folder / name)
        weights_only = "ignore_load_lr_and_optim" in self._ignoring
        # `attach` then checks the checksums, perhaps as it loads. An override could read the files earlier.
        is_networked = any(map(storage.is_networked, filter(None, [folder, remote])))
        verifies = coordinator.any(_TASK, not is_networked or self._adapter.overrides(self._trainer, "train"))
        if remote:
            location = Remote(folder, remote, self._disks.leader).find_latest(
                checksums=verifies, weights_only=weights_only
            )
        else:
            location = discovery.find_latest(
                folder, coordinator, checksums=verifies, weights_only=weights_only
            )
        return (str if verifies else Unverified)(location.path) if location else None

    def _is_scattered_by_library(self, folder: Path) -> bool:
        return not self._disks.is_shared and not any(
            entry.commit for entry in nodes.entries(self._disks, folder)
        )

    @contextmanager
    def _installed(self) -> Iterator[None]:
        trainer, args = self._trainer, self._trainer.args
        changed: dict[str, object] = {option: option in self._ignoring for option in FIRST_START_OPTIONS}
        if self._continues:
            changed[RESUME] = self._checkpoint
        if self._number > 1:
            for option in "output_dir", "output_signal_dir":
                folder = storage.as_path(getattr(args, option) or args.output_dir)
                changed[option] = os.fspath(run_records.folder_of_call(folder, self._number))
        with ExitStack() as stack:
            stack.enter_context(patching.replaced(args, **changed))
            handler = trainer.callback_handler
            stack.enter_context(
                patching.wrapped(handler, on_train_begin=self._begin, on_step_end=self._end_step)
            )
            stack.enter_context(patching.wrapped(trainer, training_step=self._begin))
            yield

    def _begin(self, upstream: Callable[..., object], /, *arguments: Any, **named: Any) -> object:
        """Only now has the checkpoint proved usable, and no other job owns the folder."""
        if not self._has_begun:
            self._has_begun = True
            self._require_resumed()
            assert self._record
            for root in self._roots:
                self._record.write(run_records.folder_of_call(root, self._number))
                self._calls.write(root, self._site, self._number, False)
        return upstream(*arguments, **named)

    def _require_resumed(self) -> None:
        if not (self._continues and self._checkpoint) or self._trainer.args.ignore_load_lr_and_optim:
            return
        step = int(self._checkpoint.rpartition("-")[2])
        if self._trainer.state.global_step != step:
            raise TrainerError(
                f"{type(self._trainer).__name__}.train",
                f"it begins at step {self._trainer.state.global_step}, and not from {self._checkpoint}",
                "Have it resume from its resume_from_checkpoint argument, or use another output_dir",
            )

    def _end_step(
        self, event: Event, args: Any, state: TrainerState, control: TrainerControl
    ) -> TrainerControl:
        """The last step is saved, so that a finished run that is started again repeats none."""
        control = event(args, state, control)
        strategy = getattr(args.save_strategy, "value", args.save_strategy)
        if state.global_step >= state.max_steps and strategy == "steps" and args.save_steps > 0:
            control.should_save = True
        return control


def takes_checkpoint(train: Callable[..., object]) -> bool:
    """Whether an override of `train` can be given one by name."""
    parameters = inspect.signature(train).parameters
    return RESUME in parameters or any(other.kind is other.VAR_KEYWORD for other in parameters.values())


def _call_with(
    checkpoint: str | None, train: Callable[..., object], arguments: tuple[Any, ...], named: dict[str, Any]
) -> object:
    if position := position_of(RESUME, train, arguments):
        return train(*arguments[: position - 1], checkpoint, *arguments[position:], **named)
    return train(*arguments, **named | {RESUME: checkpoint} if checkpoint or RESUME in named else named)

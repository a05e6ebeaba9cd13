"""`Checkpointer`."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Integral, Real
from types import TracebackType
from typing import Any, Literal, SupportsFloat

from paddle_ucx import storage
from paddle_ucx.backend.protocols import Optimizer
from paddle_ucx.checkpoint.io.snapshot import buffers
from paddle_ucx.checkpoint.planning.keys import Slice
from paddle_ucx.distributed.coordinator import current_coordinator, require_same
from paddle_ucx.errors import CheckpointError
from paddle_ucx.state import in_flight, metrics, objects, resume_steps, save, training_state
from paddle_ucx.state.discovery import Location
from paddle_ucx.state.exactness import Allowed, Exactness
from paddle_ucx.state.last_step import LastStep
from paddle_ucx.state.objects import State
from paddle_ucx.state.preemption import Preemption
from paddle_ucx.state.resume import resume
from paddle_ucx.state.retention import RetentionPolicy
from paddle_ucx.state.run_folders import RunFolders
from paddle_ucx.state.save import SaveOptions
from paddle_ucx.state.training_state import TrainingState
from paddle_ucx.storage import PathLike
from paddle_ucx.storage.names import STEP_FOLDER

_TASK, _TIME = "Checkpointer", "time"


class Checkpointer:
    """The checkpoints of a training loop: its resume, its saves, their retention, and a save at SIGTERM.

    Use it in a `with` block. Under launch every rank makes the same calls.

    Args:
        output_dir: The folder that holds the `checkpoint-N`.
        state: Other objects by name, as for `save`. Put the loader there.
        every: Save each step whose number is a multiple of this.
        every_seconds: Save when this long has passed since the last save began.
        keep: How many of the newest checkpoints stay. Without it all do.
        keep_every: Those whose step is a multiple of this stay too.
        keep_best: So do this many with the best `metric`.
        best: Whether the lowest or the highest metric is the best.
        background: Whether training continues while a checkpoint is written.
        overlap: Whether it also does while the weights and the optimizer's state are copied.
        on_signal: Whether SIGTERM makes the ranks save and exit.
        remote: A URL or a shared folder that gets a copy of each checkpoint. `resume` looks there too.
        remote_every: Copy only the steps that are multiples of this, and the job's last checkpoint.
        share_reads: As for `ucx.resume`.
    """

    def __init__(
        self,
        output_dir: PathLike,
        model: Any,
        optimizer: Optimizer | None = None,
        *,
        state: State | None = None,
        scaler: Any = None,
        every: int | None = None,
        every_seconds: float | None = None,
        keep: int | None = None,
        keep_every: int | None = None,
        keep_best: int = 1,
        best: Literal["min", "max"] = "min",
        background: bool = True,
        overlap: bool = True,
        on_signal: bool = True,
        remote: PathLike | None = None,
        remote_every: int | None = None,
        slices: Mapping[str, Slice] | None = None,
        threads: int | None = None,
        share_reads: bool | None = None,
    ) -> None:
        counts = {"every": every, "keep": keep, "keep_every": keep_every, "remote_every": remote_every}
        for name, count in counts.items():
            if count is not None:
                _require_count(name, count, 1)
        _require_count("keep_best", keep_best, 0)
        if not (every_seconds is None or (isinstance(every_seconds, Real) and every_seconds > 0)):
            raise CheckpointError("every_seconds", f"it is {every_seconds!r}", "Give a number above 0")
        if best not in ("min", "max"):
            raise CheckpointError("best", f"it is {best!r}", 'Give "min" or "max"')
        if remote_every and remote is None:
            raise CheckpointError("remote_every", "there is no remote", "Give remote= too")
        objects.checked(state)
        resume_steps.check_share_reads(share_reads)
        self.output_dir = storage.as_path(output_dir)
        self.extra: dict[str, Any] = {}
        self._model, self._optimizer, self._state, self._scaler = model, optimizer, state, scaler
        self._every, self._every_seconds = every, every_seconds
        self._run = RunFolders(
            self.output_dir, remote, remote_every, RetentionPolicy(keep, keep_every, keep_best, best)
        )
        self._background, self._overlap, self._on_signal = background, overlap, on_signal
        self._slices, self._threads, self._share_reads = slices, threads, share_reads
        self._block: ExitStack | None = None
        self._preemption = Preemption(on_signal)
        self._last_step: LastStep | None = None
        self._due_at: float | None = None  # on rank 0

    def __enter__(self) -> "Checkpointer":
        if self._block:
            raise CheckpointError(_TASK, "its with block is already open", "Enter it once")
        before, self._preemption = self._preemption, Preemption(self._on_signal, self._save_last_step)
        self._preemption.begin_at(before.saved_step)
        with ExitStack() as block:
            if self._on_signal:
                state, leave = self._state or {}, self._preemption.leave
                self._last_step = LastStep(
                    self._model, self._optimizer, state, lambda: self.extra, self._describe, leave
                )
                block.callback(setattr, self, "_last_step", None)
                block.enter_context(self._last_step.watching())
            block.enter_context(self._preemption.watching())
            block.enter_context(self._owning_output())
            self._block = block.pop_all()
        self._restart_clock()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if block := self._block:
            self._block = None
            block.__exit__(kind, error, traceback)

    def resume(self, path: PathLike | None = None, *, reseed: int | None = None, allow: Allowed = ()) -> int:
        """Restore the newest complete checkpoint, or the one at `path`. Returns its step, or else 0.

        `reseed` and `allow` are those of `ucx.resume`.
        """
        coordinator = current_coordinator()
        if self._last_step:
            self._last_step.forget()
        coordinator.run(_TASK, in_flight.wait)
        exactness = coordinator.run(_TASK, lambda: Exactness(allow, "resume"))
        restore = partial(
            resume,
            model=self._model,
            optimizer=self._optimizer,
            state=self._state,
            scaler=self._scaler,
            reseed=reseed,
            slices=self._slices,
            threads=self._threads,
            share_reads=self._share_reads,
            allow=exactness.allowed,
        )
        if path is not None:
            location, extra = Location(named := storage.as_path(path), named), restore(path)
        elif newest := resume_steps.load_newest(
            self._run.find_latest, lambda found: (found, restore(found)), exactness
        ):
            location, extra = newest
        else:
            return 0
        folder = location.path
        self.extra = dict(extra) if isinstance(extra, Mapping) else {}
        name = STEP_FOLDER.fullmatch(folder.name)
        if not isinstance(step := self.extra.pop("step", None), Integral) and not name:
            cause = "neither its name nor its extra gives the step"
            raise CheckpointError(folder, cause, "Name it checkpoint-N, with N the step")
        step = int(name[1] if name else step)
        self._run.note_resume(location, is_named=path is not None)
        self._preemption.begin_at(step)
        self._restart_clock()
        return step

    def step(self, step: int) -> bool:
        """Tell it that this many steps are done. It saves if that is due, and returns whether it did.

        After SIGTERM it saves and raises SystemExit.
        """
        preemption = self._open(step)
        is_time = _TIME in preemption.reach(step)
        is_due = is_time or bool(self._every and not step % self._every)
        if not (is_due or preemption.is_stopping):
            # For the next step, so that the ranks answer while they compute and none has to wait.
            if self._due_at is not None and time.monotonic() >= self._due_at:
                self._due_at = None
                preemption.agreement.request(_TIME)
            if self._last_step and step != preemption.saved_step:
                self._last_step.note(step)
            return False
        saves = step != preemption.saved_step
        if saves and not preemption.is_stopping:
            self.save(step)
        elif is_time:
            self._restart_clock()
        self._leave_if_stopping(step, None)
        return saves

    def save(self, step: int, *, metric: SupportsFloat | None = None) -> None:
        """Save this step now, due or not, as after an evaluation or at the end.

        Args:
            metric: The checkpoint's score. Without it, a step that is saved again keeps the one it has.
        """
        preemption = self._open(step)
        with preemption.saving():
            # A signal may come while a rank waits for the save in flight, or for this one.
            in_flight.succeeds()
            current_coordinator().barrier(_TASK)
            preemption.reach(step)
            if preemption.is_stopping:
                preemption.wait_for_save()
            self._save(step, metric, self._background and not preemption.is_stopping)
            preemption.reach(step)
        self._leave_if_stopping(step, metric)

    def wait(self) -> None:
        """Until the last checkpoint is committed. Raises if its save has failed."""
        with self._preemption.saving():
            self._preemption.wait_for_save()

    @contextmanager
    def _owning_output(self) -> Iterator[None]:
        with self._run.owned(), ExitStack() as memory:
            memory.callback(buffers.drop_spare)
            try:
                yield
                self.wait()
                self._run.copy_last()
            except BaseException as error:
                in_flight.wait_after(error)
                raise

    def _open(self, step: int) -> Preemption:
        if not self._block:
            remedy = "Write: with ucx.Checkpointer(...) as checkpoints"
            raise CheckpointError(_TASK, "it is used outside its with block", remedy)
        _require_count("step", step, 0)
        if self._last_step:
            self._last_step.forget()
        self._run.require_no_other_run()
        return self._preemption

    def _restart_clock(self) -> None:
        if self._every_seconds and not current_coordinator().rank:
            self._due_at = time.monotonic() + self._every_seconds

    def _leave_if_stopping(self, step: int, metric: SupportsFloat | None) -> None:
        if (preemption := self._preemption).is_stopping:
            preemption.wait_for_save()
            if step != preemption.saved_step:
                self._save(step, metric, background=False)
            self._run.copy_last()
            preemption.leave()

    def _save_last_step(self) -> None:
        if self._last_step:
            if not self._block:  # it has ended, and training with it
                self._last_step.keep()

            def save_and_copy(step: int, state: TrainingState) -> None:
                self._save(step, None, False, lambda _: state)
                self._run.copy_last()

            self._last_step.save(save_and_copy)

    def _describe(self, step: int) -> TrainingState:
        if "step" in self.extra:
            raise CheckpointError("extra", 'its key "step" is the Checkpointer\'s', "Use another key")
        extra = {"step": int(step), **self.extra}
        return training_state.describe(
            self._model, self._optimizer, extra, self._state, self._scaler, self._slices
        )

    def _save(
        self,
        step: int,
        metric: SupportsFloat | None,
        background: bool,
        describe: Callable[[int], TrainingState] | None = None,
    ) -> None:
        def check() -> tuple[int, float | None]:
            try:
                return int(step), None if metric is None else float(metric)
            except (TypeError, ValueError):
                raise CheckpointError("metric", f"it is {metric!r}", "Give one number") from None

        def agree(by_rank: list[tuple[int, float | None]]) -> float | None:
            require_same("step", [step for step, _ in by_rank])
            return by_rank[0][1]

        self._preemption.wait_for_save()
        folder = self.output_dir / f"checkpoint-{step}"
        score = current_coordinator().reduce(_TASK, check, agree)
        if score is None and step == self._preemption.saved_step:
            score = self._run.metric_of(folder.name)
        rotate = partial(self._run.after_commit, folder.absolute(), step)
        options = SaveOptions(
            self._threads, False, background, self._overlap, metrics.as_files(score), rotate
        )
        self._restart_clock()
        save.start(folder, self._optimizer, partial(describe or self._describe, step), options)
        self._preemption.note_save(step)


def _require_count(name: str, value: object, least: int) -> None:
    is_integer = type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
    if not (is_integer and int(value) >= least):  # type: ignore[call-overload]
        raise CheckpointError(name, f"it is {value!r}", f"Give an integer of at least {least}")

"""SIGTERM in a training loop: the ranks come to the same step, where the caller saves, and leave together."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from queue import SimpleQueue
from typing import NoReturn

from paddle_ucx._util import bounded_exit
from paddle_ucx._util.sigterm import SigtermHandler
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.distributed.step_agreement import StepAgreement
from paddle_ucx.errors import CheckpointError, RankLostError, UcxError
from paddle_ucx.state import in_flight

STATUS = 128 + signal.SIGTERM  # as a shell reports a process that the signal has ended
# A job with nothing to save waits this long for a step's end, or two steps' time. It may be replaying data.
PATIENCE_SECONDS = 10.0
LATE_SECONDS = 2.0  # before a loop that comes to no point is taken to evaluate

_SIGNAL, _FAILURE = "signal", "failure"
_UNWINDING_SECONDS, _POLL_SECONDS = 5.0, 0.05
_log = logging.getLogger("paddle_ucx")


class Preemption:
    """The points of a loop at which all ranks can act on a signal, a failed save or the caller's own reasons.

    Attributes:
        is_stopping: Whether the ranks have agreed to stop. It turns True at the same point on all.
        saved_step: The step of the last save, which may be in flight, or the one at which the job began.
    """

    def __init__(self, on_signal: bool, save_last_step: Callable[[], None] | None = None) -> None:
        """`save_last_step` is a collective call, for a loop that comes to no point after the signal."""
        self._save_last_step = save_last_step
        self.is_stopping = False
        self.saved_step = self._step = 0
        self.step_seconds, self.step_began = 0.0, time.monotonic()
        self._on_signal = on_signal
        self._handler = SigtermHandler(self._on_sigterm, self._tell_ranks)
        self._is_heard = self._is_saving = self._must_leave = False
        self._news: SimpleQueue[bool] = SimpleQueue()  # a signal handler may put into it
        self._ended = threading.Event()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A collective call, and so is a normal end of the block.

        After a signal it raises SystemExit, unless that would lose steps which nothing here can save.
        """
        with ExitStack() as stack:
            stack.callback(self._prepare_exit)
            self.agreement = stack.enter_context(closing(StepAgreement(self._hear)))
            if self._on_signal and threading.current_thread() is threading.main_thread():
                if SigtermHandler.is_any_installed():
                    raise CheckpointError(
                        "on_signal",
                        "another Checkpointer or trainer waits for SIGTERM, and only one could save",
                        "Pass this model and optimizer in the other's state=, or give one on_signal=False",
                    )
                stack.enter_context(self._handler.installed())
            try:
                with self._watching_for_idleness() if self._handler.is_active else nullcontext():
                    yield
                if self.has_any_rank_heard():
                    self._end_after_signal()
            except Exception as error:
                is_failure = isinstance(error, UcxError) and not isinstance(error, RankLostError)
                if is_failure or not self._is_heard:
                    raise
                # Perhaps only because another rank has left. The scheduler must start this job again.
                _log.error("This error has followed SIGTERM.", exc_info=error)
                self._handler.has_ended_job = True
                raise SystemExit(STATUS) from error

    def begin_at(self, step: int) -> None:
        """The job is as its checkpoint of that step has it, or has yet to take its first one."""
        self.saved_step = self._step = step
        self.step_began = time.monotonic()

    def reach(self, step: int) -> set[str]:
        """Returns the reasons that the ranks have agreed on for this point. Raises a failed save's error."""
        if step != self._step:
            now = time.monotonic()
            self._step, self.step_seconds, self.step_began = step, now - self.step_began, now
        reasons = self.agreement.reach(step)
        self.is_stopping |= _SIGNAL in reasons
        if _FAILURE in reasons and not self.is_stopping:
            self.wait_for_save()
        return reasons

    def has_any_rank_heard(self) -> bool:
        """A collective call, for a loop's end, where no later point is left to agree on."""
        return current_coordinator().any("ending the training", self._is_heard)

    def note_save(self, step: int) -> None:
        self.saved_step = step
        in_flight.on_failure(lambda: self.agreement.request(_FAILURE))

    def wait_for_save(self) -> None:
        """A collective call. Once the ranks are stopping, a failure only means that they must save again."""
        try:
            current_coordinator().run("saving", in_flight.wait)
        except Exception:
            self.saved_step = -1
            if not self.is_stopping:
                raise

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Within the block the job is not taken for idle."""
        was_saving, self._is_saving = self._is_saving, True
        try:
            yield
        finally:
            self._is_saving = was_saving

    def leave(self) -> NoReturn:
        _log.warning("Leaving after SIGTERM. The job continues from step %d.", self.saved_step)
        self._handler.has_ended_job = True
        raise SystemExit(STATUS)

    def _end_after_signal(self) -> None:
        if self._save_last_step:
            self._save_last_step()
        elif self._step != self.saved_step:
            _log.warning(
                "SIGTERM has come too late for a checkpoint of step %d. Training is over, so the script goes "
                "on and can save the model.",
                self._step,
            )
            self._handler.is_postponed = True
            return
        self.leave()

    def _prepare_exit(self) -> None:
        if self._handler.has_ended_job and threading.current_thread() is threading.main_thread():
            bounded_exit.expect(STATUS, finish=in_flight.succeeds)

    def _on_sigterm(self) -> None:
        # If it is leaving already, a second SystemExit would break off the cleanup.
        if self._must_leave and self._is_between_saves() and not self._handler.has_ended_job:
            self._must_leave = False
            self.leave()
        self._tell_ranks()

    def _tell_ranks(self) -> None:
        if not self._is_heard:
            self.agreement.request(_SIGNAL)
            self._hear({_SIGNAL})

    def _hear(self, reasons: set[str]) -> None:
        if _SIGNAL in reasons:
            self._is_heard = True
            self._news.put(True)

    @contextmanager
    def _watching_for_idleness(self) -> Iterator[None]:
        (thread := threading.Thread(target=self._leave_if_idle, name="ucx-preemption", daemon=True)).start()
        try:
            yield
        finally:
            self._ended.set()
            self._news.put(False)
            thread.join()

    def _leave_if_idle(self) -> None:
        """On a thread. Without it, a long resume or replay of data would last until SIGKILL."""
        if not self._news.get():
            return
        deadline = time.monotonic() + max(PATIENCE_SECONDS, 2 * self.step_seconds)
        if self._save_last_step and not self._ended.wait(LATE_SECONDS):
            saved_step = self.saved_step
            try:
                self._save_last_step()
            except RankLostError:
                pass  # the others have left, or are saving at a step's end
            except UcxError as error:
                _log.error("The last step could not be saved during the evaluation. %s", error)
            if self.saved_step != saved_step:
                deadline = 0.0
        # An exception from a handler may land anywhere, so a job that can come to a point gets the time.
        while time.monotonic() < deadline or not self._is_idle():
            if self._ended.wait(_POLL_SECONDS):
                return
        self._must_leave = True
        self._handler.interrupt()
        if not self._ended.wait(_UNWINDING_SECONDS) and self._is_idle():
            # It waits in C++, where no handler runs, or a bare `except` has swallowed the SystemExit.
            sys.stdout.flush()
            os._exit(STATUS)

    def _is_idle(self) -> bool:
        return in_flight.succeeds() and self._is_between_saves()

    def _is_between_saves(self) -> bool:
        return self._step == self.saved_step and not (self._is_saving or self.is_stopping)

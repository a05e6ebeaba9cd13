"""The hooks on a trainer's saves. Each checkpoint is committed before an older one is deleted."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from paddle_ucx import storage
from paddle_ucx._util import patching
from paddle_ucx.checkpoint.io.snapshot import buffers
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import CheckpointError, UcxError
from paddle_ucx.integrations import async_writes, checkpoint_save, finetuning
from paddle_ucx.integrations.attachment import Attachment
from paddle_ucx.integrations.callback_files import EarlyFiles, OnSaveFiles, Verdict
from paddle_ucx.integrations.callback_states import listens
from paddle_ucx.integrations.checkpoint_save import TASK, EarlyNames, SaveRequest, WrittenCheckpoint
from paddle_ucx.integrations.data_hooks import DataHooks
from paddle_ucx.integrations.output import Output
from paddle_ucx.integrations.pending_commit import PendingCommit
from paddle_ucx.integrations.rotation import Rotation, without_copies
from paddle_ucx.integrations.trainer_objects import TrainerObjects
from paddle_ucx.state import in_flight
from paddle_ucx.state.preemption import Preemption
from paddle_ucx.state.save import SaveOptions

_log = logging.getLogger("paddle_ucx")


class SaveHooks:
    """The hooks on a trainer's saves, for one call of `train`. All but `before_step` are collective."""

    def __init__(
        self,
        attachment: Attachment,
        output: Output,
        data: DataHooks,
        objects: TrainerObjects,
        options: SaveOptions,
        preemption: Preemption,
    ) -> None:
        self._output, self._options, self._preemption = output, options, preemption
        self._has_listeners = self._has_warned = self._is_epoch_over = False
        self._attachment, (trainer, adapter, *_) = attachment, attachment
        self.rotation = Rotation(trainer, adapter, output)
        self._trainer, self._adapter, self._data, self._objects = trainer, adapter, data, objects
        self._early_files: EarlyFiles | None = None  # on each disk's leader
        self._written: WrittenCheckpoint | None = None
        self._earlier_best: Path | None = None

    def begin(self) -> None:
        def look() -> EarlyFiles | None:
            return EarlyFiles(storage.real_path(self._output.folder)) if self._output.is_leader else None

        self._early_files = current_coordinator().run(TASK, look)

    @contextmanager
    def installed(self) -> Iterator[None]:
        trainer = self._trainer
        with (
            patching.wrapped(
                trainer,
                _save_checkpoint=self._save_checkpoint,
                _sorted_checkpoints=without_copies,
                _maybe_log_save_evaluate=self._maybe_log_save_evaluate,
            ),
            patching.wrapped(trainer.callback_handler, on_save=self._on_save),
            finetuning.keeping_frozen_weights(trainer),
            ExitStack() as memory,
        ):
            memory.callback(buffers.drop_spare)
            try:
                yield
            except BaseException as error:
                # An async save may be written in full, and the other ranks may be stopping too.
                memory.callback(async_writes.stop_writers, trainer)
                if (written := self._take()) and written.pending:
                    is_orderly = _is_orderly_exit(error)
                    written.pending.release("commit" if is_orderly else "commit if the others come soon")
                    if not is_orderly:
                        in_flight.wait_after(error)
                    with nullcontext() if is_orderly else suppress(UcxError):
                        in_flight.wait()
                raise
            self.finish()

    def take_best_along(self) -> None:
        """A resumed run may have had no remote. An empty one gets its best checkpoint after the next save."""
        best = self._trainer.state.best_model_checkpoint
        if current_coordinator().all(TASK, bool(best)):
            self._earlier_best = self._output.locate(best)
            self._copy_earlier_best()

    def before_step(self) -> None:
        if self._early_files:
            with suppress(UcxError):  # the save will report it, on every rank
                self._early_files.note_step(f"checkpoint-{self._trainer.state.global_step + 1}")

    def after_epoch(self) -> None:
        self._is_epoch_over = True

    def finish(self, wait: bool = True) -> None:
        """Commit the last save, copy it and rotate. Without `wait`, one in the background goes on."""
        if (written := self._written) is None:
            return
        folder = written.request.folder
        if not written.pending and not wait and self._uploads_in_background():
            upload = PendingCommit(lambda order: self._after_commit(folder), ExitStack())
            self._written = written = replace(written, pending=upload)
        if pending := written.pending:
            pending.release()
            if not wait:
                if pending.has_succeeded:
                    self.rotation.run(folder)
                return
        self._written = None
        if pending:
            current_coordinator().run(TASK, in_flight.wait)
        else:
            with self._preemption.saving():
                self._upload(folder)
        current_coordinator().run(TASK, lambda: self.rotation.run(folder))

    def _uploads_in_background(self) -> bool:
        return bool(self._output.remote and self._options.background and not self._preemption.is_stopping)

    def _upload(self, folder: Path) -> None:
        if remotes := self._output.remotes:
            for remote in remotes:
                remote.upload(folder if remote is remotes[0] else remote.output_dir / folder.name)
            self._copy_earlier_best()
            self._earlier_best = None
            self.rotation.note_upload()
            if working := self._output.working:
                step, syncs = int(folder.name.rpartition("-")[2]), self._trainer.args.local_process_index == 0
                current_coordinator().run(TASK, lambda: working.sync_or_warn(step) if syncs else None)

    def _copy_earlier_best(self) -> None:
        if best := self._earlier_best:
            for remote in self._output.remotes:
                remote.backfill(best)

    def _take(self) -> WrittenCheckpoint | None:
        """If what follows fails, nothing is left to commit or to rotate for."""
        written, self._written = self._written, None
        return written

    def _save_checkpoint(self, upstream: Callable[..., object], *arguments: Any, **named: Any) -> object:
        self.finish()
        self._output.close_gathered()
        folder = (
            storage.as_path(self._trainer.args.output_dir) / f"checkpoint-{self._trainer.state.global_step}"
        )
        write, then = partial(upstream, *arguments, **named), partial(self._after_commit, folder)
        request = SaveRequest(
            folder, self._output.disks, write, then, self._may_use_background(), self._options.overlap
        )
        return self._save(request, lambda: self._early_files.in_folder(folder) if self._early_files else {})

    def _may_use_background(self) -> bool:
        """Code that runs right after a save may copy or upload the checkpoint, and must find it complete."""
        callbacks, coordinator = self._trainer.callback_handler.callbacks, current_coordinator()
        names = [f"{type(callback).__name__}.on_save" for callback in callbacks if _uses_checkpoint(callback)]
        reader = coordinator.first_reason(TASK, next(iter(names), None))
        self._has_listeners = reader is not None
        if self._adapter.overrides(self._trainer, "_save_checkpoint"):
            reader = f"{type(self._trainer).__name__}._save_checkpoint"
        if reader and self._options.background and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "Saves do not use the background, since %s may need the complete checkpoint.", reader
            )
        return self._options.background and not reader and not self._preemption.is_stopping

    def _after_commit(self, folder: Path) -> None:
        """On the save's thread."""
        self._upload(folder)
        if not self.rotation.is_overridden:  # a subclass's code stays on the training thread
            self.rotation.run(folder)

    def _maybe_log_save_evaluate(
        self,
        method: Callable[..., object],
        tr_loss: object,
        model: object,
        epoch: int,
        *rest: Any,
        **named: Any,
    ) -> object:
        """After the last epoch the library reads the best checkpoint, with no event before that."""
        result, trainer = method(tr_loss, model, epoch, *rest, **named), self._trainer
        is_last = trainer.control.should_training_stop or epoch + 1 >= trainer.state.num_train_epochs
        is_resuming = tr_loss is None  # a run that is over may end right after that
        if (is_resuming or (self._is_epoch_over and is_last)) and trainer.args.load_best_model_at_end:
            self.finish()
        self._is_epoch_over = False
        return result

    def _save(self, request: SaveRequest, early_files: EarlyNames) -> object:
        if not request.disks.is_shared:  # the library rotates only on the nodes of its first replica
            self.rotation.defer(
                self._trainer._rotate_checkpoints, use_mtime=True, output_dir=self._trainer.args.output_dir
            )
        with patching.wrapped(self._trainer, _rotate_checkpoints=self.rotation.defer):
            returned, self._written = checkpoint_save.save(
                self._attachment, self._data, self._objects, request, early_files
            )
        if self._written is None:
            current_coordinator().run(TASK, lambda: self.rotation.run(None))
        elif self._early_files and self._written.files:
            self._early_files.note_save(request.folder, self._written.files)
        return returned

    def _on_save(self, upstream: Callable[..., object], *arguments: Any, **named: Any) -> object:
        """A callback of ours could not do this: it would not run after another one has raised."""
        # Until its copy is committed, the job must not be taken for one that has nothing left to save.
        with self._preemption.saving() if self._output.remote else nullcontext():
            return self._call_on_save(partial(upstream, *arguments, **named))

    def _call_on_save(self, on_save: Callable[[], object]) -> object:
        written = self._written
        if written is None or not self._has_listeners:
            control = on_save()
        else:
            watched = self._watch_files(written)
            digests = partial(self._objects.digests_of_listeners, "on_save")
            before = digests()
            try:
                control = on_save()
            except BaseException as error:
                # The other ranks may be stuck in a collective, from which only our exit frees them.
                with suppress(UcxError):
                    self._after_on_save(written, watched, error, has_new_state=False)
                    self.finish()
                raise
            changed = [item for item in digests().items() if item not in before.items()]
            # A state that holds the time is another at each look.
            has_new_state = bool(changed) and any(map(digests().items().__contains__, changed))
            if failure := self._after_on_save(written, watched, None, has_new_state):
                self.finish()
                raise CheckpointError("on_save", failure, "See that rank's log. The checkpoint is complete")
        self.finish(wait=False)
        return control

    def _watch_files(self, written: WrittenCheckpoint) -> OnSaveFiles | None:
        """On each disk's leader."""
        folder, files = written.request.folder, written.files
        return current_coordinator().run(
            TASK, lambda: OnSaveFiles(folder, files, written.manifest) if files else None
        )

    def _after_on_save(
        self,
        written: WrittenCheckpoint,
        watched: OnSaveFiles | None,
        error: BaseException | None,
        has_new_state: bool,
    ) -> str | None:
        """Cover the callbacks' files, and save again if ours are stale. Returns why a rank is ending."""
        coordinator = current_coordinator()
        failure = coordinator.first_reason(
            TASK,
            None if error is None else f"a callback has raised {error!r} on rank {coordinator.rank}",
            best_effort=error is not None and not _is_orderly_exit(error),
        )

        def review() -> Verdict:
            with closing(watched) if watched else nullcontext():
                # A callback may have made the trainer finish this save, or save again.
                if self._written is not written:
                    return "intact"
                verdict = watched.review() if watched else "intact"
                return "spoiled" if verdict == "intact" and has_new_state else verdict

        if (verdict := coordinator.reduce(TASK, review, _worst)) == "intact":
            return failure
        self._written = None
        if written.pending:
            written.pending.release("cancel")
            coordinator.run(TASK, in_flight.wait)
        if verdict == "spoiled":
            folder = written.request.folder
            _log.warning(
                "on_save has changed a callback's state or the files of %s, so it is saved again.", folder
            )
            self._save(written.request, lambda: watched.names_in_new_save() if watched else {})
        return failure


def _worst(verdicts: list[Verdict]) -> Verdict:
    return "moved" if "moved" in verdicts else "spoiled" if "spoiled" in verdicts else "intact"


def _uses_checkpoint(callback: object) -> bool:
    """The libraries' loggers have an `on_save`, which does nothing unless they are told to upload models."""
    method = getattr(callback, "on_save", None)
    is_logger = getattr(method, "__module__", "").endswith(".trainer.integrations")
    return listens(callback, ["on_save"]) and not (
        is_logger and getattr(callback, "_log_model", 0) != "checkpoint"
    )


def _is_orderly_exit(error: BaseException) -> bool:
    """After one, no other rank is stuck in a collective, so this rank can wait for them."""
    return isinstance(error, SystemExit) and not error.code

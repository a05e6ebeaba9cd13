"""A trainer's saves: the library's own files, committed with a manifest before any older one is deleted."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial, wraps
from pathlib import Path
from typing import Any

from paddle_ucx import patching
from paddle_ucx.agreement import first_given, on_each, on_first, require_same, together
from paddle_ucx.backend import ranks
from paddle_ucx.checkpoint import audit, checksums, commit, failed_loads, history, lock
from paddle_ucx.checkpoint.checksums import Checksums
from paddle_ucx.checkpoint.commit import Transaction
from paddle_ucx.checkpoint.files import Fingerprint, is_folder
from paddle_ucx.checkpoint.locate import as_path, is_part_file
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.checkpoint.workers import Workers
from paddle_ucx.errors import CheckpointError, UcxError
from paddle_ucx.trainers import callback_files, finetuning
from paddle_ucx.trainers.background import BackgroundWrites, stop_writers
from paddle_ucx.trainers.callback_files import Changes, EarlyFiles, Files
from paddle_ucx.trainers.progress import Progress
from paddle_ucx.trainers.rotation import Rotation, without_copies
from paddle_ucx.trainers.seams import Library
from paddle_ucx.training import describing, folders
from paddle_ucx.training.names import all_weights

_TASK = "saving"
_POLL_SECONDS = 0.05
_log = logging.getLogger("paddle_ucx")


class _PendingChecksums:
    """This rank's part of a manifest, made on a thread so that training can go on under async_save."""

    def __init__(self, folder: Path, names: list[str], writes: BackgroundWrites) -> None:
        self._sums: dict[str, Checksums] | None = None
        self._writes = writes
        self._workers = Workers("ucx-commit")
        self._workers.add(lambda: self._measure(folder, names))

    def sums(self, wait: bool) -> dict[str, Checksums] | None:
        if self._workers.running:
            self._workers.wait(None if wait else 0)
        return None if self._workers.running else self._sums

    def drop(self) -> None:
        """Wait for the writers, whose files are no longer wanted."""
        self.close()
        while not self._writes.are_done():
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        self._workers.close()

    def _measure(self, folder: Path, names: list[str]) -> None:
        while not self._writes.are_done():
            if self._workers.stopped:
                return
            time.sleep(_POLL_SECONDS)
        self._sums = audit.sync_and_measure(folder, names)


@dataclass
class _Save:
    """One checkpoint, from the trainer's save until its rotation. Only rank 0 has its files' names."""

    folder: Path
    write: Callable[[], Any]
    pending: _PendingChecksums | None = None
    commit: Callable[[list[Any]], None] = lambda sums_by_rank: None
    early_files: Files = field(default_factory=dict)
    saved: set[str] = field(default_factory=set)  # what the trainer wrote
    in_background: set[str] = field(default_factory=set)
    listing: Manifest | None = None


class Saving:
    def __init__(self, trainer: Any, library: Library, progress: Progress) -> None:
        self.rotation = Rotation(trainer, library)
        self._trainer, self._library, self._progress = trainer, library, progress
        self._save_in_hand: _Save | None = None
        self._transaction = ExitStack()
        self._early = EarlyFiles()  # on rank 0

    @contextmanager
    def owning_output(self) -> Iterator[None]:
        """Keeps a second job from training there. A collective call."""
        args = self._trainer.args
        with ExitStack() as stack:

            def take() -> None:
                output_dir = folders.real(args.output_dir)
                if getattr(args.save_strategy, "value", args.save_strategy) != "no":
                    commit.make_folder(output_dir)
                    stack.enter_context(lock.held(output_dir / lock.ALL_STEPS))
                self._early.note_output(output_dir)

            on_first(_TASK, take)
            yield
            on_first(_TASK, stack.close)  # before any rank goes on to start another job

    @contextmanager
    def committing(self) -> Iterator[None]:
        trainer = self._trainer
        with (
            patching.wrapped(trainer, _save_checkpoint=self._save, _sorted_checkpoints=without_copies),
            patching.wrapped(
                trainer.callback_handler,
                on_step_begin=self._on_step_begin,
                on_step_end=self._on_step_end,
                on_save=self._on_save,
                on_train_end=self._on_train_end,
            ),
            finetuning.keeping_frozen_weights(trainer),
            self._transaction,
        ):
            try:
                yield
            except BaseException as error:
                # The save may have been written in full, and the other ranks may be stopping too.
                with suppress(UcxError):
                    self._commit(wait=True, last_word=not _is_orderly_exit(error))
                stop_writers(trainer)
                raise
            else:
                self.finish(wait=True)
            finally:
                if self._save_in_hand and self._save_in_hand.pending:
                    self._save_in_hand.pending.close()

    def finish(self, wait: bool) -> None:
        """A collective call. Without `wait`, it commits and rotates only if every rank's files are done."""
        if (save := self._save_in_hand) and self._commit(wait):
            self._save_in_hand = None
            on_each(_TASK, lambda: self.rotation.run(save.folder))

    def _commit(self, wait: bool, last_word: bool = False) -> bool:
        save = self._save_in_hand
        if save is None or (pending := save.pending) is None:
            return True
        self._save_in_hand = None  # if this fails, nothing is left to commit or to rotate for
        if wait or together(_TASK, lambda: pending.sums(False) is not None, all):
            save.pending = None
            with closing(pending), self._transaction:
                together(_TASK, lambda: pending.sums(True), save.commit, last_word=last_word)
        self._save_in_hand = save
        return save.pending is None

    def _save(self, save_checkpoint: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self.finish(wait=True)
        trainer = self._trainer
        on_each(_TASK, lambda: failed_loads.require_loaded(all_weights(trainer.model).values()))
        folder = as_path(trainer.args.output_dir) / f"checkpoint-{trainer.state.global_step}"
        save = _Save(folder, partial(save_checkpoint, *arguments, **named))
        return self._write(save, lambda: self._early.in_folder(folder))

    def _write(self, save: _Save, early_files: Callable[[], Mapping[str, str]]) -> Any:
        trainer, writes, returned = self._trainer, BackgroundWrites(self._trainer), []
        real = folders.real(save.folder)
        transaction: Transaction  # on rank 0
        tuning = finetuning.fine_tuning(trainer)
        changed = finetuning.changed_on_any_rank(tuning)

        def begin(names: list[str]) -> None:
            nonlocal transaction
            require_same("the checkpoint to save", names)
            transaction = self._transaction.enter_context(closing(Transaction(save.folder)))
            transaction.begin_in_place(early_files())
            save.early_files = audit.files_in(real)

        def note_saved(by_rank: list[list[str]]) -> list[list[str]] | None:
            save.in_background = set().union(*by_rank)
            save.saved = {*Changes(real, save.early_files).written, *save.in_background}
            return by_rank if save.saved else None

        def write() -> list[str]:
            folders.appears(real)
            with (
                writes.noted(),
                patching.wrapped(trainer, _rotate_checkpoints=self.rotation.defer),
                finetuning.with_frozen(trainer, tuning, changed),
            ):
                returned.extend([save.write(), finetuning.describe(trainer, tuning, real, trainer.optimizer)])
            return [path.relative_to(real).as_posix() for path in writes.paths if path.is_relative_to(real)]

        def commit_files(job: dict[str, Any] | None, finite: bool, sums_by_rank: list[Any]) -> None:
            save.listing = transaction.commit(checksums.merged(sums_by_rank), job, finite)
            self._early.note_save(save.folder, save.saved)

        together(_TASK, lambda: save.folder.name, begin)
        try:
            if in_background := together(_TASK, write, note_saved, has_collectives=True):
                job = describing.describe_all_ranks(lambda: returned[1])
                finite = together(_TASK, lambda: describing.is_finite(trainer.model, trainer.optimizer), all)
                save.commit = wraps(commit_files)(partial(commit_files, job and job._asdict(), finite))
                self._start_commit(save, in_background, writes)
            else:
                _log.warning("The trainer wrote nothing to %s, so this save stays on the stock path.", real)
                on_first(_TASK, lambda: transaction.abandon())
                self._transaction.close()
                on_each(_TASK, lambda: self.rotation.run(None))
        except BaseException:
            # With more ranks, some may still be writing. The next save or `latest` sees to the folder.
            if ranks.world_size() == 1 and not writes.paths:
                with suppress(UcxError):
                    transaction.abandon()
            self._transaction.close()
            raise
        return returned[0]

    def _start_commit(self, save: _Save, in_background: list[list[str]], writes: BackgroundWrites) -> None:
        def share_out(_: object) -> list[list[str]]:
            files = audit.files_in(save.folder)
            save.saved |= files.keys() - save.early_files.keys()  # with our own records
            # What `on_save` may yet rewrite is left to the commit.
            sizes = {
                name: files[name].size
                for name in files.keys() - save.in_background
                if not (save.in_background and callback_files.may_be_rewritten(name))
            }
            return audit.share_out(sizes, ranks.world_size())

        shares = together(_TASK, lambda: self._progress.write(save.folder), share_out)
        save.pending = _PendingChecksums(
            save.folder, shares[ranks.rank()] + in_background[ranks.rank()], writes
        )
        self._save_in_hand = save
        if not any(in_background):
            self._commit(wait=True)

    def _on_save(self, on_save: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        save, backup = self._save_in_hand, ExitStack()
        before: dict[str, Fingerprint] = {}

        def note_files(listeners: list[bool]) -> bool:
            if save and any(listeners):
                before.update(callback_files.files_at(save.folder))
                # Otherwise the one before is still there, and links to thousands of files take time.
                if save.listing and not history.has_earlier(save.folder):
                    backup.enter_context(commit.backed_up(save.listing))
            return any(listeners)

        if not save or not together(
            _TASK, lambda: callback_files.has_on_save(self._trainer, self._library), note_files
        ):
            control = on_save(*arguments, **named)
            self.finish(wait=False)
            return control
        try:
            control = on_save(*arguments, **named)
        except BaseException as error:
            # After a failure the others may be stuck in a collective, from which only our exit frees them.
            with suppress(UcxError):
                self._after_on_save(save, before, backup, error)
                self.finish(wait=True)
            raise
        if failure := self._after_on_save(save, before, backup, None):
            self.finish(wait=True)
            raise CheckpointError("on_save", failure, "See that rank's log. The checkpoint is complete")
        self.finish(wait=False)
        return control

    def _after_on_save(
        self, save: _Save, before: Files, backup: ExitStack, error: BaseException | None
    ) -> str | None:
        """A collective call. What callbacks added is covered, and what they spoiled is saved again.

        Returns why a rank is ending, if one is.
        """
        written: list[str] = []
        ending = error and f"a callback has raised {error!r} on rank {ranks.rank()}"
        is_hurried = error is not None and not _is_orderly_exit(error)
        failure: str | None = together(_TASK, lambda: ending, first_given, last_word=is_hurried)

        def review() -> str:
            with backup:
                if self._save_in_hand is not save:
                    return "intact"  # the callback has made the trainer save again
                if not is_folder(save.folder):
                    return "moved"
                changes = Changes(save.folder, before, save.in_background if save.pending else ())
                if save.listing:
                    is_intact = callback_files.cover(save.listing, changes, save.saved)
                else:  # an export may have hit the files that are still being written
                    is_intact = not changes.spoil(save.saved) and not any(map(is_part_file, changes.written))
            written.extend({*changes.written, *(save.early_files.keys() - save.saved)} - set(changes.deleted))
            return "intact" if is_intact else "spoiled"

        if (verdict := on_first(_TASK, review)) == "intact":
            return failure
        self._save_in_hand = None
        if save.pending:
            on_each(_TASK, save.pending.drop)
        self._transaction.close()
        if verdict == "spoiled":
            _log.warning(
                "A callback has changed the trainer's files in %s, so it is saved again.", save.folder
            )
            self._write(
                _Save(save.folder, save.write), lambda: callback_files.names_in_new_save(written, save.saved)
            )
        return failure

    def _on_step_begin(self, on_step_begin: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        with suppress(UcxError):  # the save will say so, on every rank
            self._early.note_step(f"checkpoint-{self._trainer.state.global_step + 1}")
        return on_step_begin(*arguments, **named)

    def _on_step_end(self, on_step_end: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self.finish(wait=False)
        return on_step_end(*arguments, **named)

    def _on_train_end(self, on_train_end: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self.finish(wait=True)
        return on_train_end(*arguments, **named)


def _is_orderly_exit(error: BaseException) -> bool:
    """Then no other rank is stuck in a collective, and this one can wait for them."""
    return isinstance(error, SystemExit) and not error.code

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
from paddle_ucx.agreement import on_each, on_first, require_same, together
from paddle_ucx.backend import ranks
from paddle_ucx.checkpoint import audit, checksums, commit, failed_loads, lock, manifest
from paddle_ucx.checkpoint.checksums import Checksums
from paddle_ucx.checkpoint.commit import Transaction
from paddle_ucx.checkpoint.files import Fingerprint, is_folder
from paddle_ucx.checkpoint.locate import as_path, is_part_file, names_in
from paddle_ucx.checkpoint.manifest import Manifest
from paddle_ucx.checkpoint.workers import Workers
from paddle_ucx.errors import UcxError
from paddle_ucx.trainers import callback_files
from paddle_ucx.trainers.background import BackgroundWrites, stop_writers
from paddle_ucx.trainers.callback_files import Changes, Files
from paddle_ucx.trainers.progress import Progress
from paddle_ucx.trainers.rotation import Rotation, without_copies
from paddle_ucx.trainers.seams import Library
from paddle_ucx.training import describing, folders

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
    early_files: Mapping[str, str] = field(default_factory=dict)
    saved: set[str] = field(default_factory=set)  # what the trainer wrote
    in_background: set[str] = field(default_factory=set)
    listing: Manifest | None = None


class Saving:
    def __init__(self, trainer: Any, library: Library, progress: Progress) -> None:
        self.rotation = Rotation(trainer, library)
        self._trainer, self._library, self._progress = trainer, library, progress
        self._save_in_hand: _Save | None = None
        self._transaction = ExitStack()
        # On rank 0: the names in the output folder, and the next one's files before its step's callbacks.
        self._existing: set[str] = set()
        self._old_files: tuple[str, Files] = ("", {})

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
                self._existing = set(names_in(output_dir) if is_folder(output_dir) else ())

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
        on_each(_TASK, lambda: failed_loads.require_loaded(describing.all_weights(trainer.model).values()))
        folder = as_path(trainer.args.output_dir) / f"checkpoint-{trainer.state.global_step}"
        save = _Save(folder, partial(save_checkpoint, *arguments, **named))
        return self._write(save, lambda: self._early_files(folder))

    def _write(self, save: _Save, early_files: Callable[[], Mapping[str, str]]) -> Any:
        trainer, writes, returned = self._trainer, BackgroundWrites(self._trainer), []
        real = folders.real(save.folder)
        transaction: Transaction  # on rank 0

        def begin(names: list[str]) -> None:
            nonlocal transaction
            require_same("the checkpoint to save", names)
            transaction = self._transaction.enter_context(closing(Transaction(save.folder)))
            save.early_files = early_files()
            transaction.begin_in_place(save.early_files)

        def write() -> list[str]:
            folders.appears(real)
            with writes.noted(), patching.wrapped(trainer, _rotate_checkpoints=self.rotation.defer):
                returned.append(save.write())
            return [path.relative_to(real).as_posix() for path in writes.paths if path.is_relative_to(real)]

        def commit_files(job: dict[str, Any] | None, finite: bool, sums_by_rank: list[Any]) -> None:
            save.listing = transaction.commit(checksums.merged(sums_by_rank), job, finite)
            self._existing.add(real.name)

        together(_TASK, lambda: save.folder.name, begin)
        try:
            in_background = together(_TASK, write, list, has_collectives=True)
            if on_first(
                _TASK,
                lambda: any(in_background) or bool(audit.files_in(real).keys() - save.early_files.values()),
            ):
                job = describing.describe_all_ranks(trainer.model, trainer.optimizer)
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
            save.in_background = set().union(*in_background)
            save.saved = (files.keys() - save.early_files.values()) | save.in_background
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

    def _early_files(self, folder: Path) -> dict[str, str]:
        """What callbacks have written there in this step. PaddleFormers' moving average is one."""
        name, old_files = self._old_files
        if name != folder.name:
            is_old = folder.name in self._existing or manifest.is_ours(folder)
            old_files = callback_files.files_at(folder) if is_old else {}
        return {name: name for name in Changes(folder, old_files).written if not name.startswith("ucx_")}

    def _on_save(self, on_save: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        save, outcome = self._save_in_hand, []
        before: dict[str, Fingerprint] = {}

        def note_files(listeners: list[bool]) -> bool:
            if save and any(listeners):
                before.update(callback_files.files_at(save.folder))
            return any(listeners)

        def call() -> None:
            try:
                outcome.append(on_save(*arguments, **named))
            except BaseException as error:
                if ranks.world_size() > 1 and not _is_orderly_exit(error):
                    raise
                outcome.append(error)  # until the checkpoint is seen to

        if save and together(
            _TASK, lambda: callback_files.has_on_save(self._trainer, self._library), note_files
        ):
            together(_TASK, call, has_collectives=True)
            if self._save_in_hand is save:
                self._take_in_changes(save, before)
        else:
            outcome.append(on_save(*arguments, **named))
        if isinstance(outcome[0], BaseException):
            with suppress(UcxError):
                self.finish(wait=True)
            raise outcome[0]
        self.finish(wait=False)
        return outcome[0]

    def _take_in_changes(self, save: _Save, before: Files) -> None:
        """A collective call. What the callbacks added is covered, and what they spoiled is saved again."""
        written: list[str] = []

        def review() -> str:
            if not is_folder(save.folder):
                return "moved"
            changes = Changes(save.folder, before, save.in_background if save.pending else ())
            if save.listing:
                is_intact = callback_files.cover(save.listing, changes, save.saved)
            else:  # an export may have hit the files that are still being written
                is_intact = not changes.spoil(save.saved) and not any(map(is_part_file, changes.written))
            written.extend({*changes.written, *save.early_files.values()} - set(changes.deleted))
            return "intact" if is_intact else "spoiled"

        if (verdict := on_first(_TASK, review)) == "intact":
            return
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

    def _on_step_begin(self, on_step_begin: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        name = f"checkpoint-{self._trainer.state.global_step + 1}"
        if name in self._existing:
            with suppress(UcxError):  # the save will say so, on every rank
                self._old_files = name, callback_files.files_at(as_path(self._trainer.args.output_dir) / name)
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

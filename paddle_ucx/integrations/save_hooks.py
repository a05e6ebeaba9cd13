"""The hooks on a trainer's saves. Each checkpoint is committed before an older one is deleted."""

import logging
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

from paddle_ucx import storage
from paddle_ucx._util import patching
from paddle_ucx.distributed.coordinator import Rank0Only, current_coordinator
from paddle_ucx.errors import CheckpointError, UcxError
from paddle_ucx.integrations import async_writes, checkpoint_save, finetuning
from paddle_ucx.integrations.attachment import Attachment
from paddle_ucx.integrations.callback_files import EarlyFiles, OnSaveFiles, Verdict
from paddle_ucx.integrations.callback_states import listens
from paddle_ucx.integrations.checkpoint_save import TASK, EarlyNames, SaveRequest, WrittenCheckpoint
from paddle_ucx.integrations.data_hooks import DataHooks
from paddle_ucx.integrations.rotation import Rotation, without_copies
from paddle_ucx.integrations.trainer_objects import TrainerObjects
from paddle_ucx.storage.transaction import owning_steps

_log = logging.getLogger("paddle_ucx")


def is_shared(output_dir: str) -> bool:
    """A collective call: whether every rank sees what rank 0 writes there."""
    coordinator, folder = current_coordinator(), storage.as_path(output_dir)
    if coordinator.world_size == 1:
        return True

    def make_probe() -> str:
        storage.make_folder(folder)
        storage.write_file(folder / (name := f".ucx-probe.{secrets.token_hex(4)}"), b"")
        return name

    def remove_probe(seen: list[bool]) -> bool:
        storage.delete(probe)
        return all(seen)

    probe = folder / coordinator.run_on_rank0(TASK, make_probe)
    return coordinator.reduce(TASK, lambda: storage.wait_until_visible(probe), remove_probe)


class SaveHooks:
    """The hooks on a trainer's saves, for one call of `train`. All but `before_step` are collective."""

    def __init__(self, attachment: Attachment, data: DataHooks, objects: TrainerObjects) -> None:
        self._attachment, (trainer, adapter, *_) = attachment, attachment
        self.rotation = Rotation(trainer, adapter)
        self._trainer, self._adapter, self._data, self._objects = trainer, adapter, data, objects
        self._early_files: EarlyFiles | None = None  # on rank 0
        self._written: WrittenCheckpoint | None = None

    @contextmanager
    def owning_output(self) -> Iterator[None]:
        """Keep a second job from training in the output folder."""
        args, coordinator = self._trainer.args, current_coordinator()

        def take() -> Rank0Only[EarlyFiles]:
            output_dir = storage.real_path(args.output_dir)
            if getattr(args.save_strategy, "value", args.save_strategy) != "no":
                ownership.enter_context(owning_steps(output_dir))
            return Rank0Only(EarlyFiles(output_dir))

        with ExitStack() as ownership:
            self._early_files = coordinator.run_on_rank0(TASK, take).get()
            yield
            # Any rank may start another job there as soon as it returns.
            coordinator.run_on_rank0(TASK, ownership.close)

    @contextmanager
    def installed(self) -> Iterator[None]:
        trainer = self._trainer
        with (
            patching.wrapped(
                trainer, _save_checkpoint=self._save_checkpoint, _sorted_checkpoints=without_copies
            ),
            patching.wrapped(trainer.callback_handler, on_save=self._on_save),
            finetuning.keeping_frozen_weights(trainer),
        ):
            try:
                yield
            except BaseException as error:
                # An async save may be written in full, and the other ranks may be stopping too.
                if (written := self._take()) and written.pending:
                    with closing(written.pending), suppress(UcxError):
                        written.pending.commit(best_effort=not _is_orderly_exit(error))
                async_writes.stop_writers(trainer)
                raise
            self.finish()

    def before_step(self) -> None:
        if self._early_files:
            with suppress(UcxError):  # the save will report it, on every rank
                self._early_files.note_step(f"checkpoint-{self._trainer.state.global_step + 1}")

    def finish(self, wait: bool = True) -> None:
        """Commit the last save and rotate. Without `wait`, only if every rank's files are done."""
        if (written := self._take()) is None:
            return
        if pending := written.pending:
            with ExitStack() as stack:
                stack.callback(pending.close)
                if not wait and not pending.is_ready():
                    self._written = written
                    stack.pop_all()
                    return
                pending.commit()
        current_coordinator().run(TASK, lambda: self.rotation.run(written.request.folder))

    def _take(self) -> WrittenCheckpoint | None:
        """If what follows fails, nothing is left to commit or to rotate for."""
        written, self._written = self._written, None
        return written

    def _save_checkpoint(self, upstream: Callable[..., object], *arguments: Any, **named: Any) -> object:
        self.finish()
        folder = (
            storage.as_path(self._trainer.args.output_dir) / f"checkpoint-{self._trainer.state.global_step}"
        )
        request = SaveRequest(folder, partial(upstream, *arguments, **named))
        return self._save(request, lambda: self._early_files.in_folder(folder) if self._early_files else {})

    def _save(self, request: SaveRequest, early_files: EarlyNames) -> object:
        with patching.wrapped(self._trainer, _rotate_checkpoints=self.rotation.defer):
            returned, self._written = checkpoint_save.save(
                self._attachment, self._data, self._objects, request, early_files
            )
        if self._written is None:
            current_coordinator().run(TASK, lambda: self.rotation.run(None))
        elif self._early_files:
            self._early_files.note_save(request.folder, self._written.files.value.saved)
        return returned

    def _on_save(self, upstream: Callable[..., object], *arguments: Any, **named: Any) -> object:
        """A callback of ours could not do this: it would not run after another one has raised."""
        written = self._written
        if written is None or (watched := self._watch_files(written)) is None:
            control = upstream(*arguments, **named)
        else:
            digests = partial(self._objects.digests_of_listeners, "on_save")
            before = digests()
            try:
                control = upstream(*arguments, **named)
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

    def _watch_files(self, written: WrittenCheckpoint) -> Rank0Only[OnSaveFiles] | None:
        """None if no rank has a callback for `on_save`."""

        def watch(listeners: list[bool]) -> Rank0Only[OnSaveFiles] | None:
            if not any(listeners):
                return None
            return Rank0Only(OnSaveFiles(written.request.folder, written.files.value, written.manifest))

        callbacks = self._trainer.callback_handler.callbacks
        return current_coordinator().reduce(
            TASK, lambda: any(listens(callback, ["on_save"]) for callback in callbacks), watch
        )

    def _after_on_save(
        self,
        written: WrittenCheckpoint,
        watched: Rank0Only[OnSaveFiles],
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

        def review(have_new_state: list[bool]) -> Verdict:
            with closing(watched.value):
                # A callback may have made the trainer finish this save, or save again.
                if self._written is not written:
                    return "intact"
                verdict = watched.value.review()
                return "spoiled" if verdict == "intact" and any(have_new_state) else verdict

        if (verdict := coordinator.reduce(TASK, lambda: has_new_state, review)) == "intact":
            return failure
        self._written = None
        if written.pending:
            with closing(written.pending):
                written.pending.cancel()
        if verdict == "spoiled":
            folder = written.request.folder
            _log.warning(
                "on_save has changed a callback's state or the files of %s, so it is saved again.", folder
            )
            self._save(written.request, lambda: watched.value.names_in_new_save())
        return failure


def _is_orderly_exit(error: BaseException) -> bool:
    """After one, no other rank is stuck in a collective, so this rank can wait for them."""
    return isinstance(error, SystemExit) and not error.code

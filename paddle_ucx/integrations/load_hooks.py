"""The hooks by which a trainer's loads reach a `CheckpointLoad`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from paddle_ucx import storage
from paddle_ucx._util import patching
from paddle_ucx.backend import flex
from paddle_ucx.checkpoint.filenames import part_in
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.integrations import unified_files
from paddle_ucx.integrations.attachment import Attachment
from paddle_ucx.integrations.checkpoint_load import CheckpointLoad
from paddle_ucx.integrations.hook_points import bind_arguments
from paddle_ucx.integrations.output import Output
from paddle_ucx.integrations.pickled import PickledLoads
from paddle_ucx.integrations.select_checkpoint import Selection
from paddle_ucx.state import discovery, resume_steps, verification
from paddle_ucx.state.discovery import Location
from paddle_ucx.state.resume_steps import TASK


class LoadHooks:
    """The hooks on a trainer's loads, for one call of `train`.

    Args:
        finish_saves: Commits an async save, which may be the best checkpoint that is about to be loaded.
    """

    def __init__(
        self,
        attachment: Attachment,
        output: Output,
        finish_saves: Callable[[], None],
        share_reads: bool | None,
    ) -> None:
        self._attachment, self._trainer, self._finish_saves = attachment, attachment.trainer, finish_saves
        self._output, self._share_reads = output, share_reads
        self._resume: CheckpointLoad | None = None  # from `begin_resume` to `finish_resume`
        self._keeps_shards = False  # whether the library's steps for stage 3 are turned off

    def begin_resume(self, location: Location, selection: Selection) -> Path:
        """Returns the folder to give the library."""
        continues, checkpoint = not self._trainer.args.ignore_load_lr_and_optim, selection.checkpoint
        files = self._output.library_files(location, checkpoint)
        self._resume = CheckpointLoad(
            self._attachment, checkpoint, files, selection.unverified, continues, self._share_reads
        )
        self._resume.begin()
        return files.folder

    def finish_resume(self, pickled: PickledLoads) -> None:
        if self._resume:
            self._resume.finish(pickled)
            self._resume = None  # this run may save over the checkpoint

    @contextmanager
    def installed(self) -> Iterator[None]:
        trainer = self._trainer
        with ExitStack() as stack:
            stack.enter_context(
                patching.wrapped(
                    trainer,
                    _load_from_checkpoint=self._load_from_checkpoint,
                    _load_optimizer_and_scheduler=self._load_optimizer_and_scheduler,
                )
            )
            if hasattr(trainer, "_load_flex_checkpoint"):
                wrap_model = partial(self._wrap_model, stack)
                stack.enter_context(
                    patching.wrapped(trainer, _load_flex_checkpoint=self._load_flex, _wrap_model=wrap_model)
                )
            if handler := getattr(trainer, "unified_checkpoint_handler", None):
                stack.enter_context(
                    patching.wrapped(
                        handler,
                        load_unified_checkpoint=self.load_weights,
                        load_unified_optimizer=self._load_optimizer_upstream,
                    )
                )
            try:
                yield
            except BaseException:
                if self._resume:
                    self._resume.mark_failed()
                if trainer.runtime_timer.timer.started_:  # a running timer would fail the next `train`
                    trainer.runtime_timer.stop()
                raise

    def load_weights(self, upstream: Callable[..., object], *arguments: Any, **named: Any) -> None:
        """Stands in for `load_unified_checkpoint`."""
        call = bind_arguments(upstream, arguments, named)
        folder = call["resume_from_checkpoint"]
        load = self.load_of(folder)
        if (
            not load.is_unified
            and load is not self._resume
            and folder == self._trainer.state.best_model_checkpoint
        ):
            return  # it is in another format, and `BestModel` loads it
        try:
            load.load_weights(upstream, call)
        except BaseException:
            load.mark_failed()
            raise

    def _load_from_checkpoint(self, upstream: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        load = self._resume_in(arguments, named)
        if load and not load.is_unified and load.takes_weights():
            upstream = partial(self._as_unified, "_load_from_checkpoint", load, upstream)
        return upstream(*arguments, **named)

    def _load_optimizer_and_scheduler(
        self, upstream: Callable[..., Any], *arguments: Any, **named: Any
    ) -> Any:
        if self._resume:
            self._resume.check_loss_scale()
        load, args = self._resume_in(arguments, named), self._trainer.args
        if load and not args.ignore_load_lr_and_optim:
            asks_handler = load.is_unified and not args.should_load_sharding_stage1_model
            if asks_handler or load.takes_optimizer():
                upstream = partial(self._as_unified, "_load_optimizer_and_scheduler", load, upstream)
        with ExitStack() as stack:
            if handler := getattr(self._trainer, "unified_checkpoint_handler", None):
                load_in_place = partial(self._load_optimizer_in_place, stack)
                stack.enter_context(patching.wrapped(handler, load_unified_optimizer=load_in_place))
            returned = upstream(*arguments, **named)
        if self._resume:
            self._resume.complete_optimizer(self._trainer.optimizer)
        return returned

    def _as_unified(
        self, name: str, load: CheckpointLoad, upstream: Callable[..., Any], *arguments: Any, **named: Any
    ) -> Any:
        """The library hands a unified checkpoint to its handler, so that is how any format reaches us."""
        trainer, adapter = self._trainer, self._attachment.adapter

        def run(method: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
            with ExitStack() as stack:
                stack.enter_context(adapter.as_unified(trainer.args))
                if not load.is_unified:
                    load_in_place = partial(self._load_optimizer_in_place, stack)
                    handler = SimpleNamespace(
                        load_unified_checkpoint=patching.around(unified_files.refuse, self.load_weights),
                        load_unified_optimizer=patching.around(_refuse_optimizer, load_in_place),
                    )
                    stack.enter_context(
                        patching.replaced(
                            trainer,
                            unified_checkpoint_handler=handler,
                            is_unified_checkpoint=self._is_resumed,
                        )
                    )
                return method(*arguments, **named)

        if not adapter.overrides(trainer, name):
            return run(upstream, *arguments, **named)
        with patching.wrapped(adapter.base, **{name: run}):  # a subclass sees its arguments as they are
            return upstream(*arguments, **named)

    def _load_optimizer_in_place(
        self, patches: ExitStack, fallback: Callable[..., object], *arguments: Any, **named: Any
    ) -> object:
        """Stands in for `load_unified_optimizer` within `_load_optimizer_and_scheduler`.

        That method broadcasts the result from the first replica, and passes it to `set_state_dict`. Every
        rank has its state already, so the result is a placeholder and that one call is skipped.
        """
        call = bind_arguments(fallback, arguments, named)
        if not self.load_of(call["resume_from_checkpoint"]).load_optimizer(call):
            return fallback(**call)
        patches.enter_context(patching.replaced(call["optimizer"], set_state_dict=lambda state: None))
        args = self._trainer.args
        return {"master_weights": {}} if args.data_parallel_rank == 0 or args.use_expert_parallel else None

    def _load_optimizer_upstream(
        self, upstream: Callable[..., object], *arguments: Any, **named: Any
    ) -> object:
        call = bind_arguments(upstream, arguments, named)
        return self.load_of(call["resume_from_checkpoint"]).load_optimizer_upstream(upstream, call)

    def _wrap_model(
        self, patches: ExitStack, upstream: Callable[..., Any], *arguments: Any, **named: Any
    ) -> Any:
        wrapped = upstream(*arguments, **named)
        if self._resume:
            patches.enter_context(flex.keeping_shards(wrapped))
            self._keeps_shards = True
        return wrapped

    def _load_flex(self, upstream: Callable[[str], None], folder: str) -> None:
        load = self._resume if self._is_resumed(folder) else None
        if load and load.load_flex(folder):
            return
        with (
            flex.with_full_parameters(self._trainer.model_wrapped, True)
            if self._keeps_shards
            else nullcontext(),
            load.loading_flex_upstream() if load else nullcontext(),
        ):
            self._attachment.adapter.load_flex(self._trainer, upstream, folder)

    def _resume_in(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> CheckpointLoad | None:
        """The resume, if a call is for its folder."""
        folders = (value for value in (*arguments, *named.values()) if isinstance(value, str))
        return self._resume if any(map(self._is_resumed, folders)) else None

    def _is_resumed(self, folder: str) -> bool:
        resumed = self._resume and storage.real_path(self._resume.files.folder)
        return storage.real_path(folder) == resumed

    def load_of(self, folder: str) -> CheckpointLoad:
        """The resume, or else a load of its own: of the best checkpoint, or of one that a subclass chose."""
        if self._resume and self._is_resumed(folder):
            return self._resume
        self._finish_saves()
        location = self._output.find(folder, weights_only=True)
        checkpoint = resume_steps.open_checkpoint(location)
        needed = set(filter(part_in, discovery.needed_files(checkpoint.manifest))) - location.verified
        gone = current_coordinator().run_on_rank0(
            TASK, lambda: verification.missing_among(checkpoint.folder, sorted(needed))
        )
        names = needed.difference(gone)
        files = self._output.library_files(location, checkpoint)
        return CheckpointLoad(self._attachment, checkpoint, files, names, False, self._share_reads)


def _refuse_optimizer(
    model: object, optimizer: object, resume_from_checkpoint: str, offload: bool = False
) -> None:
    unified_files.refuse(model, resume_from_checkpoint)

"""`attach`."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from paddle_ucx import storage
from paddle_ucx._util import patching
from paddle_ucx._util.sigterm import SigtermHandler
from paddle_ucx.backend import adapters, layers, optimizers, ranks, versions
from paddle_ucx.checkpoint import history
from paddle_ucx.checkpoint.planning.keys import Slice
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import TrainerError
from paddle_ucx.integrations import best_model, finetuning, job_checks, select_checkpoint
from paddle_ucx.integrations.adapter import Trainer, TrainerAdapter
from paddle_ucx.integrations.attachment import Attachment
from paddle_ucx.integrations.best_model import BestModel
from paddle_ucx.integrations.data_hooks import DataHooks
from paddle_ucx.integrations.final_model import FinalModel
from paddle_ucx.integrations.hook_points import adapter_for, position_of
from paddle_ucx.integrations.load_hooks import LoadHooks
from paddle_ucx.integrations.output import Destination, Output
from paddle_ucx.integrations.pickled import PickledLoads
from paddle_ucx.integrations.preemption_hooks import PreemptionHooks
from paddle_ucx.integrations.save_hooks import SaveHooks
from paddle_ucx.integrations.single_pass import SinglePass, Unverified
from paddle_ucx.integrations.state_hooks import StateHooks
from paddle_ucx.integrations.trainer_geometry import TrainerGeometry
from paddle_ucx.integrations.trainer_objects import TrainerObjects
from paddle_ucx.integrations.training_loop import LoopArguments
from paddle_ucx.rng.snapshot import require_seed
from paddle_ucx.state import objects, randomness, resume_steps
from paddle_ucx.state.discovery import Location
from paddle_ucx.state.exactness import Allowed, Exactness
from paddle_ucx.state.objects import State
from paddle_ucx.state.preemption import Preemption
from paddle_ucx.state.save import SaveOptions

AnyTrainer = TypeVar("AnyTrainer")

_TASK, _RESUME = "train", "resume_from_checkpoint"
_log = logging.getLogger("paddle_ucx")


def attach(
    trainer: AnyTrainer,
    state: State | None = None,
    *,
    remote: storage.PathLike | None = None,
    background: bool = False,
    overlap: bool = True,
    on_signal: bool = True,
    reseed: int | None = None,
    slices: Mapping[str, Slice] | None = None,
    dualpipev: bool | Mapping[str, Any] = True,
    allow: Allowed = (),
    share_reads: bool | None = None,
) -> AnyTrainer:
    """Make a PaddleNLP or PaddleFormers Trainer save safely and resume exactly. Call it before `train`.

    Only this object stays changed, and it is returned.

    Args:
        state: Objects to save and resume by name, beside those that it finds by itself.
        remote: A URL or a shared folder that gets a copy of each checkpoint, and of the final model.
        background: Whether training continues while a checkpoint is written.
        overlap: Whether, with `background`, it also does while the weights and their state are copied.
        on_signal: Whether SIGTERM makes the ranks save and exit.
        reseed: A seed with which to continue if the RNG state is unusable, or the data does not repeat.
            False forbids reseeding, even on other ranks or devices.
        slices: This rank's `Slice` of each sharded weight that its model or layer does not declare.
        dualpipev: Whether a model with `use_dualpipev` runs on our DualPipeV and not on fleet's, or the
            keyword arguments of `ucx.pipeline.distributed_model` with which it does.
        allow: The differences from the saved job that are meant, by the words that their errors give.
        share_reads: Whether replicas read each byte once and exchange it. None chooses by the storage.
    """
    adapter = adapter_for(trainer)
    if reseed is not None:
        require_seed(reseed)
    resume_steps.check_share_reads(share_reads)
    given = objects.checked(state)
    geometry = TrainerGeometry(trainer, slices, given)
    attachment = Attachment(trainer, adapter, Exactness(allow, "attach"), geometry)
    others = TrainerObjects(trainer, adapter, given, geometry.of_all_objects)
    _choose_schedule(trainer, adapter, dualpipev)

    def train(upstream: Callable[..., object], /, *arguments: Any, **named: Any) -> object:
        options = SaveOptions(background=background, overlap=overlap)
        # One that trains within another's loop leaves the signal to that.
        preemption = Preemption(on_signal and not SigtermHandler.is_any_installed())
        single_pass = SinglePass(attachment, share_reads)

        def attempt(stack: ExitStack) -> object:
            output = Output(trainer, adapter, stack)
            training = _Training(attachment, output, others, reseed, options, preemption, single_pass)
            return training.run(stack, upstream, list(arguments), dict(named))

        with current_coordinator(), preemption.watching():
            return single_pass.train(attempt)

    final = FinalModel(trainer, adapter, geometry)
    _wrap_permanently(
        trainer, train=train, save_model=final.save_model, _save_checkpoint=final.save_checkpoint
    )
    Destination(trainer, remote)  # last, since under paddle-ucx run the lines above may have attached it too
    return trainer


def _choose_schedule(trainer: Trainer, adapter: TrainerAdapter, choice: bool | Mapping[str, Any]) -> None:
    if not isinstance(choice, bool) or (choice and layers.uses_dualpipev(layers.unwrapped(trainer.model))):
        versions.require(versions.PIPELINE)
    if versions.supports(versions.PIPELINE):
        from paddle_ucx.integrations.pipeline_hooks import PipelineHooks, require_choice

        require_choice(choice)
        if ranks.is_pipeline():
            hooks = PipelineHooks(trainer, adapter, choice)
            _wrap_permanently(trainer, _wrap_model=hooks.wrap, evaluation_loop=hooks.evaluate)
            _wrap_permanently(trainer, create_optimizer=hooks.create_optimizer)


def _wrap_permanently(trainer: Trainer, **wrappers: patching.Wrapper) -> None:
    """The wrappers replace those of an earlier `attach`."""
    for name, wrapper in wrappers.items():
        original = trainer.__dict__.setdefault(f"_{name}_without_ucx", getattr(trainer, name))
        patching.replace(trainer, **{name: patching.around(original, wrapper)})


class _Training:
    """One call of `train`, with its hooks. Afterwards the trainer is as it was."""

    def __init__(
        self,
        attachment: Attachment,
        output: Output,
        others: TrainerObjects,
        reseed: int | None,
        options: SaveOptions,
        preemption: Preemption,
        single_pass: SinglePass,
    ) -> None:
        self._single_pass = single_pass
        self._attachment, self._reseed, self._preemption = attachment, reseed, preemption
        trainer, adapter, exactness, _ = attachment
        self._trainer, self._adapter, self._output = trainer, adapter, output
        self._others, self._state = others, StateHooks(attachment, others)
        self._pickled = PickledLoads(trainer, exactness)
        self._data = DataHooks(trainer, adapter, self._state.restore)
        self._saves = SaveHooks(attachment, output, self._data, others, options, preemption)
        self._loads = LoadHooks(attachment, output, self._saves.finish, single_pass.share_reads)
        self._resumed: Location | None = None
        self._library_folder: str | None = None  # what the library gets for that

    def run(
        self, stack: ExitStack, upstream: Callable[..., object], arguments: list[Any], named: dict[str, Any]
    ) -> object:
        trainer, position = self._trainer, position_of(_RESUME, upstream, tuple(arguments))
        wish = arguments[position - 1] if position else named.get(_RESUME)
        stack.enter_context(self._attachment.geometry.declared())
        if option := self._adapter.why_own_saves(trainer.args):
            self._watch_library(stack, f"{option} is on")
        elif select_checkpoint.is_scattered_by_library(wish, self._output):
            self._watch_library(stack, "the library alone has saved the checkpoint on separate disks")
        else:
            is_stale = select_checkpoint.is_leftover(wish, self._output, trainer.args)  # before it is cleared
            stack.enter_context(self._output.owned())
            self._saves.begin()
            stack.enter_context(finetuning.watching_frozen_weights(trainer))
            current_coordinator().run(_TASK, self._others.start)
            folder = self._resolve(wish, is_stale)
            if position:
                arguments[position - 1] = folder
            elif folder or _RESUME in named:
                named[_RESUME] = folder
            self._install_hooks(stack)
        return upstream(*arguments, **named)

    def _watch_library(self, stack: ExitStack, reason: str) -> None:
        """Only see to it that what the library loads arrives in the model, and stays there."""
        _log.warning("Saving and resuming are left to the library, with its faults: %s.", reason)
        if self._others.given:
            raise TrainerError(
                "state", f"it cannot be saved, since {reason}", "Change that, or leave state= out"
            )
        if remote := self._output.remote_folder:
            raise TrainerError(
                remote,
                f"no checkpoint can be copied there, since {reason}",
                "Change that, or save to a folder",
            )
        for layer in adapters.pissa_layers(self._trainer.model):
            adapters.initialize_pissa(layer)
        best = BestModel(self._attachment, self._pickled, None, None)
        check = partial(self._pickled.check, storage.as_path(self._trainer.args.output_dir))
        stack.enter_context(self._pickled.installed())
        stack.enter_context(best.installed())
        stack.enter_context(PreemptionHooks(self._trainer, self._preemption, None, None).installed())
        stack.enter_context(self._first_callback(on_train_begin=check, on_train_end=best.load))

    def _install_hooks(self, stack: ExitStack) -> None:
        best = BestModel(self._attachment, self._pickled, self._loads, self._output)

        def on_step_end() -> None:
            self._output.close_gathered()
            self._saves.finish(wait=False)

        def on_train_end() -> None:
            self._saves.finish()
            optimizers.finish_step(self._trainer.optimizer)
            best.load()

        stops = PreemptionHooks(self._trainer, self._preemption, self._data, self._saves)
        for hooks in self._data, self._loads, self._state, self._pickled, best, self._saves, stops:
            stack.enter_context(hooks.installed())
        stack.enter_context(patching.wrapped(self._trainer, _inner_training_loop=self._run_loop))
        callback = self._first_callback(
            on_train_begin=partial(self._on_train_begin, stack),
            on_step_begin=self._saves.before_step,
            on_step_end=on_step_end,
            on_epoch_end=self._saves.after_epoch,
            on_train_end=on_train_end,
        )
        stack.enter_context(callback)

    def _resolve(self, wish: storage.PathLike | bool | None, is_stale: bool) -> str | None:
        """The folder that the library gets for the user's `resume_from_checkpoint`."""
        reseeds = randomness.is_seed(self._reseed)
        args, wish = self._trainer.args, isinstance(wish, Unverified) or wish
        if location := select_checkpoint.find(wish, self._output, args, reseeds, self._single_pass, is_stale):
            if isinstance(args.resume_from_checkpoint, Unverified):
                patching.replace(args, resume_from_checkpoint=Unverified(location.path))
            self._begin_resume(location)
        return self._library_folder

    def _begin_resume(self, location: Location) -> None:
        args, reseeds = self._trainer.args, randomness.is_seed(self._reseed)
        selection = select_checkpoint.select(location, self._output, args, self._adapter, reseeds)
        checkpoint, folder = selection.checkpoint, self._loads.begin_resume(location, selection)
        if not args.ignore_load_lr_and_optim:
            random_state = randomness.decide(checkpoint, location.path.name, self._reseed)
            current_coordinator().run(
                _TASK, lambda: self._data.prepare_resume(checkpoint, folder, random_state)
            )
            self._state.begin_resume(checkpoint, folder, self._data)
        self._saves.rotation.has_rolled_back = selection.is_rollback
        self._resumed = replace(location, manifest=checkpoint.manifest)
        self._library_folder = os.fspath(folder)

    def _run_loop(self, upstream: Callable[..., object], *arguments: Any, **named: Any) -> object:
        folder = (dict(zip(LoopArguments._fields, arguments, strict=False)) | named)[_RESUME]
        if folder and folder != self._library_folder:
            # A subclass has chosen it inside its own `train`, and the library has loaded it already.
            self._begin_resume(resume_steps.find(folder))
        self._finish_loading()
        return self._data.run_loop(upstream, *arguments, **named)

    def _finish_loading(self) -> None:
        self._state.finish_loading()
        self._loads.finish_resume(self._pickled)
        current_coordinator().run(_TASK, lambda: job_checks.require_loaded(self._trainer))
        self._single_pass.note_loaded()

    def _on_train_begin(self, patches: ExitStack) -> None:
        if not self._data.has_entered_loop:
            self._finish_loading()
            self._data.resume_other_loop(patches)
        self._output.require_same_run(self._resumed.path if self._resumed else None)
        continued = None if self._trainer.args.ignore_load_lr_and_optim else self._resumed
        if continued:
            best_model.relocate(self._attachment, self._output, continued.path)
            history.note_resume(continued.path)
        if self._output.remote:
            with self._preemption.saving():
                self._saves.rotation.has_rolled_back |= self._output.note_resume(continued)
                if continued:
                    self._saves.take_best_along()

    @contextmanager
    def _first_callback(self, **actions: Callable[[], None]) -> Iterator[None]:
        """Within the block, each action runs at its event before the trainer's other callbacks."""
        callback, handler = self._adapter.callback_class(), self._trainer.callback_handler
        for event, action in actions.items():
            setattr(callback, event, lambda *_, action=action, **__: action())
        handler.callbacks.insert(0, callback)
        try:
            yield
        finally:
            handler.callbacks[:] = [other for other in handler.callbacks if other is not callback]

"""Restoring a trainer's other objects and its rates, around the library's own resume.

Callbacks often create or reset their state in `on_train_begin`. So the ranks check together before the loop,
and each restores by itself once the loop is back at the moment of the save.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from paddle_ucx._util import patching
from paddle_ucx.backend import optimizers, ranks, rates
from paddle_ucx.checkpoint.io.threads import thread_count
from paddle_ucx.data.stateful import setter_of
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import some_of
from paddle_ucx.integrations import found_state
from paddle_ucx.integrations.attachment import Attachment
from paddle_ucx.integrations.found_state import TRAINER
from paddle_ucx.integrations.trainer_objects import CALLBACKS, DATA, Survey, TrainerObjects
from paddle_ucx.state import resume_steps
from paddle_ucx.state.checkpoint_reader import CheckpointReader
from paddle_ucx.state.learning_rates import RatesPlan
from paddle_ucx.state.object_restore import ObjectRestorer
from paddle_ucx.state.objects import EXTRA, OPTIMIZER, OURS, Objects
from paddle_ucx.state.resume_steps import TASK

_log = logging.getLogger("paddle_ucx")


class _OnlyPlanned(Exception):
    """Ends a trial, after which the optimizers are as they were."""


class StateHooks:
    """For one call of `train`. `begin_resume` and `finish_loading` are collective."""

    def __init__(self, attachment: Attachment, objects: TrainerObjects) -> None:
        self._trainer, self._adapter, self._exactness, _ = attachment
        self._objects = objects
        self._checkpoint: CheckpointReader | None = None  # until it is restored
        self._is_loaded = False
        self._scheduler_state: dict[str, Any] | None = None  # as the library has read it
        self._step = 0

    @contextmanager
    def installed(self) -> Iterator[None]:
        trainer = self._trainer
        with ExitStack() as stack:
            stack.enter_context(self._objects.changes.watching())
            stack.enter_context(
                patching.wrapped(trainer.callback_handler, on_train_begin=self._on_train_begin)
            )
            stack.enter_context(patching.wrapped(trainer, _load_optimizer_and_scheduler=self._load))
            if hasattr(trainer, "_load_flex_checkpoint"):
                stack.enter_context(patching.wrapped(trainer, _load_flex_checkpoint=self._load))
            yield

    def begin_resume(self, checkpoint: CheckpointReader, library_folder: Path, data: object) -> None:
        """The checks before the library loads anything. `data` gets the state that it saved."""
        self._library_folder = library_folder
        self._checkpoint, self._is_loaded = checkpoint, False
        live, restorer = self._check(checkpoint)

        def check_rest() -> None:
            self._check_left_out(checkpoint, live)
            starts_anew = self._trainer.args.ignore_data_skip and not checkpoint.has_same_layout
            if "state" in checkpoint.objects.get(DATA, ()) and not starts_anew:
                restorer.check_agreement([DATA])
                setter_of(data)(restorer.read(DATA))

        current_coordinator().run(TASK, check_rest)

    def finish_loading(self) -> None:
        """The optimizer exists by now, and the loop has not begun."""
        if (checkpoint := self._checkpoint) is None or self._is_loaded:
            return
        self._is_loaded = True
        live, restorer = self._check(checkpoint)

        def try_out() -> None:
            self._step = self._adapter.load_state(self._library_folder).global_step
            plans = self._rates(checkpoint, live, restorer)
            with suppress(_OnlyPlanned), restorer.planned(plans, self._kept(live)):
                raise _OnlyPlanned
            for plan in plans.values():
                plan.apply_progress()

        current_coordinator().run(TASK, try_out)

    def restore(self) -> None:
        if (checkpoint := self._checkpoint) is None:
            return
        (live, callbacks), count = self._survey(), thread_count(None)
        self._check_found(checkpoint, live, {TRAINER, *callbacks})
        restorer = ObjectRestorer(checkpoint, live, self._exactness, count)
        restorer.check(())  # for the objects that `on_train_begin` has made
        asked = self._rates(checkpoint, live, restorer)
        with restorer.planned(asked, self._kept(live), clears_gradients=False) as plans, ExitStack() as undo:
            plans.offer(undo)
            for fill in plans.fills:
                fill.run(count)
            plans.apply()
            undo.pop_all()
        for name in self._objects.other_models(live):
            if "state" in checkpoint.objects.get(name, ()):
                self._objects.changes.note_change(live.named[name])
        self._checkpoint = None  # this run may save over it

    def _survey(self) -> Survey:
        return self._objects.survey(self._checkpoint.objects if self._checkpoint else {})

    def _check(self, checkpoint: CheckpointReader) -> tuple[Objects, ObjectRestorer]:
        def prepare() -> tuple[Objects, ObjectRestorer]:
            live = self._survey().live
            return live, ObjectRestorer(checkpoint, live, self._exactness, thread_count(None))

        live, restorer = current_coordinator().run(TASK, prepare)
        given = self._objects.given
        required = [name for name in given if "error" not in checkpoint.objects.get(name, ())]
        resume_steps.check_objects(checkpoint, restorer, self._exactness, required, given)
        return live, restorer

    def _check_left_out(self, checkpoint: CheckpointReader, live: Objects) -> None:
        """Of the objects for which the checkpoint has no state, and says why."""
        for name, record in checkpoint.objects.items():
            if "error" in record and (name in live.named or name in (DATA, OPTIMIZER)):
                cause = f"the state of {name!r} could not be saved ({record['error']})"
                self._exactness.differs("missing_state", checkpoint.folder, cause)
            is_comparable = "digest" in record and name in live.named and checkpoint.has_same_layout
            if is_comparable and record["digest"] != self._objects.changes.last_digest(live.named[name]):
                cause = (
                    f"it leaves out {name!r}, which training had not changed, and this job's has other values"
                )
                self._exactness.differs("frozen_weights", checkpoint.folder, cause)

    def _check_found(self, checkpoint: CheckpointReader, live: Objects, owners: set[str]) -> None:
        """Callbacks come and go, and an older checkpoint has none of these."""
        saved, folder = checkpoint.objects, checkpoint.folder
        ours = [
            name
            for name in saved
            if name.startswith(OURS) and name not in (CALLBACKS, DATA, EXTRA, OPTIMIZER)
        ]
        gone = [name for name in ours if name not in live.named and "state" in saved[name]]
        # A holder that is still there would make its helper later, such as an average, and start it anew.
        # At another layout, the helper may be one that only some ranks have.
        is_own = checkpoint.has_same_layout or ranks.world_size() == 1
        kinds = "weights", "optimizer", *["object"] * is_own
        held = [name for name in gone if saved[name]["kind"] in kinds and name not in owners]
        may_be_elsewhere = ranks.is_pipeline() and not checkpoint.has_same_layout  # on another stage
        if lost := [name for name in held if found_state.owner_of(name) in owners and not may_be_elsewhere]:
            cause = f"it has state for {some_of(lost)}, which the trainer does not hold after on_train_begin"
            self._exactness.differs("unused_state", folder, cause)
        elif gone:
            _log.warning("%s has state for %s, which this job lacks.", folder, some_of(gone))
        known = {*saved, *self._objects.other_models(live), *self._objects.given, OPTIMIZER}
        if not saved:  # then the data position's file has the patience
            known.update(name for name in live.named if name.endswith(found_state.PATIENCE))
        if new := [name for name in live.named if name not in known]:
            _log.warning("%s has no state for %s, which start anew.", folder, some_of(new))

    def _rates(
        self, checkpoint: CheckpointReader, live: Objects, restorer: ObjectRestorer
    ) -> dict[str, RatesPlan]:
        trainer = self._trainer
        if OPTIMIZER not in live.named:
            return {}
        if not self._holds_scheduler():
            is_saved = "state" in checkpoint.objects.get(OPTIMIZER, ())
            return {OPTIMIZER: restorer.plan_rates(OPTIMIZER, lambda: None, self._step)} if is_saved else {}
        if self._scheduler_state is None:  # a subclass has loaded it in its own way
            self._scheduler_state = trainer.lr_scheduler.state_dict()
        return {OPTIMIZER: restorer.plan_rates(OPTIMIZER, lambda: self._scheduler_state, self._step)}

    def _holds_scheduler(self) -> bool:
        """Whether the optimizer takes its rate from the trainer's scheduler."""
        scheduler = optimizers.scheduler_of(self._trainer.optimizer)
        return scheduler is not None and scheduler is self._trainer.lr_scheduler

    def _is_whole(self) -> bool:
        if self._checkpoint:
            return bool(self._checkpoint.objects.get(OPTIMIZER, {}).get("is_whole"))
        return self._objects.keeps_whole_optimizer()

    def _kept(self, live: Objects) -> set[str]:
        if self._checkpoint and "state" not in self._checkpoint.objects.get(OPTIMIZER, ()):
            return set()  # the library's files have all that there is
        return live.kept_parameters(self._is_whole())

    def _load(self, upstream: Callable[..., object], *arguments: Any, **named: Any) -> object:
        with ExitStack() as stack:
            if any(arguments) or any(named.values()):
                stack.enter_context(self._objects.hiding(self._kept(self._survey().live), self._is_whole()))
            if self._checkpoint and self._holds_scheduler():
                note = partial(setattr, self, "_scheduler_state")
                stack.enter_context(patching.replaced(self._trainer.lr_scheduler, set_state_dict=note))
                inner = optimizers.unwrapped(self._trainer.optimizer)
                stack.enter_context(patching.wrapped(inner, set_state_dict=_set_without_schedule))
            return upstream(*arguments, **named)

    def _on_train_begin(self, upstream: Callable[..., object], *arguments: Any, **named: Any) -> object:
        """The rates that callbacks set there are the script's, and not the run's."""
        control = upstream(*arguments, **named)
        if optimizers.is_optimizer(self._trainer.optimizer):
            rates.note_start(self._trainer.optimizer, ends_setup=True)
        return control


def _set_without_schedule(set_state: Callable[[dict[str, Any]], None], state: dict[str, Any]) -> None:
    """Paddle insists on a scheduler's state, which a job with a constant rate has not saved."""
    set_state({"LR_Scheduler": {}} | state)

"""`resume`."""

import logging
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from paddle_ucx import nodes, storage
from paddle_ucx.checkpoint import failed_loads, geometry, history
from paddle_ucx.checkpoint.io.threads import thread_count
from paddle_ucx.checkpoint.load import gc_paused
from paddle_ucx.checkpoint.planning.keys import Slice
from paddle_ucx.distributed.coordinator import Coordinator, current_coordinator, require_same
from paddle_ucx.errors import CheckpointError, some_of
from paddle_ucx.state import (
    discovery,
    in_flight,
    lr_scheduler,
    objects,
    randomness,
    resume_steps,
    state_dict,
    verification,
)
from paddle_ucx.state.checkpoint_reader import CheckpointReader
from paddle_ucx.state.discovery import Location
from paddle_ucx.state.exactness import Allowed, Exactness
from paddle_ucx.state.finetuning import FineTuning
from paddle_ucx.state.object_restore import ObjectPlans, ObjectRestorer
from paddle_ucx.state.objects import EXTRA, OPTIMIZER, OURS, Objects, State
from paddle_ucx.state.resume_steps import TASK, Planner

_log = logging.getLogger("paddle_ucx")


class _Scaler(Protocol):
    """A `paddle.amp.GradScaler`."""

    def is_enable(self) -> bool: ...


@gc_paused()
def resume(
    path: storage.PathLike | Location,
    model: Any,
    optimizer: Any = None,
    *,
    state: State | None = None,
    scaler: Any = None,
    reseed: int | None = None,
    slices: Mapping[str, Slice] | None = None,
    threads: int | None = None,
    share_reads: bool | None = None,
    allow: Allowed = (),
) -> Any:
    """Restore what `save` or a library's trainer wrote, and return the `extra` that was saved.

    Under launch every rank must call this. A checkpoint that does not fit changes nothing.

    Args:
        state: The objects that were saved under these names.
        scaler: A GradScaler.
        reseed: A seed with which to continue if the RNG state is missing or damaged. False forbids
            reseeding, even on other ranks or devices.
        slices: This rank's shards of global tensors, for a model with no tensor-parallel mappings of its own.
        threads: A fixed number of threads.
        share_reads: Whether ranks that need the same bytes read them once, and pass them on over their
            process group. By default they do unless the checkpoint is on a local disk.
        allow: The differences from the saved job that are meant, by the words that their errors give.
    """

    def check() -> tuple[Exactness, dict[str, Any], Path]:
        in_flight.wait()
        thread_count(threads)  # refuses a bad number before anything changes
        resume_steps.check_share_reads(share_reads)
        named = objects.checked(state) | ({} if optimizer is None else {OPTIMIZER: optimizer})
        return Exactness(allow, "resume"), named, discovery.path_of(path)

    with current_coordinator() as coordinator:
        exactness, named, folder = coordinator.run(TASK, check)
        coordinator.require_same(TASK, "share_reads", share_reads)
        restore = partial(
            _restore, model, optimizer, named, scaler, reseed, slices, threads, share_reads, exactness
        )
        with nodes.gathered(folder, partial(discovery.needed_files, weights_only=optimizer is None)) as copy:
            found = path if isinstance(path, Location) else None
            if copy:
                location = Location(folder, copy.folder, needs_rng=bool(found and found.needs_rng))
                extra = copy.run(partial(restore, location))
            else:
                with storage.cached_listings(folder):
                    extra = restore(coordinator.run(TASK, lambda: found or discovery.find(folder)))
    if optimizer is not None:
        history.note_resume(folder)
    return extra


def _restore(
    model: Any,
    optimizer: Any,
    named: Mapping[str, Any],
    scaler: Any,
    reseed: int | None,
    slices: Mapping[str, Slice] | None,
    threads: int | None,
    share_reads: bool | None,
    exactness: Exactness,
    location: Location,
) -> Any:
    coordinator = current_coordinator()
    # `on_failure` runs after `planned` has taken back the optimizer's new state.
    with ExitStack() as on_failure, ExitStack() as planned:
        checkpoint = resume_steps.open_checkpoint(location)
        slices = coordinator.run(
            TASK, lambda: planned.enter_context(geometry.declared_experts(model, slices))
        )
        planned.enter_context(checkpoint.expert_names(model))
        _verify_side_files(checkpoint, location.verified, optimizer is not None, coordinator)
        tuning = coordinator.run(TASK, lambda: _fine_tuning(checkpoint, model, exactness))
        tuning.check_frozen(checkpoint, exactness)

        planner = Planner(checkpoint, model, exactness, objects.model_slices(slices, named))
        plans = [planner.weights(optimizer)]
        restorer = coordinator.run(
            TASK, lambda: _object_restorer(checkpoint, model, named, slices, exactness, threads)
        )
        _check_objects(checkpoint, restorer, named, exactness)
        outside = restorer.kept_parameters()
        if optimizer is not None:
            plans.append(planned.enter_context(planner.optimizer_state(optimizer, outside=outside)))

        def plan_rest() -> tuple[ObjectPlans, Mapping[str, object] | None, Any]:
            upstream = partial(_upstream_schedule, checkpoint)
            rates = {} if optimizer is None else {OPTIMIZER: restorer.plan_rates(OPTIMIZER, upstream)}
            return (
                planned.enter_context(restorer.planned(rates, outside)),
                _loss_scale(checkpoint, optimizer is not None, scaler, exactness),
                _extra(checkpoint, restorer),
            )

        rest, loss_scale, extra = coordinator.run(TASK, plan_rest)
        random_state = randomness.decide(checkpoint, location.path.name, reseed)
        coordinator.run(TASK, lambda: rest.offer(on_failure))

        def apply() -> None:
            rest.apply()
            if loss_scale:
                scaler.load_state_dict(loss_scale)
            random_state.apply()

        written = [tensor for plan in (plans[0], *rest.fills) for tensor in plan.targets]
        on_failure.callback(failed_loads.mark, checkpoint.folder, written, model, optimizer)
        resume_steps.read([*plans, *rest.fills], threads, share_reads)
        coordinator.run(TASK, apply)
        on_failure.pop_all()
    return extra


def _verify_side_files(
    checkpoint: CheckpointReader, verified: Collection[str], has_optimizer: bool, coordinator: Coordinator
) -> None:
    def require_optimizer(by_rank: list[bool]) -> None:
        if require_same("an optimizer", by_rank):
            checkpoint.require_optimizer()

    def check_share() -> None:
        if listed := checkpoint.manifest:
            share = verification.share_of(sorted(checkpoint.side_files()), coordinator)
            # A file that was deleted to save space is an error only if it is needed.
            due = [name for name in share if name not in verified and storage.exists(listed.folder / name)]
            verification.check_ranges(listed, verification.ranges_of(listed, due))

    coordinator.reduce(TASK, lambda: has_optimizer, require_optimizer)
    coordinator.run(TASK, check_share)


def _fine_tuning(checkpoint: CheckpointReader, model: Any, exactness: Exactness) -> FineTuning:
    tuning = FineTuning(model)
    tuning.check_settings(checkpoint, exactness)
    if checkpoint.job and checkpoint.job.frozen:
        tuning.start()
    return tuning


def _object_restorer(
    checkpoint: CheckpointReader,
    model: Any,
    named: Mapping[str, Any],
    slices: Mapping[str, Slice] | None,
    exactness: Exactness,
    threads: int | None,
) -> ObjectRestorer:
    if OPTIMIZER in named:
        state_dict.checked_optimizer(named[OPTIMIZER])
    live = Objects(model, state_dict.all_weights(model), named, slices)
    return ObjectRestorer(checkpoint, live, exactness, thread_count(threads))


def _check_objects(
    checkpoint: CheckpointReader, restorer: ObjectRestorer, named: Mapping[str, Any], exactness: Exactness
) -> None:
    """A collective call."""
    # Without the optimizer that was saved, the job takes some weights and does not continue.
    continues = OPTIMIZER in named or OPTIMIZER not in checkpoint.objects
    required = [name for name in named if name != OPTIMIZER]
    resume_steps.check_objects(checkpoint, restorer, exactness, required, named if continues else None)
    found = [name for name in checkpoint.objects if name.startswith(OURS) and name not in (EXTRA, OPTIMIZER)]
    if found and continues:
        _log.warning("Only a trainer restores %s of %s.", some_of(found), checkpoint.folder)


def _loss_scale(
    checkpoint: CheckpointReader, has_optimizer: bool, scaler: _Scaler | None, exactness: Exactness
) -> Mapping[str, object] | None:
    folder, state = checkpoint.folder, None if checkpoint.is_from_trainer else checkpoint.rank_state
    # Outside float16 a scaler turns itself off at its first step, and then saves an empty state.
    loss_scale = state.scaler if state else checkpoint.read_numbers(lr_scheduler.SCALER_FILE)
    is_scaling = scaler is not None and scaler.is_enable()
    if is_scaling and loss_scale is None:
        exactness.differs("loss_scale", folder, "it has no loss scale for the scaler")
    elif not is_scaling and loss_scale and has_optimizer:
        exactness.differs("loss_scale", folder, "it has a loss scale, and no scaler= is given")
    return loss_scale if is_scaling else None


def _extra(checkpoint: CheckpointReader, restorer: ObjectRestorer) -> Any:
    if (state := checkpoint.rank_state) and state.differing and not checkpoint.has_same_layout:
        _log.warning("The ranks saved different values of %s; one rank's are used.", some_of(state.differing))
    restorer.check_agreement([EXTRA])
    return restorer.read(EXTRA) if EXTRA in checkpoint.objects else None


def _upstream_schedule(checkpoint: CheckpointReader) -> dict[str, Any] | None:
    state = checkpoint.read_numbers(lr_scheduler.SCHEDULER_FILE)
    if state is None and checkpoint.is_from_trainer:
        path = checkpoint.folder / lr_scheduler.SCHEDULER_FILE
        raise CheckpointError(path, "the file is missing", "Use an earlier checkpoint")
    return state

"""Where in its data a resumed trainer continues, and for how long, also if its sizes have changed."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from paddle_ucx.backend import ranks
from paddle_ucx.data import samplers
from paddle_ucx.data.iterable import IterableLoader
from paddle_ucx.data.loader import ResumableLoader
from paddle_ucx.data.map_style import MapStyleLoader
from paddle_ucx.data.order import Batching
from paddle_ucx.data.position import SHARED, DataPosition, LoaderState
from paddle_ucx.integrations import pending_microbatches, trainer_loader
from paddle_ucx.integrations.adapter import TrainerState, TrainingArguments
from paddle_ucx.integrations.data_record import DataProgress, LoaderConfig
from paddle_ucx.integrations.saved_run import SavedRun

_NO_RECORD = "The checkpoint has no usable record of the data pipeline"
_OTHER_RANKS = "The job has changed, and some of its ranks skip the data by themselves"
_UNKNOWN_ORDER = "The checkpoint counts batches of another size, from a sampler whose order is not known"


@dataclass(frozen=True)
class ResumePoint:
    """The saved progress, in the terms of this job."""

    progress: DataProgress
    is_rewound: bool = False  # to before the pending micro-batches, which are read again
    why_estimated: str | None = None
    why_refused: str | None = None
    index_sum_is_shared: bool = False  # the saved `index_sum`s hold only for all replicas together

    def configure(self, loader: ResumableLoader, saved: DataProgress | None) -> None:
        """After a change, no sampler's padding may repeat a sample, and no sampler's shortfall drop one."""
        is_counted_in_batches = self.progress.loader.position.seeding == SHARED
        if isinstance(loader, MapStyleLoader):
            loader.cuts_batches = self.progress.has_changed or (
                loader.cuts_batches and not is_counted_in_batches
            )
        elif isinstance(loader, IterableLoader):
            loader.fills = loader.fills and (ranks.is_pipeline() or not self.progress.has_changed)
            if saved and not saved.config.shards_itself:
                size, replicas = saved.config.batch_size, saved.config.replicas
                loader.saved_batching = loader.batching._replace(
                    batch_size=size, replicas=replicas, replica=loader.batching.replica % replicas
                )


class RunLength(NamedTuple):
    """Of a whole run, from its first step."""

    steps: int
    epochs: int


def find(
    saved: SavedRun,
    state: TrainerState,
    loader: ResumableLoader,
    args: TrainingArguments,
    on_all_ranks: bool = True,
) -> ResumePoint:
    """`on_all_ranks` is False if some ranks' loops skip the data by themselves, counting by `global_step`."""
    config, progress = trainer_loader.config_of(loader, args), saved.progress
    if progress is None or (progress.config.batches_per_epoch is None) != (config.batches_per_epoch is None):
        point = ResumePoint(_estimate(state, config, loader, on_all_ranks), why_estimated=_NO_RECORD)
    elif not on_all_ranks and not (progress.config.has_same_steps(config) and saved.has_same_ranks):
        point = ResumePoint(_estimate(state, config, loader, False), why_estimated=_OTHER_RANKS)
    else:
        point = _from_record(saved, progress, config, loader)
    if not args.ignore_data_skip:
        return point
    progress, is_stream = point.progress, config.batches_per_epoch is None
    if is_stream or not progress.has_no_batch:
        start = DataPosition(0 if is_stream else progress.loader.position.epoch)
        objects = {} if is_stream else {"main": progress.loader.objects.get("main", {})}
        progress = DataProgress(config, LoaderState(start, objects=objects), has_changed=progress.has_changed)
    return ResumePoint(progress, point.is_rewound)


def _estimate(
    state: TrainerState, config: LoaderConfig, loader: ResumableLoader, by_samples: bool
) -> DataProgress:
    """From the library's own counters."""
    step, accumulation = state.global_step, config.accumulation_steps
    size = config.batch_size * config.replicas
    consumed = (state.consumed_samples if by_samples else 0) or step * accumulation * size
    has_changed = consumed != step * accumulation * size
    if config.batches_per_epoch is None:
        position = DataPosition(samples=None, seeding=SHARED, batches=consumed // size)
        return DataProgress(config, LoaderState(position))
    epoch, steps = divmod(step, max(config.batches_per_epoch // accumulation, 1))
    position = DataPosition(epoch, None, batches=steps * accumulation)
    if has_changed:
        saved_size, fraction = consumed // step, state.epoch % 1
        samples = round(fraction * math.ceil((loader.length or 0) / saved_size)) * saved_size
        position = DataPosition(int(state.epoch), samples - samples % config.replicas)
    if not (position.samples or position.batches):
        start = LoaderState(DataPosition(position.epoch - 1))
        return DataProgress(config, start, epoch_ended=True, has_changed=has_changed)
    return DataProgress(config, LoaderState(position), has_changed=has_changed)


def _from_record(
    saved: SavedRun, progress: DataProgress, config: LoaderConfig, loader: ResumableLoader
) -> ResumePoint:
    before, position = progress.config, progress.loader.position
    pending = saved.record.pending if saved.record else None
    is_resized = before.sizes != config.sizes
    refusal = loader.change_since(position)
    if position.samples is None and not is_resized and not before.has_same_steps(config):
        refusal = f"an epoch had {before.batches_per_epoch} batches, and has {config.batches_per_epoch}"
    is_rewound = bool(pending) and not (saved.has_same_ranks and pending and pending["nest"] is not None)
    is_other_replica = before.replica != config.replica
    if is_other_replica and not (is_resized or is_rewound):
        progress = replace(progress, loader=_unverifiable(progress.loader))
    if not (is_resized or is_rewound or refusal):
        return ResumePoint(replace(progress, config=config))
    if progress.has_no_batch and not pending:  # between two epochs, no sample can be lost or repeated
        return ResumePoint(replace(progress, config=config, has_changed=True))
    if before.replicas != config.replicas and (before.shards_itself or config.shards_itself):
        refusal = (
            refusal or "the data is not dealt to the replicas by the trainer, and their number has changed"
        )
    state, why_estimated = progress.trained or progress.loader, None
    position, state = state.position, replace(state, is_exhausted=False)
    if position.samples is None:
        position = _in_samples(position, before, loader, pending_microbatches.count_of(pending))
        why_estimated = None if position.order or position.samples is None else _UNKNOWN_ORDER
    is_shared = position.index_sum is not None and config.replicas + before.replicas > 2
    state = replace(state, position=position)
    is_recut = (before.batch_size, before.replicas) != (config.batch_size, config.replicas)
    if is_shared or is_other_replica or (position.samples is not None and is_recut):
        state = _unverifiable(state, index_sum=None if is_shared else position.index_sum)
    changed = DataProgress(config, state, has_changed=True, epoch_begin=progress.epoch_begin)
    return ResumePoint(changed, True, why_estimated, refusal, is_shared)


def _unverifiable(state: LoaderState, index_sum: int | None = None) -> LoaderState:
    """The digests of another replica, or of batches of another size, say nothing of this one's."""
    return replace(state, position=state.position.after(last_digest=None, index_sum=index_sum))


def _in_samples(
    position: DataPosition, config: LoaderConfig, loader: ResumableLoader, pending: int
) -> DataPosition:
    """A position of version 1, which counts batches, without the pending ones."""
    batches = position.batches - pending
    if config.batches_per_epoch is None:
        return position.after(batches=batches, last_digest=None if pending else position.last_digest)
    batching = Batching(config.batch_size, config.replicas, config.replica or 0)
    order = samplers.order_that_gave(position, batching, loader.length or 0, loader.source.seed)
    samples = batches * batching.global_size
    samples -= 0 if order else samples % loader.batching.replicas
    return position.after(samples=samples, order=order, last_digest=None)


def run_length(
    saved: SavedRun, point: ResumePoint, state: TrainerState, loader: ResumableLoader, args: TrainingArguments
) -> RunLength | None:
    """None if the library's holds, which counts as if the run had always had its present sizes."""
    progress, step = point.progress, state.global_step
    if not (progress.has_changed and isinstance(loader, MapStyleLoader)):
        return None
    is_as_saved = (
        saved.progress and saved.progress.config.has_same_steps(progress.config) and not point.is_rewound
    )
    if is_as_saved and saved.record and args.max_steps <= 0 and saved.record.epochs == args.num_train_epochs:
        return RunLength(state.max_steps, state.num_train_epochs)
    accumulation, position = progress.config.accumulation_steps, progress.loader.position

    def steps_after(position: DataPosition) -> int:
        # A pipeline cannot take a step with fewer micro-batches, and keeps them for the next epoch.
        batches = loader.batches_after(position)
        return batches // accumulation if ranks.is_pipeline() else -(-batches // accumulation)

    per_epoch = max(steps_after(DataPosition()), 1)
    in_this_epoch = 0 if progress.has_no_batch else steps_after(position)
    if args.max_steps > 0:
        later = max(args.max_steps - step - in_this_epoch, 0)
        return RunLength(args.max_steps, position.epoch + 1 + -(-later // per_epoch))
    later = math.floor(per_epoch * (args.num_train_epochs - position.epoch - 1))
    return RunLength(step + max(in_this_epoch + later, 0), math.ceil(args.num_train_epochs))

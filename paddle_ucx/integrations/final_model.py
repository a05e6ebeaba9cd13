"""`save_model`: the library's own files, written in a hidden folder and committed with checksums."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from paddle_ucx import nodes, storage
from paddle_ucx._util import patching
from paddle_ucx.backend import layers, ranks
from paddle_ucx.checkpoint import audit, manifest
from paddle_ucx.checkpoint.formats import stage_pickles
from paddle_ucx.checkpoint.io import checksums
from paddle_ucx.checkpoint.io.checksums import Checksums
from paddle_ucx.checkpoint.model_files import PendingModel
from paddle_ucx.distributed.coordinator import Coordinator, current_coordinator
from paddle_ucx.integrations import finetuning, job_checks, working_folder
from paddle_ucx.integrations.adapter import Trainer, TrainerAdapter
from paddle_ucx.integrations.hook_points import bind_arguments
from paddle_ucx.integrations.output import Destination
from paddle_ucx.integrations.trainer_geometry import TrainerGeometry
from paddle_ucx.integrations.written_files import WrittenFiles
from paddle_ucx.nodes import transfer
from paddle_ucx.nodes.routing import Bundle, Delivery
from paddle_ucx.state import describe_job, standalone
from paddle_ucx.state.adapter_files import AdapterFiles
from paddle_ucx.state.finetuning import FineTuning
from paddle_ucx.state.job import JobDescription
from paddle_ucx.storage import scratch
from paddle_ucx.storage.names import STEP_FOLDER
from paddle_ucx.storage.registry import is_local

_TASK = "save_model"


class FinalModel:
    """The hooks that commit what a trainer's `save_model` writes, unless that is part of a checkpoint."""

    def __init__(self, trainer: Trainer, adapter: TrainerAdapter, geometry: TrainerGeometry) -> None:
        self._trainer, self._adapter, self._geometry = trainer, adapter, geometry
        self._is_saving_checkpoint = False

    def save_checkpoint(self, upstream: Callable[..., object], *arguments: Any, **named: Any) -> object:
        with patching.replaced(self, _is_saving_checkpoint=True):
            return upstream(*arguments, **named)

    def save_model(self, upstream: Callable[..., object], *arguments: Any, **named: Any) -> object:
        if self._is_saving_checkpoint:
            return upstream(*arguments, **named)
        if getattr(upstream, "__func__", None) is self._adapter.base.save_model:
            return self._save(upstream, *arguments, **named)
        # A subclass must see the real folder, with the model in it once `super().save_model` returns.
        with patching.wrapped(self._adapter.base, save_model=self._save):
            return upstream(*arguments, **named)

    def _save(self, upstream: Any, *arguments: Any, **named: Any) -> object:
        trainer, call = self._trainer, bind_arguments(upstream, arguments, named)
        destination = Destination.of(trainer)
        output_dir = destination.output_dir()
        folder = storage.as_path(call["output_dir"] or output_dir)
        # A callback's files in a checkpoint are committed with it.
        if upstream.__self__ is not trainer or (
            STEP_FOLDER.fullmatch(folder.name) and trainer.is_in_train and is_local(folder)
        ):
            return upstream(**call)
        is_shared = bool(
            destination.disks and destination.disks.is_shared and folder.is_relative_to(output_dir)
        )
        target = scratch.origin_of(folder)
        self._copy_earlier_files(target)
        returned = self._save_to(target, is_shared, upstream, call)
        if remote := destination.remote_of(folder):
            self._save_to(remote, True, upstream, call)
        if target != folder:
            storage.make_folder(folder)  # the script may add files to it
        return returned

    def _copy_earlier_files(self, target: Path) -> None:
        """A model that the script has saved in a working folder must not arrive after this one."""
        trainer, args = self._trainer, self._trainer.args
        is_flex = self._adapter.save_format(args) == "flex_checkpoint"
        for working in working_folder.standing_for(target):
            if args.should_save_model_state or self._has_several_writers(is_flex):
                working.sync(trainer.state.global_step - 1 if working.is_training else None)
                working.supersede_model(target, is_copied=True)
            elif args.local_process_index == 0:  # rank 0 does not wait for this host
                working.supersede_model(target, is_copied=False)

    def _save_to(self, folder: Path, is_shared: bool, upstream: Any, call: dict[str, Any]) -> object:
        """Under save_on_each_node each node's first rank commits a model of its own, if it has it all."""
        args = self._trainer.args
        is_flex = self._adapter.save_format(args) == "flex_checkpoint"
        is_by_node = not (is_shared or storage.is_networked(folder) or self._has_several_writers(is_flex))
        keeps_option = is_by_node or self._adapter.why_own_saves(args)
        with nullcontext() if keeps_option else patching.replaced(args, save_on_each_node=False):
            return self._write(folder, upstream, call)

    def _write(self, folder: Path, upstream: Any, call: dict[str, Any]) -> object:
        trainer, args = self._trainer, self._trainer.args
        is_step = bool(STEP_FOLDER.fullmatch(folder.name))
        is_flex = self._adapter.save_format(args) == "flex_checkpoint"
        is_alone = not self._has_several_writers(is_flex)
        # In a checkpoint-N the optimizer's files may follow, and a manifest must not come before them.
        in_place = self._adapter.why_own_saves(args) or (is_step and not manifest.has_training_state(folder))
        if not args.should_save_model_state if is_alone else in_place:
            with storage.local_folder(folder) as local:
                return upstream(**call | {"output_dir": str(local)} if local != folder else call)
        coordinator = Coordinator.local() if is_alone else current_coordinator()
        tuning, holds_base = finetuning.fine_tuning(trainer), is_flex and not call.get("last_fc_to_hf")
        changed = finetuning.changed_on_any_rank(tuning, coordinator)
        writer = _ModelWriter(trainer, partial(upstream, **call), tuning, changed, holds_base, is_alone)
        if in_place:
            if adapter_files := writer.write(folder).adapter_files:
                adapter_files.finish(folder, alone=True)
            return None
        with self._geometry.declared():
            # For Hugging Face's files, the model's own statements join the shards.
            if not is_alone and (holds_base or not is_flex):
                kind = self._adapter.save_format(args)
                joined = coordinator.run(_TASK, lambda: self._geometry.joined(kind))
                writer = replace(writer, correcting=self._geometry.correcting(kind), joined=joined)
            by_ranks = None if is_alone else WrittenFiles(trainer, self._adapter, self._geometry.slices)
            disks = nodes.Disks() if is_alone else nodes.disks_of(folder)
            _commit(folder, replace(writer, by_ranks=by_ranks), disks, coordinator)
        return None

    def _has_several_writers(self, is_flex: bool) -> bool:
        """If not, scripts may call `save_model` on rank 0 alone, and no rank may wait for another."""
        args = self._trainer.args
        return ranks.world_size() > 1 and bool(
            {"model", "pipe", "expert"} & dict(ranks.topology()).keys()
            or args.use_expert_parallel
            or args.should_save_sharding_stage1_model
            or is_flex
        )


class _WrittenModel(NamedTuple):
    """The outcome of one rank's `save_model`."""

    job: JobDescription
    adapter_files: AdapterFiles | None  # if they replace the library's, and must be finished


@dataclass(frozen=True)
class _ModelWriter:
    """One call of the library's `save_model`, which can be pointed at any folder."""

    trainer: Trainer
    save: Callable[..., object]  # takes `output_dir`
    tuning: FineTuning
    changed: Collection[str]  # the frozen weights that have changed, on any rank that writes
    holds_base: bool  # whether the library's files hold an adapter's base model too
    is_alone: bool  # whether no other rank writes
    correcting: AbstractContextManager[None] = field(default_factory=nullcontext)  # see `TrainerGeometry`
    joined: dict[str, Any] | None = None
    by_ranks: WrittenFiles | None = None

    def write(self, folder: Path) -> _WrittenModel:
        trainer, tuning, changed, files = self.trainer, self.tuning, self.changed, None
        job_checks.require_loaded(trainer)
        model = layers.without_parallelism(trainer.model)
        if not self.holds_base and standalone.is_needed(model, changed):
            files = AdapterFiles(model, changed)
            files = files if files.are_possible else None
        with (
            # During training it would write in the background, or leave the weights to the masters' files.
            patching.replaced(trainer, is_in_train=False),
            finetuning.with_frozen(trainer, tuning, ()),
        ):
            with (
                standalone.with_config(model) if files else nullcontext(),
                storage.local_folder(folder, working_folder.takes_safetensors(folder)) as local,
                self.correcting,
                self.by_ranks.noted(local) if self.by_ranks and not files else nullcontext(),
            ):
                self.save(output_dir=str(local))
            if not files:
                job = finetuning.describe(trainer, tuning, folder, None)
                return _WrittenModel(job._replace(joined=self.joined), None)
        if self.is_alone or ranks.is_first_replica():
            files.write_weights(folder)
        return _WrittenModel(describe_job.describe_save(trainer.model, None, tuning, files.state), files)


def _commit(folder: Path, writer: _ModelWriter, disks: nodes.Disks, coordinator: Coordinator) -> None:
    """A collective call. If the nodes have separate disks, each gets all of the model."""
    real, transactions = storage.real_path(folder), list[PendingModel]()  # a leader has one

    def begin() -> str | None:
        if not disks.is_leader:
            return None
        transactions.append(cleanup.enter_context(closing(PendingModel(folder))))
        return transactions[0].staging.relative_to(real).as_posix()

    def share(names: list[str | None]) -> list[str | None]:
        return [names[disks.leaders[node]] for node in disks.node_of_rank]

    def write() -> _WrittenModel:
        storage.wait_until_visible(staging)
        return writer.write(staging)

    def finish_files() -> dict[str, int]:
        if written.adapter_files:
            written.adapter_files.finish(staging)
        stage_pickles.write_indexes(staging, stage_pickles.describe(staging))
        return {name: file.size for name, file in audit.files_in(staging).items()}

    def commit(by_rank: list[dict[str, Checksums]]) -> None:
        transactions[0].commit(checksums.merged(by_rank), *fields)

    with ExitStack() as cleanup:
        staging = real / str(coordinator.scatter(_TASK, begin, share))
        written = coordinator.run(_TASK, write, has_collectives=True)
        job = describe_job.gather(coordinator, written.job)
        parts = writer.by_ranks.tables(writer.by_ranks.describe()).get() if writer.by_ranks else None
        fields = job and job._asdict(), parts
        if disks.is_shared:
            names = coordinator.scatter(
                _TASK, lambda: None, lambda by_rank: audit.assign_files_to_ranks(finish_files(), len(by_rank))
            )
            coordinator.reduce(_TASK, lambda: audit.sync_and_checksum(staging, names), commit)
            return
        _copy_to_all_nodes(disks, staging, finish_files)
        sent = coordinator.scatter(
            _TASK, lambda: None, lambda _: disks.to_leaders([fields] * disks.count, fields[:0])
        )
        disks.run_on_leaders(_TASK, lambda: transactions[0].commit({}, *sent))


def _copy_to_all_nodes(
    disks: nodes.Disks, staging: Path, finish_files: Callable[[], Collection[str]]
) -> None:
    """By way of rank 0's disk, where `finish_files` joins some of them."""

    def unique(by_rank: list[list[str]]) -> list[list[str]]:
        firsts = {name: rank for rank, names in reversed(list(enumerate(by_rank))) for name in names}
        return [[name for name in names if firsts[name] == rank] for rank, names in enumerate(by_rank)]

    def delete_repeats() -> None:
        for name in audit.files_in(staging) if disks.node else ():
            storage.delete(staging / name)

    def plan(_: object) -> list[transfer.Plan]:
        everything = Bundle([0], list(finish_files()))
        return transfer.plans_for_ranks(disks, [Delivery(list(range(disks.count)), [everything])])

    coordinator = current_coordinator()
    own = coordinator.scatter(_TASK, lambda: list(audit.files_in(staging)) if disks.is_leader else [], unique)
    nodes.collect(disks, staging, lambda: own)
    disks.run_on_leaders(_TASK, delete_repeats)
    transfer.carry_out(disks, coordinator.scatter(_TASK, lambda: None, plan), staging)

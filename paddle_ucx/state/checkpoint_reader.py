"""A checkpoint's folder, opened for this rank."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from paddle_ucx._util import pickles
from paddle_ucx.backend import experts, layers, ranks
from paddle_ucx.checkpoint import audit, filenames
from paddle_ucx.checkpoint import manifest as manifests
from paddle_ucx.checkpoint.formats import flex, native, pickled
from paddle_ucx.checkpoint.formats.detect import locate, parts_to_resume
from paddle_ucx.checkpoint.formats.dispatch import read_part_with
from paddle_ucx.checkpoint.formats.part_names import PARTS, STATE_PART
from paddle_ucx.checkpoint.manifest import Manifest, read_small_file
from paddle_ucx.checkpoint.metadata import CheckpointMetadata
from paddle_ucx.errors import CheckpointError, OptimizerGoneError, UnavailableError, some_of
from paddle_ucx.rng import fileformat
from paddle_ucx.rng.snapshot import describe_topology
from paddle_ucx.state import merging, statefile
from paddle_ucx.state.job import JobDescription
from paddle_ucx.state.merging import Record
from paddle_ucx.state.statefile import RankState
from paddle_ucx.state.verification import missing_among
from paddle_ucx.storage import names_in
from paddle_ucx.storage.failures import COPY_AGAIN

_MAX_PICKLE_BYTES = 10_000_000


class CheckpointReader:
    """A checkpoint's manifest and small state, and the way to each part's metadata for this rank."""

    def __init__(self, folder: Path, manifest: Manifest | None = None) -> None:
        self.folder = folder
        self.manifest = manifest or manifests.read(folder)
        # A file that the manifest lists and that has gone must be missed, not taken for never saved.
        self.names = set(self.manifest.files if self.manifest else names_in(folder))
        self.job = JobDescription.of(self.manifest)
        self.formats = parts_to_resume(folder, sorted(self.names))
        self.parts = [part for part in PARTS if part in self.formats or self._is_in_optimizers_pickle(part)]
        self._opened: dict[str, CheckpointMetadata] = {}
        # A trainer's weights load without the state file, which people may delete with the optimizer's.
        self.is_from_trainer = (
            statefile.file_name(0) not in self.names or manifests.TRAINER_MARK in self.names
        )
        if not self.is_from_trainer:
            _ = self.rank_state

    @property
    def is_joined_by_library(self) -> bool:
        """Whether a trainer has joined its shards by the model's mappings, and left no note of it."""
        has_note = self.job is not None and self.job.joined is not None
        return self.is_from_trainer and not has_note and "flex" not in self.formats.values()

    def has_table(self, part: str) -> bool:
        return self.manifest is not None and part in self.manifest.parts

    @cached_property
    def has_same_layout(self) -> bool:
        saved = self._first_state
        return saved is not None and (saved.world_size, saved.topology) == (
            ranks.world_size(),
            ranks.topology(),
        )

    @property
    def cuts_tensors_alike(self) -> bool:
        """Whether the layouts differ at most in their replicas and pipeline stages."""
        saved = self._first_state
        changed = set(saved.topology) ^ set(ranks.topology()) if saved else set()
        return all(axis in ("data", "pipe") for axis, _ in changed)

    @cached_property
    def rank_state(self) -> RankState | None:
        """At another layout, rank 0's stands for all."""
        return (
            self.state_of_rank(ranks.rank()) if self.has_same_layout and ranks.rank() else self._first_state
        )

    @cached_property
    def objects(self) -> dict[str, Record]:
        """This rank's records. At another layout, those of all ranks, joined."""
        if (state := self.rank_state) is None:
            return {}
        others = () if self.has_same_layout else filter(None, state.sources)
        return merging.merged([state.objects, *(self.state_of_rank(rank).objects for rank in others)])

    def state_of_rank(self, rank: int) -> RankState:
        path = self.folder / statefile.file_name(rank)
        read_small_file(path, self.manifest)
        return statefile.read(path)

    def part(self, name: str) -> CheckpointMetadata:
        """Its global tensors, and at the saved layout also this rank's as they were."""
        if name not in self._opened:
            self._opened[name] = self._open(name)
        return self._opened[name]

    def _open(self, name: str) -> CheckpointMetadata:
        state = None if self.is_from_trainer and name != STATE_PART else self.rank_state
        if state and name in state.sharded_parts:
            metadata = self._global_tensors(name, state)
        elif self.manifest and self.is_from_trainer and self.has_table(name):
            metadata = native.read_metadata(self.manifest, name)
        else:
            metadata = self._with_unified_keys(name)
        writers = state.rank_files.get(name) if state and self.has_same_layout else None
        return native.with_rank_files(metadata, writers, self.manifest) if writers else metadata

    def expert_names(self, model: object) -> AbstractContextManager[None]:
        """Within the block, a model's experts have the keys that they had in the saved job."""
        state = None if self.is_from_trainer else self.rank_state
        is_local = state and not state.numbers_experts and self.has_same_layout
        return experts.counted_locally(layers.without_parallelism(model)) if is_local else nullcontext()

    def side_files(self) -> list[str]:
        """The listed files that neither the loader nor the RNG's reader will check."""

        def is_read_by_loader(name: str) -> bool:
            is_pickled_part = self.formats.get(filenames.part_in(name) or "") == "pickle"
            return name.endswith((".safetensors", ".distcp")) or (is_pickled_part and ".json" not in name)

        listed = audit.essential_files(self.manifest) if self.manifest else ()
        return [
            name
            for name in listed
            if not (is_read_by_loader(name) or fileformat.NAME_PATTERN.fullmatch(name))
        ]

    def require_optimizer(self) -> None:
        """Say what is gone, before a loader stumbles over the first file."""
        saved = list(
            filter(
                filenames.is_optimizer_state,
                self.manifest.files if self.manifest else audit.files_in(self.folder),
            )
        )
        if not saved:
            how = "it was saved without an optimizer" if self.manifest else "it has no optimizer files"
            raise OptimizerGoneError.of(self.folder, how)
        if gone := missing_among(self.folder, saved):
            raise OptimizerGoneError.of(self.folder, f"its optimizer files {some_of(gone)} are missing")

    def read_numbers(self, name: str) -> dict[str, Any] | None:
        """One of the libraries' small pickles, if it was saved."""
        if name not in self.names:
            return None
        raw = read_small_file(self.folder / name, self.manifest, _MAX_PICKLE_BYTES)
        try:
            return dict(pickles.load_numbers(raw))
        except Exception as error:
            raise CheckpointError(self.folder / name, f"it is damaged ({error})", COPY_AGAIN) from None

    @cached_property
    def _first_state(self) -> RankState | None:
        return self.state_of_rank(0) if statefile.file_name(0) in self.names else None

    def _is_in_optimizers_pickle(self, part: str) -> bool:
        if part != "master_weights" or self.has_table("optimizer"):
            return self.has_table(part)
        return self.formats.get("optimizer") == "pickle"

    def _with_unified_keys(self, name: str) -> CheckpointMetadata:
        location = locate(self.folder, name, sorted(self.names))
        part = read_part_with(location, self.manifest)
        if location.format == "flex":
            return self._with_masters(part) if name == "model" else flex.with_unified_keys(part)
        if location.format == "pickle" and name in ("optimizer", "master_weights"):
            return pickled.with_unified_keys(
                part, self.part("peft_model" if "peft_model" in self.parts else "model")
            )
        return part

    def _with_masters(self, weights: CheckpointMetadata) -> CheckpointMetadata:
        """PaddleFormers alone may leave weights out, or save them before the ranks have exchanged them."""
        if self.job or "master_weights" not in self.parts or filenames.TRAINING_ARGUMENTS not in self.names:
            return weights
        try:
            options, _ = pickles.scan(read_small_file(self.folder / filenames.TRAINING_ARGUMENTS, None))
        except ValueError:
            raise CheckpointError(
                self.folder / filenames.TRAINING_ARGUMENTS, "it is damaged", COPY_AGAIN
            ) from None
        if not (options.get("stage1_allgather_overlap") or options.get("enable_zero_cost_checkpoint")):
            return weights
        masters = self.part("master_weights")
        return replace(
            weights,
            tensors={**weights.tensors, **masters.tensors},
            undeclared={**weights.undeclared, **masters.undeclared},
            outranking=frozenset(masters.tensors),
        )

    def _global_tensors(self, part: str, state: RankState) -> CheckpointMetadata:
        if not self.manifest or part not in self.manifest.parts:
            if self.has_same_layout:
                return CheckpointMetadata(part, self.folder, [], {}, is_local=True)
            raise UnavailableError(
                self.folder,
                f"each rank saved its own shard of the {part} tensors, on "
                f"{describe_topology(state.topology)}, and its manifest does not say how to "
                f"convert them for {describe_topology(ranks.topology())}",
                "Resume at the saved parallel layout, and save again from there",
            )
        metadata = native.read_metadata(self.manifest, part)
        if self.has_same_layout or part == STATE_PART:  # an object may be left out
            return metadata
        try:
            metadata.require_global(metadata.per_rank)
        except UnavailableError as error:
            # Not an UnmergeableError, after which a trainer would try its library's loader.
            cause = f"on {describe_topology(state.topology)}, {error.cause}"
            raise UnavailableError(error.subject, cause, error.remedy) from None
        return metadata

"""Where a library's writer describes a rank's tensors wrongly: what a save corrects, and what it notes."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from paddle_ucx._util import patching
from paddle_ucx.backend import experts, flex, layers, ranks
from paddle_ucx.backend.flex import Target
from paddle_ucx.backend.protocols import Tensor
from paddle_ucx.checkpoint import geometry as geometries
from paddle_ucx.checkpoint.formats import fused
from paddle_ucx.checkpoint.planning.keys import Slice
from paddle_ucx.distributed.coordinator import current_coordinator
from paddle_ucx.errors import CheckpointError, some_of
from paddle_ucx.integrations.adapter import CheckpointFormat, Trainer
from paddle_ucx.state import objects, sharding
from paddle_ucx.state.checkpoint_reader import CheckpointReader
from paddle_ucx.state.state_dict import all_weights

_TASK = "describing the shards"


class TrainerGeometry:
    """The slices of a trainer's weights, with those that `attach` was given."""

    def __init__(self, trainer: Trainer, given: Mapping[str, Slice] | None, names: Mapping[str, Any]) -> None:
        self._trainer, self._given = trainer, given
        with self.declared() as self.of_all_objects:
            self.of_model = objects.model_slices(self.of_all_objects, names)
            if given is not None:
                self.slices()  # a mistake shows before training, and not at the first save

    def declared(self) -> AbstractContextManager[Mapping[str, Slice] | None]:
        """Within the block, the given lists of experts have global numbers."""
        return geometries.declared_experts(self._trainer.model, self._given)

    def slices(self) -> dict[str, Slice]:
        return sharding.slices_for(self._trainer.model, all_weights(self._trainer.model), self.of_model)

    def joined(self, kind: CheckpointFormat) -> dict[str, Any]:
        """This rank's part of the note that `formats.fused` reads."""
        weights, slices = all_weights(self._trainer.model), self.slices()
        cut = {key: shard for key, shard in slices.items() if shard.ranks > 1 and len(shard.ratio) > 1}
        if kind == "flex_checkpoint":
            unknown = dict.fromkeys(self._unknown(self._described()))
        else:
            upstream = sharding.known_slices(self._trainer.model, weights, as_upstream=True)
            unknown = {}
            cut = {
                key: shard for key, shard in cut.items() if key in upstream and len(upstream[key].ratio) == 1
            }
        return unknown | {
            key: fused.record_of(shard, shard.global_shape(tuple(weights[key].shape)))
            for key, shard in cut.items()
        }

    def correcting(self, kind: CheckpointFormat) -> AbstractContextManager[None]:
        """A collective call. Within the block, no two ranks give the library different tensors as one."""
        model = layers.without_parallelism(self._trainer.model)
        if ranks.world_size() == 1 or kind == "pickles":
            return nullcontext()
        if kind == "flex_checkpoint":
            return self._correcting_flex()

        def state_dict(upstream: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
            state = upstream(*arguments, **named)
            return experts.with_global_numbers(model, state)

        return patching.wrapped(model, state_dict=state_dict)

    def why_not_flex(self) -> str | None:
        """Why only the model's `sharded_state_dict` can tell where its tensors are in a flex_checkpoint."""
        weights, described = all_weights(self._trainer.model), self._described()
        if own := [key for key, target in described.items() if weights.get(key) is not target.tensor]:
            return f"the model's sharded_state_dict has its own names or shapes for {some_of(own, 3)}"
        slices = self.slices()
        if unknown := [key for key in described if key not in slices and _is_marked(weights[key])]:
            return f"nothing declares how the shards of {some_of(unknown, 3)} join"
        return None

    def require_same_cut(self, checkpoint: CheckpointReader) -> None:
        """For the library's geometry, which fits a fused or unknown weight only as it was cut at the save."""
        if checkpoint.formats.get("model") == "flex":
            moved = self._moved_in_flex(checkpoint)
        else:
            records, degree = checkpoint.job and checkpoint.job.joined, len(ranks.tensor_parallel_group())
            moved = [key for key, record in (records or {}).items() if record and record[1] != degree]
        if moved:
            raise CheckpointError(
                checkpoint.folder,
                f"{some_of(sorted(moved))} were saved at another parallel layout, and the library's loader, "
                "which this job needs, would not convert them rightly",
                "Resume at the saved layout. If nothing declares their shards, pass slices= to attach",
            )

    def _moved_in_flex(self, checkpoint: CheckpointReader) -> list[str]:
        part, slices, described = checkpoint.part("model"), self.slices(), self._described()
        stored = {**part.tensors, **part.undeclared}
        doubtful = {*part.undeclared, *self._unknown(described)}
        doubtful |= {key for key, tensor in stored.items() if tensor.is_fused}
        doubtful |= {key for key, shard in slices.items() if len(shard.ratio) > 1}

        def has_moved(key: str, target: Target) -> bool:
            if key in part.per_rank and stored[key].shard_count == 1:
                return not checkpoint.has_same_layout
            columns = target.global_shape[-1] // max(target.shape[-1], 1) if target.shape else 1
            return columns != stored[key].column_blocks

        return [key for key in described.keys() & doubtful & stored.keys() if has_moved(key, described[key])]

    def _correcting_flex(self) -> AbstractContextManager[None]:
        coordinator, model = current_coordinator(), self._trainer.model

        def survey() -> dict[str, list[int]]:
            described = self._described()
            return {
                key: self._position(described[key].tensor)
                for key in self._unknown(described)
                if described[key].is_whole
            }

        def first_positions(by_rank: Mapping[int, Mapping[str, list[int]]]) -> dict[str, list[int]]:
            pairs = sorted((pair for held in by_rank.values() for pair in held.items()), reverse=True)
            return {key: list(position) for key, position in pairs}

        positions = coordinator.run(_TASK, survey)
        first, _ = coordinator.gather_unique(_TASK, positions, first_positions)
        # Paddle keeps one rank's values of what it takes for replicas. The others' get keys of their own.
        suffixes = {
            key: "@" + "_".join(map(str, position))
            for key, position in positions.items()
            if position != first[key]
        }
        return patching.wrapped(model, sharded_state_dict=partial(self._corrected, suffixes))

    def _corrected(
        self, suffixes: Mapping[str, str], upstream: Callable[..., Any], *arguments: Any, **named: Any
    ) -> dict[str, Any]:
        state, slices = upstream(*arguments, **named), self.slices()
        names, corrected = self._numbered(flex.targets_of(state)), {}
        for old_key, entry in state.items():
            key = names.get(old_key, old_key)
            shard, [target] = slices.get(key), flex.targets_of({key: entry}).values()
            if shard and shard.ranks > 1 and target.is_whole:
                shape = shard.global_shape(target.shape)
                [block] = (
                    Slice(shard.axis, shard.rank, shard.ranks, 1, shard.sizes).geometry(key, shape).specs
                )
                flex.place(entry, shape, block.box.offset)
            corrected[key + suffixes.get(key, "")] = flex.with_key(entry, key + suffixes.get(key, ""))
        return corrected

    def _described(self) -> dict[str, Target]:
        """As the model does, with global numbers for its experts."""
        targets = flex.targets_of(self._trainer.model.sharded_state_dict())
        names = self._numbered(targets)
        return {names[key]: target for key, target in targets.items()}

    def _numbered(self, targets: Mapping[str, Target]) -> dict[str, str]:
        tensors = {key: target.tensor for key, target in targets.items()}
        numbered = experts.with_global_numbers(layers.unwrapped(self._trainer.model), tensors)
        return dict(zip(tensors, numbered, strict=True))

    def _unknown(self, described: Mapping[str, Target]) -> list[str]:
        """Those that may be fused, and those that Paddle calls whole though each rank has its own."""
        weights, slices = all_weights(self._trainer.model), self.slices()
        return [
            key
            for key, target in described.items()
            if key in weights and key not in slices and _is_marked(weights[key])
            if target.is_whole or target.shape[-1:] != target.global_shape[-1:]
        ]

    def _position(self, weight: Tensor) -> list[int]:
        """Equal on the ranks that must hold equal values of it."""
        args, position = self._trainer.args, [ranks.tensor_parallel_group().index(ranks.rank())]
        if layers.is_unsynchronized(weight) or not layers.is_distributed(weight):
            position += [max(args.data_parallel_rank, 0), max(getattr(args, "expert_parallel_rank", 0), 0)]
        return position


def _is_marked(weight: Tensor) -> bool:
    return layers.is_distributed(weight) or layers.is_unsynchronized(weight)

"""The meshes of a job's parameters and data."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import pir
from paddle.static import InputSpec

from legacy_migration.errors import MigrationError
from legacy_migration.runtime.annotations import (
    Annotation,
)
from legacy_migration.runtime.blocks import is_source
from legacy_migration.runtime.specs import BatchSpec, split_spec
from paddle_ucx.backend import ranks
from paddle_ucx.backend.protocols import Layer, Tensor, internals
from paddle_ucx.errors import some_of

LossFunction = Callable[..., pir.Value]


@dataclass(frozen=True)
class Layout:
    """The parallel layout of a job, which all its modes share, but for `splits_batch`."""

    first_mesh: dist.ProcessMesh
    last_mesh: dist.ProcessMesh  # the loss's
    data_axis: str | None  # the mesh axis of data parallelism
    annotations: dict[str, Annotation] = field(default_factory=dict)  # of parameters and fed data, by name
    layer_meshes: dict[int, dist.ProcessMesh] = field(default_factory=dict)  # by `id`, in the order of calls
    # Parameters that the job uses and that its model does not list, each with the mesh of its first use.
    loose_parameters: Sequence[tuple[Tensor, dist.ProcessMesh]] = ()
    is_annotated: bool = False
    splits_batch: bool = True  # among the replicas; else each gets all of it
    trace: pir.Program | None = None  # a model may keep its values, which would dangle without it

    @cached_property
    def meshes(self) -> list[dist.ProcessMesh]:
        """Those of the stages, each once."""
        annotated = [annotation.mesh for annotation in self.annotations.values()]
        return list(dict.fromkeys([*self._visited_meshes, *annotated]))

    @cached_property
    def stages(self) -> list[frozenset[int]]:
        """The ranks that a forward pass goes through, in order."""
        return [stage for stage, _ in groupby(frozenset(mesh.process_ids) for mesh in self._visited_meshes)]

    @property
    def _visited_meshes(self) -> list[dist.ProcessMesh]:
        return [self.first_mesh, *self.layer_meshes.values(), self.last_mesh]

    def on_a_stage(self, annotation: Annotation) -> Annotation:
        return annotation if annotation.mesh in self.meshes else annotation.on(self.first_mesh)

    @property
    def stage(self) -> int:
        return next((index for index, stage in enumerate(self.stages) if ranks.rank() in stage), 0)

    @property
    def replicas(self) -> int:
        return int(self.first_mesh.get_dim_size(self.data_axis)) if self.data_axis else 1

    @property
    def replica(self) -> int:
        if self.data_axis is None:
            return 0
        mesh = next(mesh for mesh in self.meshes if ranks.rank() in mesh.process_ids)
        return coordinates_in(mesh)[int(mesh.dim_names.index(self.data_axis))]

    @property
    def has_only_replicas(self) -> bool:
        """Whether each rank computes the entire model."""
        return self.replicas == ranks.world_size()

    @property
    def batch_parts(self) -> int:
        return self.replicas if self.splits_batch else 1

    @property
    def batch_part(self) -> int:
        return self.replica if self.splits_batch else 0

    def for_later_mode(self) -> "Layout":
        """Without annotations, 2.6 split the batches only in the mode that it built first."""
        return self if self.is_annotated else replace(self, splits_batch=False)

    def feed_mesh(self, spec: InputSpec, is_label: bool) -> dist.ProcessMesh:
        default = Annotation(self.last_mesh if is_label else self.first_mesh, None)
        return self.annotations.get(spec.name, default).mesh

    def shards_field(self, spec: InputSpec) -> bool:
        """Whether each replica is fed its own rows of it."""
        shard_spec = self.annotations[spec.name].spec if spec.name in self.annotations else None
        return self.batch_parts > 1 and (shard_spec is None or self.data_axis in shard_spec[:1])

    def local_batch(self, batch: BatchSpec) -> BatchSpec:
        """What one replica is fed."""

        def local(spec: InputSpec) -> InputSpec:
            return split_spec(spec, self.replicas if self.shards_field(spec) else 1)

        return BatchSpec(list(map(local, batch.inputs)), list(map(local, batch.labels)))


def coordinates_in(mesh: dist.ProcessMesh) -> list[int]:
    """This rank's index along each axis."""
    return list(map(int, np.unravel_index(mesh.process_ids.index(ranks.rank()), mesh.shape)))


def source_name(tensor: pir.Value) -> str | None:
    """The name of a parameter or of fed data. None for what the model computes."""
    if isinstance(tensor, paddle.Tensor):
        return str(tensor.name)
    return tensor.name if is_source(tensor.get_defining_op()) else None


def distribute_parameters(model: Layer, layout: Layout) -> None:
    """In place, since a model or a loss may hold a parameter in a second spot."""
    _require_unique_names(model)
    listed = [
        (parameter, layout.layer_meshes.get(id(layer), layout.first_mesh))
        for layer in model.sublayers(include_self=True)
        for parameter in layer.parameters(include_sublayers=False)
    ]
    for parameter, mesh in *listed, *layout.loose_parameters:
        if not parameter.is_dist():
            _distribute(parameter, layout.annotations.get(parameter.name, Annotation(mesh, None)))


def _require_unique_names(model: Layer) -> None:
    counts = Counter(parameter.name for parameter in model.parameters())
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise MigrationError(
            some_of(repeated),
            "several of the model's parameters have this name, so they would be one",
            "Build all layers before the first Engine is prepared, which starts the numbering again",
        )


def _distribute(parameter: Tensor, annotation: Annotation) -> None:
    initialize(parameter)
    if ranks.world_size() > 1:
        dist.broadcast(parameter.detach(), 0)  # the ranks may have drawn different initial values
    internals(parameter)._to_dist_(annotation.placements(), annotation.mesh)


def initialize(parameter: Tensor) -> None:
    """Draw the values of a parameter that was made under LazyGuard."""
    if not parameter.is_dist() and not internals(parameter)._is_initialized():
        internals(parameter).initialize()

"""The meshes of a job's parameters and data. As on 2.6, what its annotations leave out is inferred."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import pir
from paddle.static import InputSpec

from legacy_migration.errors import MigrationError
from legacy_migration.runtime.annotations import (
    PARAMETER_ATTRIBUTE,
    Annotation,
    Traced,
    convert_control_flow,
    not_to_static,
    record_annotations,
)
from legacy_migration.runtime.specs import BatchSpec
from paddle_ucx.backend import ranks
from paddle_ucx.backend.protocols import Layer, Tensor, internals
from paddle_ucx.errors import some_of

LossFunction = Callable[..., pir.Value]


@dataclass(frozen=True)
class Layout:
    """The parallel layout of a job, which all its modes share."""

    first_mesh: dist.ProcessMesh
    last_mesh: dist.ProcessMesh  # the loss's
    data_axis: str | None  # the mesh axis of data parallelism
    annotations: dict[str, Annotation] = field(default_factory=dict)  # of parameters and fed data, by name
    layer_meshes: dict[int, dist.ProcessMesh] = field(default_factory=dict)  # by `id`, in the order of calls

    @property
    def meshes(self) -> list[dist.ProcessMesh]:
        return [self.first_mesh, *self.layer_meshes.values(), self.last_mesh]

    @property
    def stages(self) -> list[frozenset[int]]:
        """The ranks that a forward pass goes through, in order. A mesh that contains another is no stage."""
        visited = [frozenset(mesh.process_ids) for mesh in self.meshes]
        distinct = set(visited)
        innermost = (stage for stage in visited if not any(other < stage for other in distinct))
        return [stage for stage, _ in groupby(innermost)]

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

    def feed_annotation(self, spec: InputSpec, is_label: bool) -> Annotation:
        """Only the batch axis is sharded when data is fed. The model's annotation may shard it further."""
        default = Annotation(self.last_mesh if is_label else self.first_mesh, None)
        mesh, shard_spec = self.annotations.get(spec.name, default)
        is_sharded = shard_spec is None or self.data_axis in shard_spec[:1]
        return Annotation(mesh, [self.data_axis if is_sharded else None, *[None] * (len(spec.shape) - 1)])


def coordinates_in(mesh: dist.ProcessMesh) -> list[int]:
    """This rank's index along each axis."""
    return list(map(int, np.unravel_index(mesh.process_ids.index(ranks.rank()), mesh.shape)))


def infer_layout(model: Layer, loss: LossFunction | None, batch: BatchSpec) -> Layout:
    """Trace the model once, without running it. With no annotation all ranks are replicas."""
    world = dist.ProcessMesh(list(range(ranks.world_size())), dim_names=["data"])
    if ranks.world_size() == 1:
        return Layout(world, world, None)
    tracer = LayoutTracer(model, batch.inputs[0].name)

    @not_to_static
    def forward(inputs: list[pir.Value], labels: list[pir.Value]) -> None:
        outputs = convert_control_flow(model)(*inputs)
        if loss and labels:
            convert_control_flow(loss)(
                *(outputs if isinstance(outputs, list | tuple) else [outputs]), *labels
            )

    with record_annotations(tracer), ExitStack() as hooks:
        for layer in model.sublayers(include_self=True):
            hooks.callback(layer.register_forward_pre_hook(tracer.record_call).remove)
        _trace(forward, batch)
    return tracer.layout() or Layout(world, world, "data")


def _trace(forward: Callable[..., None], batch: BatchSpec) -> None:
    def entry(inputs: object, labels: object) -> None:  # to_static must be able to rewrite its entry point
        forward(inputs, labels)

    _ = paddle.jit.to_static(entry, input_spec=list(batch), full_graph=True).concrete_program


def source_name(tensor: pir.Value) -> str | None:
    """The name of a parameter or of fed data. None for what the model computes."""
    if isinstance(tensor, paddle.Tensor):
        return str(tensor.name)
    return tensor.name if tensor.get_defining_op().name() in ("builtin.parameter", "pd_op.data") else None


def _depends_on_data(tensor: Traced) -> bool:
    """False for what is computed from parameters alone, such as the copy of a tied weight."""
    seen, pending = set(), [tensor] if isinstance(tensor, pir.Value) else []
    while pending:
        op = pending.pop().get_defining_op()
        if op is None or op.name() == "pd_op.data":  # a block's argument has no operator
            return True
        if op.id() not in seen:
            seen.add(op.id())
            pending += [operand for operand in op.operands_source() if operand.initialized()]
    return False


class _LayerCall(NamedTuple):
    """A call of a layer that has parameters."""

    layer_id: int
    parameter_names: list[str]


class LayoutTracer:
    """The recorder of the first trace, which derives the `Layout` from the order of annotations and calls."""

    def __init__(self, model: Layer, first_input: str) -> None:
        self._first_input = first_input
        self._activations_batch_axis: str | None = None
        self._layer_parameters = {
            id(layer): [parameter.name for parameter in layer.parameters(include_sublayers=False)]
            for layer in model.sublayers(include_self=True)
        }
        self._parameter_names = {parameter.name for parameter in model.parameters()}
        self._annotations: dict[str, Annotation] = {
            parameter.name: vars(parameter)[PARAMETER_ATTRIBUTE]
            for parameter in model.parameters()
            if PARAMETER_ATTRIBUTE in vars(parameter)
        }
        self._events: list[Annotation | _LayerCall] = []

    def annotate(self, tensor: Traced, annotation: Annotation) -> None:
        if name := source_name(tensor):
            self._annotations.setdefault(name, annotation)
        if name not in self._parameter_names:
            self._events.append(annotation)
            axis = annotation.spec[0] if annotation.spec else None
            if axis and not self._activations_batch_axis and _depends_on_data(tensor):
                self._activations_batch_axis = axis

    def enter_mesh(self, mesh: dist.ProcessMesh) -> None:
        self._events.append(Annotation(mesh, None))

    def fetch(self, tensor: Traced, name: str | None) -> None:
        """This trace never runs, so there is nothing to fetch."""

    def record_call(self, layer: Layer, _: object) -> None:
        if names := self._layer_parameters[id(layer)]:
            self._events.append(_LayerCall(id(layer), names))

    def layout(self) -> Layout | None:
        """None if the model has no annotation."""
        meshes = [self._mesh_of(event) for event in self._events]
        if (first_mesh := next((mesh for mesh in meshes if mesh is not None), None)) is None:
            return None
        # A layer without annotations stays on the mesh of the latest annotation.
        latest_mesh = first_mesh
        layer_meshes: dict[int, dist.ProcessMesh] = {}
        for event, mesh in zip(self._events, meshes, strict=True):
            latest_mesh = latest_mesh if mesh is None else mesh
            if isinstance(event, _LayerCall):
                layer_meshes.setdefault(event.layer_id, latest_mesh)
        layout = Layout(first_mesh, latest_mesh, self._data_axis(), self._annotations, layer_meshes)
        _check_meshes(layout)
        return layout

    def _data_axis(self) -> str | None:
        """The fed data's annotations come first, since an activation's first axis may be the sequence's."""
        batch_axes = {
            name: spec[0]
            for name, (_, spec) in self._annotations.items()
            if spec and name not in self._parameter_names
        }
        default = None if self._first_input in batch_axes else self._activations_batch_axis
        return next(filter(None, batch_axes.values()), default)

    def _mesh_of(self, event: Annotation | _LayerCall) -> dist.ProcessMesh | None:
        if isinstance(event, Annotation):
            return event.mesh
        annotated = (name for name in event.parameter_names if name in self._annotations)
        return next((self._annotations[name].mesh for name in annotated), None)


def _check_meshes(layout: Layout) -> None:
    used = sorted({rank for mesh in layout.meshes for rank in mesh.process_ids})
    if used != list(range(ranks.world_size())):
        raise MigrationError(
            "process_mesh",
            f"the model is placed on the ranks {used}, and the job has {ranks.world_size()}",
            "Launch as many ranks as the meshes name",
        )
    for mesh in layout.meshes if layout.data_axis else ():
        if layout.data_axis not in mesh.dim_names or mesh.get_dim_size(layout.data_axis) != layout.replicas:
            raise MigrationError(
                "process_mesh",
                f"the batch is sharded along {layout.data_axis!r}, which differs among the meshes",
                "Give all stages the same number of replicas",
            )


def distribute_parameters(model: Layer, layout: Layout) -> None:
    """Replace each by a distributed parameter of the same name, one at a time to limit the peak memory."""
    _require_unique_names(model)
    distributed: dict[str, Tensor] = {}
    for layer in model.sublayers(include_self=True):
        replicated = Annotation(layout.layer_meshes.get(id(layer), layout.first_mesh), None)
        parameters = internals(layer)._parameters
        for attribute, parameter in parameters.items():
            if parameter is not None and not parameter.is_dist():
                if parameter.name not in distributed:
                    annotation = layout.annotations.get(parameter.name, replicated)
                    distributed[parameter.name] = _distribute(parameter, annotation)
                parameters[attribute] = distributed[parameter.name]


def _require_unique_names(model: Layer) -> None:
    counts = Counter(parameter.name for parameter in model.parameters())
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise MigrationError(
            some_of(repeated),
            "several of the model's parameters have this name, so they would be one",
            "Build all layers before the first Engine is prepared, which starts the numbering again",
        )


def _distribute(parameter: Tensor, annotation: Annotation) -> Tensor:
    if not internals(parameter)._is_initialized():  # made under LazyGuard
        internals(parameter).initialize()
    if ranks.world_size() > 1:
        dist.broadcast(parameter.detach(), 0)  # the ranks may have drawn different initial values
    distributed: Tensor = dist.shard_tensor(parameter, annotation.mesh, annotation.placements())
    distributed.name = parameter.name
    return distributed

"""Finding a job's layout. As on 2.6, what its annotations leave out is inferred."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import paddle
import paddle.distributed as dist
from paddle import pir
from paddle.base.framework import EagerParamBase

from legacy_migration.errors import MigrationError
from legacy_migration.runtime.annotations import (
    PARAMETER_ATTRIBUTE,
    Annotation,
    Traced,
    convert_control_flow,
    not_to_static,
    record_annotations,
)
from legacy_migration.runtime.layout import Layout, LossFunction, source_name
from legacy_migration.runtime.specs import BatchSpec
from paddle_ucx._util import patching
from paddle_ucx.backend import ranks
from paddle_ucx.backend.protocols import Layer, Tensor

# It makes the value that stands for a tensor in a trace. Paddle 3.3 has moved it.
_PACKAGE = "pir_dy2static" if find_spec("paddle.jit.pir_dy2static") else "dy2static"
ParametersRecorder = import_module(f"paddle.jit.{_PACKAGE}.parameter_recorder").ParametersRecorder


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

    with (
        record_annotations(tracer),
        patching.wrapped(ParametersRecorder, get=tracer.record_use),
        ExitStack() as hooks,
    ):
        for layer in model.sublayers(include_self=True):
            hooks.callback(layer.register_forward_pre_hook(tracer.record_call).remove)
        program = _trace(forward, batch)
    return replace(tracer.layout(world), trace=program)


def _trace(forward: Callable[..., None], batch: BatchSpec) -> pir.Program:
    def entry(inputs: object, labels: object) -> None:  # to_static must be able to rewrite its entry point
        forward(inputs, labels)

    return paddle.jit.to_static(entry, input_spec=list(batch), full_graph=True).concrete_program.main_program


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
    """A call of a layer that has parameters, or the first use of a parameter that no layer lists."""

    layer_id: int
    parameter_names: list[str]


class LayoutTracer:
    """The recorder of the first trace, which derives the `Layout` from the order of annotations and calls."""

    local_axis = None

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
        self._loose_parameters: dict[int, Tensor] = {}

    def annotate(self, tensor: Traced, annotation: Annotation) -> None:
        if isinstance(tensor, EagerParamBase):
            self._note_parameter(tensor)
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

    def record_use(self, get: Callable[..., pir.Value], program: pir.Program, tensor: Tensor) -> pir.Value:
        if isinstance(tensor, EagerParamBase):
            self._note_parameter(tensor)
        return get(program, tensor)

    def layout(self, world: dist.ProcessMesh) -> Layout:
        named = [
            event.mesh
            for event in (*self._events, *self._annotations.values())
            if isinstance(event, Annotation)
        ]
        stage_meshes = _stage_meshes(named)
        meshes = [self._mesh_of(event) for event in self._events]
        first_mesh = next((mesh for mesh in (*meshes, *named) if mesh in stage_meshes), world)
        # A layer without annotations stays on the mesh of the latest annotation.
        latest_mesh = first_mesh
        layer_meshes: dict[int, dist.ProcessMesh] = {}
        first_uses: dict[str, dist.ProcessMesh] = {}
        for event, mesh in zip(self._events, meshes, strict=True):
            latest_mesh = mesh if mesh in stage_meshes else latest_mesh
            if isinstance(event, _LayerCall):
                layer_meshes.setdefault(event.layer_id, latest_mesh)
                for name in event.parameter_names:
                    first_uses.setdefault(name, latest_mesh)
        annotations = {
            name: annotation
            if annotation.mesh in stage_meshes
            else annotation.on(first_uses.get(name, first_mesh))
            for name, annotation in self._annotations.items()
        }
        loose = [(parameter, layer_meshes[key]) for key, parameter in self._loose_parameters.items()]
        data_axis = self._data_axis() if named else world.dim_names[0]
        layout = Layout(
            first_mesh, latest_mesh, data_axis, annotations, layer_meshes, loose, is_annotated=bool(named)
        )
        _check_meshes(layout)
        return layout

    def _note_parameter(self, parameter: Tensor) -> None:
        if parameter.name not in self._parameter_names:
            self._parameter_names.add(parameter.name)
            self._loose_parameters[id(parameter)] = parameter
            self._events.append(_LayerCall(id(parameter), [parameter.name]))
            if PARAMETER_ATTRIBUTE in vars(parameter):
                self._annotations[parameter.name] = vars(parameter)[PARAMETER_ATTRIBUTE]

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


def _stage_meshes(meshes: list[dist.ProcessMesh]) -> set[dist.ProcessMesh]:
    """Not a mesh that spans several stages, or that is a flat view of one."""
    sizes = {mesh: (frozenset(mesh.process_ids), sum(size > 1 for size in mesh.shape)) for mesh in meshes}
    return {
        mesh
        for mesh, (members, axes) in sizes.items()
        if not any(other < members or (other == members and more > axes) for other, more in sizes.values())
    }


def _check_meshes(layout: Layout) -> None:
    used = sorted({rank for mesh in layout.meshes for rank in mesh.process_ids})
    if used != list(range(ranks.world_size())):
        raise MigrationError(
            "process_mesh",
            f"the model is placed on the ranks {used}, and the job has {ranks.world_size()}",
            "Launch as many ranks as the meshes name",
        )
    first = layout.first_mesh
    for mesh in layout.meshes:
        data_axes = [[name == layout.data_axis for name in stage.dim_names] for stage in (first, mesh)]
        if (
            mesh.shape != first.shape
            or data_axes[0] != data_axes[1]
            or bool(layout.data_axis) != any(data_axes[0])
        ):
            raise MigrationError(
                "process_mesh",
                f"the stages {first} and {mesh} differ in their shape, or in the axis that shards the batch",
                "Give all stages the same number of replicas and of tensor-parallel ranks",
            )

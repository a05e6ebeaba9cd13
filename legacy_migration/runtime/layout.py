"""Where a job's parameters and data lie, from its annotations. Paddle 2.6 inferred what they leave out."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from legacy_migration.errors import MigrationError
from legacy_migration.runtime.annotations import ON_PARAMETER, Annotation, as_it_is, heard_by, traced
from paddle_ucx.backend import ranks
from paddle_ucx.errors import some_of


@dataclass
class Layout:
    first_mesh: Any
    last_mesh: Any  # of the loss
    data_axis: str | None  # of the meshes: along it the ranks get different samples
    annotated: dict[str, Annotation] = field(default_factory=dict)  # parameters and data, by name
    mesh_of_layer: dict[int, Any] = field(default_factory=dict)

    @property
    def meshes(self) -> list[Any]:
        return [self.first_mesh, *self.mesh_of_layer.values(), self.last_mesh]

    @property
    def stages(self) -> list[frozenset[int]]:
        """The ranks that a forward pass goes through, in order. A mesh that spans others is no stage."""
        visited = [frozenset(mesh.process_ids) for mesh in self.meshes]
        distinct = set(visited)
        return [own for own, _ in groupby(one for one in visited if not any(each < one for each in distinct))]

    @property
    def stage(self) -> int:
        return next((at for at, own in enumerate(self.stages) if ranks.rank() in own), 0)

    @property
    def replicas(self) -> int:
        return int(self.first_mesh.get_dim_size(self.data_axis)) if self.data_axis else 1

    @property
    def replica(self) -> int:
        if self.data_axis is None:
            return 0
        mesh = next(one for one in self.meshes if ranks.rank() in one.process_ids)
        place = np.unravel_index(mesh.process_ids.index(ranks.rank()), mesh.shape)
        return int(place[mesh.dim_names.index(self.data_axis)])

    def of_data(self, name: str, axes: int, is_label: bool) -> Annotation:
        """A rank is fed whole samples. The model's own annotation cuts them further."""
        mesh, spec = self.annotated.get(name, (self.last_mesh if is_label else self.first_mesh, None))
        is_cut = spec is None or self.data_axis in spec[:1]
        return Annotation(mesh, [self.data_axis if is_cut else None, *[None] * (axes - 1)])


def discover(model: Any, loss: Any, inputs: list[Any], labels: list[Any]) -> Layout:
    """Trace the model once, without running it. With no annotation all ranks are replicas."""
    world = dist.ProcessMesh(list(range(ranks.world_size())), dim_names=["data"])
    if ranks.world_size() == 1:
        return Layout(world, world, None)
    scout = _Scout(model, inputs[0].name)

    def job(inputs: list[Any], labels: list[Any]) -> None:
        outputs = traced(model)(*inputs)
        if loss and labels:
            traced(loss)(*(outputs if isinstance(outputs, list | tuple) else [outputs]), *labels)

    with heard_by(scout), ExitStack() as hooks:
        for layer in model.sublayers(include_self=True):
            hooks.callback(layer.register_forward_pre_hook(scout.note_call).remove)
        _trace(as_it_is(job), inputs, labels)
    return scout.layout() or Layout(world, world, "data")


def _trace(job: Any, inputs: list[Any], labels: list[Any]) -> None:
    def entry(inputs: list[Any], labels: list[Any]) -> None:
        job(inputs, labels)

    _ = paddle.jit.to_static(entry, input_spec=[inputs, labels], full_graph=True).concrete_program


def name_of_source(tensor: Any) -> str | None:
    """The name of a parameter or of fed data. None for what the model computes."""
    if isinstance(tensor, paddle.Tensor):
        return str(tensor.name)
    return tensor.name if tensor.get_defining_op().name() in ("builtin.parameter", "pd_op.data") else None


def _comes_from_data(tensor: Any) -> bool:
    """A tied weight, for one, reaches its second use as a copy."""
    seen, waiting = set(), [tensor] if isinstance(tensor, paddle.pir.Value) else []
    while waiting:
        op = waiting.pop().get_defining_op()
        if op is None or op.name() == "pd_op.data":  # a block's argument has no operator
            return True
        if op.id() not in seen:
            seen.add(op.id())
            waiting += [one for one in op.operands_source() if one.initialized()]
    return False


class _Scout:
    def __init__(self, model: Any, first_input: str) -> None:
        self._first_input = first_input
        self._axis_of_activations: str | None = None
        self._own = {id(one): one.parameters(include_sublayers=False) for one in model.sublayers(True)}
        self._parameters = {one.name for one in model.parameters()}
        self._annotated = {
            one.name: getattr(one, ON_PARAMETER) for one in model.parameters() if ON_PARAMETER in vars(one)
        }
        self._events: list[Annotation | int] = []  # annotations of activations, and calls of layers

    def annotate(self, tensor: Any, annotation: Annotation) -> None:
        if name := name_of_source(tensor):
            self._annotated.setdefault(name, annotation)
        if name not in self._parameters:
            self._events.append(annotation)
            axis = annotation.spec[0] if annotation.spec else None
            if axis and not self._axis_of_activations and _comes_from_data(tensor):
                self._axis_of_activations = axis

    def enter(self, mesh: Any) -> None:
        self._events.append(Annotation(mesh, None))

    def fetch(self, tensor: Any, name: str | None) -> None:
        """Nothing runs."""

    def note_call(self, layer: Any, _: Any) -> None:
        self._events.append(id(layer))

    def layout(self) -> Layout | None:
        named = [self._mesh_named_by(event) for event in self._events]
        if (first := next((one for one in named if one is not None), None)) is None:
            return None
        layout = Layout(first, first, self._data_axis(), self._annotated)
        # A layer without annotations stays where the one before it is.
        for event, mesh in zip(self._events, named, strict=True):
            layout.last_mesh = layout.last_mesh if mesh is None else mesh
            if isinstance(event, int) and self._own[event]:
                layout.mesh_of_layer.setdefault(event, layout.last_mesh)
        _check(layout)
        return layout

    def _data_axis(self) -> str | None:
        """The fed data's annotations come first, since an activation's first axis may be the sequence's."""
        fed = {
            name: spec[0]
            for name, (_, spec) in self._annotated.items()
            if spec and name not in self._parameters
        }
        return next(
            filter(None, fed.values()), None if self._first_input in fed else self._axis_of_activations
        )

    def _mesh_named_by(self, event: Annotation | int) -> Any:
        if isinstance(event, Annotation):
            return event.mesh
        return next(
            (self._annotated[one.name].mesh for one in self._own[event] if one.name in self._annotated), None
        )


def _check(layout: Layout) -> None:
    used = sorted({rank for mesh in layout.meshes for rank in mesh.process_ids})
    if used != list(range(ranks.world_size())):
        raise MigrationError(
            "process_mesh",
            f"the model lies on the ranks {used}, and the job has {ranks.world_size()}",
            "Launch as many ranks as the meshes name",
        )
    for mesh in layout.meshes if layout.data_axis else ():
        if layout.data_axis not in mesh.dim_names or mesh.get_dim_size(layout.data_axis) != layout.replicas:
            raise MigrationError(
                "process_mesh",
                f"the samples are cut along {layout.data_axis!r}, which differs among the meshes",
                "Give all stages the same number of replicas",
            )


def place_parameters(model: Any, layout: Layout) -> None:
    """Replace each by a distributed one of the same name, one at a time."""
    _check_names(model)
    placed: dict[str, Any] = {}
    for layer in model.sublayers(include_self=True):
        whole = Annotation(layout.mesh_of_layer.get(id(layer), layout.first_mesh), None)
        for attribute, parameter in layer._parameters.items():
            if parameter is not None and not parameter.is_dist():
                if parameter.name not in placed:
                    placed[parameter.name] = _distributed(
                        parameter, layout.annotated.get(parameter.name, whole)
                    )
                layer._parameters[attribute] = placed[parameter.name]


def _check_names(model: Any) -> None:
    names = Counter(one.name for one in model.parameters())
    if repeated := [name for name, count in names.items() if count > 1]:
        raise MigrationError(
            some_of(repeated),
            "several of the model's parameters have this name, so they would be one",
            "Build all layers before the first Engine is prepared, which starts the numbering again",
        )


def _distributed(parameter: Any, annotation: Annotation) -> Any:
    if not parameter._is_initialized():  # made under LazyGuard
        parameter.initialize()
    if ranks.world_size() > 1:
        dist.broadcast(parameter.detach(), 0)  # the ranks may have drawn different ones
    placed = dist.shard_tensor(parameter, annotation.mesh, annotation.placements())
    placed.name = parameter.name
    return placed

"""Tracing the model, the loss and the metrics into a program.

The trace lies on one mesh and shows one replica. stages.py and replicas.py make it that of the entire job.
Where each rank computes the entire model it has plain tensors, since Paddle crashes on distributed ones in
operators such as einsum and interpolate.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import pir
from paddle.metric import Metric

from legacy_migration.errors import MigrationError
from legacy_migration.runtime import dist_attrs, faulty_operators, result_names
from legacy_migration.runtime.aliases import alias
from legacy_migration.runtime.annotations import Annotation, convert_control_flow, record_annotations
from legacy_migration.runtime.dist_attrs import DistAttribute
from legacy_migration.runtime.layout import Layout, LossFunction, source_name
from paddle_ucx._util import patching
from paddle_ucx.backend.protocols import Layer


@dataclass
class ResultNames:
    """The names by which a program's results are fetched once Paddle's passes have rewritten it."""

    loss: str = ""
    metrics: list[list[str]] = field(default_factory=list)  # for each metric, the arguments of its `update`
    outputs: list[str] = field(default_factory=list)
    fetches: dict[str, str] = field(default_factory=dict)  # by the name that the user gave

    def all(self) -> list[str]:
        return [*filter(None, [self.loss]), *chain(*self.metrics), *self.outputs, *self.fetches.values()]


@dataclass
class ProgramTracer:
    """The recorder of the trace that becomes a program. It reshards tensors, and names results."""

    layout: Layout
    loss: LossFunction | None  # None to predict
    metrics: Sequence[Metric]
    label_count: int
    gradient_factor: float
    is_training: bool
    results: ResultNames = field(default_factory=ResultNames)
    fetch_vars: dict[str, list[object]] = field(default_factory=dict)  # 2.6's attribute of this name
    weights: dict[str, DistAttribute] = field(default_factory=dict)  # where they really lie, by name
    trainable: list[str] = field(default_factory=list)  # the names of the parameters
    reshapes: dict[str, list[int]] = field(default_factory=dict)  # their targets, as the model gave them
    generators: dict[str, str] = field(default_factory=dict)  # the name of each random stream's
    # Earlier traces. A model may keep their values, which would dangle without their program.
    programs: list[pir.Program] = field(default_factory=list)

    @property
    def local_axis(self) -> str | None:
        return self.layout.data_axis

    @contextmanager
    def recording(self, model: Layer) -> Iterator[None]:
        self.results = ResultNames()
        with (
            record_annotations(self),
            faulty_operators.avoided(not self.layout.has_only_replicas),
            patching.wrapped(pir.core, create_parameter=self._whole_weight),
            ExitStack() as hooks,
        ):
            if not self.layout.has_only_replicas:
                hooks.callback(model.register_forward_pre_hook(self._declare_fed_data).remove)
            for layer in model.sublayers(include_self=True) if len(self.layout.meshes) > 1 else ():
                if (mesh := self.layout.layer_meshes.get(id(layer))) is not None:
                    hooks.callback(layer.register_forward_pre_hook(partial(self._enter_layer, mesh)).remove)
            yield

    def annotate(self, tensor: pir.Value, annotation: Annotation) -> None:
        if isinstance(tensor, paddle.Tensor) or not tensor.is_dist():
            return
        if not tensor.persistable:  # parameters are distributed already
            tensor.value_assign(self._move(tensor, annotation))

    def enter_mesh(self, mesh: dist.ProcessMesh) -> None:
        """Nothing to do: the layout has already put the layers of the `with` block on this mesh."""

    def fetch(self, tensor: pir.Value, name: str | None) -> None:
        self.results.fetches[name or source_name(tensor) or result_names.name_of(tensor)] = _name_result(
            tensor
        )

    def trace_loss(self, *values: object) -> pir.Value:
        """The loss function that Paddle gets in every mode. It takes the outputs and then the labels."""
        outputs = paddle.utils.flatten(values[: len(values) - self.label_count])
        self.fetch_vars = {"outputs": outputs, "loss": [], "metrics": []}
        values = self._move_all(values, self.layout.last_mesh)
        if self.loss is None:
            outputs = paddle.utils.flatten(values[: len(values) - self.label_count])
            self.results.outputs = list(map(_name_result, outputs))
            return outputs[0]
        loss = _replicated(_single_loss(convert_control_flow(self.loss)(*values)))
        if self.is_training and any(size not in (1, -1) for size in loss.shape):
            raise MigrationError("loss", f"it has the shape {list(loss.shape)}", "Reduce it to one number")
        self.results.loss, self.fetch_vars["loss"] = _name_result(loss), [loss]
        for metric in self.metrics:
            computed = paddle.utils.flatten(convert_control_flow(metric.compute)(*values))
            self.results.metrics.append([_name_result(_replicated(value)) for value in computed])
            self.fetch_vars["metrics"].append(computed)
        return loss * self.gradient_factor

    def _whole_weight(self, create: Callable[..., pir.Value], *arguments: Any, **named: Any) -> pir.Value:
        """The trace sees a weight on its own mesh, and all of one that the replicas have sharded."""
        mesh, placements = named.pop("process_mesh", None), named.pop("placements", None)
        weight = create(*arguments, **named)
        kept = []
        if placements:
            self.weights[weight.name] = dist_attrs.dist_attr(weight, mesh, placements)
            kept = dist_attrs.with_placement(mesh, placements, self.layout.data_axis, dist.Replicate())
        if not self.layout.has_only_replicas:
            dist_attrs.declare(weight, dist_attrs.dist_attr(weight, self.layout.first_mesh, kept))
        return weight

    def _declare_fed_data(self, *_: object) -> None:
        """Paddle's way adds an operator without a gradient, and a model may differentiate by its input."""
        for op in paddle.static.default_main_program().global_block().ops:
            if op.name() == "pd_op.data":
                dist_attrs.declare(op.result(0), dist_attrs.dist_attr(op.result(0), self.layout.first_mesh))

    def _enter_layer(
        self, mesh: dist.ProcessMesh, _: Layer, inputs: tuple[object, ...]
    ) -> tuple[object, ...]:
        return self._move_all(inputs, mesh)

    def _move_all(self, values: tuple[object, ...], mesh: dist.ProcessMesh) -> tuple[object, ...]:
        def move(value: object) -> object:
            is_placed = isinstance(value, pir.Value) and value.is_dist()
            return self._move(value, Annotation(mesh, None)) if is_placed else value

        return tuple(paddle.utils.map_structure(move, values)) if len(self.layout.meshes) > 1 else values

    def _move(self, value: pir.Value, annotation: Annotation) -> pir.Value:
        meshes = self.layout.meshes
        if annotation.spec is None:
            placements = [
                placement if placement.is_shard() else dist.Replicate() for placement in value.placements
            ]
        else:
            placements = self.layout.on_a_stage(annotation).without(self.layout.data_axis).placements()
        value = _reshard(value, placements)
        return (
            alias(value, meshes.index(annotation.mesh))
            if len(meshes) > 1 and annotation.mesh in meshes
            else value
        )


def _replicated(value: pir.Value) -> pir.Value:
    return _reshard(value, [dist.Replicate()] * len(value.placements)) if value.is_dist() else value


def _reshard(value: pir.Value, placements: list[dist.Placement]) -> pir.Value:
    return value if value.placements == placements else dist.reshard(value, value.process_mesh, placements)


def _name_result(value: pir.Value) -> str:
    """Names a copy, so that fetching and the backward pass do not interfere."""
    copy, name = paddle.assign(value), str(paddle.utils.unique_name.generate("legacy_result"))
    copy.stop_gradient = True
    paddle._C_ops.set_persistable_value(copy, name)
    return name


def _single_loss(returned: object) -> pir.Value:
    losses = paddle.utils.flatten(returned)
    if len(losses) != 1:
        raise MigrationError(
            "loss", f"it returns {len(losses)} tensors", "Return one, and `fetch` the others"
        )
    return losses[0]

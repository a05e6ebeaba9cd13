"""Tracing the model, the loss and the metrics into a program."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import chain

import paddle
import paddle.distributed as dist
from paddle import pir
from paddle.distributed.auto_parallel.api import dtensor_from_local, dtensor_to_local
from paddle.metric import Metric

from legacy_migration.errors import MigrationError
from legacy_migration.runtime import randomness
from legacy_migration.runtime.annotations import Annotation, convert_control_flow, record_annotations
from legacy_migration.runtime.blocks import operators
from legacy_migration.runtime.layout import Layout, LossFunction, source_name
from paddle_ucx.backend import ranks
from paddle_ucx.backend.protocols import Layer

_REDUCE_IN_THE_LOSS = "Do that in the Engine's loss function, which still sees one replica's samples"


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

    @contextmanager
    def recording(self, model: Layer) -> Iterator[None]:
        with record_annotations(self), ExitStack() as hooks:
            for layer in model.sublayers(include_self=True):
                if id(layer) in self.layout.layer_meshes:
                    hooks.callback(layer.register_forward_pre_hook(self._move_inputs_to_layer).remove)
            yield

    def annotate(self, tensor: pir.Value, annotation: Annotation) -> None:
        if ranks.world_size() == 1 or isinstance(tensor, paddle.Tensor) or not tensor.is_dist():
            return
        if not tensor.persistable:  # parameters are distributed already
            tensor.value_assign(_move(tensor, annotation))

    def enter_mesh(self, mesh: dist.ProcessMesh) -> None:
        """Nothing to do: the layout has already put the layers of the `with` block on this mesh."""

    def fetch(self, tensor: pir.Value, name: str | None) -> None:
        fetches = self.results.fetches
        fetches[name or source_name(tensor) or f"fetch{len(fetches)}"] = _name_result(tensor)

    def trace_loss(self, *values: object) -> pir.Value:
        """The loss function that Paddle gets in every mode. It takes the outputs and then the labels."""
        if self.layout.replicas > 1:
            self._require_independent_replicas()
            values = paddle.utils.map_structure(self._to_local_samples, values)
        else:
            values = _move_to_mesh(values, self.layout.last_mesh)
        if self.loss is None:
            outputs = paddle.utils.flatten(values[: len(values) - self.label_count])
            self.results.outputs = list(map(_name_result, outputs))
            return outputs[0]
        loss = _single_loss(convert_control_flow(self.loss)(*values))
        if self.is_training:
            if any(size != 1 for size in loss.shape):
                raise MigrationError(
                    "loss", f"it has the shape {list(loss.shape)}", "Reduce it to one number"
                )
            randomness.label_streams(paddle.static.default_main_program(), self.layout.replica)
        self.results.loss = _name_result(loss)
        for metric in self.metrics:
            computed = paddle.utils.flatten(convert_control_flow(metric.compute)(*values))
            self.results.metrics.append(list(map(_name_result, computed)))
        loss = loss * self.gradient_factor
        if self.layout.replicas == 1:
            return loss
        # Only its gradient is used, which must be 1 on every replica. As a partial sum, most would get 0.
        mesh = self.layout.last_mesh
        return dtensor_from_local(loss, mesh, [dist.Replicate() for _ in mesh.dim_names])

    def _move_inputs_to_layer(self, layer: Layer, inputs: tuple[object, ...]) -> tuple[object, ...]:
        return _move_to_mesh(inputs, self.layout.layer_meshes[id(layer)])

    def _to_local_samples(self, value: object) -> object:
        """On 2.6 each replica computed its loss alone. Only for a plain mean would that not matter."""
        if not isinstance(value, pir.Value) or not value.is_dist():
            return value
        if not value.shape:
            raise MigrationError("the model", "it returns one number for all samples", _REDUCE_IN_THE_LOSS)
        data_axis, mesh = self.layout.data_axis, self.layout.last_mesh
        placement = _placements_by_axis(value)[data_axis]
        if not placement.is_shard():
            placement = dist.Replicate() if source_name(value) else dist.Shard(0)
        placements = [placement if axis == data_axis else dist.Replicate() for axis in mesh.dim_names]
        return dtensor_to_local(_reshard(value, mesh, placements), mesh, placements)

    def _require_independent_replicas(self) -> None:
        for op in operators(paddle.static.default_main_program().global_block()):
            if (
                self.is_training
                and op.name().startswith("pd_op.batch_norm")
                and not op.attrs()["use_global_stats"]
            ):
                raise MigrationError(
                    "BatchNorm",
                    "on 2.6 each replica normalized its own samples, and today it takes those of all",
                    "Train it with paddle.DataParallel, or on one rank",
                )
            for result in op.results():
                if result.initialized() and result.is_dist():
                    axes = [result.process_mesh.dim_names[dim] for dim in result.dist_attr().partial_dims]
                    if self.layout.data_axis in axes:
                        cause = f"its {op.name()} reduces over samples, today those of all replicas"
                        raise MigrationError("the model", cause, _REDUCE_IN_THE_LOSS)


def _move_to_mesh(values: tuple[object, ...], mesh: dist.ProcessMesh) -> tuple[object, ...]:
    def move(value: object) -> object:
        is_elsewhere = isinstance(value, pir.Value) and value.is_dist() and value.process_mesh != mesh
        return _move(value, Annotation(mesh, None)) if is_elsewhere and ranks.world_size() > 1 else value

    return tuple(paddle.utils.map_structure(move, values))


def _move(value: pir.Value, annotation: Annotation) -> pir.Value:
    if annotation.spec is not None:
        return _reshard(value, annotation.mesh, annotation.placements())
    shards = {
        axis: placement for axis, placement in _placements_by_axis(value).items() if placement.is_shard()
    }
    return _reshard(
        value, annotation.mesh, [shards.get(axis, dist.Replicate()) for axis in annotation.mesh.dim_names]
    )


def _placements_by_axis(value: pir.Value) -> dict[str | None, dist.Placement]:
    return dict(zip(value.process_mesh.dim_names, value.placements, strict=True))


def _reshard(value: pir.Value, mesh: dist.ProcessMesh, placements: list[dist.Placement]) -> pir.Value:
    if value.process_mesh == mesh and value.placements == placements:
        return value
    return dist.reshard(value, mesh, placements)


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

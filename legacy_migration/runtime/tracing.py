"""What becomes of the model, the loss and the metrics in a program."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.api import dtensor_from_local, dtensor_to_local

from legacy_migration.errors import MigrationError
from legacy_migration.runtime import randomness
from legacy_migration.runtime.annotations import Annotation, heard_by, traced
from legacy_migration.runtime.blocks import operators
from legacy_migration.runtime.layout import Layout, name_of_source
from paddle_ucx.backend import ranks

_REDUCE_IN_THE_LOSS = "Do that in the Engine's loss function, which still sees one replica's samples"


@dataclass
class Marks:
    """The names under which a program's results are found once Paddle's passes have rewritten it."""

    loss: str = ""
    metrics: list[list[str]] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    fetches: dict[str, str] = field(default_factory=dict)

    def all(self) -> list[str]:
        return [
            *filter(None, [self.loss]),
            *(one for own in self.metrics for one in own),
            *self.outputs,
            *self.fetches.values(),
        ]


@dataclass
class Tracer:
    layout: Layout
    loss: Any  # None to predict
    metrics: Sequence[Any]
    label_count: int
    gradient_factor: float
    is_training: bool
    marks: Marks = field(default_factory=Marks)

    @contextmanager
    def watching(self, model: Any) -> Iterator[None]:
        with heard_by(self), ExitStack() as hooks:
            for layer in model.sublayers(include_self=True):
                if id(layer) in self.layout.mesh_of_layer:
                    hooks.callback(layer.register_forward_pre_hook(self._bring_to_layer).remove)
            yield

    def annotate(self, tensor: Any, annotation: Annotation) -> None:
        if ranks.world_size() == 1 or isinstance(tensor, paddle.Tensor) or not tensor.is_dist():
            return
        if not tensor.persistable:  # parameters lie in their place already
            tensor.value_assign(_moved(tensor, annotation))

    def enter(self, mesh: Any) -> None:
        """The layers that are called in it lie there already."""

    def fetch(self, tensor: Any, name: str | None) -> None:
        self.marks.fetches[name or name_of_source(tensor) or f"fetch{len(self.marks.fetches)}"] = _mark(
            tensor
        )

    def finish(self, *values: Any) -> Any:
        """It stands in for the loss function: it gets the outputs and then the labels."""
        if self.layout.replicas > 1:
            self._check_replicas_are_apart()
            values = paddle.utils.map_structure(self._own_samples, values)
        else:
            values = paddle.utils.map_structure(lambda one: self._brought(one, self.layout.last_mesh), values)
        outputs = paddle.utils.flatten(values[: len(values) - self.label_count])
        if self.loss is None:
            self.marks.outputs = list(map(_mark, outputs))
            return outputs[0]
        (loss,) = _only(traced(self.loss)(*values))
        if self.is_training:
            _check_scalar(loss)
            randomness.label(paddle.static.default_main_program(), self.layout.replica)
        self.marks.loss = _mark(loss)
        for metric in self.metrics:
            self.marks.metrics.append(list(map(_mark, paddle.utils.flatten(traced(metric.compute)(*values)))))
        loss = loss * self.gradient_factor
        if self.layout.replicas == 1:
            return loss
        # Only its gradient is used, which must be 1 on every replica. A partial sum would give most a 0.
        mesh = self.layout.last_mesh
        return dtensor_from_local(loss, mesh, [dist.Replicate() for _ in mesh.dim_names])

    def _bring_to_layer(self, layer: Any, inputs: tuple[Any, ...]) -> Any:
        return paddle.utils.map_structure(
            lambda one: self._brought(one, self.layout.mesh_of_layer[id(layer)]), inputs
        )

    def _brought(self, value: Any, mesh: Any) -> Any:
        is_elsewhere = isinstance(value, paddle.pir.Value) and value.is_dist() and value.process_mesh != mesh
        return _moved(value, Annotation(mesh, None)) if is_elsewhere and ranks.world_size() > 1 else value

    def _own_samples(self, value: Any) -> Any:
        """On 2.6 each replica had its own loss. One over all samples differs, unless it is a plain mean."""
        if not isinstance(value, paddle.pir.Value) or not value.is_dist():
            return value
        if not value.shape:
            raise MigrationError("the model", "it returns one number for all samples", _REDUCE_IN_THE_LOSS)
        axis, mesh = self.layout.data_axis, self.layout.last_mesh
        current = dict(zip(value.process_mesh.dim_names, value.placements, strict=True))[axis]
        if name_of_source(value) and not current.is_shard():
            kept = dist.Replicate()
        else:
            kept = current if current.is_shard() else dist.Shard(0)
        placements = [kept if one == axis else dist.Replicate() for one in mesh.dim_names]
        return dtensor_to_local(_resharded(value, mesh, placements), mesh, placements)

    def _check_replicas_are_apart(self) -> None:
        for op in operators(paddle.static.default_main_program().global_block()):
            if (
                self.is_training
                and op.name().startswith("pd_op.batch_norm")
                and not op.attrs()["use_global_stats"]
            ):
                raise MigrationError(
                    "BatchNorm",
                    "on 2.6 each replica normalised its own samples, and today it takes those of all",
                    "Train it with paddle.DataParallel, or on one rank",
                )
            for result in op.results():
                if result.initialized() and result.is_dist():
                    axes = [result.process_mesh.dim_names[one] for one in result.dist_attr().partial_dims]
                    if self.layout.data_axis in axes:
                        cause = f"its {op.name()} reduces over samples, today those of all replicas"
                        raise MigrationError("the model", cause, _REDUCE_IN_THE_LOSS)


def _moved(value: Any, annotation: Annotation) -> Any:
    if annotation.spec is not None:
        return _resharded(value, annotation.mesh, annotation.placements())
    current = dict(zip(value.process_mesh.dim_names, value.placements, strict=True))
    kept = [current.get(axis, dist.Replicate()) for axis in annotation.mesh.dim_names]
    return _resharded(value, annotation.mesh, [one if one.is_shard() else dist.Replicate() for one in kept])


def _resharded(value: Any, mesh: Any, placements: list[Any]) -> Any:
    if value.process_mesh == mesh and value.placements == placements:
        return value
    return dist.reshard(value, mesh, placements)


def _mark(value: Any) -> str:
    """Of a copy, so that the backward pass and the marked value leave each other alone."""
    copy, name = paddle.assign(value), str(paddle.utils.unique_name.generate("legacy_result"))
    copy.stop_gradient = True
    paddle._C_ops.set_persistable_value(copy, name)
    return name


def _check_scalar(loss: Any) -> None:
    if any(size != 1 for size in loss.shape):
        raise MigrationError("loss", f"it has the shape {list(loss.shape)}", "Reduce it to one number")


def _only(losses: Any) -> Any:
    found = paddle.utils.flatten(losses)
    if len(found) != 1:
        raise MigrationError("loss", f"it returns {len(found)} tensors", "Return one, and `fetch` the others")
    return found

"""`auto.shard_tensor`, `auto.shard_op` and `auto.fetch`, which a model calls while it is traced."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol
from unittest.mock import patch

import paddle
import paddle.distributed as dist
from paddle.jit.dy2static import convert_call_func

from legacy_migration.errors import MigrationError

Spec = Sequence[str | None]
ON_PARAMETER = "legacy_annotation"


class Annotation(NamedTuple):
    """For each axis of a tensor, the mesh's axis along which it is cut. Without a spec, only the mesh."""

    mesh: Any
    spec: Spec | None

    def placements(self) -> list[Any]:
        spec = list(self.spec or ())
        return [
            dist.Shard(spec.index(axis)) if axis in spec else dist.Replicate() for axis in self.mesh.dim_names
        ]


class Listener(Protocol):
    def annotate(self, tensor: Any, annotation: Annotation) -> None: ...

    def enter(self, mesh: Any) -> None: ...

    def fetch(self, tensor: Any, name: str | None) -> None: ...


_listeners: list[Listener] = []
_entered_meshes: list[Any] = []


@contextmanager
def heard_by(listener: Listener) -> Iterator[None]:
    def enter(mesh: Any) -> Any:
        _entered_meshes.append(mesh)
        listener.enter(mesh)
        return mesh

    def leave(*_: Any) -> None:
        _entered_meshes.pop()

    _listeners.append(listener)
    try:
        # Paddle's own `with mesh` fails on today's programs.
        with patch.multiple(dist.ProcessMesh, __enter__=enter, __exit__=leave):
            yield
    except Exception as error:
        # to_static makes a new error of each, and fails to with ours.
        cause: BaseException | None = error
        while cause and not isinstance(cause, MigrationError):
            cause = cause.__context__
        if cause:
            raise cause from None
        raise
    finally:
        _listeners.pop()
        _entered_meshes.clear()


def traced(function: Any) -> Any:
    """With its Python control flow made part of the program, which a caller of ours would prevent."""
    return convert_call_func.convert_call(function) if _listeners else function


def as_it_is(function: Any) -> Any:
    """Keeps to_static from rewriting one of our functions."""
    return paddle.jit.not_to_static(function)


@as_it_is
def shard_tensor(x: Any, process_mesh: Any = None, shard_spec: Spec | None = None) -> Any:
    """Say where `x` lies. As on 2.6 this changes `x` itself, so the result may be ignored."""
    if isinstance(x, str):
        raise MigrationError(
            f"shard_tensor({x!r})", "variables have no names any more", "Pass the tensor itself"
        )
    annotation = Annotation(_mesh(process_mesh), shard_spec)
    _check(annotation, x)
    if shard_spec is not None:
        # Along an axis of one rank nothing is cut, but Paddle would still reduce along it.
        cuts = [axis if axis and annotation.mesh.get_dim_size(axis) > 1 else None for axis in shard_spec]
        annotation = annotation._replace(spec=cuts)
    if _listeners:
        _listeners[-1].annotate(x, annotation)
    elif isinstance(x, paddle.base.framework.EagerParamBase):
        setattr(x, ON_PARAMETER, annotation)
    return x


@as_it_is
def shard_op(
    op: Any,
    process_mesh: Any = None,
    in_shard_specs: Sequence[Spec | None] | None = None,
    out_shard_specs: Sequence[Spec | None] | None = None,
) -> Callable[..., Any]:
    """`op`, with its tensors placed on the mesh."""
    mesh = _mesh(process_mesh)

    def place(values: Sequence[Any], specs: Sequence[Spec | None] | None) -> None:
        for value, spec in zip(values, specs or [None] * len(values), strict=False):
            if paddle.is_tensor(value):
                shard_tensor(value, mesh, spec)

    def placed(*inputs: Any, **named: Any) -> Any:
        # Copies, since other users of an input keep it where it was.
        given = [one.clone() if paddle.is_tensor(one) else one for one in (*inputs, *named.values())]
        place(given, in_shard_specs)
        outputs = traced(op)(*given[: len(inputs)], **dict(zip(named, given[len(inputs) :], strict=True)))
        place(outputs if isinstance(outputs, list | tuple) else [outputs], out_shard_specs)
        return outputs

    return as_it_is(placed)  # type: ignore[no-any-return]


@as_it_is
def fetch(tensor: Any, name: str | None = None, logging: bool = False) -> None:
    """Have each step's logs hold the tensor, under `fetches`. With `logging` the progress bar shows it."""
    if isinstance(tensor, str) or not _listeners:
        raise MigrationError(
            "fetch",
            "it takes a tensor, while the model or the loss runs",
            "Call it there, or give the name to Engine.run in fetch_list",
        )
    _listeners[-1].fetch(tensor, name)
    if logging and name:
        dist.auto_parallel.interface.add_to_collection("logging", name, name)


def _mesh(given: Any) -> Any:
    mesh = _entered_meshes[-1] if given is None and _entered_meshes else given
    if not isinstance(mesh, dist.ProcessMesh):
        raise MigrationError(
            "process_mesh", f"it is {mesh!r}", "Pass a ProcessMesh, or enter one with `with`"
        )
    return mesh


def _check(annotation: Annotation, x: Any) -> None:
    mesh, spec = annotation
    if spec is None:
        return
    axes = [axis for axis in spec if axis is not None]
    fits = len(spec) == len(x.shape) and len(set(axes)) == len(axes) and set(axes) <= set(mesh.dim_names)
    if not fits or any(
        axis and size > 0 and size % mesh.get_dim_size(axis) for axis, size in zip(spec, x.shape, strict=True)
    ):
        raise MigrationError(
            f"shard_spec {list(spec)}",
            f"it does not fit a tensor of shape {list(x.shape)} on the mesh {mesh.dim_names} of {mesh.shape}",
            "Give each axis None, or a different axis of the mesh whose size divides it",
        )

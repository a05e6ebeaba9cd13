"""`auto.shard_tensor`, `auto.shard_op` and `auto.fetch`, which a model calls while it is traced."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import paddle
import paddle.distributed as dist
from paddle import pir
from paddle.jit.dy2static import convert_call_func

from legacy_migration.errors import MigrationError
from legacy_migration.runtime import result_names
from legacy_migration.runtime.aliases import alias
from legacy_migration.runtime.captured_tensors import traced_as_values
from paddle_ucx._util import patching
from paddle_ucx.backend.protocols import Tensor

# For each axis of a tensor, the name of the mesh axis that shards it.
ShardSpec: TypeAlias = Sequence[str | None]
# While a model is traced its parameters are still tensors, and what it computes are a program's values.
Traced: TypeAlias = "Tensor | pir.Value"
Function = TypeVar("Function", bound=Callable[..., Any])

PARAMETER_ATTRIBUTE = "legacy_annotation"  # holds an annotation that was made outside a trace


class Annotation(NamedTuple):
    """The mesh of a tensor, and how it is sharded there. Without a spec it keeps its sharding."""

    mesh: dist.ProcessMesh
    spec: ShardSpec | None

    def without(self, axis: str | None) -> "Annotation":
        """Not sharded along this axis of the mesh."""
        return self._replace(spec=self.spec and [None if name == axis else name for name in self.spec])

    def on(self, mesh: dist.ProcessMesh) -> "Annotation":
        """On another mesh, sharded along those of its axes that have the same name."""
        return Annotation(
            mesh, self.spec and [name if name in mesh.dim_names else None for name in self.spec]
        )

    def placements(self) -> list[dist.Placement]:
        spec = list(self.spec or ())
        return [
            dist.Shard(spec.index(axis)) if axis in spec else dist.Replicate() for axis in self.mesh.dim_names
        ]


class Recorder(Protocol):
    """The receiver of a model's annotations during a trace."""

    @property
    def local_axis(self) -> str | None:
        """The mesh axis along which the traced tensors are already split."""

    def annotate(self, tensor: Traced, annotation: Annotation) -> None: ...

    def enter_mesh(self, mesh: dist.ProcessMesh) -> None: ...

    def fetch(self, tensor: Traced, name: str | None) -> None: ...


fetches_by_name: dict[str, str] = {}  # by their key in the logs. As on 2.6, they hold for all Engines.
_recorders: list[Recorder] = []
_entered_meshes: list[dist.ProcessMesh] = []


@contextmanager
def record_annotations(recorder: Recorder) -> Iterator[None]:
    def enter(mesh: dist.ProcessMesh) -> dist.ProcessMesh:
        _entered_meshes.append(mesh)
        recorder.enter_mesh(mesh)
        return mesh

    def leave(*_: object) -> None:
        _entered_meshes.pop()

    _recorders.append(recorder)
    try:
        # Paddle's `with mesh` fails on PIR programs.
        with patching.replaced(dist.ProcessMesh, __enter__=enter, __exit__=leave), traced_as_values():
            yield
    except Exception as error:
        # to_static rebuilds each error from its message alone, which fails for a MigrationError.
        cause: BaseException | None = error
        while cause and not isinstance(cause, MigrationError):
            cause = cause.__context__
        if cause:
            raise cause from None
        raise
    finally:
        _recorders.pop()
        _entered_meshes.clear()


def convert_control_flow(function: Function) -> Function:
    """Have to_static rewrite a user's function, which it skips when a `not_to_static` function calls it."""
    return convert_call_func.convert_call(function) if _recorders else function


def not_to_static(function: Function) -> Function:
    """Keep to_static from rewriting one of our functions."""
    return paddle.jit.not_to_static(function)  # type: ignore[no-any-return]


@not_to_static
def shard_tensor(
    x: Any, process_mesh: dist.ProcessMesh | None = None, shard_spec: ShardSpec | None = None
) -> Any:
    """Place `x` on a mesh. As on 2.6 this changes `x` itself, so the result may be ignored."""
    if isinstance(x, str):
        x = _traced_value(x)
    mesh = _resolve_mesh(process_mesh)
    if shard_spec is not None:
        _check_spec(shard_spec, x.shape, mesh, _recorders[-1].local_axis if _recorders else None)
        # A mesh axis of one rank shards nothing, but Paddle would still reduce along it.
        shard_spec = [axis if axis and mesh.get_dim_size(axis) > 1 else None for axis in shard_spec]
    if _recorders:
        _recorders[-1].annotate(x, Annotation(mesh, shard_spec))
    elif isinstance(x, paddle.base.framework.EagerParamBase):
        vars(x)[PARAMETER_ATTRIBUTE] = Annotation(mesh, shard_spec)
    return x


@not_to_static
def shard_op(
    op: Callable[..., Any],
    process_mesh: dist.ProcessMesh | None = None,
    in_shard_specs: Sequence[ShardSpec | None] | None = None,
    out_shard_specs: Sequence[ShardSpec | None] | None = None,
) -> Callable[..., Any]:
    """`op`, with its input and output tensors placed on the mesh."""
    mesh = _resolve_mesh(process_mesh)

    def shard_all(values: Sequence[object], specs: Sequence[ShardSpec | None] | None) -> None:
        for value, spec in zip(values, specs or [None] * len(values), strict=False):
            if paddle.is_tensor(value):
                shard_tensor(value, mesh, spec)

    def sharded_op(*arguments: Any, **named: Any) -> Any:
        # Copies, so that an input's other users keep it where it was.
        inputs = [
            alias(value) if paddle.is_tensor(value) else value for value in (*arguments, *named.values())
        ]
        shard_all(inputs, in_shard_specs)
        keywords = dict(zip(named, inputs[len(arguments) :], strict=True))
        outputs = convert_control_flow(op)(*inputs[: len(arguments)], **keywords)
        shard_all(outputs if isinstance(outputs, list | tuple) else [outputs], out_shard_specs)
        return outputs

    return not_to_static(sharded_op)


@not_to_static
def fetch(tensor: Any, name: str | None = None, logging: bool = False) -> None:
    """Have each step's logs hold the tensor, under `fetches`. With `logging` the progress bar shows it."""
    # A weight is read after the update, as on 2.6.
    if isinstance(tensor, pir.Value) and _recorders and not tensor.persistable:
        _recorders[-1].fetch(tensor, name)
    elif isinstance(tensor, str | pir.Value | paddle.base.framework.EagerParamBase):
        source = tensor if isinstance(tensor, str) else tensor.name
        fetches_by_name[name or source] = source
    else:
        remedy = "Pass a parameter, a name, or a tensor while the model or the loss runs"
        raise MigrationError("fetch", f"a {type(tensor).__name__} is no variable of a program", remedy)
    if logging and name:
        dist.auto_parallel.interface.add_to_collection("logging", name, name)


def _traced_value(name: str) -> pir.Value:
    for op in paddle.static.default_main_program().global_block().ops[::-1] if _recorders else ():
        for result in filter(pir.Value.initialized, op.results()):
            if result_names.name_of(result) == name:
                return result
    cause = "the model has not used or computed a tensor of this name"
    raise MigrationError(f"shard_tensor({name!r})", cause, "Pass the tensor itself")


def _resolve_mesh(given: object) -> dist.ProcessMesh:
    mesh = _entered_meshes[-1] if given is None and _entered_meshes else given
    if not isinstance(mesh, dist.ProcessMesh):
        raise MigrationError(
            "process_mesh", f"it is {mesh!r}", "Pass a ProcessMesh, or enter one with `with`"
        )
    return mesh


def _check_spec(
    spec: ShardSpec, shape: Sequence[int], mesh: dist.ProcessMesh, local_axis: str | None
) -> None:
    axes = [axis for axis in spec if axis is not None]
    fits = len(spec) == len(shape) and len(set(axes)) == len(axes) and set(axes) <= set(mesh.dim_names)
    if not fits or any(
        axis not in (None, local_axis) and size > 0 and size % mesh.get_dim_size(axis)
        for axis, size in zip(spec, shape, strict=True)
    ):
        raise MigrationError(
            f"shard_spec {list(spec)}",
            f"it does not fit a tensor of shape {list(shape)} on the mesh {mesh.dim_names} of {mesh.shape}",
            "Give each axis None, or a different axis of the mesh whose size divides it",
        )

"""Paddle's flex_checkpoint loader, which PaddleFormers uses by default."""

import inspect
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import paddle
from paddle.distributed import fleet

from paddle_ucx._util import patching
from paddle_ucx.backend.protocols import Layer, Optimizer, Tensor, internals

Shape = tuple[int, ...]

_STAGE_3_STEPS = (
    "init_slice_param",
    "init_optimizer_for_slice_param",
    "align_param_to_buffer_and_clear_slice_param",
)


@contextmanager
def without_fleet(optimizer: Optimizer) -> Iterator[None]:
    """On one device nothing sets fleet up or wraps the optimizer, and PaddleFormers asks for both.

    It uses neither there, so any object will do.
    """
    with ExitStack() as stack:
        if not hasattr(fleet.fleet, "_hcg"):
            stack.enter_context(patching.replaced(fleet.fleet, _hcg=object()))
        if not hasattr(optimizer, "_inner_opt"):
            stack.enter_context(patching.replaced(optimizer, _inner_opt=object()))
        yield


def load(model: Layer, folder: Path, aoa_config: object, offload: bool) -> None:
    paddle.distributed.load_state_dict(
        internals(model).sharded_state_dict(), str(folder), aoa_config=aoa_config, offload=offload
    )


@contextmanager
def with_full_parameters(wrapped: Layer, with_optimizer: bool = False) -> Iterator[None]:
    """Under sharding stage 3, give the full parameters memory for a load, and then keep only the shards."""
    allocate, prepare_optimizer, keep_shards = (
        getattr(type(wrapped), name, lambda wrapped: None) for name in _STAGE_3_STEPS
    )
    allocate(wrapped)
    if with_optimizer:
        prepare_optimizer(wrapped)
    yield
    keep_shards(wrapped)


def keeping_shards(wrapped: Layer) -> AbstractContextManager[None]:
    """Within the block stage 3 gives no memory to the full parameters, as PaddleFormers asks of it."""
    names = _STAGE_3_STEPS if hasattr(type(wrapped), "init_slice_param") else ()
    return patching.replaced(wrapped, **dict.fromkeys(names, lambda: None))


class Target(NamedTuple):
    """A tensor for `paddle.distributed.load_state_dict` to fill, and the box of a global tensor it holds."""

    tensor: Tensor
    global_shape: Shape
    offset: Shape
    shape: Shape
    flat_range: tuple[int, int] | None  # if the tensor has only these elements of the flattened box

    @property
    def is_whole(self) -> bool:
        return self.shape == self.global_shape


def place(entry: Any, global_shape: Shape, offset: Shape) -> None:
    """Make a ShardedWeight a box of a larger tensor."""
    entry.global_shape, entry.global_offset = global_shape, offset


def with_key(entry: Any, key: str) -> Any:
    if hasattr(entry, "local_tensor"):
        entry.key = key
    return entry


def targets_of(state_dict: Mapping[str, Any], prefix: str = "") -> dict[str, Target]:
    """Of tensors and ShardedWeights. The keys of nested dicts are joined by dots.

    Raises TypeError, with the key, for any other value.
    """
    targets: dict[str, Target] = {}
    for name, value in state_dict.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping):
            targets |= targets_of(value, f"{key}.")
        elif isinstance(value, paddle.Tensor):
            shape = tuple(value.shape)
            targets[key] = Target(value, shape, (0,) * len(shape), shape, None)
        elif hasattr(value, "local_tensor"):
            flat = value.flattened_range if getattr(value, "is_flattened", False) else None
            global_shape, offset, shape = (
                tuple(map(int, sizes))
                for sizes in (value.global_shape, value.global_offset, value.local_shape)
            )
            flat_range = None if flat is None else (int(flat.start), int(flat.stop))
            targets[key] = Target(value.local_tensor, global_shape, offset, shape, flat_range)
        else:
            raise TypeError(key)
    return targets


class Copy(NamedTuple):
    """A box of a stored tensor, and the box of a model's tensor that it fills."""

    stored_key: str
    source: tuple[slice, ...]
    target: tuple[slice, ...]
    axes: Shape  # the order of the source's axes in the target


class Extent(NamedTuple):
    """A global tensor's shape, and the number of its shards, on which the order of a fused one depends."""

    shape: Shape
    shards: int = 1


class Statements:
    """AOA statements, which rename, transpose, fuse and cast, as Paddle's engine works them out.

    A statement that does not fit the tensors raises one of `ERRORS`.
    """

    ERRORS = AssertionError, LookupError, RuntimeError, SyntaxError, ValueError

    def __init__(
        self, config: Mapping[str, Any], stored: Mapping[str, Extent], targets: Mapping[str, Extent] | None
    ) -> None:
        # Imported late, since older releases of Paddle lack it.
        from paddle.distributed.flex_checkpoint.aoa.aoa_engine import AOAEngine

        def described(table: Mapping[str, Extent]) -> dict[str, list[object]]:
            # The engine counts a tensor's different offsets, and does not look at them.
            return {
                key: [_description(key, shape, shape, (shard,)) for shard in range(shards)]
                for key, (shape, shards) in table.items()
            }

        self._engine = AOAEngine(
            {**config, "enable_traceback": False}, described(stored), described(targets) if targets else None
        )

    @property
    def shapes(self) -> dict[str, Shape]:
        """Of the tensors that they make. The optimizer's state goes by its weight's key."""
        made = self._engine.output_vars
        return {key: tuple(tensor.shape) for key, tensor in made.items() if tensor is not None}

    def shape_of(self, key: str) -> Shape | None:
        """None for a tensor that they leave alone, and for Adam's powers of beta."""
        weight, state = _split_key(key)
        made = self._engine.output_vars[weight]
        return None if made is None or "pow_acc" in (state or "") else tuple(made.shape)

    def copies(self, key: str, offset: Shape, shape: Shape) -> list[tuple[Copy, list[str]]]:
        """Those that fill a box of a tensor, each with the dtypes that it is cast to on its way.

        A weight's casts do not apply to the optimizer's state of it.
        """
        copies, is_weight = [], _split_key(key)[1] is None
        for entry in self._engine.find_shard_sources(_description(key, shape, shape, offset)):
            source, steps = entry.source_slice, entry.postprocess_list or ()
            axes = tuple(range(len(shape)))
            for step in filter(_is_permutation, steps):
                axes = tuple(axes[axis] for axis in json.loads(step))
            copy = Copy(source.key, _slices(source), _slices(entry.target_slice), axes)
            copies.append((copy, [step for step in steps if is_weight and not _is_permutation(step)]))
        return copies


def missing_key(error: Exception) -> str | None:
    """The tensor whose absence made `Statements` raise, if that was the cause."""
    if isinstance(error, KeyError):
        return str(error.args[0])
    unassigned = re.fullmatch(r"(\S+) should be assigned before!", str(error))
    return unassigned[1] if unassigned else None


def _description(key: str, global_shape: Shape, shape: Shape, offset: Shape) -> object:
    from paddle.distributed.flex_checkpoint.dcp.sharded_weight import ShardedWeightDesc

    # With one dtype for all, the engine leaves the casts to us.
    return ShardedWeightDesc(key, shape, global_shape, offset, "float32")


def _split_key(key: str) -> tuple[str, str | None]:
    from paddle.distributed.flex_checkpoint.aoa.aoa_engine import split_optimizer_state_key

    weight, state = split_optimizer_state_key(key)
    return weight, state


def _slices(description: Any) -> tuple[slice, ...]:
    return tuple(
        slice(start, start + size)
        for start, size in zip(description.global_offset, description.local_shape, strict=True)
    )


def _is_permutation(step: str) -> bool:
    return step.startswith("[")


def has_conversions(model: Layer) -> bool:
    return hasattr(model, "_gen_aoa_config")


def conversions(model: Layer, shapes: Mapping[str, Shape]) -> tuple[dict[str, Shape], dict[str, list[Copy]]]:
    """The files' tensors that a PaddleFormers model's `from_pretrained` expects, and how it fills each key.

    The model's AOA statements say so. Only the shapes are taken from those for saving: the copies come from
    those for loading, which are the ones that will run.
    """
    pretrained = internals(model)
    loading = pretrained._gen_aoa_config(pretrained.config)
    if hasattr(pretrained, "_gen_inv_aoa_config"):
        saving = pretrained._gen_inv_aoa_config(pretrained.config)
    else:
        saving = loading | {"aoa_config_reverse": True}
    held = {key: Extent(shape) for key, shape in shapes.items()}
    stored = Statements(saving, held, None).shapes
    statements = Statements(loading, {key: Extent(shape) for key, shape in stored.items()}, held)
    return stored, {
        key: [copy for copy, _ in statements.copies(key, (0,) * len(shape), shape)]
        for key, shape in statements.shapes.items()
    }


class LoadCall(NamedTuple):
    """The arguments of `paddle.distributed.load_state_dict` that decide what it loads."""

    state_dict: Mapping[str, Any]
    folder: Path
    aoa_config: Mapping[str, Any] | None
    safetensors: bool
    unique_id: int | None
    on_all_ranks: bool


def loading_with(stand_in: Callable[[LoadCall], bool]) -> AbstractContextManager[None]:
    """Within the block, `paddle.distributed.load_state_dict` runs only if `stand_in` has returned False."""

    def load_state_dict(load: Callable[..., object], *arguments: object, **named: object) -> None:
        given = inspect.signature(load).bind(*arguments, **named).arguments
        group = given.get("process_group")
        call = LoadCall(
            given["state_dict"],
            Path(given["path"]),
            given.get("aoa_config"),
            given.get("safetensors", False),
            given.get("unique_id"),
            group is None or group.nranks == paddle.distributed.get_world_size(),
        )
        if not stand_in(call):
            load(*arguments, **named)

    return patching.wrapped(paddle.distributed, load_state_dict=load_state_dict)
